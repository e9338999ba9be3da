"""Give each exercise the mark of the best answer that a submission ever had for it."""

from contextlib import closing
from dataclasses import replace

from ..checking.marking import cases_of, verdicts
from ..exercise import Exercise, OnlyOnGloo, TooSlow, Unanswered, Wrong
from .answers import Snapshot
from .causes import doubt_from_error
from .task import ExerciseMark, Task

MAX_ANSWERS = 12  # for one exercise; a check in a long loop must not hold up the class


class Scorer:
    def __init__(self, task: Task, exercises: dict[str, Exercise]) -> None:
        self.task = task
        self.exercises = exercises
        self.best = {
            name: ExerciseMark(name, 0, exercise.points, f"{name}: unanswered.")
            for name, exercise in exercises.items()
        }
        self.graded: dict[str, Snapshot] = {}  # the answer behind each best mark
        # Any of an exercise's answers may be the right one, so a doubt counts whichever of them it struck.
        self.doubts: dict[str, str] = {}
        self._tried: dict[str, ExerciseMark] = {}  # by the answer's key
        self._endless: dict[tuple[str, ...], ExerciseMark] = {}  # by the answer's source

    def offer(self, answers: list[Snapshot]) -> None:
        """The latest check comes first, so that of equal marks the student gets the message that they saw."""
        for answer in sorted(reversed(answers), key=lambda answer: not answer.raises):
            best = self.best[answer.name]
            if best.passed and answer.name in self.graded:
                continue
            mark = self._mark(answer)
            if answer.name not in self.graded or (mark.points, mark.hidden) > (best.points, best.hidden):
                self.best[answer.name] = mark
                self.graded[answer.name] = answer

    def passes_in_the_notebook(self, answer: Snapshot) -> bool:
        mark = self._mark(answer)
        return mark.passed or mark.hidden

    def _mark(self, answer: Snapshot) -> ExerciseMark:
        name = answer.name
        if known := self._tried.get(answer.key) or self._endless.get((name, *answer.sources)):
            return known
        if sum(mark.name == name for mark in self._tried.values()) == MAX_ANSWERS:
            doubt = f"{name} was given over {MAX_ANSWERS} answers, and not all were tried."
            self.doubts.setdefault(name, doubt)
            return ExerciseMark(name, 0, self.exercises[name].points, doubt)
        self._tried[answer.key] = self._run_cases(self.exercises[name], answer)
        return self._tried[answer.key]

    def _run_cases(self, exercise: Exercise, answer: Snapshot) -> ExerciseMark:
        task, name = self.task, exercise.name
        if task.submission.is_of_earlier_release and exercise.later_cases:
            exercise = replace(exercise, cases=exercise.cases[: -exercise.later_cases])
        cases = cases_of(exercise, task.seed, task.hidden_seed)
        passed = 0
        failures: dict[int, Wrong] = {}
        with closing(verdicts(exercise, answer.pickle, cases, task.timeout)) as each_case:
            for number, wrong in enumerate(each_case):
                if wrong is None:
                    passed += 1
                    continue
                failures[number] = wrong
                if doubt := self._doubt(wrong):
                    self.doubts.setdefault(name, f"{name} {doubt}.")
                # After a time-out, every larger case would only wait as long again.
                if not task.part_marks or isinstance(wrong, TooSlow | Unanswered):
                    break
        if not failures:
            return ExerciseMark(name, exercise.points, exercise.points, f"{name}: passed.")
        first = min(failures)
        message = str(failures[first])
        points: float = 0
        if task.part_marks and passed:
            points = 100 * exercise.points * passed // len(cases) / 100  # rounded down, so never all of them
            message += f"\nIt passes {passed} of {len(cases)} cases."
        is_hidden = first >= len(cases_of(exercise, task.seed))
        mark = ExerciseMark(name, points, exercise.points, message, is_hidden)
        if answer.sources and isinstance(failures[max(failures)], TooSlow):
            self._endless[name, *answer.sources] = mark
        return mark

    def _doubt(self, wrong: Wrong) -> str:
        if isinstance(wrong, OnlyOnGloo) and self.task.submission.is_of_earlier_release:
            return "runs on gloo but not on the strict link, which its release may not have asked for"
        return doubt_from_error(wrong)
