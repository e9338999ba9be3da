"""Run an answer that sends messages, and read the cause of a deadlock from who waits for whom."""

import re
from collections.abc import Callable
from typing import Any

from ..exercise import Answer, Wrong
from .attempt import Attempt
from .wiretap import careful

WAIT = re.compile(r"^  rank (\d+) waits to (send to|receive from) rank (\d+)", re.MULTILINE)
FINISHED = re.compile(r"^  rank (\d+) has finished", re.MULTILINE)


def launch(
    attempt: Attempt, script: Callable[[Answer, int, int], Any], ranks: int, deadlock: str, line: bool = False
) -> list[Any]:
    """As `attempt.launch`, but `deadlock` is the cause only where the waits show no plainer one.

    In a `line` of stages, what goes to a later rank is an activation, and to an earlier one a gradient.
    """

    def watched(answer: Answer, rank: int, ranks: int) -> object:
        with careful():
            return script(answer, rank, ranks)

    try:
        return attempt.launch(watched, ranks)
    except Wrong as wrong:
        if not str(wrong).startswith("A deadlock"):
            raise
        raise Wrong(f"{wrong}\n{_cause(str(wrong), deadlock, line)}") from None


def _cause(report: str, otherwise: str, line: bool) -> str:
    waits = [(int(rank), call, int(peer)) for rank, call, peer in WAIT.findall(report)]
    finished = [int(rank) for rank in FINISHED.findall(report)]

    def message(source: int, destination: int) -> str:
        if not line:
            return "a message"
        return "an activation" if source < destination else "a gradient"

    for rank, call, peer in waits:
        if peer in finished and call == "receive from":
            return f"Rank {peer} finished without sending {message(peer, rank)} that rank {rank} waits for."
        if peer in finished:
            unwanted = f"Rank {peer} finished without receiving {message(rank, peer)} that rank {rank} sends"
            return f"{unwanted}: a receive is missing, or there is a send too many."
    for rank, call, peer in waits:
        if line and call == "receive from" and rank < peer and (peer, call, rank) in waits:
            return (
                f"Rank {rank} waits for a gradient from rank {peer}, which waits for an activation from it. "
                "One of the two is never sent, or is sent too late."
            )
    return otherwise
