"""Inside a worker: tell the parent what this rank waits for, and die when the parent does."""

import gc
import inspect
import multiprocessing.connection
import os
import re
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from tqdm import TMonitor

from .failures import THREAD_POOLS, Line, Status, lines_of
from .streams import Streams

HEARTBEAT = 0.25  # seconds
Purpose = tuple[str, dist.ProcessGroup, int]  # what a rank does, and with which rank of which group
# The methods of a process group that wait for all its ranks, and the one that starts a batch of transfers.
COLLECTIVE = re.compile(r"_?(all_?(gather|reduce|to)|reduce|broadcast|gather|scatter|barrier|end_coalesc)")


class Wait:
    """One call that may wait. No two are equal, so a rank that waits again and again is seen to move."""

    def __init__(self, purpose: Purpose | None) -> None:
        self.purpose = purpose
        self.lines: list[Line] = []  # where it was made; only on NCCL, where the thread does not stay there

    def __str__(self) -> str:
        if self.purpose is None:
            return "waits for the other ranks"
        words, group, peer = self.purpose
        return f"{words} rank {dist.get_global_rank(group, peer)}"


class Watchdog:
    """`report` is told the status at each heartbeat, and `on_request` called when `requests` has one."""

    def __init__(
        self, report: Callable[[Status], None], requests: Connection, on_request: Callable[[], None]
    ) -> None:
        self.report = report
        self.requests = requests
        self.on_request = on_request
        self.busy = False
        self.waits: dict[int, Wait] = {}  # by thread
        self.calls = 0
        self.streams: Streams[Wait] | None = None  # on NCCL
        self.purposes: weakref.WeakKeyDictionary[dist.Work, Purpose] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        self.note_transfers()
        parent = multiprocessing.parent_process()
        assert parent is not None
        if sys.platform == "linux":
            import fcntl  # Windows has none

            # The parent's death now raises SIGIO, which ends even a worker that never lets a thread run.
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        threading.Thread(target=self._beat, args=(parent.sentinel,), daemon=True).start()

    def note_transfers(self) -> None:
        # NCCL connects two ranks at their first message, and until then a send or a receive does not return.
        self._note(dist.ProcessGroup, "send", partial(_with_peer, "send", "waits to send to"))
        self._note(dist.ProcessGroup, "recv", partial(_with_peer, "recv", "waits to receive from"))
        self._note(dist.Work, "wait", lambda work, *_: self.purposes.get(work))

    def follow_gpu(self, device: torch.device) -> None:
        """For NCCL. There a collective may hold up the stream with no call of `wait`."""
        self.streams = Streams(device)
        for method in filter(COLLECTIVE.match, dir(dist.ProcessGroup)):
            self._note(dist.ProcessGroup, method, lambda *_: None)

    def _note(self, owner: type, method: str, purpose_of: Callable[..., Purpose | None]) -> None:
        """From now on, each call of this method is a wait. `purpose_of` is given its arguments."""
        call = getattr(owner, method)

        def noted(*args: Any, **options: Any) -> Any:
            thread = threading.get_ident()
            self.calls += 1
            self.waits[thread] = wait = Wait(purpose_of(*args))
            if self.streams:
                wait.lines = _lines(inspect.currentframe())
            try:
                with self.streams.around(wait) if self.streams else nullcontext():
                    result = call(*args, **options)
            finally:
                self.waits.pop(thread, None)
            if wait.purpose and isinstance(result, dist.Work):
                self.purposes[result] = wait.purpose
            return result

        setattr(owner, method, noted)

    def _beat(self, parent: int) -> None:
        before = None
        cpu_before = 0.0
        while parent not in (ready := multiprocessing.connection.wait([parent, self.requests], HEARTBEAT)):
            if ready:
                try:
                    self.on_request()
                except (EOFError, OSError):  # the parent has gone
                    break
            waits = self.waits.copy()
            cpu = time.process_time()
            now = (waits, self.calls, _main_position()) if self.streams else waits
            # A large message on its way keeps gloo's thread busy; that is no deadlock.
            # CUDA waits by spinning, so on NCCL the processor says nothing.
            unchanged = now == before and bool(self.streams or cpu - cpu_before < HEARTBEAT / 8)
            before = now
            cpu_before = cpu
            if self.busy:
                self.report(_status(waits, self._on_gpu() if unchanged else [], unchanged))
        os.killpg(0, signal.SIGKILL)

    def _on_gpu(self) -> list[Wait | None]:
        with suppress(RuntimeError):  # CUDA has failed, which the main thread will report
            return self.streams.doing() if self.streams else []
        return [None]


def _with_peer(verb: str, words: str, group: dist.ProcessGroup, tensors: list, peer: int, *_: int) -> Purpose:
    size = len(dist.get_process_group_ranks(group))  # the check refuses `group.size()`
    if peer == group.rank() or not 0 <= peer < size:
        raise ValueError(f"cannot {verb} with rank {peer}, which is not another of {size} ranks")
    return words, group, peer


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python 3.11 may collect garbage in the middle of reading another thread's frame.

    Freeing a tensor lets that thread run on and leave the frame, and the process then crashes.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _status(waits: dict[int, Wait], on_gpu: list[Wait | None], unchanged: bool) -> Status:
    """Where the GPU is held up; else where the main thread is, unless it leaves the waiting to another."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # this frame would make a cycle, which keeps the others' tensors alive
    waiting = [thread for thread in waits if thread in frames]
    main = threading.main_thread().ident or 0
    shown = waiting[0] if waiting and main not in waiting else main
    if None in on_gpu or not (on_gpu or waiting):
        return Status(_lines(frames[shown]), "", still=False)
    bystanders = [thread.ident for thread in threading.enumerate() if isinstance(thread, TMonitor)]
    others = frames.keys() - {shown, *waiting, *bystanders}
    still = unchanged and all(_needs_another_thread(frames[thread]) for thread in others)
    if held_up := next(iter(on_gpu), None):
        return Status(held_up.lines, str(held_up), still)
    return Status(_lines(frames[shown]), str(waits[shown]), still)


def _lines(frame: FrameType | None) -> list[Line]:
    return lines_of(reversed(list(traceback.walk_stack(frame))))


@_collector_paused()
def _main_position() -> tuple[str, int, int]:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti


def _needs_another_thread(frame: FrameType) -> bool:
    """Is this thread in a join, or at a queue, event or future, with no timeout? Any other may yet send."""
    file = frame.f_code.co_filename
    function = frame.f_code.co_name
    if file == threading.__file__ and function in ("wait", "join", "_wait_for_tstate_lock"):
        return frame.f_locals.get("timeout") in (None, -1)
    return file.startswith(THREAD_POOLS) and function == "_worker"  # a pool's thread with nothing to do
