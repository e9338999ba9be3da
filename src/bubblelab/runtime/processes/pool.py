"""The parent's side of a group of worker processes: start them, give them jobs, watch them, end them."""

import logging
import math
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from ..host.devices import choose
from ..host.machine import require_ranks
from ..host.random_state import current_seed
from ..host.settings import Settings, current_settings
from ..shipping.pickling import pickled
from . import failures, spares
from .failures import Failure, Status
from .output import STREAMS, Relay
from .starting import Worker, can_listen, end, start
from .watchdog import HEARTBEAT
from .windows import refuse_windows
from .worker import Job, Setup, outlast_notices, serve

DEADLOCK_BEATS = 8  # from each unfinished rank, all saying that it is still, with no other news between
NCCL_DEADLOCK_BEATS = 120  # since connecting two ranks, or a long message on its way, looks the same there
GRACE = 0.3  # seconds for other ranks to fail too, so that the same fault gives the same report
IMPORT_SECONDS = 300  # for spawned workers to import torch, which is no part of a run's time
PROBE_SECONDS = 20  # for work that takes a twentieth of a second
HEARING_SECONDS = 5  # for a second thread to get its turn
SAVING_SECONDS = 600  # for it to write its weights to a slow disk
_probing = threading.Lock()

Resident = TypeVar("Resident")
Answer = TypeVar("Answer")
OnError = Callable[[BaseException], None]


