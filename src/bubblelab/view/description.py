"""What a picture of traces shows, as JSON: plots/ draws it still, and live/static/ draws it live.

A trace is a panel, and an action is a box: (its look, its micro-batch, start, end). A box is named by its
place in its panel's list. live/static/timeline-model.js gives the whole shape. Standard library only.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ..analysis.causes import producers
from ..analysis.trace import Event, Trace
from ..schedules.actions import KIND_NAMES, KINDS, Action
from .palette import CLEAR, css, ink_on, shade

Json = dict[str, Any]
Fault = tuple[int, Action]

DISTURBED = "Disturbed: the run fell behind its pace (a busy machine?), so its bubble is not the schedule's."


def describe(
    traces: Sequence[Trace],
    titles: Sequence[str] | None = None,
    units: Sequence[float | None] | None = None,
    faults: Collection[Fault] = (),
) -> Json:
    """One panel for each trace, on one time axis. `faults` are (rank, action) pairs to outline.

    `units[i]` is the seconds that one time unit took, for a measured trace beside a simulated one.
    """
    panels = []
    for place, trace in enumerate(traces):
        title, made = heading(trace)
        panel: Json = {
            "title": titles[place] if titles else title,
            "note": f"{made}, bubble {trace.bubble:.1%}",
            "unit": (units[place] if units else None) or 1,
        }
        panels.append(panel | _contents(trace, faults))
    in_seconds = any(panel["seconds"] and panel["unit"] == 1 for panel in panels)
    return {
        "axis": "seconds" if in_seconds else "time units",
        "until": max(trace.makespan / panel["unit"] for trace, panel in zip(traces, panels)),
        "legend": legend(panels),
        "remark": DISTURBED if any(trace.disturbed for trace in traces) else "",
        "panels": panels,
    }


def heading(trace: Trace) -> tuple[str, str]:
    """What the trace is of, and how and where it was made."""
    where = f" on {trace.device}" if trace.device else ""
    return trace.label.removesuffix(f": {trace.how_made}"), trace.how_made + where


def drawable(trace: Trace) -> Trace:
    """The same trace in floats: exact costs give times that are fractions, which JSON does not have."""
    for rank, action, start, end in trace.events:
        if not -math.inf < start <= end < math.inf:
            raise ValueError(f"{action} on rank {rank} cannot be drawn: it runs from {start} to {end}.")
    events = (e._replace(start=float(e.start), end=float(e.end)) for e in trace.events)
    transfers = (
        t._replace(start=float(t.start), end=float(t.end), bytes=float(t.bytes)) for t in trace.transfers
    )
    return replace(trace, events=tuple(events), transfers=tuple(transfers))


def box_numbers(trace: Trace) -> dict[Event, int]:
    return {event: number for number, event in enumerate(_boxes(trace))}


def _boxes(trace: Trace) -> list[Event]:
    return [event for row in trace.rows for event in row]


def _contents(trace: Trace, faults: Collection[Fault]) -> Json:
    events = _boxes(trace)
    chunks = max((len(_stages(row)) for row in trace.rows), default=1)
    looks = _looks(trace, chunks)
    look_numbers = {(look["rank"], look["stage"], look["kind"]): n for n, look in enumerate(looks)}
    return {
        "seconds": trace.kind != "simulated",
        "ranks": max(1, len(trace.rows)),
        "chunks": chunks,
        "looks": looks,
        "boxes": [
            (look_numbers[rank, stage, kind], microbatch, start, end)
            for rank, (stage, kind, microbatch), start, end in events
        ],
        "halves": _halves(events),
        "messages": _messages(trace, box_numbers(trace)),
        "faults": [number for number, event in enumerate(events) if (event.rank, event.action) in faults],
    }


def _stages(row: Iterable[Event]) -> list[int]:
    return sorted({event.action.stage for event in row})


def _looks(trace: Trace, chunks: int) -> list[Json]:
    """What the boxes of one stage and kind share: their colours, and a sentence with {m} left open."""
    looks = []
    for rank, row in enumerate(trace.rows):
        stages = _stages(row)
        for stage, kind in sorted({event.action[:2] for event in row}):
            chunk = stages.index(stage)
            fill = shade(kind, chunk, chunks)
            where = f"stage {stage} on rank {rank}" + (f" (its chunk {chunk})" if chunks > 1 else "")
            says = f"{stage}{kind}{{m}} is the {KIND_NAMES[kind]} of micro-batch {{m}} through {where}"
            colours = {"fill": css(fill), "ink": ink_on(fill)}
            looks.append({"rank": rank, "stage": stage, "kind": kind, "says": says} | colours)
    return looks


def _halves(events: Sequence[Event]) -> list[tuple[int, int]]:
    """Boxes that overlap share their row: each is listed with 0 for the upper half, or 1 for the lower."""
    halves: dict[int, int] = {}
    for number, (first, second) in enumerate(pairwise(events)):
        shared = min(first.end, second.end) - max(first.start, second.start)
        clock_error = 0.05 * min(first.end - first.start, second.end - second.start)
        if first.rank == second.rank and shared > clock_error:
            halves[number + 1] = 1 - halves.setdefault(number, 0)
    return sorted(halves.items())


def _messages(trace: Trace, numbers: dict[Event, int]) -> list[tuple]:
    """Between ranks: from which box, to which, and its arrival. Unrecorded, that is when it was used."""
    arrivals = {transfer.action: transfer.end for transfer in trace.transfers}
    messages = []
    for event, made in producers(trace).items():
        if made.rank != event.rank:
            arrival = min(event.start, max(made.end, arrivals.get(made.action, event.start)))
            messages.append((numbers[made], numbers[event], arrival))
    return messages


def legend(panels: Sequence[Json]) -> list[Json]:
    kinds = {look["kind"] for panel in panels for look in panel["looks"]}
    names: dict[str, list[str]] = {}  # B and I share a colour
    for kind in sorted(kinds, key=KINDS.index):
        names.setdefault(css(shade(kind)), []).append(f"{KIND_NAMES[kind]} ({kind})")
    if any(panel["chunks"] > 1 for panel in panels):
        names[css(shade("F", 1, 2))] = ["paler: a later chunk"]
    if any(panel["halves"] for panel in panels):
        names[CLEAR] = ["stacked: overlapped"]
    return [{"text": " or ".join(words), "colour": colour} for colour, words in names.items()]
