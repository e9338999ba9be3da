"""Where each rank posts its sends and receives.

NCCL matches messages by order alone, and a send holds its stream until it is matched. So all transfers get
one global order, by simulated time, and both ends post each transfer at its place in that order. Whatever
comes first in the order can then always proceed: no deadlock, and no tensor in the wrong buffer.
"""

from typing import Literal, NamedTuple

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...schedules.actions import Action
from ...schedules.dependencies import Parcel, needs, produces
from ...schedules.schedule import Schedule


class Post(NamedTuple):
    """Start to send or receive the result of `action`, or wait for its send and let go of the tensor."""

    verb: Literal["send", "receive", "release"]
    peer: int
    action: Action
    parcel: Parcel
    number: int  # of the transfer, the same at both ends


Step = Action | Post


def plan(schedule: Schedule, costs: Costs | None = None) -> list[list[Step]]:
    """For each rank, its actions with its posts among them."""
    last_stage = schedule.virtual_stages - 1
    timed: list[list[tuple[tuple[float, int, int], Step]]] = [[] for _ in schedule.rows]
    under_way: dict[Parcel | None, tuple[int, Post]] = {}
    # Events come after all that they wait for, so their position breaks ties, even at zero cost.
    for position, (rank, action, start, end) in enumerate(simulate(schedule, costs).events):
        timed[rank].append(((start, position, 0), action))
        if consumed := under_way.pop(needs(action, last_stage), None):
            sender, send = consumed
            timed[sender].append(((end, position, 2), send._replace(verb="release")))
        parcel = produces(action, last_stage)
        if parcel and (target := schedule.placement[parcel[0]]) != rank:
            send = Post("send", target, action, parcel, position)
            timed[rank].append(((end, position, 1), send))
            timed[target].append(((end, position, 1), send._replace(verb="receive", peer=rank)))
            under_way[parcel] = rank, send
    return [[step for _, step in sorted(steps, key=lambda pair: pair[0])] for steps in timed]


def forwards_only(steps: list[Step]) -> list[Step]:
    """The plan for evaluation. Leaving steps out of a global order leaves a global order."""
    return [step for step in steps if (step.action if isinstance(step, Post) else step).kind == "F"]
