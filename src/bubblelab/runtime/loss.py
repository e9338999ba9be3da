"""Weigh each micro-batch's loss so that their sum is the whole batch's loss.

A mean over micro-batch m counts by m's share of what the whole mean divides by. That is usually its number of
samples. Cross-entropy divides by the real tokens or their class weights instead, and a loss function may call
it anywhere, so those calls are intercepted and given the whole batch's divisor.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .batches import Microbatches
from .comm.containers import map_tensors

LossFn = Callable[[Any, Any], Tensor]
LossWeight = Callable[[Any], float | Tensor]
ASK_FOR_WEIGHT = "give loss_weight=, a function of the targets that returns what the loss divides by"


class Loss:
    def __init__(self, fn: LossFn, targets: Microbatches, weight: LossWeight | None, scale: float) -> None:
        self.fn = fn
        self.targets = targets
        self.scale = scale
        self.automatic = weight is None
        sizes = [len(samples) for samples in targets.ranges]
        weights = [float(weight(targets[m])) for m in range(len(sizes))] if weight else sizes
        if not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
            raise ValueError(f"loss_weight must give numbers of 0 or more, and not all 0; it gave {weights}")
        self.shares = [each / sum(weights) for each in weights]
        self.divisors: list[list[float]] | None = None  # for each micro-batch, of each cross-entropy call
        self.parts: dict[int, tuple[Tensor, float]] = {}  # each micro-batch's loss, and its share

    def forward(self, microbatch: int, output: Any) -> list[Tensor]:
        """What the backward of this micro-batch starts from: one tensor, or none if it counts for nothing."""
        share = self.shares[microbatch]
        if share == 0:  # its own mean would be 0/0
            return []
        if self.automatic and len(self.shares) > 1:
            loss, share = self._intercepted(microbatch, output)
        else:
            loss = self.fn(output, self.targets[microbatch])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn must return a tensor with one number, the mean loss; got {got}")
        self.parts[microbatch] = loss.detach(), share
        return [loss] if loss.requires_grad else []

    def gradient(self, microbatch: int) -> Tensor:
        loss, share = self.parts[microbatch]
        return torch.full_like(loss, share * self.scale)

    def total(self) -> float:
        return sum(loss.item() * share for _, (loss, share) in sorted(self.parts.items()))

    def _intercepted(self, microbatch: int, output: Any) -> tuple[Tensor, float]:
        def divisor(call: int, own: float) -> float:
            self.divisors = self.divisors or self._survey(microbatch, output)
            if self.divisors[microbatch][call : call + 1] != [own]:
                raise ValueError(f"what the loss divides by depends on the model's output; {ASK_FOR_WEIGHT}")
            return self.shares[microbatch] * sum(sum(each[call : call + 1]) for each in self.divisors)

        targets = self.targets[microbatch]
        with _Interceptor(divisor) as interceptor:
            loss = self.fn(output, targets)
        is_sum = loss is interceptor.last_sum
        return loss, (1.0 if is_sum else self.shares[microbatch])

    def _survey(self, microbatch: int, output: Any) -> list[list[float]]:
        """Find the divisors of micro-batches that have not arrived, by lending them this one's output."""
        size = len(self.targets.ranges[microbatch])
        divisors = []
        for m, samples in enumerate(self.targets.ranges):
            failure = None
            for stand_in in _stand_ins(output, size, len(samples)):
                try:
                    with torch.no_grad(), _Interceptor(None) as interceptor:
                        self.fn(stand_in, self.targets[m])
                except Exception as error:
                    failure = error
                else:
                    divisors.append(interceptor.divisors)
                    break
            else:
                raise ValueError(f"loss_fn failed on micro-batch {m} ({failure}); {ASK_FOR_WEIGHT}")
        return divisors


def _stand_ins(output: Any, size: int, wanted: int) -> Iterator[Any]:
    """`output` stretched from `size` samples to `wanted`: along dimension 0, then along 1."""

    def stretch(tensor: Tensor, dim: int) -> Tensor:
        if size == wanted or tensor.dim() <= dim or tensor.shape[dim] % size:
            return tensor
        rows = torch.arange(tensor.shape[dim] // size * wanted, device=tensor.device) % tensor.shape[dim]
        return tensor.index_select(dim, rows)

    yield map_tensors(lambda tensor: stretch(tensor.detach(), 0), output)
    yield map_tensors(lambda tensor: stretch(tensor.detach(), 1), output)


def _cross_entropy_divisor(targets: Tensor, class_weights: Tensor | None, padding: int) -> float:
    real = targets != padding
    if class_weights is None:
        return float(real.sum())
    return float(class_weights[targets[real].long()].double().sum())


class _Interceptor(TorchFunctionMode):
    """Turns each mean cross-entropy into its sum over `divisor(...)`; given None, only notes divisors."""

    def __init__(self, divisor: Callable[[int, float], float] | None) -> None:
        self.divisor = divisor
        self.divisors: list[float] = []
        self.last_sum: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("reduction") == "sum":  # a loss that is just a sum adds up with no weights
            self.last_sum = func(*args, **kwargs)
            return self.last_sum
        is_mean = func in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean"
        if not is_mean or args[1].is_floating_point():
            return func(*args, **kwargs)
        own = _cross_entropy_divisor(args[1], kwargs["weight"], kwargs["ignore_index"])
        self.divisors.append(own)
        if self.divisor is None:
            return args[0].new_ones(())
        divisor = self.divisor(len(self.divisors) - 1, own)
        if divisor == own:  # no padding, as is usual
            return func(*args, **kwargs)
        return func(*args, **{**kwargs, "reduction": "sum"}) / divisor
