"""One rank's share of the optimizer and of its learning-rate scheduler."""

import copy
import warnings
from collections.abc import Container
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...models.names import Names
from ..check.mismatch import MismatchError
from ..comm.channel import Channel
from ..options import MakeOptimizer, MakeScheduler
from .optimizer_parts import Member, groups_in, is_builtin, make_optimizers, members_in
from .optimizer_state import OptimizerState

UNSAVED = ("params", "param_names", "fused", "foreach")  # the last two only choose a kernel for the device
COUNTERS = "counters"  # among a group's saved settings: the optimizer's own numbers, such as its steps
COMMON = "common"  # and what its `state` holds under a name, for no one parameter
EDITED = "edited"  # a variable of the scheduler has changed, so stepping a new one would give another rate


class RankOptimizer:
    """Every rank makes one, even a rank with nothing to train, whose `optimizers` is empty."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        whole_model: dict[str, nn.Parameter],
        foreign: dict[int, str],
        trainable: set[str],
        make: MakeOptimizer,
        make_scheduler: MakeScheduler | None,
        channel: Channel,
    ) -> None:
        self.parameters = parameters
        self.whole_model = whole_model
        self.foreign = foreign  # the names of this rank's copies of other ranks' parameters, by their ids
        self.trainable = trainable  # when the caller gave `make`
        self.make = make
        self.make_scheduler = make_scheduler
        self.channel = channel
        self.scheduler_error: Exception | None = None
        self._make()
        if self.whole_model and not any(channel.all_gather(bool(self.optimizers))):
            raise ValueError("the optimizer was left with no parameter on any rank; check its filter")
        self._start()

    def step(self, lr: float | None) -> None:
        """`lr` is for the group that began with the largest rate, and the others keep their ratio to it."""
        if lr is not None:
            for group in self.groups:
                group["lr"] = lr * (self.base_lrs[id(group)] / self.largest_lr) if self.largest_lr else lr
        for optimizer in self.optimizers:
            optimizer.step()

    def step_scheduler(self, metric: float | None) -> None:
        """If it fails, as OneCycleLR does after its last step, it is the next update that has no rate."""
        if self.make_scheduler is None:
            return
        self.metrics.append(metric)
        try:
            for scheduler in self.schedulers:
                arguments = [metric] if isinstance(scheduler, ReduceLROnPlateau) else []
                scheduler.step(*arguments)
        except Exception as error:
            self.scheduler_error = error

    @property
    def needs_metric(self) -> bool:
        return any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in self.schedulers)

    def require_no_metric(self) -> None:
        if self.needs_metric:
            raise MismatchError(
                "ReduceLROnPlateau follows a metric, such as each epoch's validation loss. Given every "
                "update's noisy loss, it would soon take the rate to nothing. Remedy: give "
                "manual_scheduler=True, and call pipeline.step_scheduler(metric) where one process would "
                "call scheduler.step(metric)."
            )

    def require_own(self, sent: Container[int]) -> None:
        """Do the functions work on what they are given? `sent` has the ids of what came from the caller."""
        optimizers = [id(optimizer) for optimizer, _ in groups_in(self.optimizers)]
        stepped = [each.optimizer for each in self.schedulers if hasattr(each, "optimizer")]
        if any(each in sent for each in optimizers) or any(id(each) not in optimizers for each in stepped):
            raise MismatchError(
                "An optimizer that was made outside the pipeline cannot be used in it. Remedy: make one "
                "inside the function, as in optimizer=lambda p: AdamW(p), and give the scheduler that "
                "one, as in scheduler=lambda o: StepLR(o, 10)."
            )
        if sum(len(group["params"]) for group in self.groups) > len(self.members):
            raise MismatchError(
                "The optimizer holds a tensor that is not one of the pipeline's parameters, such as a copy "
                "of one, or another model's. Remedy: give it only those of its function's argument, as in "
                "lambda p: AdamW(p). To compute in 16 bits and update in 32, give autocast=."
            )

    def state(self) -> OptimizerState:
        """Its tensors are the optimizer's own, and not copies."""
        state = OptimizerState({}, {}, list(self.metrics) if self.make_scheduler else None)
        for member in self.members:
            settings = {key: value for key, value in member.group.items() if key not in UNSAVED}
            settings["base_lr"] = self.base_lrs[id(member.group)]
            if self.is_edited:
                settings[EDITED] = True
            if counters := {k: v for k, v in vars(member.optimizer).items() if type(v) in (int, float)}:
                settings[COUNTERS] = counters
            learned = getattr(member.optimizer, "state", {})
            if common := {key: value for key, value in learned.items() if isinstance(key, str)}:
                settings[COMMON] = common
            member.write(state.settings, settings)
            member.write(state.parameters, learned.get(member.parameter, {}))
        return state

    def load(self, state: OptimizerState) -> None:
        """A scheduler's own state lists one rank's groups, and so would not suit another split. Instead, a
        new scheduler is taken through the steps that the saved one had made."""
        if misfit := max(self.channel.all_gather(self._misfit(state))):
            raise MismatchError(misfit)
        self._make()
        kept_rates = []
        for member in self.members:
            if own := member.read(state.parameters):
                member.optimizer.state[member.parameter] = {k: _placed(k, v, member) for k, v in own.items()}
            if settings := member.read(state.settings):
                vars(member.optimizer).update(settings.pop(COUNTERS, {}))
                for key, value in settings.pop(COMMON, {}).items():
                    member.optimizer.state[key] = copy.deepcopy(value)
                self.base_lrs[id(member.group)] = base_lr = settings.pop("base_lr")
                if settings.pop(EDITED, False):
                    kept_rates.append((member.group, settings.get("lr")))
                member.group.update(settings)
                if self.make_scheduler and member.group.get("lr") is not None:
                    member.group["lr"] = base_lr
        self._start()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|Seems like")  # no optimizer.step between
            for metric in state.metrics or []:
                self.step_scheduler(metric)
        for group, rate in kept_rates:
            group["lr"] = rate
        self.is_edited = bool(kept_rates)

    def trained_shapes(self) -> dict[str, torch.Size]:
        return {member.name: _shape(member.parameter) for member in self.members}

    def _misfit(self, state: OptimizerState) -> str:
        """Why this state cannot be taken up, if it cannot."""
        first: dict[tuple, str] = {}
        for member in self.members:
            for value in member.read(state.parameters).values():
                if self.is_builtin and not _fits(value, _shape(member.parameter)):
                    return (
                        f"The optimizer state of {member.name} has shape {list(value.shape)}, but the "
                        f"parameter has {list(member.parameter.shape)}; it was saved from another model."
                    )
            settings = member.read(state.settings)
            group = id(member.optimizer), id(member.group)
            if settings and first.setdefault(group, repr(settings)) != repr(settings):
                return (
                    f"{member.name} was saved with other settings than the parameters that share its group "
                    "here. Remedy: choose the groups by name, as they were when the state was saved."
                )
        return ""

    def _make(self) -> None:
        with ExitStack() as frozen_since:  # a filter on requires_grad must still let these in
            for name in self.trainable:
                if not self.whole_model[name].requires_grad:
                    frozen_since.callback(self.whole_model[name].requires_grad_().requires_grad_, False)
            self.optimizers = make_optimizers(self.make, self.parameters, self.whole_model, self.foreign)
        self.is_builtin = all(map(is_builtin, self.optimizers))
        self.members = members_in(self.optimizers, self.parameters)
        self.groups = [group for _, group in groups_in(self.optimizers)]
        self.base_lrs = {id(group): float(group.get("lr") or 0) for group in self.groups}  # at the start

    def _start(self) -> None:
        in_use = [self.base_lrs[id(group)] for group in self.groups if group["params"]]
        self.largest_lr = max(self.channel.all_gather(max(in_use, default=0)))
        self.metrics: list[float | None] = []  # one for each step of the scheduler
        self.scheduler_error = None
        self.is_edited = False
        self.schedulers: list[Any] = (
            [self.make_scheduler(each) for each in self.optimizers] if self.make_scheduler else []
        )
        for scheduler in self.schedulers:
            if not callable(getattr(scheduler, "step", None)) or scheduler in self.optimizers:
                raise ValueError(f"scheduler must return a scheduler; it returned {scheduler!r:.60}")


