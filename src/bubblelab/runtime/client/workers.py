"""A pipeline's processes as their caller sees them: start them, give them jobs, and end them."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ..batches.microbatches import Microbatch, checksum_of
from ..check.mismatch import MismatchError
from ..comm.transfer_order import order_transfers
from ..host.settings import current_autocast
from ..options import Layer, Options
from ..processes.failures import first_of, raised, users_lines
from ..processes.torchrun import start_pool
from ..shipping.parcels import Change, Parcel
from ..shipping.search import classes_in
from ..training.placement import modules_of, ranks_of_layers
from ..training.rank import Layout, Outcome, Rank
from .agreement import on_all_or_none, require_loads_on_holders, require_same_constants
from .changes import Originals
from .interrupts import interrupts
from .outdated import Outdated
from .outside_layers import require_own_memory, require_ties_stated
from .recipes import Recipes, changes_since, values_read_by
from .resumes import Fingerprints, fingerprints_of
from .sharing import Sharing
from .snapshots import AnyPool, Snapshots

T = TypeVar("T")
STATE_BYTES = 12  # for each trained number: itself and Adam's two moments, in float32


class Workers:
    """S times D processes, which start with the first job. Answers come in the order that grid.py gives."""

    def __init__(self, layers: list[Layer], options: Options, layout: Layout) -> None:
        self.layers = layers
        self.options = options
        self.layout = layout
        self.schedule = options.schedule
        self.first_rank = self.schedule.placement[0]
        self.last_rank = self.schedule.placement[self.schedule.virtual_stages - 1]
        self.pool: AnyPool | None = None
        self.snapshots = Snapshots()
        self.trained = modules_of(layers if options.optimizer else [])
        self.outdated = Outdated(self.trained)
        self.sharing = Sharing(self.trained)
        self.outdated_weights: Fingerprints = {}  # the caller's, as the last update found them
        self.first_values = values_read_by(options)
        self.first_trainable = {id(each) for each in modules_of(layers).parameters() if each.requires_grad}
        self.batch_classes: list[type] = []  # the user's, whose methods a layer or the loss may call
        self.updates = 0
        self.guard = ExitStack()  # against SIGTERM
        if options.optimizer:
            self.guard.enter_context(interrupts.on_termination(partial(_save, weakref.ref(self))))
        self.is_busy = False
        self.is_closed = False
        self.has_failed = False  # an error has ended them

    @property
    def is_taken(self) -> bool:
        """Has the caller been given the last update's weights?"""
        return self.snapshots.given == self.updates

    def call(self, method: Callable[..., T], **arguments: Any) -> list[T]:
        """Call a method of Rank on every process."""
        return self.run(lambda rank: partial(method, **arguments))

    def with_batches(
        self, method: Callable[..., Outcome], batches: Sequence[Sequence[Microbatch]], **arguments: Any
    ) -> list[Outcome]:
        """The same, with each rank's part of these batches, and under the caller's autocast."""
        autocast = self.options.autocast or current_autocast()
        pool = self.started()
        if pool.has_other_callers and len(set(pool.gather(tuple(map(checksum_of, batches))))) > 1:
            raise ValueError(
                "The processes were given different batches. Give each the same whole batch, of which it "
                "takes its share: use no DistributedSampler, and shuffle with a generator of a fixed seed."
            )

        def job(rank: int) -> Callable[[Rank], Outcome]:
            others = {"inputs": self.first_rank, "targets": self.last_rank}
            unsent = {side: None for side, holder in others.items() if holder != rank}
            own = [[microbatch._replace(**unsent) for microbatch in batch] for batch in batches]  # type: ignore[arg-type]
            return partial(method, batches=own, autocast=autocast, **arguments)

        outcomes = self.run(job, "The batch", calls=len(batches))
        self.originals.pass_over_forwards()
        return outcomes

    def note_classes(self, *values: object) -> None:
        for value in values:
            self.batch_classes += [each for each in classes_in(value) if each not in self.batch_classes]

    def compare_constants(self, originals: Originals) -> None:
        assert self.pool
        if self.pool.has_other_callers and self.options.check:
            require_same_constants(self.pool, originals)

    def send_recipes(self, changes: list[Change]) -> None:
        parcels = self._recipe_parcels(changes)
        self.run(lambda rank: partial(Rank.take_recipes, parcel=parcels[rank]))
        self.recipes.remember(on_gpus=bool(self.started().hardware.gpus))

    def _recipe_parcels(self, changes: list[Change]) -> list[Parcel]:
        """By rank. Under torchrun, all processes get them or none does."""
        parcels = on_all_or_none(self.started(), partial(self.recipes.parcels, changes, self.originals))
        self.compare_constants(self.recipes)
        return parcels

    def trained_shapes(self) -> dict[str, torch.Size]:
        return {name: shape for rank in self.call(Rank.trained_shapes) for name, shape in rank.items()}

    def note_update(self, now: float) -> None:
        assert self.pool
        self.updates += 1
        if self.outdated.note_update():
            self.outdated_weights = fingerprints_of(self.trained)
        self.sharing.shared.clear()
        self.snapshots.after_update(self.pool, self.updates, now)

    def note_given(self) -> None:
        self.snapshots.given = self.updates

    def require_success(self, outcomes: Sequence[Outcome], advice: str = "") -> None:
        failure = first_of(outcome.failure for outcome in outcomes)
        if failure is None:
            return
        if failure.kind == MismatchError.__name__:
            raise MismatchError(failure.message + users_lines(failure))
        if self.options.replicas > 1:
            replica, rank = divmod(failure.process, self.schedule.stages)
            advice = f"\nThat process is rank {rank} of replica {replica}.{advice}"
        raise raised(failure.process, failure, advice)

    def close(self, error: BaseException | None = None) -> None:
        """End the workers. If `error` is the cause, first save what they have trained."""
        with self.guard, interrupts.handlers_put_off(ours_too=True):
            was_closed, self.is_closed = self.is_closed, True
            if not was_closed and self.pool:
                self._end(self.pool, error)

    def _end(self, pool: AnyPool, error: BaseException | None) -> None:
        self.has_failed = error is not None
        try:
            if self.updates and error is not None:
                self.snapshots.rescue(pool, self.updates, error)
        finally:
            self.outdated.outlast_the_workers(self.snapshots)
            self.originals.release()
            self.recipes.release()
            pool.close()
        if "ipykernel" in sys.modules:  # a kernel may be ended with no chance to tidy up
            self.snapshots.unlink()

    def started(self) -> AnyPool:
        if self.is_closed:
            raise RuntimeError(
                "This pipeline's workers have ended, with its `with` block or by an error. Its state_dict() "
                "and optimizer_state() still work; load them into a new pipeline to go on."
            )
        if self.is_busy:  # the two calls would get each other's answers
            raise RuntimeError(
                "The pipeline was called in the middle of another call, as by a signal's handler. Set a flag "
                "there, and call it from your loop."
            )
        if self.pool is None:
            self._start()
        assert self.pool
        return self.pool

    def _start(self) -> None:
        options, stages = self.options, self.schedule.stages
        # Layers and functions travel in parcels, each to the ranks that run it.
        unsent: Any = dict.fromkeys(["layers", "loss_fn", "scheduler"])
        unsent.update(loss_weight=options.loss_weight and True, optimizer=options.optimizer and True)
        ranks_options = replace(options, **unsent)
        self.recipes = Recipes(options, self.layers, self.layout)
        self.originals = originals = Originals(
            [self._part(rank) for rank in range(stages)], also=self.batch_classes
        )
        if options.optimizer:
            require_own_memory(self.layers, originals.plain_tensors())
        shared = originals.shared()
        programs = order_transfers(self.schedule, options.pace)
        self.pool = pool = start_pool(stages, options.replicas, options.device)
        try:
            ranks = [process % stages for process in pool.local_ranks]
            parcels: Iterable[Parcel] = (originals.parcel(rank, []) for rank in ranks)  # one at a time
            if pool.has_other_callers:
                require_loads_on_holders(pool, originals)
                self.compare_constants(originals)
                parcels = on_all_or_none(pool, partial(list, parcels))
            builders = (
                partial(Rank, parcel, shared, programs[rank], ranks_options, self.layout)
                for rank, parcel in zip(ranks, parcels)
            )
            pool.build(builders, options.timeout, "A layer")
            originals.remember(on_gpus=bool(pool.hardware.gpus))
            if not all(isinstance(layer, nn.Module) for layer in self.layers):
                ids = [n for own in originals.sent for n, x in own.objects.items() if type(x) is nn.Parameter]
                require_ties_stated(self.call(Rank.origins, ids=ids))
            if options.optimizer:
                self._start_optimizer()
            else:
                self.recipes.remember(on_gpus=bool(pool.hardware.gpus))
        except BaseException as error:
            self.close(error)
            raise

    def _start_optimizer(self) -> None:
        """Its function sees its variables as they were when it was given; a sweep's loop has gone on."""
        pool = self.started()
        pool.leave_notices_to_the_caller(interrupts.raise_if_overdue)
        back, forth = changes_since(self.first_values)
        self.first_values = {}
        parcels = self._recipe_parcels(back)
        trainable = {name for number, name in self.recipes.names.items() if number in self.first_trainable}
        start = partial(Rank.start_optimizer, originals=self.recipes.names, trainable=trainable)
        self.require_success(self.run(lambda rank: partial(start, parcel=parcels[rank])))
        self.recipes.remember(on_gpus=bool(pool.hardware.gpus))
        if any(pool.gather(bool(forth))):
            self.send_recipes(forth)
        shapes = self.trained_shapes().values()
        self.snapshots.expect(STATE_BYTES * sum(shape.numel() for shape in shapes))

    def _part(self, rank: int) -> tuple[dict[int, Layer], dict[str, Any]]:
        rank_of = ranks_of_layers(self.layout.parts, self.schedule)
        layers = {number: layer for number, layer in enumerate(self.layers) if rank_of[number] == rank}
        loss = {"loss_fn": self.options.loss_fn, "loss_weight": self.options.loss_weight}
        return layers, loss if rank == self.last_rank else {}

    def run(
        self, job: Callable[[int], Callable[[Rank], T]], what: str = "The argument", calls: int = 1
    ) -> list[T]:
        pool = self.started()
        jobs = [job(process % self.schedule.stages) for process in pool.local_ranks]
        timeout = self.options.timeout and calls * self.options.timeout
        self.is_busy = True
        try:
            return pool.run(jobs, timeout, what, on_error=self.close)
        finally:
            self.is_busy = False


def _save(reference: weakref.ref[Workers], error: BaseException) -> None:
    if (workers := reference()) and not workers.is_taken:
        workers.close(error)
