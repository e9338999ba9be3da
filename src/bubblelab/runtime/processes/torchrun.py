"""Run jobs in a process group that somebody else started, such as torchrun."""

import atexit
import os
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from ..devices import choose, current_hardware, join_group


def world_size() -> int | None:
    """The size of the group that this process belongs to, or is meant to; None if there is none."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ) else None


def is_lead() -> bool:
    """Should this process print and write files? Under torchrun, only rank 0 does."""
    return not world_size() or (dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])) == 0


def from_lead(make: Callable[[], Any], device: str) -> Any:
    """What `make` returns on rank 0, on every rank; machines need not share a disk."""
    if not world_size():
        return make()
    _join(device)
    box = [make() if is_lead() else None]
    dist.broadcast_object_list(box)
    return box[0]


def _join(device: str) -> None:
    if not dist.is_initialized():
        hardware = choose(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    elif (hardware := current_hardware()).backend == "nccl":
        hardware = choose("cuda", 1)
    join_group(hardware, int(os.environ.get("LOCAL_RANK", 0)))


class Joined:
    """Stands in for Workers. Every process runs the same script, does its own job and learns all results."""

    def __init__(self, ranks: int, device: str) -> None:
        if ranks != world_size():
            raise ValueError(f"The schedule has {ranks} stages, but {world_size()} processes were started.")
        _join(device)
        self.ranks, self.local_ranks = ranks, [dist.get_rank()]
        self.group = dist.new_group(backend="gloo")
        self.state: dict[str, Any] | None = {}

    def run(self, jobs: Iterable[bytes], timeout: float | None) -> list[Any]:
        """Whoever started the processes also watches them, so `timeout` is not used."""
        if self.state is None:
            raise RuntimeError("This pipeline has been closed.")
        (job,) = jobs
        results: list[Any] = [None] * self.ranks
        dist.all_gather_object(results, pickle.loads(job)(self.state), group=self.group)
        return results

    def close(self) -> None:
        self.state = None
