"""Try one answer on its exercise's cases. The learner's check and the instructor's grader both use this."""

from contextlib import closing
from random import Random

from ..exercise import Case, Exercise, Unanswered, Wrong
from .attempt import Attempt

HIDDEN_CASES = 4


def cases_of(exercise: Exercise, seed: int, hidden_seed: int | None = None) -> list[Case]:
    cases = [exercise.given_case(seed)] if exercise.given else list(exercise.cases)
    if hidden_seed is not None and exercise.draw:
        rng = Random(f"{hidden_seed} {exercise.name}")
        cases += [exercise.draw(rng) for _ in range(HIDDEN_CASES)]
    return cases


def unanswered(name: str) -> Unanswered:
    return Unanswered(f"{name}: unanswered. Replace `raise NotImplementedError()` with your code.")


def mark(exercise: Exercise, answer: bytes, cases: list[Case], timeout: float) -> None:
    """Raise Wrong at the first case that fails, which is the smallest."""
    with closing(Attempt(answer, exercise.may_use, timeout)) as attempt:
        for case in cases:
            try:
                exercise.check(attempt, **case)
            except Unanswered:
                raise unanswered(exercise.name) from None
            except Wrong as wrong:
                raise type(wrong)(f"{_heading(exercise, case)}\n{wrong}", wrong.picture) from None
            except Exception as error:  # an answer can return anything at all, and that must not stop grading
                problem = f"The check could not use what it returned ({type(error).__name__}: {error})."
                advice = "Compare its type and shape with what the exercise asks for."
                raise Wrong(f"{_heading(exercise, case)}\n{problem} {advice}") from error


def _heading(exercise: Exercise, case: Case) -> str:
    return f"{exercise.name}: fails for {describe(case)}."


def describe(case: Case) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in case.items())
