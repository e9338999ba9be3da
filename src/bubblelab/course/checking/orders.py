"""What the labs on 1F1B and interleaving both ask of an order of forwards and backwards."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.generators import alternate
from ...schedules.schedule import Schedule
from ..exercise import Wrong
from . import expect


def counts(value: Any, length: int, what: str) -> list[int]:
    listed = isinstance(value, list | tuple) and len(value) == length
    if not listed or not all(isinstance(each, Integral) and int(each) >= 0 for each in value):
        raise Wrong(f"Expected a list of {length} {what}, whole numbers from 0 up; got {value!r:.60}.")
    return [int(each) for each in value]


def with_warmups(schedule: Schedule, warmups: Sequence[int]) -> Schedule:
    """The same forwards and backwards, alternating after these warm-ups."""
    rows = (
        alternate([a for a in row if a.kind == "F"], [a for a in row if a.kind == "B"], warmup)
        for row, warmup in zip(schedule.rows, warmups)
    )
    return Schedule(rows, "Yours")


def within(schedule: Schedule, caps: Sequence[int], advice: str) -> Trace:
    """The simulated step, if it has whole backwards and no rank holds more than its cap."""
    trace = simulate(schedule)
    for rank, row in enumerate(schedule.rows):
        held = 0
        for action in row:
            if action.kind not in "FB":
                raise expect.fault(f"Use only F and B here; got {action}.", trace, (rank, action))
            held += 1 if action.kind == "F" else -1
            if held > caps[rank]:
                problem = f"Rank {rank} may hold {caps[rank]}, but holds {held} at {action}."
                raise expect.fault(f"{problem}\n{advice}", trace, (rank, action))
    return trace


def in_time(trace: Trace, deadline: float, advice: str) -> None:
    if trace.makespan > deadline:
        raise expect.fault(
            f"Expected a step of {deadline:g}; yours takes {trace.makespan:g}.\n{advice}", trace
        )
