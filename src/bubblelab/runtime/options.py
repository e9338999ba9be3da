"""A pipeline's options. They are declared here alone; Pipeline's docstring explains each."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ..analysis.costs import Costs
from ..arguments import require_count, require_positive, takes
from ..schedules.schedule import Schedule
from ..schedules.validation import require_backwards, validate
from .batches.sample_dims import Dims
from .recording.recorder import require_pace
from .step.loss import LossFn


class Parameters(list[nn.Parameter]):
    """What the user's optimizer function is given: a list of this rank's parameters."""

    def __init__(self, listed: Iterable[nn.Parameter], named: dict[str, nn.Parameter]) -> None:
        super().__init__(listed)
        self._named = named

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The whole model's, so that every rank makes the same groups. Other ranks' have no values."""
        return iter(self._named.items())


Layer = nn.Module | Callable[[], nn.Module]
AnyModel = Iterable[Layer] | nn.Module | str | os.PathLike
LossWeight = Callable[[Any], float | Tensor]
MakeOptimizer = Callable[[Parameters], Any]
MakeScheduler = Callable[[torch.optim.Optimizer], LRScheduler]
REDUCTIONS = ("auto", "sum", "mean", "tokens")


@dataclass(frozen=True, eq=False, repr=False)
class Options:
    layers: AnyModel
    loss_fn: LossFn | None = None
    schedule: Schedule = None  # type: ignore[assignment]  # it is needed, but comes after loss_fn
    optimizer: MakeOptimizer | None = None
    _: KW_ONLY
    scheduler: MakeScheduler | None = None
    manual_scheduler: bool = False
    clip: float | None = None
    replicas: int = 1
    cuts: Sequence[int] | None = None
    tied: Iterable[Sequence[str]] = ()
    per_microbatch: bool = False
    reduction: str = "auto"
    loss_weight: LossWeight | None = None
    input_dims: Dims = "auto"
    target_dims: Dims = "auto"
    premade: bool = False
    check: bool = True
    autocast: torch.dtype | None = None
    recompute: bool = False
    pace: Costs | None = None
    memory: bool = False
    device: str = "auto"
    timeout: float | None = 600

    def __post_init__(self) -> None:
        """Pipeline sets itself up here."""

    @property
    def compares(self) -> bool:
        """Are the micro-batches held against one process's whole batch?"""
        return self.check and not self.per_microbatch

    def require_valid(self) -> None:
        if self.schedule is None:
            raise ValueError(
                "Give a schedule, such as schedule=bl.schedule('1f1b', stages=2, microbatches=4)."
            )
        validate(self.schedule)
        if self.optimizer is not None:
            require_backwards(self.schedule)
        require_count("replicas", self.replicas)
        require_pace(self.pace)
        require_positive("clip", self.clip)
        require_positive("timeout", self.timeout)
        require_loss_fn(self.loss_fn)
        require_autocast(self.autocast)
        self._require_valid_optimizer()
        self._require_valid_reduction()

    def _require_valid_optimizer(self) -> None:
        if self.optimizer is not None and not takes(self.optimizer, 1):
            raise ValueError(
                "optimizer must be a function of the parameters, such as lambda p: torch.optim.AdamW(p), "
                f"because each rank builds its own; got one {type(self.optimizer).__name__}."
            )
        if self.scheduler is not None and not takes(self.scheduler, 1):
            raise ValueError(
                "scheduler must be a function of the optimizer, such as lambda o: StepLR(o, 10), because "
                f"each rank builds its own; got one {type(self.scheduler).__name__}."
            )
        if self.scheduler is not None and self.optimizer is None:
            raise ValueError("A scheduler needs an optimizer; give optimizer=lambda p: torch.optim.AdamW(p).")
        if self.manual_scheduler and self.scheduler is None:
            raise ValueError(
                "manual_scheduler=True needs a scheduler; give scheduler=lambda o: StepLR(o, 10)."
            )

    def _require_valid_reduction(self) -> None:
        reduction, loss_weight = self.reduction, self.loss_weight
        if loss_weight is not None and not takes(loss_weight, 1):
            raise ValueError(f"loss_weight must be a function of the targets; got {loss_weight!r:.60}.")
        if reduction not in REDUCTIONS:
            raise ValueError(
                f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}; got {reduction!r:.60}."
            )
        if reduction != "auto" and loss_weight is not None:
            raise ValueError("reduction and loss_weight both say what the loss divides by; give one of them.")
        is_stated = reduction != "auto" or loss_weight is not None or self.per_microbatch
        if not is_stated and self.loss_fn is not None and (self.premade or not self.check):
            raise ValueError(
                "With premade=True or check=False, nothing finds what the loss divides by. "
                "Give reduction='sum', 'mean' or 'tokens', or loss_weight=."
            )


def require_loss_fn(loss_fn: object) -> None:
    if loss_fn is not None and (not takes(loss_fn, 2) or isinstance(loss_fn, type)):
        raise ValueError(
            f"loss_fn must be a function of (output, targets), such as nn.MSELoss(); got {loss_fn!r:.60}."
        )


def require_autocast(autocast: object) -> None:
    if autocast not in (None, torch.bfloat16):
        raise ValueError(
            f"autocast must be torch.bfloat16 or None (float16 needs loss scaling); got {autocast!r}."
        )
