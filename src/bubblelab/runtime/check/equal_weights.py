"""PyTorch's runtime counts every micro-batch equally. Stop where that is wrong, as with padding."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..host.random_state import RandomState
from ..shipping.containers import flatten, map_tensors, unflatten
from ..step.loss import LossFn
from . import mismatch
from .copies import widened
from .counts import CountingMode, Counts
from .runs import isolated, norm
from .trial import TOLERANCE

SCALING = re.compile("mul|div")  # in the name of a torch function


class Call(NamedTuple):
    arguments: tuple[Any, Any]  # the output and the targets
    shapes: list[torch.Size]
    counts: Counts


class CheckedLoss:
    """Compares the first two micro-batches with their union, and any later two in a row whose counts differ.

    A mean needs PyTorch's division by M, and a sum needs none. A factor in the loss may make up for either.
    """

    def __init__(self, loss_fn: LossFn, is_stated: bool = False) -> None:
        self.loss_fn = loss_fn
        self.is_stated = is_stated  # whether to divide by M
        self.previous: Call | None = None  # in this step
        self.is_mean = self.is_sum = False
        self.is_divided = True  # by M, at the end of the step

    def __call__(self, output: Any, targets: Any, **options: Any) -> Tensor:
        if self.is_sum:
            return self.loss_fn(output, targets, **options)
        arguments = map_tensors(lambda tensor: tensor.detach().clone(), (output, targets))
        with CountingMode(output, targets) as counter:
            loss = self.loss_fn(output, targets, **options)
        call = Call(arguments, [tensor.shape for tensor in flatten(arguments)[1]], counter.counts)
        if self.previous and not (self.is_mean and call[1:] == self.previous[1:]):
            self._compare(self.previous, call, options)
            self._require_the_right_division(has_factor=any(map(SCALING.search, counter.calls)))
        self.previous = call
        return loss

    def _require_the_right_division(self, has_factor: bool) -> None:
        if self.is_sum and self.is_divided and not (has_factor and self.is_stated):
            self.is_sum = False
            remedy = "give scale_grads=False; or scale_grads=True, if the loss multiplies by M itself"
            raise mismatch.known_to_differ("the loss is a sum, and PyTorch divides it by M", remedy)
        if self.is_mean and not self.is_divided and not has_factor:
            self.is_mean = False
            raise mismatch.known_to_differ("the micro-batches' means are added up", "give scale_grads=True")

    def _compare(self, first: Call, second: Call, options: dict[str, Any]) -> None:
        structure, tensors = flatten(first.arguments)
        pairs = list(zip(tensors, flatten(second.arguments)[1]))
        with isolated(), torch.autocast(tensors[0].device.type, enabled=False):
            before = RandomState.capture()
            try:
                whole = self._gradients(structure, [torch.cat(pair) for pair in pairs], options)
                halves = [self._gradients(structure, list(half), options) for half in zip(*pairs)]
                larger = max(0, 1, key=lambda half: _size(halves[half]))
                twice = self._gradients(structure, [torch.cat([pair[larger]] * 2) for pair in pairs], options)
                is_comparable = not before.has_moved()
            except Exception:  # some tensor has no row for each sample
                is_comparable = False
        if not is_comparable:
            if first.counts != second.counts:
                raise mismatch.known_to_differ(*mismatch.EQUAL_WEIGHTS)
            return
        apart = torch.cat([torch.cat(pair).flatten().nan_to_num() for pair in zip(*halves)])
        together = torch.cat([grad.flatten() for grad in whole])
        if not norm(together) > 0:
            return
        # Each of two copies keeps its gradient under a sum, and has half of it under a mean.
        is_sum = _size(twice) > _size(halves[larger])
        gap = norm((1 if is_sum else 1 / 2) * apart - together) / norm(together)
        if not gap <= TOLERANCE:
            samples = sum(map(len, pairs[0]))
            raise mismatch.differs(gap, "the loss's gradient", samples, *mismatch.EQUAL_WEIGHTS)
        self.is_sum, self.is_mean = is_sum, not is_sum

    def _gradients(
        self, structure: bytes, tensors: list[Tensor], options: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        output, targets = unflatten(structure, [widened(tensor, torch.float32).clone() for tensor in tensors])
        leaves = [tensor.requires_grad_() for tensor in flatten(output)[1] if tensor.is_floating_point()]
        loss = self.loss_fn(map_tensors(Tensor.clone, output), targets, **options)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)


def _size(grads: tuple[Tensor, ...]) -> float:
    return math.hypot(*(norm(grad.nan_to_num()) for grad in grads))
