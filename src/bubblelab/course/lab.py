"""What a lab notebook calls: checks, hints and the score."""

from collections import Counter
from contextlib import closing

from ..runtime.processes.pickling import pickled
from .checking.attempt import Attempt
from .checking.marking import cases_of, mark, unanswered
from .exercise import Answer, Case, Exercise, Wrong
from .labs import LabId, exercises


class Lab:
    """The exercises of lab `number`. `seed` picks the numeric questions; `timeout` is for each case."""

    def __init__(self, number: LabId, seed: int = 0, timeout: float = 10) -> None:
        exercises(number)
        self.number = number
        self.seed = seed
        self.timeout = timeout
        self._passed: dict[str, bool] = {}
        self._hints_shown: Counter[str] = Counter()

    def check(self, name: str, answer: Answer) -> None:
        """Print a pass, or raise an AssertionError with the smallest failing case and the likely mistake."""
        from IPython import display, get_ipython  # here, so that a worker which loads a Lab need not

        exercise = self._exercise(name)
        self._passed.pop(name, None)
        if is_stub(answer):
            raise unanswered(name)
        self._passed[name] = False
        if not callable(answer):
            raise Wrong(f"{name}: the answer must be a function; got {answer!r:.60}.")
        try:
            answer_bytes = pickled(answer, name)
        except ValueError as error:
            raise Wrong(str(error)) from None
        try:
            mark(exercise, answer_bytes, cases_of(exercise, self.seed), self.timeout)
        except Wrong as wrong:
            if wrong.picture and get_ipython():
                display.display(wrong.picture())
            raise
        self._passed[name] = True
        print(f"{name}: passed, {exercise.points} points.")
        if exercise.reward and get_ipython():
            with closing(Attempt(answer_bytes, exercise.may_use, self.timeout)) as attempt:
                exercise.reward(attempt)

    def given(self, name: str) -> Case:
        """The numbers of a numeric question, which differ from class to class."""
        return self._exercise(name).given_case(self.seed)

    def hint(self, name: str) -> None:
        """Print one more hint than the last time."""
        hints = self._exercise(name).hints
        self._hints_shown[name] += 1
        for number, hint in enumerate(hints[: self._hints_shown[name]], start=1):
            print(f"Hint {number} of {len(hints)}: {hint}")

    def summary(self) -> None:
        """Print the result of each exercise's latest check."""
        all_of_them = exercises(self.number).values()
        width = max(len(exercise.name) for exercise in all_of_them)
        for exercise in all_of_them:
            passed = self._passed.get(exercise.name)
            verdict = {True: "passed", False: "not yet", None: "unanswered, or not checked"}[passed]
            points = exercise.points if passed else 0
            print(f"{exercise.name:{width}}  {points:2} / {exercise.points:<2} {verdict}")
        earned = sum(exercise.points for exercise in all_of_them if self._passed.get(exercise.name))
        possible = sum(exercise.points for exercise in all_of_them)
        print(f"{'total':{width}}  {earned:2} / {possible:<2} and the written answer, which a person marks")

    def _exercise(self, name: str) -> Exercise:
        known = exercises(self.number)
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"Lab {self.number} has no exercise {name!r:.60}; it has {', '.join(known)}.")
        return known[name]


def is_stub(answer: object) -> bool:
    """Seen without starting a process, so that an untouched lab answers at once."""
    code = getattr(answer, "__code__", None)
    return code is not None and code.co_names == ("NotImplementedError",) and len(code.co_code) < 40
