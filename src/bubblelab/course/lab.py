"""What a lab notebook calls: checks, hints and the score."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runtime.processes.windows import refuse_windows
from .checking.attempt import Attempt, sendable
from .checking.marking import cases_of, mark, unanswered
from .exercise import Answer, Case, Exercise, Interrupted, Unanswered, Wrong, is_stub
from .fingerprints import fingerprints, names_used
from .labs import LabId, current_name, every_exercise, exercises, lab_name, written
from .progress import Result
from .seeds import seed_for
from .study import hints, kernel
from .study.coming_back import defined_above, shorten_errors, skipped_name
from .study.saved_notebook import find_notebook, mark_as_saved
from .study.scorecard import Scorecard
from .study.showing import chosen_case, show_case

if TYPE_CHECKING:
    from .running.session import Session


class Lab:
    """The exercises of lab `number`. `seed` picks the numeric questions; `timeout` is for each case.

    With `student`, an ID, the numbers are that student's own.
    """

    def __init__(self, number: LabId, seed: int = 0, timeout: float = 10, student: str | None = None) -> None:
        exercises(number)
        self.number = number
        self.timeout = timeout
        self._folder = Path.cwd()  # a kernel starts in its notebook's folder
        self._hints_shown: Counter[str] = Counter()
        # In the grader's shell nobody is watching, and each answer is kept to be marked later.
        self._grader: Session | None = getattr(kernel.shell(), "grader", None)
        if self._grader:
            self.seed = self._grader.seed(seed, student)
            return
        is_a_learners = kernel.shell() is not None and self._folder != hints.SOLUTIONS.resolve()
        self._scorecard = Scorecard(number, self._folder if is_a_learners else None)
        shorten_errors(self._folder)
        kernel.go_on_after_errors()
        self.seed = seed_for(seed, student)
        kernel.after_every_cell(number, lambda: self._scorecard.refresh(kernel.namespace(), self.seed))

    def __reduce__(self) -> tuple[Any, ...]:
        """An answer that calls `lab.given` takes the lab to its worker, but not the grader or the score."""
        return Lab, (self.number, self.seed, self.timeout)

    def check(self, name: str, answer: Answer) -> None:
        """Print a pass, or raise an AssertionError with the smallest failing case and the likely mistake."""
        if self._grader:
            return self._grader.check(name, answer)
        exercise = self._exercise(name)
        with _brief_interrupt(name):
            try:
                self._mark(exercise, answer)
            except Wrong as wrong:
                if not skipped_name(wrong, self._folder):  # or else no hint would help
                    self._offer_help(exercise, wrong)
                raise
            print(f"{name}: passed, {exercise.points} points.")
            if exercise.reward and kernel.shell():
                with closing(Attempt(sendable(name, answer), exercise.may_use, self.timeout)) as attempt:
                    exercise.reward(attempt)

    def check_all(self) -> None:
        """Mark the notebook as it was last saved, as the grader will, and print each exercise's points."""
        if self._grader:
            return self._grader.keep_all()
        with _brief_interrupt("check_all"):
            if not kernel.shell():
                return self._check_the_kernel()
            try:
                path = find_notebook(self._folder, self.number)
            except ValueError as error:
                print(f"{error} So these are the answers in the kernel, which a saved copy may lack.\n")
                self._check_the_kernel()
            else:
                mark_as_saved(path, self._scorecard, self.seed, self.timeout)

    def show(self, name: str, answer: Answer, /, **case: object) -> None:
        """Run the answer on one case, with no verdict. What `case` leaves out is as in the smallest."""
        if self._grader:
            return
        exercise = self._exercise(name)
        chosen = chosen_case(exercise, self.seed, case)
        if is_stub(answer):
            raise unanswered(name)
        if skipped := names_used(answer, kernel.namespace()) & defined_above(self._folder):
            raise NameError(f"name '{min(skipped)}' is not defined")
        refuse_windows()
        with _brief_interrupt(name):
            show_case(exercise, sendable(name, answer), chosen, self.timeout)

    def summary(self) -> None:
        """Print the result of each exercise's latest check, in this kernel or an earlier one."""
        if not self._grader:
            self._scorecard.refresh(kernel.namespace(), self.seed)
            self._scorecard.summarize(self._exercises())

    def given(self, name: str) -> Case:
        """The numbers of a numeric question, or for "written" of the written one. They follow the seed."""
        if name != hints.WRITTEN:
            return self._exercise(name).given_case(self.seed)
        if (case := written.given(self.number, self.seed)) is None:
            raise ValueError(f"The written question of {lab_name(self.number)} has no given numbers.")
        return case

    def hint(self, name: str) -> None:
        """Print one more hint than the last time, and after the last, what other help there is."""
        steps = self._exercise(name).hints
        self._hints_shown[name] += 1
        for number, hint in enumerate(steps[: self._hints_shown[name]], start=1):
            print(f"Hint {number} of {len(steps)}: {hint}")
        if self._hints_shown[name] >= len(steps):
            print(hints.after_the_last(name, self.number, self.seed, self._folder))

    def solution(self, name: str) -> None:
        """In self-study, show an exercise's worked solution, or for "written" the model written answer."""
        if name != hints.WRITTEN:
            self._exercise(name)
        if reason := hints.why_no_solutions(self.number, self.seed, self._folder):
            print(reason)
        elif (successor := current_name(self.number, name)) != name:
            print(f'The course now sets {successor} in its place: see lab.solution("{successor}").')
        elif name == hints.WRITTEN and kernel.shell():
            text = hints.worked_solution(self.number, name)
            kernel.show({"text/markdown": text, "text/plain": text}, raw=True)
        else:
            print(hints.worked_solution(self.number, name))

    def _exercise(self, name: str) -> Exercise:
        known = every_exercise(self.number)
        if not isinstance(name, str) or name not in known:
            title = lab_name(self.number).capitalize()
            names = ", ".join(exercises(self.number))
            raise ValueError(f"{title} has no exercise {name!r:.60}; it has {names}.")
        return known[name]

    def _exercises(self) -> dict[str, Exercise]:
        return exercises(self.number, {*kernel.namespace(), *self._scorecard.results})

    def _mark(self, exercise: Exercise, answer: Answer) -> None:
        """Raise Wrong unless it passes. A stub, an interrupt or a skipped cell leaves no result."""
        if is_stub(answer):
            raise unanswered(exercise.name)
        prints = fingerprints(answer, kernel.namespace())
        try:
            mark(exercise, sendable(exercise.name, answer), cases_of(exercise, self.seed), self.timeout)
        except Wrong as wrong:
            if not isinstance(wrong, Unanswered) and not skipped_name(wrong, self._folder):
                self._scorecard.record(exercise.name, Result(False, self.seed, prints))
            raise
        self._scorecard.record(exercise.name, Result(True, self.seed, prints))

    def _offer_help(self, exercise: Exercise, wrong: Wrong) -> None:
        if not kernel.shell():  # a script cannot show the boxes
            wrong.args = (f"{wrong}\n{hints.how_to_ask(exercise.name)}",)
            return
        if wrong.picture:
            kernel.show(wrong.picture())
        afterwards = hints.after_the_last(exercise.name, self.number, self.seed, self._folder)
        kernel.after_this_cell(lambda: kernel.show(hints.boxes(exercise, afterwards), raw=True))

    def _check_the_kernel(self) -> None:
        namespace = kernel.namespace()
        for name, exercise in self._exercises().items():
            if name not in namespace:
                print(f"{name}: not defined, so not checked. Run its cell.\n")
                continue
            try:
                self._mark(exercise, namespace[name])
            except Wrong as wrong:
                print(f"{wrong}\n")
        self.summary()


@contextmanager
def _brief_interrupt(what: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"{what}: interrupted. Its processes have been stopped.") from None
