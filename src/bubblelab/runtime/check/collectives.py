"""Stop a layer or a loss that was written for DDP, and would take the pipeline's ranks for its replicas."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist

from .mismatch import known_to_differ


@contextmanager
def no_collectives() -> Iterator[None]:
    """It patches what `get_world_size` and the collectives call, since they may be imported by name."""
    if dist.get_world_size() == 1:
        yield
        return
    with patch.multiple(
        dist.ProcessGroup, size=_refuse, allreduce=_refuse, allgather=_refuse, broadcast=_refuse
    ):
        yield


def _refuse(*args: object, **options: object) -> None:
    raise known_to_differ(
        "a layer or the loss calls get_world_size or a collective, and the ranks that it finds are the "
        "pipeline's",
        "switch off its code for several processes, since the result is already the whole batch's",
    )
