"""The time and the memory of one schedule on one profiled model, for any cuts."""

import math
from collections import Counter
from functools import cache
from itertools import accumulate, pairwise

from ...schedules.memory import fullest_moments
from ...schedules.schedule import Schedule
from ...schedules.validation import validated_order
from ..simulation import time_order
from ..trace import Trace
from .profile import Profile

Cuts = tuple[int, ...]


class Fitting:
    """A search asks about thousands of cuts, so what depends on the schedule alone is worked out once."""

    def __init__(self, profile: Profile, schedule: Schedule, limit: float | None, copies: int) -> None:
        self.profile = profile
        self.schedule = schedule
        self.limit = math.inf if limit is None else limit
        self.copies = copies  # of each trained weight: its gradient and the optimizer's state
        self.order = validated_order(schedule)
        self.counts = Counter((action.stage, action.kind) for row in schedule.rows for action in row)
        self.own_stages = [sorted({action.stage for action in row}) for row in schedule.rows]
        self.in_flight = [fullest_moments(row) for row in schedule.rows]
        self._times = cache(profile.stage_times)
        self._bytes = cache(self._count_bytes)

    def simulate(self, cuts: Cuts) -> Trace:
        return time_order(self.schedule, self.order, self.profile.costs(cuts, split=True))

    def earliest_ends(self, cuts: Cuts) -> list[float]:
        """For each rank, a time before which no step can end: its first input's journey, then its work."""
        times = [self._times(start, stop) for start, stop in pairwise(cuts)]
        arrivals = list(accumulate((each["F"] for each in times), initial=0.0))
        ends = [arrivals[own[0]] for own in self.own_stages]
        for (stage, kind), count in self.counts.items():
            ends[self.schedule.placement[stage]] += count * times[stage][kind]
        return ends

    def activation_bytes(self, cuts: Cuts) -> list[int]:
        """Each rank's peak, with room for one message into and one out of each of its stages."""
        return [activations for activations, _ in self._bytes_by_rank(cuts)]

    def peak_bytes(self, cuts: Cuts) -> list[int]:
        """The same with each rank's weights, gradients and optimizer state."""
        return [activations + weights for activations, weights in self._bytes_by_rank(cuts)]

    def excess(self, cuts: Cuts) -> list[float]:
        """The bytes by which ranks pass the limit, the worst first. It is empty if all fit."""
        if self.limit == math.inf:
            return []
        return sorted(
            (peak - self.limit for peak in self.peak_bytes(cuts) if peak > self.limit), reverse=True
        )

    def _bytes_by_rank(self, cuts: Cuts) -> list[tuple[int, int]]:
        parts = list(pairwise(cuts))
        return [
            self._bytes(rank, *(parts[stage] for stage in own)) for rank, own in enumerate(self.own_stages)
        ]

    def _count_bytes(self, rank: int, *parts: tuple[int, int]) -> tuple[int, int]:
        """The activations and the weights of a rank whose stages start and stop at these layers."""
        profile = self.profile
        kept = [profile.activation_bytes(start, stop) for start, stop in parts]
        held = max(sum(count * each for count, each in zip(counts, kept)) for counts in self.in_flight[rank])
        inner_cuts = [cut for part in parts for cut in part if 0 < cut < len(profile.layers)]
        messages = sum(profile.layers[cut - 1].output_bytes for cut in inner_cuts)
        layers = {layer for start, stop in parts for layer in range(start, stop)}
        return held + messages, profile.weight_bytes(layers, self.copies)
