"""Run an answer on one case and show what it did, with no verdict.

The exercise's own check sets the scene, for it knows what to call the answer with. Its opinion is dropped.
"""

import textwrap
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from inspect import Signature, signature
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...runtime.processes.pool import Pool
from ...schedules.actions import ScheduleError
from ...schedules.schedule import Schedule
from ...schedules.validation import validate
from ..checking import expect
from ..checking.attempt import Attempt
from ..checking.marking import cases_of, describe, unanswered
from ..exercise import Answer, Case, Exercise, Unanswered, Wrong
from . import kernel

CALLS = 4  # shown for each rank; a check may call an answer hundreds of times
ITEMS = 12  # shown of a list


def chosen_case(exercise: Exercise, seed: int, choices: Case) -> Case:
    """The exercise's smallest case, with the learner's choices in place of its own."""
    case = cases_of(exercise, seed)[0]
    if exercise.given and choices:
        raise ValueError(f'{exercise.name} has one case only, lab.given("{exercise.name}").')
    if unknown := choices.keys() - case.keys():
        raise ValueError(f"A case of {exercise.name} has no {min(unknown)}; it is like {describe(case)}.")
    return case | choices


def show_case(exercise: Exercise, answer: Answer, answer_bytes: bytes, case: Case, timeout: float) -> None:
    print(f"{exercise.name}, for {describe(case)}:")
    with closing(Watched(answer_bytes, exercise.may_use, timeout, parameters=_signature(answer))) as watched:
        try:
            exercise.check(watched, **case)
        except Exception as error:  # once the answer has run, this is the verdict
            if not watched.started:
                raise ValueError(f"{exercise.name} cannot be set up for {describe(case)}: {error}") from None
    if isinstance(watched.mishap, Unanswered):
        raise unanswered(exercise.name)
    if watched.mishap:
        print(f"It did not finish. {watched.mishap}")
    for value in watched.returned[:1]:
        _draw_if_schedule(value, case)


@dataclass
class Watched(Attempt):
    """An attempt that tells of each call of the answer."""

    parameters: Signature | None = None
    started: bool = False
    mishap: Wrong | None = None  # a crash, a deadlock or a time-out

    def __post_init__(self) -> None:
        super().__post_init__()
        self.returned: list[object] = []

    def call(self, *args: Any, **kwargs: Any) -> Any:
        self.returned.append(super().call(*args, **kwargs))
        return self.returned[-1]

    def _on(self, pool: Pool[None], script: Callable, deadlock: str = "") -> list[Any]:
        self.started = True
        try:
            return super()._on(pool, partial(_narrated, script, self.parameters))
        except Wrong as wrong:
            self.mishap = wrong
            raise
        finally:
            self._finish_output()


def _narrated(script: Callable, parameters: Signature | None, answer: Answer, rank: int, ranks: int) -> Any:
    """In a worker. What it prints reaches the notebook rank by rank."""
    who = f"Rank {rank}" if ranks > 1 else "It"
    calls = count()

    def narrating(*args: Any, **kwargs: Any) -> Any:
        if next(calls) >= CALLS:
            return answer(*args, **kwargs)
        given = _named(parameters, args, kwargs)
        listed = ", ".join(f"{name}={_brief(value)}" for name, value in given.items())
        print(textwrap.fill(f"{who} was given {listed or 'no arguments'}", 110, subsequent_indent="    "))
        result = answer(*args, **kwargs)
        print(textwrap.fill(f"  and returned {_brief(result)}", 110, subsequent_indent="    ", max_lines=6))
        for name, value in given.items():
            if isinstance(value, nn.Module):
                print(f"  and left in {name} {_gradient(value)}")
        return result

    with suppress(Wrong):  # a verdict
        return script(narrating, rank, ranks)


def _signature(answer: Answer) -> Signature | None:
    """With names alone, so that it can be sent to a worker."""
    try:
        parameters = signature(answer).parameters.values()
    except (ValueError, TypeError):
        return None
    return Signature([each.replace(default=each.empty, annotation=each.empty) for each in parameters])


def _named(parameters: Signature | None, args: tuple, kwargs: dict[str, object]) -> dict[str, object]:
    if parameters:
        with suppress(TypeError):
            return dict(parameters.bind_partial(*args, **kwargs).arguments)
    return {f"argument {number}": value for number, value in enumerate(args, start=1)} | kwargs


def _brief(value: object) -> str:
    match value:
        case Tensor():
            first = ", ".join(f"{each:.4g}" for each in value.flatten()[:3].tolist())
            return f"<tensor of shape {tuple(value.shape)}: {first}{', ...' if value.numel() > 3 else ''}>"
        case list() | tuple() if type(value) in (list, tuple):
            items = ", ".join([*map(_brief, value[:ITEMS]), *(["..."] if len(value) > ITEMS else [])])
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        case Mapping():
            return "{" + ", ".join(f"{key!r}: {_brief(each)}" for key, each in value.items()) + "}"
        case _ if callable(value) or type(value).__repr__ is object.__repr__:
            return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return textwrap.shorten(repr(value), 200, placeholder=" ...")


def _gradient(module: nn.Module) -> str:
    grads = [each.grad.flatten() for each in module.parameters() if each.grad is not None]
    return f"a gradient of norm {torch.cat(grads).norm():.4g}" if grads else "no gradient"


def _draw_if_schedule(value: Any, case: Case) -> None:
    from ...view.plots.timeline import plot, plot_fault  # here, because workers load this module

    try:
        rows: Any = expect.plain(value)
        schedule = value if isinstance(value, Schedule) else Schedule(rows, "Yours")
    except (ValueError, TypeError):
        return
    if not any(schedule.rows):
        return
    try:
        validate(schedule)
    except ScheduleError as error:
        print(f"As a schedule, it cannot run to its end. {error}")
        draw = partial(plot_fault, schedule, error)
    else:
        trace = simulate(schedule, _costs(case))
        print(f"Simulated, its step takes {trace.makespan:g}, with a bubble of {trace.bubble:.1%}.")
        draw = partial(plot, trace)
    if kernel.shell():
        kernel.show(draw())


def _costs(case: Case) -> Costs:
    """A case that has `times` gives those of F, I and W."""
    if "times" not in case:
        return Costs()
    forward, input_half, weight_half = case["times"]
    return Costs(forward, input_half + weight_half, weight_half)
