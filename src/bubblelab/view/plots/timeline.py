"""Timelines of traces, and of schedules that cannot run."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ...analysis.costs import Costs
from ...analysis.simulation import time_order
from ...analysis.trace import Event, Trace
from ...arguments import require_count
from ...schedules.actions import ScheduleError
from ...schedules.dependencies import runnable_order
from ...schedules.limits import MAX_ACTIONS
from ...schedules.schedule import Schedule
from ..description import Fault, Json, describe, drawable
from ..figure import FAINT, INK, MUTED, WIDTH, Figure, figure
from .marks import DIGIT_WIDTH, add_boxes, add_labels
from .panel import (
    BOX_HEIGHT,
    FAULT_STYLE,
    LARGEST_TEXT,
    SMALLEST_TEXT,
    add_legend,
    add_placed,
    draw_boxes,
    frame,
    outline,
    points_per_unit,
    rows_height,
    set_title,
)

# Margins, in inches.
LEFT = 0.7
RIGHT = 0.25
TITLE = 0.38
TICKS = 0.26
AXIS_LABEL = 0.2
LEGEND = 0.36
REMARK = 0.2

# To follow a micro-batch, rows are taller and boxes fill less of them, which leaves room for its arrows.
ROOMY_ROWS, ROOMY_BOX = 1.5, 0.56


def plot(
    *traces: Trace | Iterable[Trace], faults: Iterable[Fault] = (), microbatch: int | None = None
) -> Figure:
    """One timeline for each trace, top to bottom.

    `faults` are (rank, action) pairs to outline. `microbatch` is one to follow: the others fade, and arrows
    show its messages.
    """
    shown = as_traces(traces)
    if microbatch is not None:
        _require_microbatch(microbatch, shown)
    faults = set(faults)
    descriptions = []
    # Neighbours on one time axis need its label only once.
    for group, neighbours in groupby(zip(time_groups(shown), shown), key=lambda pair: pair[0]):
        description = describe([trace for _, trace in neighbours], faults=faults)
        descriptions.append(description | {"until": max(trace.makespan for trace in group)})
    return draw_timelines(descriptions, microbatch)


def draw_timelines(
    descriptions: Sequence[Json], microbatch: int | None = None, handles: Sequence[Patch] = ()
) -> Figure:
    """`handles` are further entries for the legend."""
    panels = [panel for description in descriptions for panel in description["panels"]]
    remark = max(description["remark"] for description in descriptions)
    stretch = 1 if microbatch is None else ROOMY_ROWS
    height = sum(TITLE + stretch * rows_height(panel["ranks"]) + TICKS for panel in panels)
    alt = [f"Timeline by rank of {panel['title']}: {panel['note']}." for panel in panels]
    if microbatch is not None:
        alt.append(f"Micro-batch {microbatch} is picked out, with arrows for its messages.")
    foot = LEGEND + REMARK * len(remark.splitlines())
    fig = figure(" ".join([*alt, remark]).strip(), WIDTH, height + len(descriptions) * AXIS_LABEL + foot)

    top = 0.0
    for description in descriptions:
        ax = None
        for panel in description["panels"]:
            rows = stretch * rows_height(panel["ranks"])
            ax = add_placed(fig, LEFT, top + TITLE, WIDTH - LEFT - RIGHT, rows, sharex=ax)
            top += TITLE + rows + TICKS
            frame(ax, panel["ranks"], description["until"])
            set_title(ax, f"{panel['title']}: {panel['note']}")
            if microbatch is not None:
                _follow(ax, panel, microbatch)
            elif stop := description.get("stop"):
                _stall(ax, panel, stop)
            else:
                draw_boxes(ax, panel)
        fig.axes[-1].set_xlabel(f"time ({description['axis']})", fontsize=9, color=MUTED, labelpad=2)
        top += AXIS_LABEL
    entries = {entry["text"]: entry for description in descriptions for entry in description["legend"]}
    if any(panel["faults"] for panel in panels):
        handles = [*handles, Patch(label="at fault", **FAULT_STYLE)]
    add_legend(fig, entries.values(), *handles, remark=remark)
    return fig


def _stall(ax: Axes, panel: Json, stop: float) -> None:
    """The boxes from `stop` on never run, so they fade and have no times."""
    draw_boxes(ax, panel, faded=[box for box, (_, _, start, _) in enumerate(panel["boxes"]) if start >= stop])
    times = [time for time in ax.get_xticks() if 0 <= time < 0.9 * stop]
    ax.set_xticks([*times, stop], [*(f"{time:g}" for time in times), "the faded actions never run"])
    ax.get_xticklabels()[-1].set_horizontalalignment("left")


def _follow(ax: Axes, panel: Json, microbatch: int) -> None:
    """An arrow runs between the edges of two rows, and behind any box on its way, so it crosses no number."""
    boxes = panel["boxes"]
    others = [box for box, (_, m, _, _) in enumerate(boxes) if m != microbatch]
    draw_boxes(ax, panel, others, ROOMY_BOX, edged=True)
    style = {"arrowstyle": "-|>", "color": INK, "linewidth": 1.1, "shrinkA": 0, "shrinkB": 0}
    for sender, receiver, _ in panel["messages"]:
        (from_look, _, _, sent), (to_look, number, used, _) = boxes[sender], boxes[receiver]
        if number == microbatch:
            source, target = panel["looks"][from_look]["rank"], panel["looks"][to_look]["rank"]
            edge = ROOMY_BOX / 2 if target > source else -ROOMY_BOX / 2
            tail, head = (sent, source + edge), (used, target - edge)
            ax.annotate("", head, tail, arrowprops=style, zorder=1, gid="message")


def plot_fault(schedule: Schedule, error: ScheduleError) -> Figure:
    """An invalid schedule: as far as it can run, then in grey what never starts, with its faults outlined."""
    ran = Trace("simulated", schedule.name, ())
    # A mistyped cell such as 0F999999999 must not size the simulator's tables.
    if max(schedule.virtual_stages, schedule.microbatches) <= MAX_ACTIONS:
        ran = time_order(schedule, runnable_order(schedule), Costs())
    stuck, missing = _left_over(schedule, ran, error.faults)

    description = describe([drawable(ran)], ["This schedule cannot run"], faults=error.faults)
    description["panels"][0] |= {"note": "simulated as far as it goes", "ranks": max(1, schedule.stages)}
    description["until"] = max((event.end for event in [*ran.events, *stuck, *missing]), default=0)
    description["remark"] = textwrap.fill(str(error), 125, max_lines=4, placeholder=" ...")
    handles = [Patch(label="never starts", facecolor=FAINT)] if stuck else []
    if len(error.faults) > len(missing) and not description["panels"][0]["faults"]:
        handles.append(Patch(label="at fault", **FAULT_STYLE))
    if missing:
        handles.append(Patch(label="missing", linestyle=":", **FAULT_STYLE))
    fig = draw_timelines([description], handles=handles)
    fig.alt = f"Timeline by rank of a schedule that cannot run, with its faults outlined. {error}"
    (ax,) = fig.axes
    _draw_named(ax, stuck, FAINT)
    _draw_named(ax, missing, "white")
    for event in [*stuck, *missing]:
        if (event.rank, event.action) in error.faults:
            outline(ax, [event.start], event.end, event.rank, BOX_HEIGHT, ":" if event in missing else "-")
    return fig


def as_traces(given: Sequence[Trace | Iterable[Trace]]) -> list[Trace]:
    """The traces of `plot(a, b)` or of `plot([a, b])`."""
    items = list(given[0]) if len(given) == 1 and isinstance(given[0], Iterable) else list(given)
    traces = [item for item in items if isinstance(item, Trace)]
    if not items or len(traces) < len(items):
        got = next((type(item).__name__ for item in items if not isinstance(item, Trace)), "nothing")
        raise ValueError(f"Expected traces, such as bl.simulate(schedule) or a run's .trace; got {got}.")
    return [drawable(trace) for trace in traces]


def time_groups(traces: Sequence[Trace]) -> list[list[Trace]]:
    """For each trace, the traces that it shares a time axis with."""
    groups: list[list[Trace]] = []
    for trace in traces:
        group = next((group for group in groups if _comparable(group[0], trace)), [])
        group.append(trace)
        groups.append(group)
    return groups


def _require_microbatch(microbatch: int, traces: Sequence[Trace]) -> None:
    most = max(trace.schedule.microbatches for trace in traces)
    if require_count("microbatch", microbatch, least=0) >= most:
        raise ValueError(f"There is no micro-batch {microbatch}; choose from 0 to {most - 1}.")


def _comparable(a: Trace, b: Trace) -> bool:
    """Judge by one micro-batch's work on one rank, which, unlike the makespan, no schedule changes."""
    low, high = sorted(sum(t.busy) / max(1, len(t.rows) * t.schedule.microbatches) for t in (a, b))
    same_unit = (a.kind == "simulated") == (b.kind == "simulated")
    return high <= low * (10 if same_unit else 3)


