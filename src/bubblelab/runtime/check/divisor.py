"""What the loss divides by, and the weight that this gives each micro-batch.

A *table* has each micro-batch's counts. A *rule* names the count that the loss divides by:

>>> tokens = Name("sum")
>>> table = [{ONE: 1, SAMPLES: 2, tokens: 3}, {ONE: 1, SAMPLES: 2, tokens: 1}]
>>> [[share.weight for share in rule.shares(table)] for rule in likely_rules(table)]
[[0.75, 0.25], [0.5, 0.5], [1.0, 1.0]]
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...models.unlabelled import ZeroWithoutLabels
from ..batches.microbatches import Microbatch
from ..options import Options
from ..shipping.containers import flatten
from ..step.loss import LossFn, Term
from .counts import BRANCH, MEAN_CROSS_ENTROPY, TOTAL, Counts, Name, is_cross_entropy

Table = Sequence[Counts]
Pair = tuple[Name, Name]
PADDING = -100
# Counts that every table has. The last is what `reduction="tokens"` or `loss_weight` gives.
ONE, SAMPLES, STATED = Name("one"), Name("samples"), Name("stated")


class Share(NamedTuple):
    """How one micro-batch counts."""

    weight: float
    divisors: tuple[float, ...] = ()  # for its cross-entropies to divide by, in place of their own
    alone: bool = False  # it keeps its weight even if it has no labels, and its loss is then 0

    def term(self, fn: LossFn) -> Term:
        if self.alone:
            return Term(partial(_zero_without_labels, fn), self.weight)
        return Term(partial(_with_divisors, fn, self.divisors) if self.divisors else fn, self.weight)


class Rule(NamedTuple):
    divisor: Name | None  # None for a sum
    # Each mean cross-entropy divides by its own real tokens, which no one weight can put right in a loss of
    # several terms. With this, each is given the whole batch's divisor.
    by_term: bool = False
    alone: bool = False  # each micro-batch has a loss of its own, as with `per_microbatch`
    at_least_one: bool = False  # the loss divides by max(1, count), so one that counts nothing has a part too

    def shares(self, table: Table) -> list[Share]:
        weights = [1.0] * len(table)
        if self.divisor and self.at_least_one:
            values = column(table, self.divisor)
            weights = [max(1, each) / max(1, sum(values)) for each in values]
        elif self.divisor:
            weights = fractions(table, self.divisor) or fractions(table, SAMPLES)
        if not self.by_term:
            return [Share(weight, alone=self.alone) for weight in weights]
        totals = {name: sum(column(table, name)) for name in names_in(table)}
        shares = []
        for weight, counts in zip(weights, table):
            own = {name: value for name, value in counts.items() if name.function == MEAN_CROSS_ENTROPY}
            wanted = tuple(weight * totals[name] for name in own)
            shares.append(Share(weight, () if all(map(math.isclose, wanted, own.values())) else wanted))
        return shares


def likely_rules(table: Table) -> list[Rule]:
    """The likeliest first."""
    names = [name for name in names_in(table) if name not in (ONE, SAMPLES) and name.function != BRANCH]
    uneven = [name for name in names if not in_step(table, name, SAMPLES) and not in_step(table, name, ONE)]
    counts = [
        name for name in uneven if name.function != MEAN_CROSS_ENTROPY and min(column(table, name)) >= 0
    ]
    totals = [name for name in counts if name.function.startswith(TOTAL)]  # most are sums of labels
    rules = [
        Rule(each) for each in [*(name for name in counts if name not in totals), SAMPLES, None, *totals]
    ]
    small = [name for name in names if 0 <= min(column(table, name)) < 1]
    rules += [Rule(name, at_least_one=True) for name in small if name.function != MEAN_CROSS_ENTROPY]
    if any(name.function == MEAN_CROSS_ENTROPY for name in names):
        return [rule._replace(by_term=True) for rule in rules] + rules
    return rules


def stated_rule(options: Options) -> Rule | None:
    """What the user's options say; None if they leave it to be found."""
    if options.loss_weight or options.reduction == "tokens":
        return Rule(STATED, alone=options.per_microbatch)
    if options.reduction == "auto":
        return Rule(ONE, alone=True) if options.per_microbatch else None
    return Rule(SAMPLES if options.reduction == "mean" else None, alone=options.per_microbatch)


