"""Which action waits for which, and an order in which a schedule's actions can all happen."""

from .actions import Action
from .schedule import Schedule

# What one virtual stage hands to another: (the stage it is for, is it a gradient, micro-batch).
Parcel = tuple[int, bool, int]


def needs(action: Action, last_stage: int) -> Parcel | None:
    """The activation or gradient that `action` must have from a neighbouring virtual stage."""
    stage, kind, microbatch = action
    if kind == "F":
        return (stage, False, microbatch) if stage > 0 else None
    return (stage, True, microbatch) if kind != "W" and stage < last_stage else None


def produces(action: Action, last_stage: int) -> Parcel | None:
    """The activation or gradient that `action` hands to a neighbouring virtual stage."""
    stage, kind, microbatch = action
    if kind == "F":
        return (stage + 1, False, microbatch) if stage < last_stage else None
    return (stage - 1, True, microbatch) if kind != "W" and stage > 0 else None


def runnable_order(schedule: Schedule) -> list[tuple[int, Action]]:
    """(rank, action) pairs, each after all that it waits for. A deadlock leaves the list short."""
    last_stage = schedule.virtual_stages - 1
    position = [0] * schedule.stages
    made: set[Parcel] = set()
    waiting: dict[Parcel, int] = {}
    awake = list(range(schedule.stages))
    order = []
    while awake:
        rank = awake.pop()
        row = schedule.rows[rank]
        while position[rank] < len(row):
            action = row[position[rank]]
            if parcel := needs(action, last_stage):
                if parcel not in made:
                    waiting[parcel] = rank
                    break
                made.remove(parcel)
            order.append((rank, action))
            position[rank] += 1
            if parcel := produces(action, last_stage):
                made.add(parcel)
                if parcel in waiting:
                    awake.append(waiting.pop(parcel))
    return order
