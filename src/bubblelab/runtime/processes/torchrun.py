"""Run jobs in a process group that somebody else started, such as torchrun."""

import itertools
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from typing import Any, Generic
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..comm.channel import all_gather
from ..comm.grid import group_for, groups_made
from ..host.devices import asked_for, device, take_device
from ..host.random_state import kept_random_state
from ..shipping.classes import own_classes
from ..shipping.pickling import pickled
from .failures import Failure
from .joining import join
from .pool import Answer, OnError, Pool, Resident

ALL_MUST_CALL = (
    "Each holds a part of the model, so all must make the same calls. "
    "To save on one, call state_dict() on all."
)
WAKING_SECONDS = 5  # torchrun kills a process 30 s after it has asked it to stop
PATIENT_WAITS = 6
MEETING_SECONDS = 120  # for all processes to come to the same point, after each has handled an error
# By the default group: where they would meet, from such an error until they have.
_unmet: WeakKeyDictionary[Any, dist.ProcessGroup] = WeakKeyDictionary()


def world_size() -> int | None:
    """The size of the group that this process belongs to, or is meant to; None if there is none."""
    if dist.is_initialized():
        return dist.get_world_size()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ):
        return int(os.environ["WORLD_SIZE"])
    return None


def is_lead() -> bool:
    """Should this process print and write files? Under torchrun, only rank 0 does."""
    if dist.is_initialized():
        return dist.get_rank() == 0
    return world_size() is None or int(os.environ["RANK"]) == 0


def from_lead(make: Callable[[], Answer], device: str) -> Answer:
    """What `make` returns on rank 0, on every rank; machines need not share a disk."""
    if not world_size():
        return make()
    group = join(device).group
    objects: list[Any] = [make() if is_lead() else None]
    dist.broadcast_object_list(objects, group=group)
    return objects[0]


def start_pool(stages: int, replicas: int, device: str) -> "Pool[Any] | TorchrunPool[Any]":
    """New workers, unless somebody else has started the processes."""
    return TorchrunPool(stages, replicas, device) if world_size() else Pool(stages * replicas, device)


class TorchrunPool(Generic[Resident]):
    """Stands in for Pool. Every process runs the same script, does its own job and learns all answers.

    Whoever started the processes also watches them, so `timeout` is not used. Jobs are pickled as for a Pool,
    so that here too they work on copies.
    """

    def __init__(self, stages: int, replicas: int, device: str) -> None:
        ranks = stages * replicas
        if ranks != world_size():
            needed = f", so {replicas} replicas need {ranks} processes" if replicas > 1 else ""
            raise ValueError(
                f"The schedule has {stages} stages{needed}, but {world_size()} processes were started."
            )
        _meet_after_an_error()
        self.hardware, self.local_rank, self.group = join(device)
        self.meetings = group_for("meetings", backend="gloo")
        self.meeting: dist.Work | None = None  # one that was given up is still under way
        self.after_errors = group_for("errors", backend="gloo", timeout=timedelta(seconds=MEETING_SECONDS))
        if is_lead() and asked_for(device) == "auto" and torch.cuda.device_count():
            print(f"Running {ranks} ranks on {self.hardware}.", file=sys.stderr)
        self.ranks = ranks
        self.local_ranks = [dist.get_rank()]
        self.has_other_callers = ranks > 1
        self.resident: Resident | None = None
        self.name = uuid.uuid4().hex  # of the worker inside this process

    @property
    def is_open(self) -> bool:
        return self.resident is not None

    def build(self, builders: Iterable[Callable[[], Resident]], timeout: float | None, what: str) -> None:
        (builder,) = builders
        with self._as_a_worker():
            self.resident = pickle.loads(pickled(builder, what))()

    def run(
        self,
        jobs: Sequence[Callable[[Resident], Answer]],
        timeout: float | None,
        what: str = "The job",
        on_error: OnError | None = None,
    ) -> list[Answer]:
        assert self.resident is not None
        (job,) = jobs
        function = pickled(job, what)
        try:
            with self._as_a_worker():
                answer = pickled(pickle.loads(function)(self.resident), "The result")
            return [pickle.loads(each) for each in self.gather(answer)]
        except BaseException as error:
            with closing(self):
                if on_error:
                    on_error(error)
            raise

    def run_on_side_thread(self, job: Callable[[Resident], Answer]) -> list[Answer | Failure | None]:
        """On this rank alone. The others may not have come here, so it waits for none."""
        try:
            return [None if self.resident is None else job(self.resident)]
        except Exception as error:
            return [Failure.of(error)]

    def leave_notices_to_the_caller(self, give_up: Callable[[], None]) -> None:
        """The worker is in the caller's process."""

    def meet(self, call: str, give_up: Callable[[], None]) -> None:
        """They may be stuck in a collective of the script's. So this wakes now and then, for `give_up`."""
        if not dist.is_initialized():
            raise RuntimeError("A pipeline needs its process group; call destroy_process_group() last.")
        _meet_after_an_error()
        meeting = self.meeting = self.meeting or dist.barrier(self.meetings, async_op=True)
        has_come = f"Process {dist.get_rank()} has come to {call}"
        for waits in itertools.count(1):
            with suppress(RuntimeError):
                meeting.wait(timedelta(seconds=WAKING_SECONDS))
            if meeting.is_completed():
                break
            give_up()
            if waits == PATIENT_WAITS:
                print(f"{has_come}, and is still waiting for the others. {ALL_MUST_CALL}", file=sys.stderr)
        self.meeting = None
        try:
            meeting.wait()
        except RuntimeError as error:
            raise RuntimeError(f"{has_come}, and another has ended. {ALL_MUST_CALL}") from error

    def gather(self, own: Answer) -> list[Answer]:
        _meet_after_an_error()
        return all_gather(own, self.group)

    def close(self) -> None:
        self.resident = None

    @contextmanager
    def _as_a_worker(self) -> Iterator[None]:
        """One of its own would touch neither the caller's generators, nor its autocast or inference mode."""
        take_device(self.hardware, self.local_rank)  # another pipeline may have taken another since
        with (
            kept_random_state(),
            torch.autocast(device().type, enabled=False),
            torch.inference_mode(False),
            own_classes(self.name),
        ):
            try:
                yield
            except BaseException:
                groups_made.clear()  # messages of this job may still be on their way
                _unmet[dist.group.WORLD] = self.after_errors
                raise


def _meet_after_an_error() -> None:
    """If the error was this process's alone, the others are still in that job, and will never come."""
    if dist.group.WORLD in _unmet:
        try:
            dist.barrier(_unmet[dist.group.WORLD])
        except RuntimeError:
            raise RuntimeError(
                "An error has ended a pipeline's call on this process, and the others are still inside that "
                "call. Let the script end, and start it again from a checkpoint."
            ) from None
        _unmet.clear()