def _fits(value: object, shape: torch.Size) -> bool:
    """PyTorch's optimizers keep a parameter's shape, or 1 in places. Others, such as Shampoo, need not."""
    if not isinstance(value, Tensor) or value.ndim != len(shape):
        return True
    return all(size in (1, expected) for size, expected in zip(value.shape, shape))


def _placed(key: str, value: Any, member: Member) -> Any:
    """A saved tensor, where PyTorch's own loading would put it."""
    if not isinstance(value, Tensor):
        return value
    parameter = member.parameter
    if key == "step":
        on_device = member.group.get("fused") or member.group.get("capturable")
        return value.to(parameter.device if on_device else "cpu", copy=True)
    follows_parameter = is_builtin(member.optimizer) and value.is_floating_point()
    return value.to(parameter.device, parameter.dtype if follows_parameter else value.dtype, copy=True)


def _shape(parameter: nn.Parameter) -> torch.Size:
    return torch.Size() if nn.parameter.is_lazy(parameter) else parameter.shape


def whole_model_of(own: dict[str, nn.Parameter], names: Names, channel: Channel) -> dict[str, nn.Parameter]:
    """Other ranks' parameters are on the meta device, where they have a shape and no memory."""
    ranks = channel.all_gather({name: (_shape(p), p.dtype, p.requires_grad) for name, p in own.items()})
    described = sorted(
        (item for rank in ranks for item in rank.items()), key=lambda x: names.layer_number(x[0])
    )
    return {
        name: nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)
        for name, (shape, dtype, requires_grad) in described
    } | own
