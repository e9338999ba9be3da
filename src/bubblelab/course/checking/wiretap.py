"""Inside a worker: see what an answer sends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

from ..exercise import Wrong

SHORTCUTS = (
    *("all_gather", "all_gather_object", "all_reduce", "broadcast", "broadcast_object_list"),
    *("gather", "scatter", "send_object_list", "recv_object_list"),
)


@contextmanager
def sends() -> Iterator[list[int]]:
    """The rank that each message goes to. Collectives and pickled objects are refused."""
    peers: list[int] = []
    post = dist.ProcessGroup.send

    def noted(
        group: dist.ProcessGroup, tensors: list[Tensor], peer: int, *rest: Any, **options: Any
    ) -> dist.Work:
        peers.append(peer)
        return post(group, tensors, peer, *rest, **options)

    with (
        patch.object(dist.ProcessGroup, "send", noted),
        patch.multiple(dist, **dict.fromkeys(SHORTCUTS, _refuse)),  # type: ignore[call-overload]
    ):
        yield peers


def _refuse(*args: object, **options: object) -> None:
    raise Wrong("It uses a collective or sends a Python object; here only tensors travel, by send and recv.")
