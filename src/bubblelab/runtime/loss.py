"""Weigh each micro-batch's loss so that their sum is the whole batch's loss.

A sum counts in full. A mean counts by its share of what the whole batch's mean divides by:

>>> by_weights([3, 1]).shares
[0.75, 0.25]
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .batches import Microbatches, Premade
from .comm.containers import flatten
from .cross_entropy import Call, Redivide

LossFn = Callable[[Any, Any], Tensor]
LossWeight = Callable[[Any], float | Tensor]
REDUCTIONS = ("auto", "sum", "mean", "tokens")
PADDING = -100


@dataclass(frozen=True)
class Weighing:
    shares: list[float]  # of each micro-batch
    divisors: list[dict[Call, float]] | None = None  # of each micro-batch's cross-entropies, to redivide them

    def loss(self, fn: LossFn, microbatch: int, output: Any, targets: Any) -> Tensor:
        """This micro-batch's loss, still to be multiplied by its share."""
        if self.divisors is None:
            return require_loss(fn(output, targets))
        own = self.divisors[microbatch]
        share = self.shares[microbatch]
        wanted = {call: share * sum(each.get(call, 0) for each in self.divisors) for call in own}
        return require_loss(Redivide(own, wanted).watch(fn, output, targets))


def require_reduction(reduction: object, loss_weight: object, can_be_found: bool) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(
            f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}; got {reduction!r:.60}."
        )
    if reduction != "auto" and loss_weight is not None:
        raise ValueError("reduction and loss_weight both say what the loss divides by; give one of them.")
    if reduction == "auto" and loss_weight is None and not can_be_found:
        raise ValueError(
            "With premade=True or check=False, nothing finds what the loss divides by. "
            "Give reduction='sum', 'mean' or 'tokens', or loss_weight=."
        )


def by_weights(weights: Sequence[float]) -> Weighing:
    if not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise ValueError(
            f"the micro-batches' weights must be 0 or more, and not all 0; loss_weight, or the count of real "
            f"tokens, gave {list(weights)}"
        )
    return Weighing([weight / sum(weights) for weight in weights])


def stated_weighing(
    reduction: str,
    loss_weight: LossWeight | None,
    targets: Microbatches | Premade,
    microbatches: Sequence[int],
) -> Weighing:
    """What the user's `reduction` or `loss_weight` says."""
    if reduction == "sum":
        return Weighing([1.0 for _ in microbatches])
    count = real_tokens if reduction == "tokens" else loss_weight
    if count is None:
        return by_weights([len(targets.ranges[m]) for m in microbatches])
    return by_weights([float(count(targets[m])) for m in microbatches])


def real_tokens(targets: object) -> int:
    _, tensors = flatten(targets)
    if len(tensors) != 1 or tensors[0].is_floating_point():
        raise ValueError(
            "reduction='tokens' needs one tensor of token ids as targets; else give loss_weight="
        )
    return int((tensors[0] != PADDING).sum())


def require_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a tensor with one number, such as the mean loss; got {got}")
    return loss


class Loss:
    """The loss of one batch. `weigh(microbatch, output)` is asked once, when the first output arrives."""

    def __init__(
        self,
        fn: LossFn,
        targets: Microbatches | Premade,
        weigh: Callable[[int, Any], Weighing],
        scale: float,
        see: Callable[[int, Any], None] | None = None,
    ) -> None:
        self.fn = fn
        self.targets = targets
        self.weigh = weigh
        self.scale = scale
        self.see = see  # is shown every output
        self.weighing: Weighing | None = None
        self.parts: dict[int, tuple[Tensor, float]] = {}  # each micro-batch's loss, and its share

    def forward(self, microbatch: int, output: Any) -> list[Tensor]:
        """What the backward of this micro-batch starts from: one tensor, or none if it counts for nothing."""
        if self.weighing is None:
            self.weighing = self.weigh(microbatch, output)
        if self.see:
            self.see(microbatch, output)
        share = self.weighing.shares[microbatch]
        if share == 0:  # its own mean would be 0/0
            return []
        loss = self.weighing.loss(self.fn, microbatch, output, self.targets[microbatch])
        self.parts[microbatch] = loss.detach(), share
        return [loss] if loss.requires_grad else []

    def gradient(self, microbatch: int) -> Tensor:
        loss, share = self.parts[microbatch]
        return torch.full_like(loss, share * self.scale)

    def total(self) -> float:
        return sum(loss.item() * share for _, (loss, share) in sorted(self.parts.items()))
