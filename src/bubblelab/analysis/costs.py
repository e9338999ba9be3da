"""How long actions and transfers take.

>>> Costs(forward=[1, 2], weight=0.5).durations(2)
{'F': [1, 2], 'B': [2, 4], 'I': [1.5, 3.5], 'W': [0.5, 0.5]}
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

PerStage = float | Sequence[float]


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

    def scales(self, microbatches: int) -> Sequence[float]:
        if self.microbatch_scale is None:
            return [1] * microbatches
        if len(self.microbatch_scale) != microbatches:
            raise ValueError(
                f"microbatch_scale has {len(self.microbatch_scale)} numbers for {microbatches} micro-batches."
            )
        return self.microbatch_scale

    def per_chunk(self, chunks: int) -> "Costs":
        """Read these as a whole rank's costs and give one chunk's, so the model stays the same size."""

        def divide(cost: PerStage) -> PerStage:
            if isinstance(cost, Sequence):
                return tuple(each / chunks for each in cost) * chunks
            return cost / chunks

        return replace(
            self,
            forward=divide(self.forward),
            backward=None if self.backward is None else divide(self.backward),
            weight=None if self.weight is None else divide(self.weight),
        )


def _amount(name: str, value: object) -> Real:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}.")
    return value
