"""The life of one worker process: join the group, then run the parent's jobs until it is stopped."""

import multiprocessing
import os
import pickle
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..devices import Hardware, join_group
from .failures import Failure
from .output import redirect
from .pickling import ship
from .watchdog import Watchdog


@dataclass(frozen=True)
class Setup:
    """What a worker takes from its parent. The fork server that it comes from may be much older."""

    ranks: int
    hardware: Hardware
    folder: Path
    environment: dict[str, str]
    dtype: torch.dtype
    seed: int


def serve(rank: int, setup: Setup, parent: Connection) -> None:
    os.setpgid(0, 0)  # Ctrl-C then reaches only the parent, and one signal ends this rank and its children
    multiprocessing.current_process().daemon = False  # a DataLoader may start workers of its own
    redirect(setup.folder, rank)
    lock = threading.Lock()

    def tell(news: Any) -> None:
        with lock, suppress(OSError):
            parent.send(news)

    watchdog = Watchdog(tell)
    watchdog.start()
    state: dict[str, Any] = {}
    # A rank stays alive after it finishes or fails, so that its neighbours never see a closed connection.
    while True:
        job = parent.recv_bytes()
        watchdog.busy = True
        try:
            if not dist.is_initialized():
                _join(rank, setup)
            run, job = pickle.loads(job), b""
            answer: Any = _packed(run(state))
        except BaseException as error:
            answer = Failure.of(error)
            state["error"] = error  # its frames hold pending sends, and dropping those upsets other ranks
        watchdog.busy = False
        for stream in (sys.stdout, sys.stderr):
            with suppress(ValueError):
                stream.flush()
        tell(answer)
        run = answer = None


def _packed(result: Any) -> bytes:
    try:
        return pickle.dumps(result)  # several times quicker, and enough for a trace
    except Exception:
        return ship(result, "The result")


def _join(rank: int, setup: Setup) -> None:
    os.environ.clear()
    os.environ.update(setup.environment)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    torch.set_default_dtype(setup.dtype)
    torch.default_generator.manual_seed(setup.seed + rank)
    if setup.hardware.gpus:
        torch.cuda.manual_seed_all(setup.seed + rank)
    store = dist.FileStore(str(setup.folder / "store"), setup.ranks)  # a file, so no port can collide
    join_group(setup.hardware, rank, store=store, rank=rank, world_size=setup.ranks)
