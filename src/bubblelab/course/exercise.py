"""What an exercise is, and how its check says no."""

import dis
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from types import FunctionType
from typing import Any

Answer = Callable[..., Any]  # the learner's function, which may return anything at all
Case = dict[str, Any]  # the keyword arguments of one check


@dataclass(frozen=True)
class Exercise:
    """One function that the learner writes.

    `check(attempt, **case)` runs the answer on one case and raises Wrong unless it behaves. Learners can read
    it, so it judges by properties and by one-process autograd, never against a stored solution.
    """

    name: str  # of the learner's function; stored notebooks depend on it, so it never changes
    points: int
    check: Callable[..., None]
    hints: Sequence[str]
    cases: Sequence[Case] = ()  # smallest first
    draw: Callable[[Random], Case] | None = None  # one more case, for the instructor's hidden seed
    given: Callable[[Random], Case] | None = None  # a numeric question's only case, from the class's seed
    may_use: Sequence[str] = ()  # toolkit functions that the answer may call, such as "simulate"
    reward: Callable[..., None] | None = None  # given the attempt, shows a correct answer at work
    later_cases: int = 0  # the last so many `cases`, which an earlier release's notebook is spared

    def given_case(self, seed: int) -> Case:
        if self.given is None:
            raise ValueError(f"{self.name} has no given numbers; its function takes them as arguments.")
        return self.given(Random(f"{seed} {self.name}"))


def is_stub(answer: object) -> bool:
    """Seen without starting a process, so that an untouched lab answers at once."""
    if isinstance(answer, type):
        methods = [each for each in vars(answer).values() if isinstance(each, FunctionType)]
        return any(map(is_stub, methods))
    code = getattr(answer, "__code__", None)
    if code is None or code.co_names != ("NotImplementedError",):
        return False
    # The name stays in the code even where a `return` above makes the `raise` unreachable.
    steps = [step.opname for step in dis.get_instructions(code)]
    return not any(word in step for step in steps for word in ("RETURN", "YIELD", "JUMP"))


class Wrong(AssertionError):
    """The answer misbehaves. Say what was expected, what came, and the likely mistake.

    `picture` makes a figure of the fault; it is called only where someone can see it.
    """

    def __init__(self, message: str, picture: Callable[[], object] | None = None) -> None:
        super().__init__(message)
        self.picture = picture

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [str(self)]


class Unanswered(Wrong):
    """The answer is still the stub."""


class TooSlow(Wrong):
    """The answer ran out of time, which a busy machine can cause too."""


class OnlyOnGloo(Wrong):
    """The answer's messages got through on gloo, and would not on the strict link."""


class Interrupted(KeyboardInterrupt):
    """The learner stopped a check."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [str(self)]
