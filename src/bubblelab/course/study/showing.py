"""Run an answer on one case and show what it did, with no verdict.

The exercise's own check sets the scene, for it knows what to call the answer with. Its opinion is dropped.
"""

import textwrap
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from inspect import signature
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import bubblelab as bl

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...runtime.processes.pool import Pool
from ...schedules.actions import Action
from ..checking.attempt import Attempt
from ..checking.marking import cases_of, describe, unanswered
from ..exercise import Answer, Case, Exercise, Unanswered, Wrong
from ..labs import expect, toy
from . import kernel

CALLS = 6  # shown for each rank; a check may call an answer hundreds of times
ITEMS = 12  # shown of a list


def chosen_case(exercise: Exercise, seed: int, choices: Case) -> Case:
    """The exercise's smallest case, with the learner's choices in place of its own."""
    cases = cases_of(exercise, seed)
    case = cases[0]
    if exercise.given and choices:
        raise ValueError(f'{exercise.name} has one case only, lab.given("{exercise.name}").')
    if unknown := set(choices).difference(*cases):
        raise ValueError(f"A case of {exercise.name} has no {min(unknown)}; it is like {describe(case)}.")
    return case | choices


def show_case(exercise: Exercise, answer: bytes, case: Case, timeout: float) -> None:
    print(f"{exercise.name}, for {describe(case)}:")
    with closing(Watched(answer, exercise.may_use, timeout)) as watched:
        try:
            exercise.check(watched, **case)
        except Exception as error:  # once the answer has run, this is StopCheck or the verdict
            if not watched.started:
                raise ValueError(f"{exercise.name} cannot be set up for {describe(case)}: {error}") from None
    if isinstance(watched.failure, Unanswered):
        raise unanswered(exercise.name)
    if watched.failure:
        print(f"It did not finish. {watched.failure}")
    _draw_if_schedule(watched.returned, case)


class StopCheck(Exception):
    """Ends the check, which would go on to judge the run and to try others."""


@dataclass
class Watched(Attempt):
    """An attempt that tells of each call of the answer."""

    for_show = True
    printed_lines = 50
    started: bool = False
    returned: object = None  # by a plain call
    failure: Wrong | None = None  # a crash, a deadlock or a time-out

    def call(self, *args: Any, **kwargs: Any) -> Any:
        self.returned = super().call(*args, **kwargs)
        raise StopCheck

    def launch(self, script: Callable[[Any, int, int], Any], ranks: int, deadlock: str = "") -> list[Any]:
        super().launch(script, ranks)
        raise StopCheck

    def _on(self, pool: Pool[None], script: Callable, deadlock: str = "") -> list[Any]:
        self.started = True
        try:
            return super()._on(pool, partial(_printing_calls, script))
        except Wrong as wrong:
            self.failure = wrong
            raise StopCheck from None


def _printing_calls(script: Callable, answer: Answer, rank: int, ranks: int) -> Any:
    """In a worker. What it prints reaches the notebook rank by rank."""
    printer = CallPrinter(f"Rank {rank}: " if ranks > 1 else "")
    with suppress(Wrong):  # a verdict
        return script(printer.watching(answer, "Your answer"), rank, ranks)


@dataclass
class CallPrinter:
    place: str
    calls: int = 0

    def watching(self, function: Answer, name: str) -> Answer:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            if self.calls > CALLS:
                return function(*args, **kwargs)
            given = _named(function, args, kwargs)
            listed = ", ".join(f"{argument}={_brief(value)}" for argument, value in given.items())
            _say(f"{self.place}{name} was given {listed or 'no arguments'}")
            result = function(*args, **kwargs)
            _say(f"  and returned {_brief(result)}")
            for argument, value in given.items():
                if isinstance(value, nn.Module):
                    _say(f"  and left in {argument} {_gradient(value)}")
            self._watch_methods(result)
            return result

        return watched

    def _watch_methods(self, made: object) -> None:
        """Where the answer is a class, its methods do the work."""
        if type(made).__module__ == "__main__" and hasattr(made, "__dict__"):
            for name, method in vars(type(made)).items():
                if isinstance(method, FunctionType) and not name.startswith("_"):
                    vars(made)[name] = self.watching(getattr(made, name), f"Its {name}")


def _say(text: str) -> None:
    print(textwrap.fill(text, 110, subsequent_indent="    ", max_lines=6, placeholder=" ..."))


def _named(function: Answer, args: tuple, kwargs: dict[str, object]) -> dict[str, object]:
    with suppress(TypeError, ValueError):
        return dict(signature(function).bind_partial(*args, **kwargs).arguments)
    return {f"argument {number}": value for number, value in enumerate(args, start=1)} | kwargs


def _brief(value: object) -> str:
    match value:
        case Tensor():
            first = ", ".join(f"{each:.4g}" for each in value.flatten()[:3].tolist())
            return f"<tensor of shape {tuple(value.shape)}: {first}{', ...' if value.numel() > 3 else ''}>"
        case list() | tuple() if type(value) in (list, tuple):
            items = ", ".join([*map(_brief, value[:ITEMS]), *(["..."] if len(value) > ITEMS else [])])
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        case Action():
            return str(value)
        case Mapping():
            return "{" + ", ".join(f"{key!r}: {_brief(each)}" for key, each in value.items()) + "}"
        case _ if callable(value) or type(value).__repr__ is object.__repr__ or isinstance(value, Optimizer):
            return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return textwrap.shorten(repr(value), 200, placeholder=" ...")


def _gradient(module: nn.Module) -> str:
    found = toy.gradient(module)
    return "no gradient" if found is None else f"a gradient of norm {found.norm():.4g}"


def _draw_if_schedule(value: Any, case: Case) -> None:
    try:
        trace = simulate(expect.valid_schedule(value), _costs(case))
    except Wrong as wrong:
        if not wrong.picture:  # it is no schedule at all
            return
        print(f"As a schedule, it cannot run to its end. {wrong}")
        draw = wrong.picture
    else:
        print(f"Simulated, its step takes {trace.makespan:g}, with a bubble of {trace.bubble:.1%}.")
        draw = partial(bl.plot, trace)
    if kernel.shell():
        kernel.show(draw())


def _costs(case: Case) -> Costs:
    """A case that has `times` gives those of F, I and W."""
    if "times" not in case:
        return Costs()
    forward, input_half, weight_half = case["times"]
    return Costs(forward, input_half + weight_half, weight_half)
