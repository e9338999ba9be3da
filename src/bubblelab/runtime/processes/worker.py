"""The life of one worker process: join the group, then run the parent's jobs until it is stopped."""

import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..host.devices import Hardware, device, join_group
from ..host.random_state import seed_generators
from ..host.settings import Settings, apply_settings
from ..shipping.pickling import pickled
from .failures import Failure, Status
from .output import redirect
from .starting import PRELOAD
from .watchdog import Watchdog

IDLE_SECONDS = 300  # after which a worker that was started ahead ends, and gives its memory back
# What Slurm and the like send before they end a job. A script's handler for one often saves the weights.
NOTICES = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")]


@dataclass(frozen=True)
class Setup:
    """What a worker takes from its parent. The fork server that it comes from may be much older."""

    ranks: int
    hardware: Hardware
    folder: Path
    environment: dict[str, str]
    seed: int
    directory: str
    import_path: list[str]


class Job(NamedTuple):
    function: bytes
    builds: bool  # it makes the worker's resident object; any other job is called with that object
    settings: Settings | None  # the caller's, if they have changed
    environment: dict[str, str | None]  # the caller's variables that have changed; None if one has gone


def serve(pipe: Connection, side_pipe: Connection) -> None:
    # Ctrl-C then reaches only the parent, and one signal ends this rank and its children.
    os.setpgid(0, 0)
    # A DataLoader may start workers of its own, in the usual way. They must not hide this one's death.
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(None, force=True)
    for each in (pipe, side_pipe):
        os.register_at_fork(after_in_child=each.close)
    with suppress(EOFError, ConnectionError):  # the parent has gone
        _Server(pipe, side_pipe).serve()


def outlast_notices(resident: object) -> None:
    """Slurm and systemd signal every process of a job. The caller then needs its workers, to save them."""
    for number in NOTICES:
        signal.signal(number, lambda number, frame: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


class _Server:
    def __init__(self, pipe: Connection, side_pipe: Connection) -> None:
        self.pipe = pipe
        self.side_pipe = side_pipe
        self.lock = threading.Lock()
        self.resident: object = None
        self.errors: list[BaseException] = []  # their frames hold pending sends, which other ranks wait for
        self.watchdog = Watchdog(self.tell, side_pipe, self.answer_on_side_thread)
        self.watchdog.start()

    def serve(self) -> None:
        importlib.import_module(PRELOAD)  # a forked worker has it already
        if not self.pipe.poll(IDLE_SECONDS):
            return
        rank, setup = self.pipe.recv()
        redirect(setup.folder, rank)
        # A rank stays alive after it finishes or fails, so that its neighbours never see a closed connection.
        while True:
            self.tell(self.answer([self.pipe.recv()], rank, setup))

    def answer(self, inbox: list[Job], rank: int, setup: Setup) -> Failure | bytes:
        """The job comes in a list, so that its bytes can be freed: they may be a whole stage's weights."""
        self.watchdog.busy = True
        try:
            if not dist.is_initialized():
                _join(rank, setup)
                if setup.hardware.backend == "nccl":
                    self.watchdog.follow_gpu(device())
            builds = inbox[0].builds
            apply_settings(inbox[0].settings or {})
            for name, value in inbox[0].environment.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})
            function = pickle.loads(inbox.pop().function)
            if builds:
                self.resident = function()
            result = None if builds else function(self.resident)
            if self.watchdog.streams:  # a rank has not finished while its GPU still waits for a message
                torch.cuda.current_stream().synchronize()
            return pickled(result, "The result")
        except BaseException as error:
            self.errors.append(error)
            return Failure.of(error)
        finally:
            self.watchdog.busy = False
            for stream in (sys.stdout, sys.stderr):
                with suppress(ValueError):
                    stream.flush()

    def answer_on_side_thread(self) -> None:
        """On the watchdog's thread, which is free even while the main one is stuck in a job."""
        function = self.side_pipe.recv_bytes()
        self.side_pipe.send(None)  # to say that it has been heard
        try:
            with self.watchdog.streams.bypassed() if self.watchdog.streams else nullcontext():
                answer: Any = pickle.loads(function)(self.resident)
        except Exception as error:
            answer = Failure.of(error)
        self.side_pipe.send(answer)

    def tell(self, news: Status | Failure | bytes) -> None:
        with self.lock, suppress(OSError):
            self.pipe.send(news)


def _join(rank: int, setup: Setup) -> None:
    os.environ.clear()
    os.environ.update(setup.environment)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.chdir(setup.directory)
    sys.path[:] = setup.import_path
    sys.path_importer_cache.clear()  # a finder may remember a folder from before a module was written there
    if not setup.hardware.gpus:
        # Otherwise a backward would start CUDA, which takes memory on a card and fails under a memory cap.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    path = os.fsencode(setup.folder / "store")  # bytes, since a folder's name need not be UTF-8
    store = dist.FileStore(path, setup.ranks)  # type: ignore[arg-type]  # a file, so no port can collide
    join_group(setup.hardware, rank, store=store, rank=rank, world_size=setup.ranks)
    seed_generators(setup.seed + rank)
