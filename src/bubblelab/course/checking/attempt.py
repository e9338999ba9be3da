"""Run a learner's answer in other processes, where a loop, a deadlock or a crash can be ended."""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ...runtime.processes.failures import WorkerError
from ...runtime.processes.pool import Pool
from ...runtime.processes.windows import refuse_windows
from ...runtime.shipping.pickling import pickled
from ..exercise import Answer, TooSlow, Unanswered, Wrong
from .excerpt import Excerpt
from .guard import guarded, limit_memory, offer_display

MAX_RANKS = 3  # what a small autograder has memory for
START_SECONDS = 120  # for workers to start, which is no part of an answer's time


class MachineFault(RuntimeError):
    """The machine could not run a check, which says nothing about the answer."""


def start_workers(ranks: int) -> Pool[Any]:
    """Workers that have done an empty job, so that a later failure is not one of starting."""
    refuse_windows()
    try:
        pool = Pool[Any](ranks, "cpu")
        pool.run([bool] * ranks, START_SECONDS)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise MachineFault(f"This machine could not start a check's processes ({cause}).") from error
    return pool


def sendable(name: str, answer: Answer) -> bytes:
    if not callable(answer):
        raise Wrong(f"{name}: the answer must be a function or a class; got {answer!r:.60}.")
    try:
        return pickled(answer, name)
    except ValueError as error:
        raise Wrong(str(error)) from None


@dataclass
class Attempt:
    """What a check is given. The answer is only ever loaded in a worker, on the CPU and in float64."""

    answer: bytes
    may_use: Sequence[str]
    timeout: float
    for_show: ClassVar[bool] = False  # `lab.show` runs a check only to see the answer at work
    printed_lines: ClassVar[int] = 12  # kept at each end of what the answer prints
    _single: Pool[None] | None = None

    def __post_init__(self) -> None:
        self._stdout = Excerpt(sys.stdout, self.printed_lines)
        self._stderr = Excerpt(sys.stderr)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """What the answer returns for these arguments."""
        return self.run(lambda answer: answer(*args, **kwargs))

    def run(self, script: Callable[[Any], Any]) -> Any:
        """What `script(answer)` returns. Calls share one worker, so they are cheap."""
        if not (self._single and self._single.is_open):
            self._single = start_workers(1)
        return self._on(self._single, lambda answer, rank, ranks: script(answer))[0]

    def launch(self, script: Callable[[Any, int, int], Any], ranks: int, deadlock: str = "") -> list[Any]:
        """What `script(answer, rank, ranks)` returns on each rank. `deadlock` is its likely cause."""
        if not 1 <= ranks <= MAX_RANKS:
            raise ValueError(f"A check runs on 1 to {MAX_RANKS} ranks; got {ranks}.")
        with closing(start_workers(ranks)) as pool:
            return self._on(pool, script, deadlock)

    def close(self) -> None:
        if self._single:
            self._single.close()
        self._stdout.finish()
        self._stderr.finish()

    def _on(self, pool: Pool[None], script: Callable, deadlock: str = "") -> list[Any]:
        job = partial(_job, script, self.answer, self.may_use)
        try:
            with redirect_stdout(self._stdout), redirect_stderr(self._stderr):
                return pool.run([job] * pool.ranks, self.timeout, "The check")
        except WorkerError as error:
            raise _explained(error, pool.ranks, self.timeout, deadlock) from None
        except OSError as error:
            raise MachineFault(f"This machine failed during a check ({error}).") from error


def _job(script: Callable, answer: bytes, may_use: Sequence[str], resident: None) -> Any:
    limit_memory()
    offer_display()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    os.environ.update(BUBBLELAB_DEVICE="cpu", PYTHONBREAKPOINT="0")
    return script(guarded(pickle.loads(answer), may_use), dist.get_rank(), dist.get_world_size())


def _explained(error: WorkerError, ranks: int, timeout: float, deadlock: str) -> Wrong:
    places = str(error).partition("\n")[2]
    if error.kind == "NotImplementedError":
        return Unanswered("")
    if error.kind == "timeout":
        return TooSlow(
            f"It was still running after {timeout:g} s; look for a loop that never ends.\n{places}"
        )
    if error.kind == "deadlock":
        return Wrong(f"{error}\n{deadlock}".strip())
    if error.reason.startswith("The result cannot be sent"):
        return Wrong("The result holds a generator, or something else that cannot be copied. Use a list.")
    if error.kind in ("NotAllowed", "Wrong"):
        return Wrong(f"Not accepted: {error.reason}." if error.kind == "NotAllowed" else error.reason)
    return Wrong(str(error).removeprefix("On rank 0, ") if ranks == 1 else str(error))
