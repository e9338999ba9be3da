"""How long actions and transfers take.

>>> Costs(forward=[1, 2], weight=0.5).durations(2)
{'F': [1, 2], 'B': [2, 4], 'I': [1.5, 3.5], 'W': [0.5, 0.5]}
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

from ..arguments import plain_numbers, require_count
from ..schedules.actions import Action

PerStage = float | Sequence[float]
PerLink = float | Sequence[float]
PerCut = float | Sequence[float]
PER_STAGE = ("forward", "backward", "weight", "input", "pair_saving")  # the fields of that type


class Link(NamedTuple):
    """What joins two ranks, in either direction."""

    latency: float = 0.0
    bandwidth: float | None = None

    def wire_time(self, size: float) -> float:
        """How long a message of this many bytes occupies the link."""
        return size / self.bandwidth if self.bandwidth else 0


class ByRank(tuple[float, ...]):
    """Chunks' costs that belong to ranks. They are listed for the looped placement, until one is known."""

    ranks: int


@dataclass(frozen=True)
class Costs:
    """The time of one action on one virtual stage: a number, or one number for each virtual stage.

    `backward` is the whole backward (default: twice the forward) and `weight` is its W share (default: half).
    An I takes the rest. Where I and W do not add up to B, give `input`, the time of an I, as well.
    With `input` and no `backward`, B is I + W.
    `comm` is the latency added to every dependency that crosses ranks. With a `bandwidth`, a transfer also
    occupies its link for `message_bytes / bandwidth`, so transfers queue. A real run plans the order of its
    transfers with `message_bytes`, and delays each by its real bytes.
    `comm` and `bandwidth` may list the links: entry r joins ranks r and r+1, and a last entry may join the
    last rank to the first. `message_bytes` may list the cuts: entry s lies between virtual stages s and s+1.
    `microbatch_scale` multiplies the actions of each micro-batch, for micro-batches of unequal work.
    `overlapped` is the time of a pair in a V such as DualPipeV's: a forward and the other chunk's backward
    as one block, which waits for both inputs and sends both results at its end. Without it they run in turn.
    Where stages differ, give `pair_saving` instead: a pair takes its two actions' time, less the mean of
    their stages' savings. `interleaved_overlap` has pairs too.
    """

    forward: PerStage = 1.0
    backward: PerStage | None = None
    weight: PerStage | None = None
    comm: PerLink = 0.0
    bandwidth: float | Sequence[float | None] | None = None
    message_bytes: PerCut = 1.0
    microbatch_scale: Sequence[float] | None = None
    overlapped: float | None = None
    pair_saving: PerStage | None = None
    input: PerStage | None = None

    def __post_init__(self) -> None:
        for name in (*PER_STAGE, "comm", "message_bytes", "microbatch_scale"):
            value = getattr(self, name)
            if isinstance(value, ByRank):
                continue
            value = plain_numbers(name, value)
            object.__setattr__(self, name, value)
            if isinstance(value, tuple):
                for each in value:
                    _amount(name, each)
            elif name == "microbatch_scale" and value is not None:
                raise ValueError(f"microbatch_scale needs one number for each micro-batch; got {value!r}.")
            elif value is not None or name in ("forward", "comm", "message_bytes"):
                _amount(name, value)
        if isinstance(bandwidth := plain_numbers("bandwidth", self.bandwidth), tuple):
            object.__setattr__(self, "bandwidth", tuple(map(_bandwidth, bandwidth)))
        else:
            _bandwidth(self.bandwidth)
        if self.overlapped is not None and _amount("overlapped", self.overlapped) == 0:
            raise ValueError("overlapped must be above 0; leave it out to run a pair's two actions in turn.")
        if self.overlapped is not None and self.pair_saving is not None:
            raise ValueError("overlapped and pair_saving both say how long a pair takes; give one of them.")
        self.savings(self.listed_stages)  # also refuses lists of unequal length, and a W longer than its B

    @property
    def listed_stages(self) -> int:
        """How many virtual stages have costs of their own; 1 where one number serves them all."""
        costs = (getattr(self, name) for name in PER_STAGE)
        return next((len(cost) for cost in costs if isinstance(cost, tuple)), 1)

    def link(self, one: int, other: int, ranks: int) -> Link:
        """The link between two of a pipeline's ranks.

        >>> Costs(comm=[0, 5, 0], bandwidth=100).link(2, 1, ranks=4)
        Link(latency=5, bandwidth=100)
        """
        latency, bandwidth = self.comm, self.bandwidth
        if isinstance(latency, Sequence):
            latency = latency[_link_number("comm", len(latency), one, other, ranks)]
        if isinstance(bandwidth, Sequence):
            bandwidth = bandwidth[_link_number("bandwidth", len(bandwidth), one, other, ranks)]
        return Link(latency, bandwidth)

    def cut_bytes(self, virtual_stages: int) -> Sequence[float]:
        """The size of a message at each cut: an activation going forward, or its gradient coming back."""
        cuts = virtual_stages - 1
        if not isinstance(self.message_bytes, Sequence):
            return [self.message_bytes] * cuts
        if len(self.message_bytes) != cuts:
            raise ValueError(
                f"message_bytes has {len(self.message_bytes)} sizes for {virtual_stages} virtual stages; "
                f"give {cuts}, one for each cut between them."
            )
        return self.message_bytes

    def durations(self, virtual_stages: int) -> dict[str, list[float]]:
        """`durations(n)[kind][stage]` is the time of that action."""
        forward = self._spread("forward", virtual_stages, [])
        backward = self._spread("backward", virtual_stages, [2 * f for f in forward])
        weight = self._spread("weight", virtual_stages, [b / 2 for b in backward])
        for b, w in zip(backward, weight):
            if w > b and self.input is None:
                raise ValueError(f"weight ({w}) is a share of backward ({b}), so it cannot be larger.")
        input_half = self._spread("input", virtual_stages, [b - w for b, w in zip(backward, weight)])
        if self.backward is None and self.input is not None:
            backward = [i + w for i, w in zip(input_half, weight)]
        return {"F": forward, "B": backward, "I": input_half, "W": weight}

    def savings(self, virtual_stages: int) -> list[float]:
        """`pair_saving` for each virtual stage."""
        savings = self._spread("pair_saving", virtual_stages, [0] * virtual_stages)
        times = self.durations(virtual_stages)
        if any(saving > f + b for saving, f, b in zip(savings, times["F"], times["B"])):
            raise ValueError("pair_saving cannot be more than a forward and a backward take together.")
        return savings

    @property
    def has_pairs(self) -> bool:
        return self.overlapped is not None or self.pair_saving is not None

    def _spread(self, name: str, virtual_stages: int, default: list[float]) -> list[float]:
        value = getattr(self, name)
        if not isinstance(value, tuple):
            return default if value is None else [value] * virtual_stages
        if len(value) != virtual_stages:
            raise ValueError(
                f"{name} has {len(value)} costs for {virtual_stages} virtual stages; give one for each."
            )
        return list(value)

    def duration(self, action: Action) -> float:
        by_stage = self._listed_durations[action.kind]
        cost = by_stage[action.stage] if len(by_stage) > 1 else by_stage[0]
        return cost * self.microbatch_scale[action.microbatch] if self.microbatch_scale else cost

    @cached_property
    def _listed_durations(self) -> dict[str, list[float]]:
        return self.durations(self.listed_stages)

    def scales(self, microbatches: int) -> Sequence[float]:
        if self.microbatch_scale is None:
            return [1] * microbatches
        if len(self.microbatch_scale) != microbatches:
            raise ValueError(
                f"microbatch_scale has {len(self.microbatch_scale)} numbers for {microbatches} micro-batches."
            )
        return self.microbatch_scale

    def per_chunk(self, chunks: int) -> "Costs":
        """Read these as a whole rank's costs and give one chunk's, so the model stays the same size.

        A list has one cost for each rank, which stays with that rank wherever a schedule puts the chunks.
        """
        chunks = require_count("chunks", chunks)

        def divide(cost: PerStage) -> PerStage:
            if not isinstance(cost, Sequence):
                return cost / chunks
            divided = ByRank([each / chunks for each in cost] * chunks)
            divided.ranks = cost.ranks if isinstance(cost, ByRank) else len(cost)
            return divided

        overlapped = None if self.overlapped is None else self.overlapped / chunks
        return replace(self._with_each_cost(divide), overlapped=overlapped)

    def placed(self, placement: Mapping[int, int], ranks: int) -> "Costs":
        """Give each virtual stage the costs that `per_chunk` made for the rank that holds it.

        >>> Costs([2, 8]).per_chunk(2).placed({0: 0, 1: 1, 2: 1, 3: 0}, ranks=2).forward
        (1.0, 4.0, 4.0, 1.0)
        """

        def place(cost: PerStage) -> PerStage:
            if not isinstance(cost, ByRank):
                return cost
            if cost.ranks != ranks or placement.keys() != set(range(len(cost))):
                return tuple(cost)
            return tuple(cost[placement[stage]] for stage in range(len(cost)))

        return self._with_each_cost(place)

    def _with_each_cost(self, change: Callable[[PerStage], PerStage]) -> "Costs":
        costs = {name: getattr(self, name) for name in PER_STAGE}
        changed: dict[str, Any] = {name: change(cost) for name, cost in costs.items() if cost is not None}
        return replace(self, **changed)