def own_counts(options: Options, microbatch: Microbatch) -> Counts:
    """Those that need no call of the loss."""
    counts: Counts = {ONE: 1, SAMPLES: len(microbatch.samples)}
    if options.loss_weight:
        counts[STATED] = weight = float(options.loss_weight(microbatch.load_targets()))
        if not 0 <= weight < math.inf:
            raise ValueError(f"loss_weight must give a finite number, 0 or more; it gave {weight}")
    elif options.reduction == "tokens":
        _, tensors = flatten(microbatch.load_targets())
        if len(tensors) != 1 or tensors[0].is_floating_point():
            raise ValueError(
                "reduction='tokens' needs one tensor of token ids as targets; else give loss_weight="
            )
        counts[STATED] = int((tensors[0] != PADDING).sum())
    return counts


def pattern_of(table: Table) -> set[tuple]:
    """Which counts there are, which are ever 0 or add up to over 1, and which would give different weights.

    A rule that is right for some tables is right for any whose pattern has nothing that theirs lack.
    """
    names = sorted(names_in(table))
    weights = {name: [round(each, 9) for each in fractions(table, name)] for name in names}
    present = [(name,) for name in names]
    zero = [(name, 0) for name in names if 0 in column(table, name)]
    return {
        *present,
        *zero,
        *((name, 1) for name in names if sum(column(table, name)) > 1),
        *(pair for pair in combinations(names, 2) if weights[pair[0]] != weights[pair[1]]),
    }


def late_pattern(table: Table) -> dict[Pair, float]:
    """Each late count, with each count known beforehand that it does not keep step with, and by how much.

    A branch that the loss took only in the step is paired with itself.
    """
    late = [name for name in names_in(table) if name.late_in]
    pairs = [(name, known) for name in late for known in (ONE, SAMPLES, name._replace(late_in=""))]
    foreseen = {name.recipe for name in names_in(table) if name.function == BRANCH and not name.late_in}
    unforeseen = [(name, name) for name in late if name.function == BRANCH and name.recipe not in foreseen]
    gaps = {pair: _gap(table, *pair) for pair in pairs if not in_step(table, *pair)}
    return dict.fromkeys(unforeseen, 1.0) | gaps


def extremes(table: Table, among: Sequence[int], pairs: Iterable[Pair]) -> list[int]:
    """The micro-batches with the least and the most of each pair's ratio, or else the first and the last."""
    chosen = set()
    for one, other in pairs:
        ratios = sorted((table[m].get(one, 0) / (table[m].get(other) or 1), m) for m in among)
        if ratios[0][0] != ratios[-1][0]:
            chosen |= {ratios[0][1], ratios[-1][1]}
        if (ratios[0][0], ratios[-1][0]) == (0, 1):  # dividing by a total of 1 would not show
            chosen.add(ratios[-2][1])
    return sorted(chosen or {among[0], among[-1]})


def names_in(table: Table) -> list[Name]:
    return list(dict.fromkeys(name for counts in table for name in counts))


def column(table: Table, name: Name) -> list[float]:
    return [counts.get(name, 0) for counts in table]


def fractions(table: Table, name: Name) -> list[float]:
    """Each micro-batch's part of a count. It is empty if there is nothing to share out."""
    values = column(table, name)
    total = sum(values)
    return [value / total for value in values] if total and math.isfinite(total) else []


def in_step(table: Table, one: Name, other: Name) -> bool:
    return all(map(math.isclose, fractions(table, one), fractions(table, other)))


def _gap(table: Table, one: Name, other: Name) -> float:
    """The most by which a micro-batch's count `one` differs from its share by `other`."""
    differences = (abs(ours - theirs) for ours, theirs in zip(fractions(table, one), fractions(table, other)))
    return abs(sum(column(table, one))) * max(differences)


def _zero_without_labels(fn: LossFn, output: Any, targets: Any) -> Tensor:
    with ZeroWithoutLabels():
        return fn(output, targets)


def _with_divisors(fn: LossFn, divisors: tuple[float, ...], output: Any, targets: Any) -> Tensor:
    with _Divisors(divisors):
        return fn(output, targets)


class _Divisors(TorchFunctionMode):
    """Inside it, the mean cross-entropies take these divisors in turn."""

    def __init__(self, divisors: Iterable[float]) -> None:
        super().__init__()
        self.divisors = list(divisors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.divisors and is_cross_entropy(func, args) and kwargs["reduction"] == "mean":
            return func(*args, **{**kwargs, "reduction": "sum"}) / self.divisors.pop(0)
        return func(*args, **kwargs)
