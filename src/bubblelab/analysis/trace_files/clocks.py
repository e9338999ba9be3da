"""Put the ranks of a recorded step on one clock, and take each action's wait for its input out of it.

Both faults show in the same way: an action seems to start before its input was made. They differ in the
messages that go the other way. A clock that makes those from rank 0 to rank 1 look early makes those
from rank 1 to rank 0 look late by as much, and waits make both look early.
"""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from ..causes import inputs_of
from ..events import Event

NOISE = 0.05  # of the median action: a gap or a contradiction below this tells nothing
RESOLUTION = 1e-6  # seconds


class Message(NamedTuple):
    delay: float  # from the end of the action that made it to the start of the one that needs it
    awaited: bool  # its receiver was idle before, so that the delay is the link's latency


def noise_in(events: list[Event]) -> float:
    return NOISE * median(event.end - event.start for event in events)


def clock_offsets(events: list[Event]) -> dict[int, float]:
    """How far each rank's clock is ahead of the first stage's. Each rank's `events` are in order."""
    noise = noise_in(events)
    inputs = inputs_of(events)
    messages: dict[tuple[int, int], list[Message]] = defaultdict(list)  # by sender and receiver
    free_at: dict[int, float] = {}
    for event in events:
        if event.start < event.end and (maker := inputs.get(event)):
            awaited = event.rank not in free_at or event.start - free_at[event.rank] > noise
            messages[maker.rank, event.rank].append(Message(event.start - maker.end, awaited))
        free_at[event.rank] = event.end
    path = [rank for _, rank in sorted({(event.action.stage, event.rank) for event in events})]
    offsets = {path[0]: 0.0}
    for near, far in zip(path, path[1:]):
        if far not in offsets:
            offsets[far] = offsets[near] + _offset(messages[near, far], messages[far, near], noise)
    return offsets


def _offset(out: list[Message], back: list[Message], noise: float) -> float:
    """How far the clock of the rank that receives `out` is ahead; 0 unless the messages rule that out."""
    if not (out and back):
        return 0.0
    there, home = min(out).delay, min(back).delay
    if min(there, home) > -RESOLUTION or there + home < -noise:
        return 0.0
    awaited_there = any(message.awaited and message.delay <= there + noise for message in out)
    awaited_home = any(message.awaited and message.delay <= home + noise for message in back)
    if awaited_there == awaited_home:  # a link is as slow one way as the other
        return (there - home) / 2
    return there if awaited_there else -home  # the latency cannot be known, so it counts as 0


def on_one_clock(events: list[Event]) -> list[Event]:
    offsets = clock_offsets(events)
    return [e._replace(start=e.start - offsets[e.rank], end=e.end - offsets[e.rank]) for e in events]


def without_waits(events: list[Event]) -> list[Event]:
    """Each action starts no sooner than its input was made. An overlapped pair waits for both inputs."""
    ready: dict[tuple[int, float, float], float] = {}
    for (rank, _, start, end), maker in inputs_of(events).items():
        if maker.end - start > RESOLUTION:
            ready[rank, start, end] = max(ready.get((rank, start, end), start), maker.end)
    trimmed = []
    for rank, action, start, end in events:
        start = ready.get((rank, start, end), start)
        trimmed.append(Event(rank, action, start, max(start, end)))
    return trimmed
