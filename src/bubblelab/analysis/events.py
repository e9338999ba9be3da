"""What a trace is made of."""

from typing import NamedTuple

from ..schedules.actions import Action


class Event(NamedTuple):
    rank: int
    action: Action
    start: float
    end: float


class Transfer(NamedTuple):
    """The result of `action` on its way between two ranks. In a real run it ends when `target` takes it."""

    source: int
    target: int
    action: Action
    start: float
    end: float
    bytes: float


class MemorySample(NamedTuple):
    rank: int
    time: float
    bytes: int
