"""Time a schedule: every action starts as soon as its rank is free and its input has arrived.

>>> trace = simulate(Schedule([["0F0", "0B0"], ["1F0", "1B0"]]))
>>> [(str(event.action), event.start, event.end) for event in trace.events]
[('0F0', 0, 1.0), ('1F0', 1.0, 2.0), ('1B0', 2.0, 4.0), ('0B0', 4.0, 6.0)]
>>> trace.bubble
0.5
"""

import warnings
from collections.abc import Iterator
from functools import cache

from ..schedules.actions import Action
from ..schedules.dependencies import MessageId, Order, needs, produces, runnable_order
from ..schedules.pairs import Pairs, overlapped_pairs
from ..schedules.schedule import Schedule
from ..schedules.validation import validated_order
from .collector import young_collections_only
from .costs import Costs, require_costs
from .events import Event, Transfer
from .timing import Route, Task, earliest_times
from .trace import Trace


def simulate(schedule: Schedule, costs: Costs | None = None) -> Trace:
    """Validate `schedule` and time it. By default a forward takes 1, a backward 2, and links are free."""
    costs = require_costs(costs)
    with young_collections_only():
        order = validated_order(schedule)
        if not costs.has_pairs:
            return time_order(schedule, order, costs)
        pairs = overlapped_pairs(schedule)
        _warn_of_impossible_pairs(schedule, costs, pairs)
        return time_order(schedule, runnable_order(schedule, pairs), costs, pairs)


def _warn_of_impossible_pairs(schedule: Schedule, costs: Costs, pairs: Pairs) -> None:
    """One length serves every pair, so on uneven stages it need only be possible for the quickest."""
    durations = costs.placed(schedule.placement, schedule.stages).durations(schedule.virtual_stages)
    longer_actions = [
        max(durations["F"][forward.stage], durations["B"][backward.stage])
        for forward, backward in pairs.items()
    ]
    least = min(longer_actions, default=0)
    if costs.overlapped and costs.overlapped < least:
        warnings.warn(
            f"overlapped={costs.overlapped:g} is less than a pair's longer action takes alone, {least:g}. "
            "It is the time of the whole pair, not the time saved, so this step is too short.",
            stacklevel=3,
        )


def time_order(schedule: Schedule, order: Order, costs: Costs, pairs: Pairs | None = None) -> Trace:
    """Time the actions of `order`, where each follows all that it waits for. Events keep that order."""
    pairs = pairs or {}
    durations = durations_of(schedule, order, costs, pairs)
    tasks = as_tasks(schedule, order, costs, pairs)
    events, transfers = [], []
    for task, start, end, arrival in earliest_times(tasks, durations):
        events.append(Event(task.rank, task.action, start, end))
        if route := task.route:
            transfers.append(Transfer(task.rank, route.target, task.action, end, arrival, route.size))
    return Trace("simulated", schedule.name, tuple(events), tuple(transfers))


def durations_of(schedule: Schedule, order: Order, costs: Costs, pairs: Pairs) -> Iterator[float]:
    """A pair's length is listed for its forward."""
    placed = costs.placed(schedule.placement, schedule.stages)
    by_kind = placed.durations(schedule.virtual_stages)
    savings = placed.savings(schedule.virtual_stages)
    scales = costs.scales(schedule.microbatches)

    def alone(action: Action) -> float:
        return by_kind[action.kind][action.stage] * scales[action.microbatch]

    def paired(forward: Action, backward: Action) -> float:
        if costs.overlapped:
            return costs.overlapped * (scales[forward.microbatch] + scales[backward.microbatch]) / 2
        saving = sum(savings[each.stage] * scales[each.microbatch] for each in (forward, backward)) / 2
        return max(alone(forward) + alone(backward) - saving, min(alone(forward), alone(backward)))

    return (paired(action, pairs[action]) if action in pairs else alone(action) for _, action in order)


def as_tasks(schedule: Schedule, order: Order, costs: Costs, pairs: Pairs) -> Iterator[Task]:
    """What each action of `order` waits for, and where it sends its result over the links of `costs`."""
    last_stage = schedule.virtual_stages - 1
    sizes = costs.cut_bytes(schedule.virtual_stages)
    paired_backwards = set(pairs.values())

    @cache
    def wiring(rank: int, stage: int, kind: str) -> tuple[MessageId | None, MessageId | None, Route | None]:
        """Micro-batch 0's input, output and route. The others go the same way, so this is worked out once."""
        first = Action(stage, kind, 0)
        output = produces(first, last_stage)
        route = None
        if output and (target := schedule.placement.get(output.stage, rank)) != rank:
            route = Route(target, sizes[min(stage, output.stage)], costs.link(rank, target, schedule.stages))
        return needs(first, last_stage), output, route

    for rank, action in order:
        needed, output, route = wiring(rank, action.stage, action.kind)
        inputs = [(needed, action.microbatch)]
        if backward := pairs.get(action):
            gradient, _, _ = wiring(rank, backward.stage, backward.kind)
            inputs.append((gradient, backward.microbatch))
        yield Task(rank, action, inputs, (output, action.microbatch), route, action in paired_backwards)
