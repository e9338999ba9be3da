"""Try an exchange on more ranks than a check may start: note each rank's calls, then match them up."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

Step = tuple[str, str, int]  # "post" or "wait"; "send" or "recv"; the peer


class _Unscripted(Exception):
    """The exchange does something that a list of steps cannot describe."""


def rehearse(exchange: Callable[[int], Any], ranks: int) -> list[list[Step]] | None:
    """The steps of `exchange(rank)` for each rank. No data moves.

    None if a rank sends or receives twice, since its calls may then depend on the data, or if it
    communicates other than by dist.send, dist.recv, dist.isend and dist.irecv.
    """
    try:
        return [_steps(exchange, rank, ranks) for rank in range(ranks)]
    except (_Unscripted, ValueError):  # torch's own calls refuse a peer that the real group lacks
        return None


def stuck(rows: list[list[Step]]) -> list[str]:
    """What each rank that can never finish is waiting for."""
    done = [0] * len(rows)

    def can_move(rank: int) -> bool:
        if done[rank] == len(rows[rank]):
            return False
        step, kind, peer = rows[rank][done[rank]]
        match = ("post", "recv" if kind == "send" else "send", rank)
        return step == "post" or (0 <= peer < len(rows) and match in rows[peer][: done[peer]])

    while movers := list(filter(can_move, range(len(rows)))):
        for rank in movers:
            done[rank] += 1
    waits = [(rank, *row[done[rank]][1:]) for rank, row in enumerate(rows) if done[rank] < len(row)]
    words = {"send": "send to", "recv": "receive from"}
    return [f"rank {rank} waits to {words[kind]} rank {peer}" for rank, kind, peer in waits]


def _steps(exchange: Callable[[int], Any], rank: int, ranks: int) -> list[Step]:
    steps: list[Step] = []

    def post(kind: str, tensor: Any, peer: int | None = None, *rest: Any, **options: Any) -> Any:
        peer = options.get("dst", options.get("src", peer))
        if peer is None or any(step[1] == kind for step in steps):
            raise _Unscripted
        steps.append(("post", kind, peer))
        return SimpleNamespace(
            wait=lambda *args, **options: steps.append(("wait", kind, peer)), is_completed=_give_up
        )

    with (
        patch.multiple(dist.ProcessGroup, send=_give_up, recv=_give_up, recv_anysource=_give_up),
        patch.multiple(
            dist,
            isend=partial(post, "send"),
            irecv=partial(post, "recv"),
            send=lambda *args, **options: post("send", *args, **options).wait(),
            recv=lambda *args, **options: post("recv", *args, **options).wait(),
            get_rank=lambda *args: rank,
            get_world_size=lambda *args: ranks,
        ),
    ):
        exchange(rank)
    return steps


def _give_up(*args: Any, **options: Any) -> None:
    raise _Unscripted
