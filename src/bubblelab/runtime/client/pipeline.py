"""A model cut across processes that stay alive from step to step. This is the caller's side."""

import atexit
import math
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from torch import Tensor

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...arguments import require_count
from ...models.splitting import split_model
from ...schedules.validation import require_backwards
from ..batches.cutting import Cutter
from ..batches.microbatches import Microbatch
from ..check.mismatch import CUTS, ROUTER_LOSS, MismatchError, known_to_differ
from ..host.random_state import current_seed
from ..options import Options
from ..processes import torchrun
from ..shipping.containers import JUST_THE_TENSOR
from ..shipping.pickling import StaysHere
from ..training.optimizer_state import OptimizerState
from ..training.placement import checked_layers, cut, find_ties
from ..training.rank import Layout, Outcome, Rank
from . import resumes
from .ending import THE_END, cuts_short, end_unclosed, end_well, end_with_the_script
from .fit import Batch, fit
from .following import send_changes
from .given import NO_TARGETS, inputs_and_targets, without_labels
from .grad_reads import GradReads
from .interrupts import interrupts
from .outside_layers import OutsideLayers
from .predict import Predictor
from .state import gather_grads, gather_optimizer, gather_weights
from .users_line import warn_user
from .workers import Workers

LONE_SAMPLE = (
    "\nA micro-batch here has one sample, whose dimension a squeeze() would remove, and which BatchNorm "
    "cannot train on. A DataLoader's drop_last=True avoids that."
)


@dataclass(frozen=True)
class Result:
    loss: float
    trace: Trace
    grads: dict[str, Tensor | None] = field(default_factory=dict, repr=False)  # filled by run_step
    grad_norm: float | None = None  # before clipping, from a step that clips
    drew_random: bool = field(default=False, repr=False)  # noted for a pipeline's first batch alone


