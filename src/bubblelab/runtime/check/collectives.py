"""Stop a layer or a loss that was written for DDP, and would take the pipeline's ranks for its replicas."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from .mismatch import known_to_differ

FOR_DDP = ("get_world_size", "all_reduce", "all_gather", "all_gather_into_tensor", "broadcast")


def no_collectives() -> AbstractContextManager:
    if dist.get_world_size() == 1:
        return nullcontext()
    refusals: dict[str, Any] = {name: partial(_refuse, name) for name in FOR_DDP}
    return patch.multiple(dist, **refusals)


def _refuse(name: str, *args: object, **options: object) -> None:
    raise known_to_differ(
        f"a layer or the loss calls torch.distributed.{name}, and the ranks that it finds are the pipeline's",
        "switch off its code for several processes, since the result is already the whole batch's",
    )