def require_costs(costs: object) -> Costs:
    """`costs`, or the default ones for None."""
    if not isinstance(costs, Costs | None):
        raise ValueError(f"Expected costs such as bl.Costs(forward=1, backward=2); got {costs!r:.60}.")
    return costs or Costs()


def _link_number(name: str, listed: int, one: int, other: int, ranks: int) -> int:
    can_be_ring = ranks > 2  # two ranks have only one link between them
    if listed != ranks - 1 and not (can_be_ring and listed == ranks):
        ring = f", or {ranks} with the link from the last rank to the first" if can_be_ring else ""
        raise ValueError(
            f"{name} lists {listed} links for {ranks} ranks; give {ranks - 1}, one for each pair of "
            f"neighbouring ranks{ring}."
        )
    low, high = sorted((one, other))
    if high == low + 1:
        return low
    if (low, high) != (0, ranks - 1):
        raise ValueError(
            f"This schedule sends between ranks {low} and {high}, but {name} lists only the links between "
            "neighbouring ranks. Give one number for all links."
        )
    if listed < ranks:
        raise ValueError(
            f"This schedule also sends between rank {high} and rank 0; add that link at the end of {name}."
        )
    return high


def _bandwidth(value: object) -> Real | None:
    if value in (None, math.inf):
        return None
    amount = _amount("bandwidth", value)
    if amount == 0:
        raise ValueError("bandwidth must be above 0; leave it out for a link with no limit.")
    return amount


def _amount(name: str, value: object) -> Real:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}.")
    return value