def _left_over(schedule: Schedule, ran: Trace, faults: Sequence[Fault]) -> tuple[list[Event], list[Event]]:
    """Boxes, after each rank's last action, for those that never start and for faults that its row lacks."""
    stuck: list[Event] = []
    missing: list[Event] = []
    for rank, row in enumerate(schedule.rows):
        done = ran.rows[rank] if rank < len(ran.rows) else []
        absent = [action for at, action in faults if at == rank and action not in row]
        time = done[-1].end if done else 0
        for action in [*row[len(done) :], *absent]:
            boxes = missing if action in absent else stuck
            boxes.append(Event(rank, action, time, time + 2))
            time += 2
    return stuck, missing


def _draw_named(ax: Axes, events: Sequence[Event], fill: str) -> None:
    """Boxes with no hue to tell their kind, so each carries its action's whole name."""
    if not events:
        return
    ranks, actions, starts, ends = zip(*events)
    add_boxes(ax, starts, ends, ranks, BOX_HEIGHT, facecolors=fill, edgecolors="white", linewidths=0.8)
    names = [str(action) for action in actions]
    across, down = points_per_unit(ax)
    room = ((ends[0] - starts[0]) * across - 3) / (DIGIT_WIDTH * max(map(len, names)))
    if (size := min(LARGEST_TEXT, room, down * BOX_HEIGHT)) >= SMALLEST_TEXT:
        add_labels(ax, names, [(event.start + event.end) / 2 for event in events], ranks, size, MUTED)
