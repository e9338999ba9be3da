"""One rank of a pipeline. Each public method is a job that all ranks are given at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...analysis.trace import Trace
from ...models.names import Names
from ..batches.microbatches import Microbatch
from ..check.checker import Batch, Checker
from ..check.loss_state import LossState
from ..check.mismatch import MismatchError
from ..check.runs import Conditions, Model, Runner
from ..comm.channel import Channel
from ..comm.grid import Grid
from ..comm.network_threads import let_network_threads_wait
from ..comm.transfer_order import Post, Program
from ..host.devices import device
from ..host.random_state import RandomState, seed_for, seed_generators
from ..options import Options
from ..processes.failures import Failed, Failure, failure_of, first_of
from ..recording import warm_up
from ..recording.recorder import StepRecorder
from ..shipping import pickling
from ..shipping.containers import map_tensors
from ..shipping.parcels import Copy, Parcel
from ..shipping.places import Holders, Key
from ..step.executor import RankPart, pipeline_step
from ..step.loss import Loss, Outputs
from .optimizer import RankOptimizer, whole_model_of
from .optimizer_state import OptimizerState
from .optimizer_trial import try_optimizer
from .placement import Tie
from .updates import Update, Updater
from .weights import Weights

Autocast = torch.dtype | None
# Training can change what a model does, as when a router fills an expert. So the checks start afresh after
# this many calls, and whenever that number has doubled.
RECHECKS = {256 * 2**doublings for doublings in range(32)}


@dataclass(frozen=True)
class Layout:
    """What the caller has worked out from the options."""

    parts: list[range]  # the layers of each virtual stage
    names: Names
    ties: list[Tie]
    seed: int

    def first_name(self, name: str) -> str:
        """What the model calls a weight that is given by its layer's number, or by any of its tied names."""
        own = self.names.own(name)
        return self._first_of_tied.get(own, own)

    @cached_property
    def _first_of_tied(self) -> dict[str, str]:
        own = self.names.own
        return {own(name): own(tie.names[0]) for tie in self.ties for name in tie.names}


@dataclass(frozen=True)
class Outcome:
    """What came of one call on one rank."""

    failure: Failure | None = None  # of a layer, the loss or the check
    trace: Trace | None = None  # of the last batch
    loss: float = 0.0  # its replica's part, if it holds the last virtual stage
    outputs: dict[int, Any] = field(default_factory=dict)  # from predict, by micro-batch
    drew_random: bool = False
    update: Update | None = None


def _returning_failures(method: Callable[..., Outcome]) -> Callable[..., Outcome]:
    """These errors leave no process waiting, so they need not end the workers."""

    @wraps(method)
    def call(*args: Any, **options: Any) -> Outcome:
        try:
            return method(*args, **options)
        except (Failed, MismatchError) as error:
            return Outcome(Failure.of(error))

    return call


