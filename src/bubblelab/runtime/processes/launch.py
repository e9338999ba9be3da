"""Run one function on several processes."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch.distributed as dist

from ...arguments import require_positive, takes
from .pickling import ship
from .pool import Workers


def launch(
    fn: Callable[[int, int], Any], ranks: int = 4, timeout: float | None = 60, device: str = "auto"
) -> list[Any]:
    """Call `fn(rank, world_size)` in `ranks` new processes that form one group, and return their results.

    What they print appears here, in rank order. An error, a death, a deadlock or the end of `timeout`
    seconds stops them all and raises WorkerError.
    """
    if not takes(fn, 2):
        raise ValueError(f"launch needs a function of (rank, world_size); got {fn!r:.80}.")
    require_positive("timeout", timeout)
    job = ship(partial(_call, fn), "The function")
    with closing(Workers(ranks, device)) as workers:
        return workers.run([job] * workers.ranks, timeout)


def _call(fn: Callable[[int, int], Any], state: dict[str, Any]) -> Any:
    return fn(dist.get_rank(), dist.get_world_size())
