"""Make an update on every rank or on none, and always be able to give the state after the last one."""

import copy
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..check.mismatch import MismatchError
from ..host.devices import device
from ..host.random_state import seed_for, seed_generators
from ..options import Options
from ..processes.failures import Failure
from .gradients import narrow_grads
from .optimizer import RankOptimizer
from .optimizer_state import OptimizerState
from .optimizer_trial import try_optimizer
from .weights import Weights

LARGE_BYTES = 256e6
UPDATE_SECONDS = 60  # the longest that one of PyTorch's own optimizers is waited for


class Update(NamedTuple):
    """What came of an update on one rank."""

    is_made: bool
    grad_norm: float | None = None  # before clipping. If it is not finite, no rank has stepped.
    failure: Failure | None = None  # of this rank's optimizer
    time: float = 0.0  # by this rank's clock


class State(NamedTuple):
    """All that one rank needs to go on from an update."""

    updates: int  # made by this pipeline
    weights: dict[str, Any]
    optimizer: OptimizerState


class Updater:
    def __init__(self, weights: Weights, optimizer: RankOptimizer, options: Options) -> None:
        self.options = options
        self.weights = weights
        self.optimizer = optimizer
        self.updates = 0
        self.backup: State | None = None  # from before the update of the call under way
        self.stepped: set[tuple] = set()  # the kinds of gradient that the optimizer has taken before
        self.is_half_stepped = False  # an update with no backup has failed
        self.is_tried = True  # the optimizer, since the caller last changed a variable that it may read
        self.stepping = threading.Lock()

    def update(self, lr: float | None, has_failed: bool) -> Update:
        """Sum the shared gradients, clip, step, and forget the gradients. All processes call this."""
        self.backup = None
        self.weights.sum_shared_grads()
        parameters = self.weights.parameters.values()
        kinds = tuple(None if each.grad is None else each.grad.layout for each in parameters)
        failure = self._objection()
        own = [self.weights.squared_norm(), has_failed or bool(failure), not self.optimizer.is_builtin]
        own += [kinds not in self.stepped, self._trained_bytes() if self.updates == 0 else 0]
        totals = torch.tensor(own, dtype=torch.float64, device=device())
        dist.all_reduce(totals)
        norm = totals[0].sqrt()
        failures, is_custom, is_new, first_bytes = totals[1:].tolist()
        # A backup takes as much memory again. PyTorch's optimizers need none for a step like an earlier one.
        # Nor does a large model get one for its first update, where a failure loses no training.
        may_fail = is_custom or (is_new and first_bytes < LARGE_BYTES)
        if failures:
            self.weights.discard()
            return Update(False, None, failure)
        last = self.weights.progress
        progress = last._replace(batches=last.batches + self.weights.batches)
        if not norm.isfinite():
            self.weights.discard()
            self.weights.progress = progress  # the same noise again might give the same NaN
            return Update(False, float(norm))

        with self.stepping:
            self.backup = self._copy_of_state() if may_fail else None
            self.updates += 1
            self.weights.progress = progress._replace(updates=last.updates + 1)
            if self.options.clip is not None:
                nn.utils.clip_grads_with_norm_(parameters, self.options.clip, norm)
            narrow_grads(parameters)
            if not self.optimizer.is_builtin:  # one that adds noise must add the same to each replica
                seed_generators(seed_for(self.weights.progress, self.weights.grid.rank))
            try:
                self.optimizer.step(lr)
            except Exception as error:
                if not may_fail:
                    self.is_half_stepped = True
                    raise
                return Update(False, float(norm), Failure.of(error))
            self.stepped.add(kinds)
            if not self.options.manual_scheduler:
                self.optimizer.step_scheduler(None)
            self.weights.end_update()
        return Update(True, float(norm), time=time.monotonic())

    def undo(self) -> None:
        """The optimizer has failed on some rank, perhaps after others had stepped."""
        if backup := self.backup:
            self.weights.load_state_dict(backup.weights)
            self.load(backup.optimizer)
            self.updates = backup.updates
            self.backup = None

    def load(self, state: OptimizerState) -> None:
        self.optimizer.load(state)
        self.stepped.clear()  # the optimizer may fail on this state
        self.weights.progress = state.progress or self.weights.progress

    def optimizer_state(self) -> OptimizerState:
        return replace(self.optimizer.state(), progress=self.weights.progress)

    @contextmanager
    def state_after(self, updates: int) -> Iterator[State]:
        """For a second thread, wherever the first one is. It gives a later update if it must."""
        if (backup := self.backup) and backup.updates == updates:
            yield backup
            return
        if not self.stepping.acquire(timeout=UPDATE_SECONDS):
            raise TimeoutError("the optimizer does not finish its step")
        try:
            if self.is_half_stepped:
                raise RuntimeError("the optimizer failed halfway through its step")
            yield self._state()
        finally:
            self.stepping.release()

    def _objection(self) -> Failure | None:
        if self.optimizer.scheduler_error:
            failure = Failure.of(self.optimizer.scheduler_error)
            return failure._replace(message=f"The scheduler has no rate for this update. {failure.message}")
        if self.options.check and not (self.is_tried or self.optimizer.is_builtin):
            try:
                try_optimizer(self.optimizer)
            except MismatchError as error:
                return Failure.of(error)
        self.is_tried = True
        return None

    def _trained_bytes(self) -> int:
        return sum(each.nbytes for each in self.weights.parameters.values() if each.grad is not None)

    def _copy_of_state(self) -> State:
        """Frozen weights, which under LoRA are nearly all, need no copy."""
        state = self._state()
        frozen = [
            state.weights.get(name)
            for name, each in self.weights.parameters.items()
            if not each.requires_grad
        ]
        return copy.deepcopy(state, {id(each): each for each in frozen})

    def _state(self) -> State:
        return State(self.updates, self.weights.state_dict(at_last_update=True), self.optimizer_state())
