"""How long actions and transfers take.

>>> Costs(forward=[1, 2], weight=0.5).durations(2)
{'F': [1, 2], 'B': [2, 4], 'I': [1.5, 3.5], 'W': [0.5, 0.5]}
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

from ..arguments import require_count
from ..schedules.actions import Action

PerStage = float | Sequence[float]


class ByRank(tuple[float, ...]):
    """Chunks' costs that belong to ranks. They are listed for the looped placement, until one is known."""

    ranks: int


@dataclass(frozen=True)
class Costs:
    """The time of one action on one virtual stage: a number, or one number for each virtual stage.

    `backward` is the whole backward (default: twice the forward) and `weight` is its W share (default: half).
    `comm` is the latency added to every dependency that crosses ranks. With a `bandwidth`, a transfer also
    occupies its link for `message_bytes / bandwidth`, so transfers queue. A real run plans the order of its
    transfers with `message_bytes`, and delays each by its real bytes.
    `microbatch_scale` multiplies the actions of each micro-batch, for micro-batches of unequal work.
    """

    forward: PerStage = 1.0
    backward: PerStage | None = None
    weight: PerStage | None = None
    comm: float = 0.0
    bandwidth: float | None = None
    message_bytes: float = 1.0
    microbatch_scale: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name in ("forward", "backward", "weight", "microbatch_scale"):
            value = getattr(self, name)
            if isinstance(value, ByRank):
                continue
            if isinstance(value, Iterable) and not isinstance(value, str):
                object.__setattr__(self, name, tuple(_amount(name, each) for each in value))
            elif name == "microbatch_scale" and value is not None:
                raise ValueError(f"microbatch_scale needs one number for each micro-batch; got {value!r}.")
            elif value is not None or name == "forward":
                _amount(name, value)
        _amount("comm", self.comm)
        _amount("message_bytes", self.message_bytes)
        if self.bandwidth not in (None, math.inf) and _amount("bandwidth", self.bandwidth) == 0:
            raise ValueError("bandwidth must be above 0; leave it out for a link with no limit.")
        self.durations(self.listed_stages)  # refuses lists of unequal length, and a W longer than its B

    @property
    def listed_stages(self) -> int:
        """How many virtual stages have costs of their own; 1 where one number serves them all."""
        for cost in (self.forward, self.backward, self.weight):
            if isinstance(cost, tuple):
                return len(cost)
        return 1

    @property
    def wire_time(self) -> float:
        """How long one transfer occupies its link."""
        return self.message_bytes / self.bandwidth if self.bandwidth else 0

    def durations(self, virtual_stages: int) -> dict[str, list[float]]:
        """`durations(n)[kind][stage]` is the time of that action."""

        def spread(name: str, default: list[float]) -> list[float]:
            value = getattr(self, name)
            if not isinstance(value, tuple):
                return default if value is None else [value] * virtual_stages
            if len(value) != virtual_stages:
                raise ValueError(
                    f"{name} has {len(value)} costs for {virtual_stages} virtual stages; give one for each."
                )
            return list(value)

        forward = spread("forward", [])
        backward = spread("backward", [2 * f for f in forward])
        weight = spread("weight", [b / 2 for b in backward])
        for b, w in zip(backward, weight):
            if w > b:
                raise ValueError(f"weight ({w}) is a share of backward ({b}), so it cannot be larger.")
        return {"F": forward, "B": backward, "I": [b - w for b, w in zip(backward, weight)], "W": weight}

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

        return self._with_each_cost(divide)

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
        return replace(
            self,
            forward=change(self.forward),
            backward=None if self.backward is None else change(self.backward),
            weight=None if self.weight is None else change(self.weight),
        )


def _amount(name: str, value: object) -> Real:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}.")
    return value