class Pipeline(Options, StaysHere):
    """Train `layers` under `schedule`, one process a rank.

        with bl.Pipeline(bl.gpt(), bl.gpt_loss, bl.schedule("1f1b", 2, 4), torch.optim.AdamW) as pipeline:
            loss = pipeline.step(*bl.text_batch(8, 32)).loss
            trained = pipeline.state_dict()

    The processes start with the first batch, and end with the `with` block.
    They work on copies, so the caller's layers stay as they were; `state_dict` brings the weights back.
    What you change in the layers or the loss between two calls is sent to them.
    The result is one process's on the whole batch, or MismatchError is raised before any weight moves.
    However the block ends, `state_dict` still works after it.

    Args:
        layers: Modules that run one after another, as in nn.Sequential. In place of one, a function of no
            arguments may build it; only the rank that holds that layer calls it. Or a decoder-only
            Transformers model, PEFT's wrapper of one, or a checkpoint's folder, of which each rank reads its
            own layers. Their output is the logits, and their weights go by the model's own names.
        loss_fn: A function of (output, targets) that returns one number, a mean or a sum. Without one, a
            batch is one dict, and the loss is the Transformers model's own, on the dict's `labels`.
        schedule: Gives the number of ranks and of micro-batches, and each rank's order of actions.
        optimizer: A function of a list of parameters, such as `lambda p: torch.optim.AdamW(p, lr=1e-3)`.
            Each rank calls it with its own. Without one, there is no `step`, `update` or `fit`.
            To choose groups by name, use `p.named_parameters()`. It may return a list of optimizers.
        scheduler: A function of that optimizer, such as `lambda o: CosineAnnealingLR(o, 100)`. It steps after
            every update.
        manual_scheduler: The scheduler steps only when you call `step_scheduler`, as after each epoch.
            ReduceLROnPlateau needs this.
        clip: The greatest norm of the whole model's gradient. A larger gradient is scaled down to it.
        replicas: Copies of the whole pipeline, D, on S times D processes. Each runs M micro-batches of the
            batch. The loss and gradients are still the whole batch's; the trace is the first replica's.
        cuts: Where each virtual stage begins, and the last ends: [0, 2, 6] gives the first stage two layers
            and the second four. By default the layers are shared out evenly.
        tied: Groups of names that are one weight, such as [("0.weight", "5.weight")]. Only layers given as
            functions need this; among modules, shared weights are found.
        per_microbatch: Train on the mean of the micro-batches' own losses, as Megatron-LM and PyTorch do, and
            not on the whole batch's. BatchNorm and a router's balance loss need this.
        reduction: What `loss_fn` divides by: "sum" for nothing, "mean" for the samples, or "tokens" for the
            targets other than -100. With "auto", the check finds it.
        loss_weight: A function of a micro-batch's targets that returns what `loss_fn` divides by, in place
            of `reduction`.
        input_dims: The dimension of the inputs that holds the samples: a number, None for what all samples
            share, "items" for a list with an item a sample, or a dict or tuple of these, shaped like the
            inputs. "auto" cuts each tensor whose first dimension is as long as the first tensor's.
        target_dims: The same for the targets.
        premade: Inputs and targets are lists of M times D micro-batches, whose shapes may differ.
        check: Compare each new kind of batch with what one process would get. Layers and loss are called
            a few more times for that, on copies.
        autocast: torch.bfloat16 runs the layers and the loss under torch.autocast.
        recompute: Keep only each chunk's input, and run its forward again before its backward.
        pace: Costs in seconds. Each action is padded to its cost, and `comm` and `bandwidth` emulate a slow
            link, so that the trace times the schedule and not this machine's cores.
        memory: Measure activation bytes, for `trace.peak_bytes`.
        device: "cpu", "cuda", or "auto", which takes GPUs if there is one for each rank.
        timeout: The seconds that one call may take, beyond its paced time. None waits for ever.
    """

    def __post_init__(self) -> None:
        self.require_valid()
        self._model = model = split_model(self.layers, self.loss_fn is None, self.per_microbatch)
        layers = checked_layers(model.layers)
        parts = cut(len(layers), self.schedule.virtual_stages, self.cuts)
        ties = find_ties(layers, [*self.tied, *model.tied], parts, self.schedule)
        layout = Layout(parts, model.names, ties, current_seed())
        self._workers = Workers(layers, self._for_workers(), layout)
        microbatches = self.schedule.microbatches * self.replicas
        self._cutter = Cutter(
            microbatches, self.input_dims, self.target_dims, self.premade, self.reduction, self.compares
        )
        self._outside_layers = OutsideLayers(model.layers, layers)
        self._predictor = Predictor(self._workers)
        self._grad_reads = GradReads()
        self._first_state = OptimizerState({}, {}, [] if self.scheduler else None)
        self._block = ExitStack()  # what ends with the `with` block
        self._lock = threading.RLock()  # threads may share a pipeline, and take turns
        self._good_cuts: set[tuple] = set()  # the dimensions along which batches that ran were cut
        self._skipped = 0
        self._refusal = ""  # why the caller's latest changes could not be sent

    def step(self, inputs: Any, targets: Any = NO_TARGETS, lr: float | None = None) -> Result:
        """`backward`, then `update`, in one round trip to the workers."""
        self._require_usable_grads()
        return self._run(Rank.step, [(inputs, targets)], lr=self._checked_lr(lr))

    def backward(self, inputs: Any, targets: Any = NO_TARGETS, scale: float = 1.0) -> Result:
        """Run the schedule on one batch, and add the gradients of `scale` times its loss to those so far."""
        require_backwards(self.schedule)
        result = self._run(Rank.backward, [(inputs, targets)], scale=float(scale))
        if self.optimizer:
            self._grad_reads.watch(each for _, each in self._outside_layers.parameters)
        return result

    def update(self, lr: float | None = None) -> float | None:
        """Clip, step the optimizer and clear the gradients. With `clip`, returns their norm before it."""
        self._require_usable_grads()
        lr = self._checked_lr(lr)
        with self._call("update", lr=lr):
            return self._after_training(self._workers.call(Rank.update, lr=lr))

    def evaluate(self, inputs: Any, targets: Any = NO_TARGETS) -> Result:
        """Forwards only, in eval mode, keeping no activations."""
        return self._run(Rank.evaluate, [(inputs, targets)], allow_fewer=True)

    def predict(self, inputs: Any) -> Any:
        """The last layer's output for any number of samples, in their order and on the CPU.

        Forwards only, in eval mode. With `premade`, it is a list with each micro-batch's output.
        """
        self._model.require_usable(inputs, to_train=False)
        microbatches = self._cut(without_labels(inputs) if self._model.own_loss else inputs, None, True)
        with self._call("predict"):
            return self._predictor.predict(microbatches)

    def fit(self, batches: Iterable[Any], accumulate: int = 1, progress: bool = True) -> list[float]:
        """One update for every `accumulate` batches, as if they were one batch.

        A batch is (inputs, targets), or with no `loss_fn` one dict. Returns each update's loss.
        """
        self._require_usable_grads()
        accumulate = require_count("accumulate", accumulate)

        def train_on(group: Iterable[Batch]) -> float:
            return self._run(Rank.step, group, allow_fewer=True, in_group=accumulate > 1, lr=None).loss

        with self._lock, self._stopping_together():
            return fit(train_on, batches, self.loss_fn is not None, accumulate, progress)

    def step_scheduler(self, metric: float | None = None) -> None:
        """With `manual_scheduler`: step it once. ReduceLROnPlateau is given `metric`."""
        if not self.manual_scheduler:
            raise ValueError("step_scheduler needs manual_scheduler=True; without it, each update steps it.")
        metric = None if metric is None else float(metric)
        with self._call("step_scheduler", metric=metric):
            self._workers.require_success(self._workers.call(Rank.step_scheduler, metric=metric))

    def grads(self) -> dict[str, Tensor | None]:
        """The gradients so far, named as in `state_dict`; a tied weight's are summed."""
        with self._reading("grads"):
            return gather_grads(self._workers)

    def state_dict(self) -> OrderedDict[str, Any]:
        """The whole model's weights and buffers on the CPU, for its load_state_dict.

        A list of layers is named as nn.Sequential(*layers) names it.
        """
        with self._reading("state_dict"):
            self._workers.note_given()
            return gather_weights(self._workers)

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """Write a checkpoint that Transformers' from_pretrained opens; under PEFT, the adapter alone.

        Each rank writes its own part. If that fails, an older checkpoint in `folder` stays whole.
        """
        if self._model.pretrained is None:
            raise ValueError("save_pretrained is for a Transformers model; for layers, save state_dict().")
        from .saving import save_pretrained  # it imports Transformers, which is optional

        with self._reading("save_pretrained"):
            save_pretrained(self._workers, self._model.pretrained, Path(folder).expanduser().resolve())
            self._workers.note_given()

    def optimizer_state(self) -> dict[str, dict]:
        """The optimizer's state for each parameter, by name, so that it suits any S, v and schedule.

        The groups' settings, the scheduler's progress and the workers' random state go with it.
        """
        if self.optimizer is None:
            return {}
        with self._reading("optimizer_state"):
            state = gather_optimizer(self._workers, self._first_state)
            resumes.note_taken(state.progress, self._workers.outdated_weights)
            return state.to_dict()

    def load_optimizer_state(self, state: dict[str, dict]) -> None:
        """Take up what `optimizer_state` returned, from this pipeline or one that was cut otherwise."""
        self._require_optimizer()
        saved = OptimizerState.from_dict(state).renamed(self._workers.layout.first_name)
        with self._call("load_optimizer_state"):
            trained = self._workers.trained_shapes()
            saved.require_some_of(trained)
            self._workers.require_success(self._workers.call(Rank.load_optimizer_state, state=saved))
            if self._workers.updates == 0:
                self._first_state = saved
            saved.warn_of_gaps(trained, has_scheduler=self.scheduler is not None)

    def close(self) -> None:
        """End the workers. The last update stays on disk for as long as this object lives."""
        self._grad_reads.stop()
        with self._lock:  # under torchrun, an error that is being handled may be this process's alone
            end_well(self._workers, self._reading(THE_END), others_come=sys.exception() is None)

    def __enter__(self) -> Self:
        self._block.enter_context(self._stopping_together())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._grad_reads.stop()
        with self._lock, self._block:
            if cuts_short(error, self._workers):
                with interrupts.noted():
                    self._workers.close(error)
            else:
                end_well(self._workers, self._reading(THE_END), others_come=True)

    def __del__(self) -> None:
        if hasattr(self, "_workers"):  # or its options were refused
            end_unclosed(self._workers)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Pipeline cannot be copied or saved; take its state_dict() and optimizer_state().")

    def _run(
        self,
        method: Callable[..., Outcome],
        group: Iterable[Batch],
        allow_fewer: bool = False,
        in_group: bool = False,
        **arguments: Any,
    ) -> Result:
        """Cut the batches, and call a method of Rank with them."""
        is_training = method is not Rank.evaluate
        is_under_way = bool(self._good_cuts or self._first_state.progress)
        allow_fewer = allow_fewer or is_under_way  # an epoch's last batch may be short
        batches = []
        for batch in group:  # cutting copies it, before a loader can refill its tensors
            inputs, targets = inputs_and_targets(*batch, self.loss_fn, self.premade)
            self._model.require_usable(inputs, to_train=is_training and self.optimizer is not None)
            batches.append(self._cut(inputs, targets, allow_fewer, in_group))
            if is_training:
                self._outside_layers.require_detached(inputs, targets)
        own_loss = self._model.own_loss
        if own_loss and own_loss.mixes_samples and not self.per_microbatch and sum(map(len, batches)) > 1:
            raise known_to_differ(*ROUTER_LOSS)
        with self._call(method.__name__, **arguments):
            outcomes = self._workers.with_batches(method, batches, **arguments)
            dims = batches[0][0].form.dims
            advice = "" if dims in self._good_cuts else _how_it_was_cut(batches[0][0])
            if self._good_cuts and any(len(each.samples) == 1 for each in batches[-1]):
                advice += LONE_SAMPLE
            if method is Rank.backward and self.optimizer:
                advice += "\nThe gradients since the last update are dropped."
            if is_training:
                grad_norm = self._after_training(outcomes, advice)
            else:
                grad_norm = None
                self._workers.require_success(outcomes, advice)
        self._good_cuts.add(dims)
        traces = [outcome.trace for outcome in outcomes[: self.schedule.stages] if outcome.trace]
        loss = sum(outcome.loss for outcome in outcomes)
        drew_random = any(outcome.drew_random for outcome in outcomes)
        trace = Trace.join(traces, self.schedule.name, one_clock=torchrun.world_size() is None)
        return Result(loss, trace, {}, grad_norm, drew_random)

    def _cut(self, inputs: Any, targets: Any, allow_fewer: bool, in_group: bool = False) -> list[Microbatch]:
        try:
            microbatches = self._cutter.cut(inputs, targets, allow_fewer, in_group)
        except ValueError as error:
            if self.replicas > 1:
                error.add_note(
                    f"Each of the {self.replicas} replicas takes {self.schedule.microbatches} micro-batches."
                )
            raise
        with self._lock:
            self._outside_layers.require_none(microbatches[0])
            self._workers.note_classes(inputs, targets)
        return microbatches

    def _after_training(self, outcomes: list[Outcome], advice: str = "") -> float | None:
        """Raise, or warn, if the ranks made no update. Returns the norm if the caller asked for clipping."""
        if any(outcome.failure for outcome in outcomes):
            self._workers.call(Rank.discard)
            self._workers.require_success(outcomes, advice)
        update = outcomes[0].update
        if update is None:
            return None
        if update.is_made:
            if self._workers.updates == 0:
                atexit.register(end_with_the_script, weakref.ref(self._workers))
            self._workers.note_update(update.time)
        else:
            self._skipped += 1
            warn_user(
                f"Update {self._workers.updates + self._skipped} was skipped, because the gradient's norm is "
                f"{update.grad_norm}. The weights are as they were; look for NaN or infinity in the batch, "
                "or lower the learning rate. Adam makes float16 weights NaN, so use bfloat16 there."
            )
        return None if self.clip is None else update.grad_norm

    @contextmanager
    def _call(self, name: str, **arguments: float | None) -> Iterator[None]:
        """One call to the workers, which begins with whatever the caller has changed since the last."""
        with self._lock, self._uninterrupted():
            self._workers.sharing.note_use()
            try:
                self._send_changes(name, arguments)
            except ValueError as refusal:
                self._refusal = str(refusal)
                raise
            self._refusal = ""
            yield

    def _send_changes(self, name: str, arguments: dict[str, float | None]) -> None:
        if change := self._model.follow_changes():
            raise MismatchError(f"{change} Remedy: load state_dict() into it, and make a new Pipeline.")
        if send_changes(self._workers, name, arguments):
            self._predictor = Predictor(self._workers)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """What has been trained can always be had, even beside a change that the workers cannot follow."""
        with self._lock, self._uninterrupted():
            self._workers.sharing.note_use()
            if not self._workers.is_closed:
                self._workers.started()
                said = self._refusal
                with suppress(ValueError), self._call(name):
                    pass
                is_exported = (
                    name == THE_END and self._workers.is_taken and self._workers.outdated.is_loaded()
                )
                if self._refusal not in ("", said) and not is_exported:
                    warn_user(f"The pipeline lacks your latest changes. {self._refusal}")
            yield

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """With no optimizer there is no training to lose, so an interrupt ends the workers at once."""
        try:
            with interrupts.deferred() if self.optimizer and not self._workers.is_closed else nullcontext():
                yield
        except SystemExit as error:  # from a signal's handler, perhaps with no `with` block to see it
            if cuts_short(error, self._workers):
                self._workers.close(error)
            raise

    def _stopping_together(self) -> AbstractContextManager[None]:
        """Under torchrun, a rank that stopped between two calls would leave the others in the next."""
        return interrupts.noted() if self.optimizer and torchrun.world_size() else nullcontext()

    def _for_workers(self) -> Options:
        """The options, with the pace of each virtual stage worked out, and the timeout beyond it."""
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        options.update(cuts=None, tied=())  # the layout has them
        if own_loss := self._model.own_loss:
            options["loss_fn"] = own_loss.fn
            by_tokens = self.reduction == "tokens" or (self.reduction == "auto" and not self.per_microbatch)
            if by_tokens and not self.loss_weight:
                options.update(reduction="auto", loss_weight=own_loss.weight)
        if self.pace:
            pace = self.pace.placed(self.schedule.placement, self.schedule.stages)
            options["pace"] = pace = (
                _with_recomputation(pace, self.schedule.virtual_stages) if self.recompute else pace
            )
            options["timeout"] = self.timeout and self.timeout + simulate(self.schedule, pace).makespan
        return Options(**options)

    def _checked_lr(self, lr: float | None) -> float | None:
        if lr is None:
            return None
        if self.scheduler:
            raise ValueError("This pipeline's scheduler sets the learning rate; give lr= or scheduler=.")
        if not math.isfinite(lr):
            raise ValueError(f"lr must be a finite number; got {lr}.")
        return float(lr)

    def _require_usable_grads(self) -> None:
        """Before an update."""
        self._require_optimizer()
        if self._first_state.progress and not self._workers.updates:
            resumes.require_weights_of(self._first_state.progress, self._workers.trained)
        if self._grad_reads.stop():
            # Under torchrun, this name stops the processes that have come to a plain update.
            with self._call("an update after reading .grad in its own model"):
                self._workers.call(Rank.discard)
            raise MismatchError(
                "Since the backward, something such as clip_grad_norm_ or zero_grad has looked for gradients "
                "in your own model, and found none: they are in the workers. Remedy: clip with clip=, read "
                "them with pipeline.grads(), or change them in a hook before the optimizer's step."
            )

    def _require_optimizer(self) -> None:
        require_backwards(self.schedule)
        if self.optimizer is None:
            raise ValueError("This pipeline has no optimizer; give optimizer=lambda p: torch.optim.AdamW(p).")


def _with_recomputation(pace: Costs, virtual_stages: int) -> Costs:
    """A backward that starts by running the forward again lasts that much longer."""
    costs = pace.durations(virtual_stages)
    backward, input_half = ([f + own for f, own in zip(costs["F"], costs[kind])] for kind in "BI")
    return replace(pace, backward=backward, input=input_half, weight=costs["W"])


def _how_it_was_cut(microbatch: Microbatch) -> str:
    """For the error of a batch that is cut in a new way, where a wrong guess may be the cause."""
    sides = {"inputs": microbatch.inputs, "targets": microbatch.targets}
    return "".join(
        f"\nThe {name} were taken as {data}; lists and arrays are not cut. If that is wrong, {CUTS}."
        for name, data in sides.items()
        if data and data.structure != JUST_THE_TENSOR and any(part.guessed for part in data.parts)
    )
