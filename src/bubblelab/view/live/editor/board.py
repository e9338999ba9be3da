"""Describe a schedule for static/editor.js: a timeline that shows every action, even one that never runs."""

from collections.abc import Sequence

from ....analysis.costs import Costs
from ....analysis.simulation import time_order
from ....analysis.trace import Event, Trace
from ....schedules.schedule import Schedule
from ....schedules.stalls import Stall, order_that_runs
from ...description import Fault
from ..pages.base import Json
from ..pages.timeline import timeline_block

PAUSE = 0.04  # between what runs and what never does, as a share of a row's work


def running_board(trace: Trace, faults: Sequence[Fault]) -> Json:
    timeline = timeline_block("timeline", [trace], faults=faults)
    return {"timeline": timeline, "stop": None, "links": []}


def stalled_board(schedule: Schedule, costs: Costs, stalls: Sequence[Stall]) -> Json:
    """What runs, at its times; then, from the time `stop`, the rest of each row in order.

    Each of `links` is a pair of boxes, of which the first must end before the second can start.
    """
    laid_out, stop = _laid_out(schedule, costs)
    faults = [(stall.rank, stall.action) for stall in stalls]
    timeline = timeline_block("timeline", [laid_out], faults=faults, playable=False)
    # The boxes after `stop` have no times, so nothing that rests on times may be said.
    timeline["panels"][0] |= {
        "note": "simulated as far as it runs",
        "gaps": [],
        "messages": [],
        "critical": {"boxes": [], "says": ""},
    }
    actions = [action for row in schedule.rows for action in row]
    box = {action: number for number, action in enumerate(actions)}
    links = []
    for stall in stalls:
        links.append((box[stall.needs], box[stall.action]))
        if not stall.misplaced and stall.blocker != stall.needs:
            links.append((box[stall.blocker], box[stall.needs]))
    return {"timeline": timeline, "stop": stop, "links": links}


def _laid_out(schedule: Schedule, costs: Costs) -> tuple[Trace, float]:
    ran = time_order(schedule, order_that_runs(schedule), costs)
    placed = costs.placed(schedule.placement, schedule.stages)
    lengths = {action: placed.duration(action) for row in schedule.rows for action in row}
    stop = ran.makespan + (PAUSE * sum(lengths.values()) / schedule.stages or 1)
    events = list(ran.events)
    done = {event.action for event in events}
    for rank, row in enumerate(schedule.rows):
        start = stop
        for action in row:
            if action not in done:
                events.append(Event(rank, action, start, start + lengths[action]))
                start += lengths[action]
    return Trace("simulated", schedule.name, tuple(events)), stop
