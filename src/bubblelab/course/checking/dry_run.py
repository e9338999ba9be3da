"""Try an exchange on more ranks than a check may start: note each rank's calls, then match them up."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor


class Call(NamedTuple):
    """Half of a message, as one rank sees it. A blocking send is a "post" and then a "wait"."""

    phase: str  # "post" or "wait"
    direction: str  # "send" or "recv"
    peer: int


class _Unscripted(Exception):
    """The exchange does something that a list of calls cannot describe."""


def record_calls(exchange: Callable[[int], object], ranks: int) -> list[list[Call]] | None:
    """The calls of `exchange(rank)` for each rank. No data moves.

    None if a rank sends or receives twice, since its calls may then depend on the data, or if it
    communicates other than by dist.send, dist.recv, dist.isend and dist.irecv.
    """
    try:
        return [_calls_of(exchange, rank, ranks) for rank in range(ranks)]
    except (_Unscripted, ValueError):  # torch's own calls refuse a peer that the real group lacks
        return None


def endless_waits(rows: list[list[Call]]) -> list[str]:
    """What each rank that can never finish is waiting for."""
    done = [0] * len(rows)

    def can_move(rank: int) -> bool:
        if done[rank] == len(rows[rank]):
            return False
        phase, direction, peer = rows[rank][done[rank]]
        if phase == "post":
            return True
        match = Call("post", "recv" if direction == "send" else "send", rank)
        return 0 <= peer < len(rows) and match in rows[peer][: done[peer]]

    while movers := list(filter(can_move, range(len(rows)))):
        for rank in movers:
            done[rank] += 1
    waits = {rank: row[done[rank]] for rank, row in enumerate(rows) if done[rank] < len(row)}
    words = {"send": "send to", "recv": "receive from"}
    return [f"rank {rank} waits to {words[call.direction]} rank {call.peer}" for rank, call in waits.items()]


def _calls_of(exchange: Callable[[int], object], rank: int, ranks: int) -> list[Call]:
    calls: list[Call] = []

    def post(
        direction: str, tensor: Tensor, peer: int | None = None, *rest: object, **options: int
    ) -> SimpleNamespace:
        peer = options.get("dst", options.get("src", peer))
        if peer is None or any(call.direction == direction for call in calls):
            raise _Unscripted
        calls.append(Call("post", direction, peer))
        return SimpleNamespace(
            wait=lambda *args, **options: calls.append(Call("wait", direction, peer)), is_completed=_give_up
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
    return calls


def _give_up(*args: object, **options: object) -> None:
    raise _Unscripted
