"""Inside a worker: tell the parent what this rank waits for, and die when the parent does."""

import fcntl
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .failures import Line, Status, lines_of

HEARTBEAT = 0.25  # seconds


class Watchdog:
    def __init__(self, report: Callable[[Status], None]) -> None:
        self.report = report
        self.busy = False
        self.waiting: tuple[str] | None = None  # a new tuple for each wait, so that `is` tells waits apart
        self.purposes: weakref.WeakKeyDictionary[dist.Work, str] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        self._note_peer("send", "waits to send to")
        self._note_peer("recv", "waits to receive from")
        self._note_waits()
        parent = multiprocessing.parent_process()
        assert parent is not None
        if sys.platform == "linux":
            # The parent's death now raises SIGIO, which ends even a worker that never lets a thread run.
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        threading.Thread(target=self._beat, args=(parent.sentinel,), daemon=True).start()

    def _note_peer(self, method: str, purpose: str) -> None:
        post = getattr(dist.ProcessGroup, method)

        def noted(group: dist.ProcessGroup, tensors: list, peer: int, *tag: int, **options: Any) -> dist.Work:
            rank = dist.get_global_rank(group, peer) if 0 <= peer < group.size() else None
            if rank is None or rank == dist.get_rank():
                raise ValueError(
                    f"cannot {method} with rank {peer}, which is not another of {group.size()} ranks"
                )
            work = post(group, tensors, peer, *tag, **options)
            if work is not None:
                self.purposes[work] = f"{purpose} rank {rank}"
            return work

        setattr(dist.ProcessGroup, method, noted)

    def _note_waits(self) -> None:
        wait = dist.Work.wait

        def noted(work: dist.Work, *args: Any, **options: Any) -> bool:
            self.waiting = (self.purposes.get(work, "waits for the other ranks"),)
            try:
                return wait(work, *args, **options)
            finally:
                self.waiting = None

        dist.Work.wait = noted  # type: ignore[method-assign, assignment]

    def _beat(self, parent: int) -> None:
        before = None
        cpu_before = 0.0
        while not multiprocessing.connection.wait([parent], HEARTBEAT):
            waiting = self.waiting
            cpu = time.process_time()
            # A large message on its way keeps gloo's thread busy; that is no deadlock.
            still = waiting is not None and waiting is before and cpu - cpu_before < HEARTBEAT / 8
            before = waiting
            cpu_before = cpu
            if self.busy:
                self.report(Status(_main_lines(), waiting[0] if waiting else "", still))
        os.killpg(0, signal.SIGKILL)


def _main_lines() -> list[Line]:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return lines_of(reversed(list(traceback.walk_stack(frame))))
