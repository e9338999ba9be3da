"""Where a process stands among D replicas of a pipeline of S ranks.

Process `replica * S + rank` is that rank of that replica, so the first replica's processes are 0 to S - 1.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

groups_made: WeakKeyDictionary[dist.ProcessGroup, dict] = WeakKeyDictionary()  # by the default group


def group_for(use: str, processes: Iterable[int] = (), **options: Any) -> dist.ProcessGroup:
    """Of these processes, or of all. Every process must call this, even one that is not in the group.

    Under torchrun the processes outlive a pipeline. A group has threads and sockets, so it is made once.
    """
    assert dist.group.WORLD
    made = groups_made.setdefault(dist.group.WORLD, {})
    members = tuple(processes)
    if (use, members) not in made:
        made[use, members] = dist.new_group(list(members) or None, **options)
    return made[use, members]


class Grid:
    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self.stages = dist.get_world_size() // replicas
        self.replica, self.rank = divmod(dist.get_rank(), self.stages)

    def process(self, rank: int) -> int:
        """The process that is this rank of our replica."""
        return self.replica * self.stages + rank

    def own_microbatches(self, count: int) -> range:
        """Our replica's run of a batch's micro-batches. A small batch may leave the last replicas none."""
        each, extra = divmod(count, self.replicas)
        start = self.replica * each + min(self.replica, extra)
        return range(start, start + each + (self.replica < extra))

    def group_within(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        """These ranks of our replica. Every process must call this, as it must take part in each group."""
        groups = [
            group_for("ties", [replica * self.stages + rank for rank in ranks])
            for replica in range(self.replicas)
        ]
        return groups[self.replica]

    def group_across(self) -> dist.ProcessGroup:
        """Our rank of every replica. Every process must call this too."""
        processes = range(dist.get_world_size())
        groups = [group_for("replicas", processes[rank :: self.stages]) for rank in range(self.stages)]
        return groups[self.rank]
