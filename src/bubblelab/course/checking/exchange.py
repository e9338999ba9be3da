"""Run an answer that sends messages on gloo, and then replay its calls on the strict link."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ..exercise import Answer, OnlyOnGloo, TooSlow, Unanswered, Wrong
from .attempt import Attempt
from .slips import refusing_slips
from .strict_link import Fault, replay
from .tap import Tap, read_logs, tapped

RULE = (
    "It is a deadlock there: a rank's calls form one queue, and a transfer starts only when it is first at "
    "both its ends. An isend keeps its place too, unless it is posted by batch_isend_irecv."
)
FIRST_MESSAGE = (
    "Only a first message is stuck. NCCL may connect two ranks on first use, in each group and direction, "
    "and until then even an isend or an irecv blocks. Send a small message that way beforehand."
)
COLLECTIVES = (
    "The ranks' collectives do not match. Each member of the group, by default every rank, must make the "
    "same calls in the same order, with tensors of the sizes that the others expect."
)


def launch(
    attempt: Attempt, script: Callable[[Answer, int, int], Any], ranks: int, deadlock: str, line: bool = False
) -> list[Any]:
    """What `script(answer, rank, ranks)` returns on each rank, if its messages would get through on NCCL.

    `deadlock` is the likely cause of one, where the waits show no plainer one. In a `line` of stages, what
    goes to a later rank is an activation, and to an earlier one a gradient.
    """
    return launch_tapped(attempt, lambda answer, rank, _: script(answer, rank, ranks), ranks, deadlock, line)


def launch_tapped(
    attempt: Attempt,
    script: Callable[[Answer, int, Tap], Any],
    ranks: int,
    deadlock: str,
    line: bool = False,
    misfit: str = "",
) -> list[Any]:
    """The same, for `script(answer, rank, tap)`. `misfit` is advice on a buffer that does not fit."""
    with tempfile.TemporaryDirectory(prefix="bubblelab-") as name:
        folder = Path(name)

        def on_rank(answer: Answer, rank: int, ranks: int) -> object:
            with tapped(folder) as tap, refusing_slips(tap):
                result = script(answer, rank, tap)
            (folder / f"{rank}.finished").touch()
            return result

        failure = None
        try:
            results = attempt.launch(on_rank, ranks)
        except (TooSlow, Unanswered):
            raise
        except Wrong as wrong:
            failure = wrong
        logs = read_logs(folder, ranks)
        finished = {int(path.stem) for path in folder.glob("*.finished")}

    fault = replay(logs)
    opening = failure or "It ran on gloo, but on the strict link it fails, as it can on NCCL."
    verdict = Wrong if failure else OnlyOnGloo
    if fault and fault.kind == "wrong tensor":
        problem = "A message meets the wrong buffer. Only order matches the two, and nothing is converted."
        raise verdict(f"{opening}\n{problem}\n{fault}\n{misfit}".strip())
    if failure and "SIGABRT" in str(failure):  # every send fits its receive, which leaves the collectives
        raise Wrong(f"{failure}\n{COLLECTIVES}")
    # A rank that is neither stuck nor finished has crashed, and the others wait only because of that.
    if fault and len(finished | fault.calls.keys()) == ranks:
        cause = _plain_cause(fault, finished - fault.calls.keys(), line) or deadlock
        if not failure and not replay(logs, connected=True):
            cause = FIRST_MESSAGE
        raise verdict("\n".join([str(opening), *([] if failure else [RULE]), str(fault), cause]))
    if failure:
        raise failure
    return results


def _plain_cause(fault: Fault, finished: Collection[int], line: bool) -> str:
    waits = [(rank, call.verb, peer) for rank, call in fault.calls.items() for peer in call.peers]

    def message(source: int, destination: int) -> str:
        if not line:
            return "a message"
        return "an activation" if source < destination else "a gradient"

    for rank, verb, peer in waits:
        if peer in finished and verb == "recv":
            return f"Rank {peer} finished without sending {message(peer, rank)} that rank {rank} waits for."
        if peer in finished and verb == "send":
            unwanted = f"Rank {peer} finished without receiving {message(rank, peer)} that rank {rank} sends"
            return f"{unwanted}: a receive is missing, or there is a send too many."
    for rank, verb, peer in waits:
        if line and verb == "recv" and rank < peer and (peer, verb, rank) in waits:
            return (
                f"Rank {rank} waits for a gradient from rank {peer}, which waits for an activation from it. "
                "One of the two is never sent, or is sent too late."
            )
    return ""
