"""Put off Ctrl-C, a notebook's stop button or a scheduler's signal until the workers are between calls."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
import torch.distributed as dist

from ..host.devices import device
from ..processes.torchrun import world_size
from ..processes.worker import NOTICES

# PyTorch's handler for SIGCHLD raises an error when a DataLoader's worker has been ended.
PUT_OFF = [each for each in signal.Signals if each in NOTICES or each.name == "SIGCHLD"]
# Slurm and Docker send the first, as torchrun does if a process fails. A lost ssh connection sends the other.
ENDINGS = [each for each in NOTICES if each.name in ("SIGTERM", "SIGHUP")]
STEP_SECONDS = 3  # after one of those, for the step under way to end. Docker kills a process after 10.
GRACE_SECONDS = 10  # and then for a script's other threads

Handler = Callable[[int, FrameType | None], object] | signal.Handlers


class Terminated(BaseException):
    """A loop that goes on to its next run after Ctrl-C must not go on after SIGTERM."""


class Interrupts:
    """The first interrupt is noted, and raised later. A second is raised at once."""

    def __init__(self) -> None:
        self._pending = False
        self._terminated_by = ""  # the signal's name,
        self._terminated_at = 0.0  # and when it came
        self._deferring = False
        self._guards: dict[object, Callable[[Terminated], None] | None] = {}  # by `on_termination` block
        self._usual_handler: Callable[[int, FrameType | None], object] = signal.default_int_handler

    def pending(self) -> bool:
        """Is an interrupt waiting? Under torchrun every rank must ask, and all get the same answer."""
        return _on_any_rank(self._pending) if dist.is_initialized() else self._pending

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """An interrupt is raised when the outermost such block ends; under torchrun, on all ranks."""
        if not _in_main_thread() or self._deferring:
            yield
            return
        with self.handlers_put_off(), self.noted():
            self._deferring = True
            try:
                yield
                agreed = self.pending()
            finally:
                self._deferring = False
            if agreed:
                self._pending = True
                self.raise_pending()

    @contextmanager
    def noted(self) -> Iterator[None]:
        """An interrupt is raised when this block ends, or a `deferred` block within it."""
        handler = signal.getsignal(signal.SIGINT)
        if not _in_main_thread() or not callable(handler) or handler == self._note:
            yield
            return
        self._usual_handler = handler
        signal.signal(signal.SIGINT, self._note)
        try:
            with self.on_termination():
                yield
        finally:
            signal.signal(signal.SIGINT, handler)
            self.raise_pending()

    @contextmanager
    def on_termination(self, save: Callable[[Terminated], None] | None = None) -> Iterator[None]:
        """Make an error of a signal that would end the process at once.

        Each pipeline that trains keeps such a block open, so they may end in any order. `save` is called
        before the error is raised, since a script that waits for its threads may never come to its end.
        """
        if _in_main_thread():
            _replace_ending(signal.SIG_DFL, self._note_termination)
        guard = object()
        self._guards[guard] = save
        try:
            yield
        finally:
            del self._guards[guard]
            if _in_main_thread() and not self._guards:
                self.let_terminate()

    def let_terminate(self) -> None:
        _replace_ending(self._note_termination, signal.SIG_DFL)

    @contextmanager
    def handlers_put_off(self, ours_too: bool = False) -> Iterator[None]:
        came = []
        handlers = {number: signal.getsignal(number) for number in PUT_OFF if _in_main_thread()}
        spared = None if ours_too else self._note_termination
        own = {number: each for number, each in handlers.items() if callable(each) and each != spared}
        for number in own:
            signal.signal(number, lambda number, frame: came.append(number))
        try:
            yield
        finally:
            for number, handler in own.items():
                signal.signal(number, handler)
            for each in came:
                signal.raise_signal(each)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.raise_pending()
        self._pending = True
        # A handler may run in the middle of a print, so it cannot use one.
        os.write(2, b"\nStopping after this step. Interrupt again to stop at once.\n")

    def _note_termination(self, number: int, frame: FrameType | None) -> None:
        """A process that lingers is soon killed. So only a call, or saving after an error, goes on."""
        signal.signal(signal.SIGCHLD, lambda number, frame: None)  # its children may have been sent it too
        self._pending = True
        if not world_size():  # torchrun's processes all stop alike, with an interrupt
            self._terminated_by = signal.Signals(number).name
            self._terminated_at = time.monotonic()
        if not self._deferring and sys.exception() is None:
            self.raise_pending()

    def raise_if_overdue(self) -> None:
        """A step may be long, or wait for ever for a child process that the same signal has ended."""
        if (
            self._terminated_by
            and _in_main_thread()
            and time.monotonic() > self._terminated_at + STEP_SECONDS
        ):
            self.raise_pending()

    def raise_pending(self) -> None:
        if self._pending:
            self._pending = False
            if self._terminated_by:
                error = Terminated(f"This process was sent {self._terminated_by}.")
                self._terminated_by = ""
                for save in filter(None, list(self._guards.values())):
                    save(error)
                threading.Thread(target=_end_with_the_main_thread, daemon=True).start()
                raise error
            self._usual_handler(signal.SIGINT, None)


interrupts = Interrupts()  # a process has one handler for them
if sys.platform != "win32":
    os.register_at_fork(after_in_child=interrupts.let_terminate)  # as multiprocessing ends its pools


def _in_main_thread() -> bool:
    """Python gives signals to no other."""
    return threading.current_thread() is threading.main_thread()


def _replace_ending(old: Handler, new: Handler) -> None:
    """A script's own handler stays, as does nohup's choice to ignore a signal."""
    for number in ENDINGS:
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def _end_with_the_main_thread() -> None:
    """Python would wait for all other threads, which SIGTERM would have ended."""
    threading.main_thread().join()
    time.sleep(GRACE_SECONDS)
    if any(thread.is_alive() and not thread.daemon for thread in threading.enumerate()):
        os.kill(os.getpid(), signal.SIGKILL)


def _on_any_rank(flag: bool) -> bool:
    count = torch.tensor(int(flag), device=device())
    dist.all_reduce(count)
    return bool(count)