class Rank:
    def __init__(
        self, parcel: Parcel, shared: Holders, program: Program, options: Options, layout: Layout
    ) -> None:
        self.grid = Grid(options.replicas)
        self.channel = Channel(self.grid)
        seed = self.channel.broadcast(layout.seed, source=0)
        self.copy = Copy()
        layers, loss_options = self.copy.receive(parcel)
        self.recipes = Copy()  # the functions that make the optimizer and the scheduler
        self.options = options = replace(options, **loss_options)
        self.weights = Weights(layers, layout.names, layout.ties, seed, self.grid)
        let_network_threads_wait()
        stages = {
            stage: nn.Sequential(*(self.weights.model.get_submodule(str(number)) for number in part))
            for stage, part in enumerate(layout.parts)
            if part[0] in layers
        }
        # A step whose bytes or pace are measured sends every payload as it would on a GPU.
        is_eager = not (options.memory or options.pace or device().type != "cpu")
        sizes: dict[int, int] | None = {} if is_eager else None
        self.part = RankPart(stages, len(layout.parts) - 1, program, self.channel, options.recompute, sizes)
        self.checkers: dict[tuple[bool, Autocast], Checker] = {}
        self.take_changes(None, shared)
        self.backwards = self.evaluations = 0
        self.updater: Updater | None = None
        self.for_originals: dict[int, nn.Parameter] = {}  # what stands here for each, by its id in the caller
        if warm_up.is_needed():
            warm_up.warm_up({self.grid.process(post.peer) for post in program if isinstance(post, Post)})

    @_returning_failures
    def start_optimizer(self, parcel: Parcel, originals: dict[int, str], trainable: set[str]) -> Outcome:
        """`originals` names the caller's parameters. A function that uses one gets this rank's."""
        whole_model = whole_model_of(self.weights.parameters, self.weights.names, self.channel)
        self.for_originals = {number: whole_model[name] for number, name in originals.items()}
        _, (make, make_scheduler) = self.recipes.receive(parcel, self.copy.found.objects | self.for_originals)
        copies = {name: self.copy.found.objects.get(number) for number, name in originals.items()}
        foreign = {id(p): name for name, p in copies.items() if p is not None and whole_model[name].is_meta}
        optimizer = RankOptimizer(
            self.weights.parameters, whole_model, foreign, trainable, make, make_scheduler, self.channel
        )
        self.updater = Updater(self.weights, optimizer, self.options)
        optimizer.require_own(sent=set(map(id, self.recipes.found.objects.values())))
        if not self.options.manual_scheduler:
            optimizer.require_no_metric()
        if self.options.check:
            try_optimizer(optimizer)
        return Outcome()

    def origins(self, ids: list[int]) -> dict[str, int]:
        """For each trained parameter that is a copy of one of the caller's, that one's place among `ids`."""
        places = {id(self.copy.found.objects.get(number)): place for place, number in enumerate(ids)}
        parameters = self.weights.parameters.items()
        return {name: places[id(p)] for name, p in parameters if p.requires_grad and id(p) in places}

    def differing(self, checksums: Mapping[Key, int | None]) -> list[str]:
        return self.copy.differing(checksums)

    def has_drawn_from(self, generators: set[int]) -> bool:
        return not generators.isdisjoint(self.copy.generators.moved())

    def take_changes(self, parcel: Parcel | None, shared: Holders) -> None:
        """The caller has changed something on some rank, so all that was checked must be checked again."""
        if parcel:
            self.copy.receive(parcel)
        for module in (self.weights.model, self.options.loss_fn):
            if isinstance(module, nn.Module):
                module.to(device())
        if self.weights.replicas:  # under torchrun each has a caller of its own
            self.weights.replicas.start_equal(self.weights.model)
        self.copy.note_values()
        layers = set(self.weights.model)
        modules = [each for each in self.copy.found.objects.values() if isinstance(each, nn.Module)]
        self.containers = [each for each in set(modules) - layers if not layers.isdisjoint(each.modules())]
        is_checked = self.options.check and self.options.optimizer
        self.loss_state = LossState(self.options.loss_fn if is_checked else None, self.weights.model)
        self.shared = shared
        self.checkers.clear()

    def take_resets(self, layers: Parcel, recipes: Parcel) -> None:
        """These lead back to a state that has been checked."""
        self.copy.reset(layers)
        self.recipes.reset(recipes)

    def take_recipes(self, parcel: Parcel) -> None:
        """A variable has changed that the scheduler or a hook on the optimizer may read."""
        self.recipes.receive(parcel, self.copy.found.objects | self.for_originals)
        self._updater.is_tried = False
        self._updater.optimizer.is_edited |= bool(self._updater.optimizer.metrics)

    def backward(self, batches: Sequence[Batch], autocast: Autocast, scale: float = 1.0) -> Outcome:
        """Add the gradients of the batches, taken as one, to those so far."""
        if self.updater:
            self.updater.backup = None
            if self.backwards in RECHECKS:
                self.checkers.clear()
        self.backwards += 1
        with torch.enable_grad():
            return self._run_with_loss(batches, True, autocast, scale)

    def step(self, batches: Sequence[Batch], autocast: Autocast, lr: float | None) -> Outcome:
        outcome = self.backward(batches, autocast)
        update = self._updater.update(lr, has_failed=outcome.failure is not None)
        return replace(outcome, failure=outcome.failure or update.failure, update=update)

    def update(self, lr: float | None) -> Outcome:
        update = self._updater.update(lr, has_failed=False)
        return Outcome(update.failure, update=update)

    def evaluate(self, batches: Sequence[Batch], autocast: Autocast) -> Outcome:
        with torch.no_grad(), _eval_mode(self.weights.model, self.containers):
            return self._run_with_loss(batches, False, autocast, scale=1.0)

    @_returning_failures
    def predict(self, batches: Sequence[Batch], autocast: Autocast) -> Outcome:
        (batch,) = batches
        checker = self._checker(False, autocast)
        own = self.grid.own_microbatches(len(batch))
        outputs = Outputs()
        with torch.no_grad(), _eval_mode(self.weights.model, self.containers):
            watch = checker.before_predicting(batch)
            around_forward = partial(watch.around_forward, own.start)
            outcome = self._run(batch[own.start : own.stop], outputs, False, autocast, around_forward)
            checker.review(watch, bool(outcome.failure))
        return replace(outcome, outputs={own[number]: value for number, value in outputs.values.items()})

    @_returning_failures
    def predict_on_copies(self, batches: Sequence[Batch], autocast: Autocast) -> Outcome:
        """In float64 and with no noise, so that two ways of cutting can be compared."""
        (batch,) = batches
        how = Conditions(torch.float64, noiseless=True, no_grad=True)
        run = self._checker(False, autocast).runner.run(batch, [], how)
        return Outcome(outputs=dict(enumerate(_on_cpu(run.outputs))), drew_random=run.is_random)

    def discard(self) -> None:
        """After a failure: go back to the last update."""
        self.weights.discard()
        if self.updater:
            self.updater.undo()

    def step_scheduler(self, metric: float | None) -> Outcome:
        optimizer = self._updater.optimizer
        needs_metric = any(self.channel.all_gather(optimizer.needs_metric))
        if needs_metric and metric is None:
            problem = "ReduceLROnPlateau needs a metric; give step_scheduler one"
            return Outcome(Failure.of(ValueError(problem)))
        if not needs_metric and metric is not None:
            problem = (
                "Only ReduceLROnPlateau is given a value. For part of an epoch, count the scheduler's "
                "periods in steps, and call step_scheduler() after each"
            )
            return Outcome(Failure.of(ValueError(problem)))
        optimizer.step_scheduler(metric)
        return Outcome()

    def grads(self) -> dict[str, tuple[Tensor | None, torch.dtype]]:
        """Each with its parameter's type, to be rounded to when the ranks' have been summed."""
        parameters = self.weights.parameters.items()
        return {
            name: (None if each.grad is None else each.grad.cpu(), each.dtype) for name, each in parameters
        }

    def state_dict(self) -> dict[str, Any]:
        return _on_cpu(self.weights.state_dict()) if self.grid.replica == 0 else {}

    def use_weights(self, uses: Mapping[int, Callable[[dict[str, Any]], Any]]) -> Any:
        """What this rank's function, if it has one, makes of its weights."""
        use = uses.get(self.grid.rank) if self.grid.replica == 0 else None
        return use and use(self.weights.state_dict())

    def optimizer_state(self) -> OptimizerState | None:
        return _on_cpu(self._updater.optimizer_state()) if self.grid.replica == 0 else None

    def trained_shapes(self) -> dict[str, torch.Size]:
        return self._updater.optimizer.trained_shapes()

    @_returning_failures
    def load_optimizer_state(self, state: OptimizerState) -> Outcome:
        self._updater.load(state)
        return Outcome()

    def save(self, folder: Path, updates: int) -> int:
        """Write the state after that many updates. Returns the number that it has been able to write.

        Each rank has files of its own, since no process may have room for the whole model.
        """
        with self._updater.state_after(updates) as state:
            if self.grid.replica == 0:
                for name, part in (("weights", state.weights), ("optimizer", state.optimizer.to_dict())):
                    # pickle itself would refuse an object whose class a script or a cell has defined.
                    torch.save(_on_cpu(part), folder / f"{name}-{self.grid.rank}.pt", pickle_module=pickling)
            return state.updates

    @property
    def _updater(self) -> Updater:
        assert self.updater, "the caller asks only a pipeline that has an optimizer"
        return self.updater

    def _checker(self, training: bool, autocast: Autocast) -> Checker:
        if (training, autocast) not in self.checkers:
            shared = self.copy.places(self.shared)
            model = Model(self.weights.model, dict(self.part.stages), self.options.loss_fn, shared)
            runner = Runner(self.part, model, self.options, training, autocast, self.shared)
            self.checkers[training, autocast] = Checker(runner)
        return self.checkers[training, autocast]

    @_returning_failures
    def _run_with_loss(
        self, batches: Sequence[Batch], training: bool, autocast: Autocast, scale: float
    ) -> Outcome:
        checker = self._checker(training, autocast)
        watch = checker.weigh(batches)
        outcomes = []
        first = 0
        for batch in batches:
            own = self.grid.own_microbatches(len(batch))
            loss = Loss(watch.terms[first + own.start : first + own.stop], scale)
            around_forward = partial(watch.around_forward, first + own.start)
            outcome = self._run(batch[own.start : own.stop], loss, training, autocast, around_forward)
            outcomes.append(replace(outcome, loss=loss.total()))
            first += len(batch)
        failure = first_of(each.failure for each in outcomes)
        checker.review(watch, bool(failure))
        drew_random = any(each.drew_random for each in outcomes)
        return Outcome(failure, outcomes[-1].trace, sum(each.loss for each in outcomes), {}, drew_random)

    def _run(
        self,
        microbatches: Sequence[Microbatch],
        loss: Loss | Outputs,
        training: bool,
        autocast: Autocast,
        around_forward: Callable[[int, int], AbstractContextManager],
    ) -> Outcome:
        """One step. Its random numbers follow from how many came before, so a resumed run draws the same."""
        if training:
            number = self.weights.begin_batch()
        else:
            self.evaluations += 1
            number = -self.evaluations
        seed_generators(seed_for(self.weights.progress.seed, number, dist.get_rank()))
        before = RandomState.capture() if abs(number) == 1 else None
        replicas = self.weights.replicas if training else None
        buffers = self.weights.copy_buffers() if replicas else {}
        loss_state = self.loss_state.notes() if training else {}
        options = self.options
        recorder = StepRecorder(
            options.pace, options.memory, self.weights.tensors(), self.grid.rank, around_forward
        )
        if options.pace:  # so that no rank's set-up counts as waiting
            dist.barrier()

        error = pipeline_step(self.part, microbatches, loss, recorder, training, autocast)

        error = error or self.loss_state.mismatch(loss_state)
        if replicas and (moved := replicas.join_buffers(self.weights.model, buffers)) and options.check:
            error = error or MismatchError(
                f"The forwards change the buffer {moved[0]}, and each replica's has seen only its own "
                "micro-batches, where one process's would see them all. Remedy: freeze it, or use replicas=1."
            )
        return Outcome(failure_of(error), recorder.trace(), drew_random=bool(before and before.has_moved()))


@contextmanager
def _eval_mode(model: nn.Module, containers: list[nn.Module]) -> Iterator[None]:
    """Afterwards each module has its own mode again: a layer that was given in eval mode stays so.

    A loss may ask the mode of the caller's whole model, which is among the layers' `containers`.
    """
    modes = {module: module.training for module in [*model.modules(), *containers]}
    for container in containers:
        container.training = False
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _on_cpu(value: Any) -> Any:
    return map_tensors(Tensor.cpu, value)