class Pool(Generic[Resident]):
    """One process for each rank. Any failure or interrupt ends them all.

    Each worker may keep one resident object from job to job, such as a pipeline's Rank. `build` makes it, and
    each job is a function of it. `what` names the part of a job that the caller should look at, if it
    cannot be pickled. Workers are always new, and end with their pool.
    """

    def __init__(self, ranks: int, device: str, forked: bool | None = None) -> None:
        refuse_windows()
        self.ranks = require_ranks(ranks)
        self.local_ranks = range(self.ranks)  # those that this process gives jobs to
        self.has_other_callers = False
        self.hardware = hardware = choose(device, self.ranks)
        self.patience = NCCL_DEADLOCK_BEATS if hardware.backend == "nccl" else DEADLOCK_BEATS
        chosen_here = device == "auto" and "BUBBLELAB_DEVICE" not in os.environ
        in_notebook = "ipykernel" in sys.modules  # where the output must be the same on every machine
        if chosen_here and not in_notebook and torch.cuda.device_count():
            print(f"Running {ranks} ranks on {hardware}.", file=sys.stderr)
        self.forked = forks() if forked is None else forked
        self.workers: list[Worker] = []
        self.settings: Settings = {}  # as the workers were last told them
        self.environment = dict(os.environ)  # likewise
        self.give_up: Callable[[], None] = lambda: None  # called while a job runs, and may raise
        folder = new_folder()
        self.relays = [Relay(folder, rank, stream) for stream in STREAMS for rank in range(self.ranks)]
        self._end = weakref.finalize(self, _end, self.workers, self.relays, folder)
        with self._ending_on_error():
            setup = Setup(
                self.ranks, hardware, folder, self.environment, current_seed(), os.getcwd(), list(sys.path)
            )
            forked_workers = (start("forkserver", serve) for _ in range(self.ranks))
            for rank, worker in enumerate(forked_workers if self.forked else spares.take(self.ranks)):
                self.workers.append(worker)
                worker.tell((rank, setup))
        if not self.forked:
            self._round_trip([pickled(bool, "The job")] * self.ranks, False, IMPORT_SECONDS, None)

    @property
    def is_open(self) -> bool:
        return self._end.alive

    def build(self, builders: Iterable[Callable[[], Resident]], timeout: float | None, what: str) -> None:
        # Pickled one at a time, since together they may be too large for this process.
        self._round_trip((pickled(builder, what) for builder in builders), True, timeout, None)

    def run(
        self,
        jobs: Sequence[Callable[[Resident], Answer]],
        timeout: float | None,
        what: str = "The job",
        on_error: OnError | None = None,
    ) -> list[Answer]:
        """Give each rank its job, and return their answers. An error calls `on_error` first."""
        return self._round_trip([pickled(job, what) for job in jobs], False, timeout, on_error)

    def run_on_side_thread(self, job: Callable[[Resident], Answer]) -> list[Answer | Failure | None]:
        """Have each worker's second thread call `job`, even if its first is stuck. None is no answer."""
        function = pickled(job, "The job")
        pipes = [worker.side_pipe for worker in self.workers]
        for pipe in pipes:
            with suppress(OSError):
                pipe.send_bytes(function)
        heard_by = time.monotonic() + HEARING_SECONDS
        answers: list[Any] = [None] * self.ranks
        for rank, pipe in enumerate(pipes):
            with suppress(EOFError, OSError):
                if pipe.poll(max(0, heard_by - time.monotonic())) and pipe.recv() is None:
                    answers[rank] = pipe.recv() if pipe.poll(SAVING_SECONDS) else None
        return answers

    def leave_notices_to_the_caller(self, give_up: Callable[[], None]) -> None:
        self.give_up = give_up
        self.run([outlast_notices] * self.ranks, timeout=None)

    def meet(self, call: str, give_up: Callable[[], None]) -> None:
        """Wait for the other processes that give jobs. Here there are none."""

    def gather(self, own: Answer) -> list[Answer]:
        """The value of every process that gives jobs. Here there is just one."""
        return [own]

    def close(self) -> None:
        was_open = self.is_open
        self._end()
        if was_open and not self.forked:
            spares.start_ahead(self.ranks)

    def _round_trip(
        self, functions: Iterable[bytes], builds: bool, timeout: float | None, on_error: OnError | None
    ) -> list[Any]:
        if not self.is_open:
            raise RuntimeError(
                "These workers have been stopped, by an error or by leaving their `with` block."
            )
        settings, environment = current_settings(), dict(os.environ)
        changed = {name: environment.get(name) for name, _ in environment.items() ^ self.environment.items()}
        with self._ending_on_error(on_error):
            for worker, function in zip(self.workers, functions):
                worker.tell(Job(function, builds, None if settings == self.settings else settings, changed))
            self.settings, self.environment = settings, environment
            answers = self._collect(math.inf if timeout is None else timeout)
            for relay in self.relays:
                relay.finish()
            return [pickle.loads(answers.pop(rank)) for rank in range(self.ranks)]

    def _collect(self, timeout: float) -> dict[int, bytes]:
        answers: dict[int, bytes] = {}
        failed: dict[int, Failure | None] = {}  # None where the process died
        running: dict[int, Status | None] = dict.fromkeys(range(self.ranks))
        still: Counter[int] = Counter()
        deadline = time.monotonic() + timeout
        next_relay = time.monotonic() + HEARTBEAT
        pipes = [worker.pipe for worker in self.workers]
        while running and time.monotonic() < deadline:
            ready = wait([pipes[rank] for rank in running], 0.05)
            for rank in [rank for rank in running if pipes[rank] in ready]:
                news = self.workers[rank].read()
                if isinstance(news, Status) and news.still:
                    still[rank] += 1
                else:  # whatever this rank did may yet wake the others
                    still.clear()
                if isinstance(news, Status):
                    running[rank] = news
                    continue
                del running[rank]
                if isinstance(news, bytes):
                    answers[rank] = news
                else:
                    failed[rank] = news
                    deadline = min(deadline, time.monotonic() + GRACE)
            if running and not failed and all(still[rank] >= self.patience for rank in running):
                opening = "A deadlock: no rank can go on."
                raise failures.unfinished("deadlock", opening, running, self.ranks)
            if time.monotonic() > next_relay:
                next_relay = time.monotonic() + HEARTBEAT
                self.give_up()
                for relay in self.relays:
                    relay.keep_up()
        if failed:
            raise self._first_cause(failed)
        if running:
            opening = f"The run reached its timeout of {timeout:g} s; if it is only slow, raise timeout=."
            raise failures.unfinished("timeout", opening, running, self.ranks)
        return answers

    def _first_cause(self, failed: dict[int, Failure | None]) -> failures.WorkerError:
        """A death comes before the errors that it causes in its neighbours."""
        for rank, (process, *_) in enumerate(self.workers):
            if rank in failed and failed[rank] is None:
                process.join(5)
            if not process.is_alive():
                return failures.killed(rank, process.exitcode)
        errors = [(rank, failure) for rank, failure in sorted(failed.items()) if failure]
        if not errors:
            return failures.killed(min(failed), None)
        return failures.raised(*min(errors, key=lambda error: "by peer" in error[1].message))

    @contextmanager
    def _ending_on_error(self, on_error: OnError | None = None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with closing(self):
                if on_error:
                    on_error(error)
            raise


def forks() -> bool:
    """Are workers forked from a server, which is quick, or spawned, which imports torch again for each?"""
    wanted = os.environ.get("BUBBLELAB_WORKERS") or "auto"
    if wanted not in ("auto", "fork", "spawn"):
        raise ValueError(f"BUBBLELAB_WORKERS must be 'auto', 'fork' or 'spawn'; got {wanted!r}.")
    if wanted == "spawn":
        return False
    with _probing:
        has_socket = can_listen()
        if wanted == "fork" and not has_socket:
            raise ValueError("BUBBLELAB_WORKERS=fork needs a socket, and TMPDIR cannot hold one; unset it.")
        return wanted == "fork" or (has_socket and _forks_survive())


@cache
def _forks_survive() -> bool:
    """On macOS, the system's libraries may abort or hang in a process that was forked after they started."""
    try:
        with closing(Pool[None](1, "cpu", forked=True)) as pool:
            pool.relays.clear()  # what an abort prints is no concern of the caller's
            pool.run([_train_a_little], PROBE_SECONDS)
    except (failures.WorkerError, EOFError, ConnectionError) as error:  # the last two: the server has died
        logging.getLogger("bubblelab").debug("Workers will be spawned, since a forked one failed: %s", error)
        return False
    return True


def _train_a_little(resident: None) -> None:
    layer = torch.nn.Linear(64, 64)
    layer(torch.ones(64, 64)).sum().backward()
    torch.optim.AdamW(layer.parameters()).step()
    torch.distributed.barrier()


def new_folder() -> Path:
    if not os.path.isdir(tempfile.gettempdir()):  # removed since Python chose it
        tempfile.tempdir = None
    return Path(tempfile.mkdtemp(prefix="bubblelab-"))


def _end(workers: list[Worker], relays: list[Relay], folder: Path) -> None:
    end(workers)
    for relay in relays:
        relay.finish()
    shutil.rmtree(folder, ignore_errors=True)
