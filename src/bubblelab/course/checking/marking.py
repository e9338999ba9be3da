"""Try one answer on its exercise's cases. The learner's check and the instructor's grader both use this."""

from collections.abc import Generator
from contextlib import closing
from random import Random

from ...runtime.processes.windows import refuse_windows
from ..exercise import Case, Exercise, Unanswered, Wrong
from .attempt import Attempt, MachineFault

HIDDEN_CASES = 4


def cases_of(exercise: Exercise, seed: int, hidden_seed: int | None = None) -> list[Case]:
    cases = [exercise.given_case(seed)] if exercise.given else list(exercise.cases)
    if seed and exercise.draw:
        cases.append(exercise.draw(Random(f"visible {seed} {exercise.name}")))
    if hidden_seed is not None and exercise.draw:
        rng = Random(f"{hidden_seed} {exercise.name}")
        cases += [exercise.draw(rng) for _ in range(HIDDEN_CASES)]
    return cases


def unanswered(name: str) -> Unanswered:
    return Unanswered(f"{name}: unanswered. Replace `raise NotImplementedError()` with your code.")


def mark(exercise: Exercise, answer: bytes, cases: list[Case], timeout: float) -> None:
    """Raise Wrong at the first case that fails, which is the smallest."""
    with closing(verdicts(exercise, answer, cases, timeout)) as each_case:
        for wrong in each_case:
            if wrong:
                raise wrong


def verdicts(
    exercise: Exercise, answer: bytes, cases: list[Case], timeout: float
) -> Generator[Wrong | None, None, None]:
    """For each case in turn, what is wrong, or None for a pass. Close it to end its worker."""
    refuse_windows()  # inside a check, it would be taken for the answer's fault
    with closing(Attempt(answer, exercise.may_use, timeout)) as attempt:
        for case in cases:
            yield _verdict(exercise, attempt, case)


def _verdict(exercise: Exercise, attempt: Attempt, case: Case) -> Wrong | None:
    try:
        exercise.check(attempt, **case)
    except Unanswered:
        return unanswered(exercise.name)
    except Wrong as wrong:
        wrong.args = (f"{_heading(exercise, case)}\n{wrong}",)
        return wrong
    except MachineFault:
        raise
    except Exception as error:  # an answer can return anything at all, and that must not stop grading
        problem = f"The check could not use what it returned ({type(error).__name__}: {error})."
        advice = "Compare its type and shape with what the exercise asks for."
        unusable = Wrong(f"{_heading(exercise, case)}\n{problem} {advice}")
        unusable.__cause__ = error
        return unusable
    return None


def _heading(exercise: Exercise, case: Case) -> str:
    return f"{exercise.name}: fails for {describe(case)}."


def describe(case: Case) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in case.items())
