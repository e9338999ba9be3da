"""What a loss function counts in each micro-batch's targets, found before the outputs are there.

The loss is run on a stand-in. Each number that it computes without a gradient is noted, such as
`(targets != -100).sum()`, and so is the size of each selection by a mask. One of these may be its divisor.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..cross_entropy import Call, Site, Watcher, is_cross_entropy, token_weights
from ..loss import LossFn

SELECTIONS = ("__getitem__", "masked_select", "nonzero", "unique", "index_select")


class Counts(NamedTuple):
    """Of one micro-batch."""

    samples: int
    numbers: dict[Call, float]
    divisors: dict[Call, float]  # those numbers that a mean cross-entropy divides by


# How the counts vary over a batch. Two batches with one pattern are weighed in the same way.
Pattern = tuple[int, bool, frozenset[tuple[Site, str]]]


def count(fn: LossFn, stand_in: Any, targets: Any, samples: int) -> Counts:
    counter = _Counter()
    counter.watch(fn, stand_in, targets)
    return Counts(samples, counter.numbers, counter.divisors)


def calls_in(counts: Sequence[Counts]) -> list[Call]:
    return list(dict.fromkeys(call for each in counts for call in each.numbers))


def pattern_of(counts: Sequence[Counts]) -> Pattern:
    equal_sizes = len({each.samples for each in counts}) == 1
    return len(counts), equal_sizes, frozenset((call.site, spread(call, counts)) for call in calls_in(counts))


def spread(call: Call, counts: Sequence[Counts]) -> str:
    if any(call not in each.numbers for each in counts):
        return "skipped in some"
    values = [each.numbers[call] for each in counts]
    per_sample = [value / each.samples for value, each in zip(values, counts)]
    if all(math.isclose(value, per_sample[0]) for value in per_sample):
        return "in step with the samples"
    if len(set(values)) == 1:
        return "constant"
    return "zero in some" if 0 in values else "uneven"


class _Counter(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[Call, float] = {}
        self.divisors: dict[Call, float] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_cross_entropy(func, args):  # the dear part of most losses, and its value is not needed
            call = self.this_call()
            weights = token_weights(args, kwargs)
            if kwargs["reduction"] == "none":
                return weights.to(args[0].dtype)
            self.numbers[call] = float(weights.sum())
            if kwargs["reduction"] == "mean":
                self.divisors[call] = self.numbers[call]
            return args[0].new_ones((), requires_grad=True).clone()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            if result.dim() == 0 and not result.requires_grad and not result.is_complex():
                self.numbers[self.this_call()] = float(result)
            elif getattr(func, "__name__", "") in SELECTIONS:
                self.numbers[self.this_call()] = result.numel()
        return result
