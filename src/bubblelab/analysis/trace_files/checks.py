"""Could these events have happened? Each fault is reported with the place where it was read."""

import math
import warnings
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from ...schedules.actions import Action, ScheduleError
from ...schedules.schedule import Schedule
from ...schedules.validation import require_backwards, validated_order
from ..causes import inputs_of
from ..events import Event, is_pair
from .clocks import RESOLUTION, noise_in, on_one_clock, without_waits

# A rank's actions may overlap a little in a real log: by this share of the median action.
OVERLAP_SHARE = 0.001


class Entry(NamedTuple):
    event: Event
    place: str  # such as "step.csv, line 7"


def whole_step(entries: list[Entry]) -> list[Event]:
    """The events of one whole step, in the simulator's order, whatever order they were read in."""
    _check_repeats(entries)
    rows = possible_rows(entries)
    _check_ranks(rows)
    if all(event.action.microbatch for event, _ in entries) or all(
        event.action.stage for event, _ in entries
    ):
        raise ValueError(
            f"{entries[0].place}: stages and micro-batches count from 0, and a 0 is missing here."
        )
    schedule = Schedule([entry.event.action for entry in row] for row in rows.values())
    try:
        order = validated_order(schedule)
        if schedule.stages == 1:  # a file that is cut off in the first warm-up has one rank's forwards too
            require_backwards(schedule)
    except ScheduleError as error:
        raise ValueError(f"{_place_of(error, rows)}: {error}") from None
    events = {entry.event.action: entry.event for entry in entries}
    return [events[action] for _, action in order]


def possible_rows(entries: list[Entry]) -> dict[int, list[Entry]]:
    """Each rank's entries by time. A rank does one thing at a time, or one overlapped pair."""
    for (_, action, start, end), place in entries:
        if not (math.isfinite(start) and math.isfinite(end)):
            raise ValueError(f"{place}: {action} runs from {start} to {end}; times are finite.")
        if end < start:
            raise ValueError(f"{place}: {action} ends at {end}, before it starts at {start}.")
    rows: dict[int, list[Entry]] = {}
    for entry in sorted(entries, key=lambda each: (each.event.rank, each.event.start, each.event.end)):
        rows.setdefault(entry.event.rank, []).append(entry)
    allowed = max(RESOLUTION, OVERLAP_SHARE * median(event.end - event.start for event, _ in entries))
    for rank, row in rows.items():
        for at in range(len(row) - 1):
            if is_pair(row[at + 1].event, row[at].event):  # their times are equal, and the forward goes first
                row[at], row[at + 1] = row[at + 1], row[at]
        for (earlier, earlier_place), (later, place) in pairwise(row):
            if earlier.end - later.start > allowed and not is_pair(earlier, later):
                raise ValueError(
                    f"{place}: {later.action} starts at {later.start} and overlaps {earlier.action} "
                    f"({earlier_place}), which rank {rank} runs until {earlier.end}."
                )
    return rows


def recorded_step(entries: list[Entry], is_table: bool) -> tuple[Event, ...]:
    """A whole step that another program timed: on one clock, from 0, with the waits out of its actions."""
    if all(event.start == event.end for event, _ in entries):
        raise ValueError(
            f"{entries[0].place}: this action and all the others take no time. "
            "Save the times with more digits; a spreadsheet saves only those that it shows."
        )
    recorded = whole_step(entries)
    events = on_one_clock(recorded)
    moved = max(abs(after.start - before.start) for before, after in zip(recorded, events))
    if moved > max(event.end for event in events) - min(event.start for event in events):
        warnings.warn(
            f"A rank's times were moved by {moved:.3g} s, which is longer than the step. That is right if "
            "its clock differs by so much, and wrong if it recorded another step.",
            stacklevel=6,
        )
    places = {event.action: place for event, place in entries}
    _check_inputs(events, places)
    opened, events = events, without_waits(events)
    if is_table:  # a profile has waits only on the CPU, where one machine is usual
        _warn_of_waits(opened, events, places)
    zero = min(event.start for event in events)
    return tuple(Event(rank, action, start - zero, end - zero) for rank, action, start, end in events)


def _warn_of_waits(opened: list[Event], events: list[Event], places: dict[Action, str]) -> None:
    waits = [(new.start - old.start, old.action) for old, new in zip(opened, events) if old.start < old.end]
    wait, action = max(waits)
    if wait > noise_in(events):
        warnings.warn(
            f"These actions include their waits, which were taken out; the longest is {action}'s "
            f"({places[action]}). That is right if all ranks share one clock. If they do not, a clock that "
            "is ahead makes its rank look slow.",
            stacklevel=7,
        )


def _check_repeats(entries: list[Entry]) -> None:
    first_place: dict[Action, str] = {}
    for event, place in entries:
        if event.action in first_place:
            raise ValueError(
                f"{place}: {event.action} is repeated ({first_place[event.action]}); "
                "give one step of one pipeline."
            )
        first_place[event.action] = place


def _check_ranks(rows: dict[int, list[Entry]]) -> None:
    for expected, (rank, row) in enumerate(rows.items()):
        if rank != expected:
            raise ValueError(
                f"{row[0].place}: this is rank {rank}, but rank {expected} has no actions. "
                "Ranks count from 0 along the pipeline."
            )


def _place_of(error: ScheduleError, rows: dict[int, list[Entry]]) -> str:
    """The place of the action to blame. A missing one has none, so its nearest relative stands in."""
    if not error.faults:
        return rows[max(rows)][0].place
    rank, action = error.faults[0]
    places = {event.action: place for event, place in rows[rank]}
    if action in places:
        return places[action]
    for kind in "FBIW":
        if (relative := action._replace(kind=kind)) in places:
            return f"{places[relative]} has {relative}, but the step is cut off or incomplete"
    return f"{rows[rank][-1].place} is rank {rank}'s last, but the step is cut off or incomplete"


def _check_inputs(events: list[Event], places: dict[Action, str]) -> None:
    """What is still early once the clocks are aligned is a wait, unless the times cannot be read so."""
    noise = noise_in(events)
    one_way = all(event.action.kind == "F" for event in events)
    for event, maker in inputs_of(events).items():
        fault = f"before the end of {maker.action} ({places[maker.action]}), whose result it needs."
        if one_way and maker.end - event.start > noise:
            raise ValueError(
                f"{places[event.action]}: {event.action} starts {maker.end - event.start:.6g} s {fault} With "
                "forwards alone, a wait cannot be told from clocks that differ; give times with neither."
            )
        # An action with no kernels takes no time, and has no place of its own on a GPU's clock.
        if maker.end - event.end > noise and event.start < event.end:
            raise ValueError(
                f"{places[event.action]}: {event.action} ends {maker.end - event.end:.6g} s {fault} "
                "No offset between the clocks explains it. Times that include waits must come from one clock."
            )
