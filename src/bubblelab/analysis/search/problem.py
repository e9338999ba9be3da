"""What the search is asked, how it times a candidate, and how good any answer could be.

A candidate is a pattern for each rank: the kinds of its actions. Each kind takes the micro-batches in order.

>>> problem = Problem.of(stages=2, microbatches=2, costs=None, cap=2, kept=1)
>>> problem.spans(["FFIWIW", "FIFIWW"])
[7.0, 6.0]
>>> problem.least_span()
7.0
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from ...arguments import require_count
from ...schedules.memory import activations_held
from ...schedules.schedule import Schedule
from ...schedules.zero_bubble import numbered
from ..costs import Costs, require_costs

Patterns = list[str]
MAX_PAIRS = 100_000  # of stages and micro-batches
ROUNDING = 1e-9


@dataclass(frozen=True)
class Problem:
    stages: int
    microbatches: int
    times: dict[str, list[float]]  # by kind, then by rank
    scales: Sequence[float]
    comm: list[float]  # the time of a transfer between each rank and the next
    cap: float
    kept: float

    @classmethod
    def of(cls, stages: int, microbatches: int, costs: Costs | None, cap: float, kept: float) -> "Problem":
        stages = require_count("stages", stages)
        microbatches = require_count("microbatches", microbatches)
        if stages * microbatches > MAX_PAIRS:
            raise ValueError(
                f"The search takes S times M up to {MAX_PAIRS:,}; got {stages * microbatches:,}."
            )
        costs = require_costs(costs)
        if not isinstance(cap, Real) or not cap >= 1:
            raise ValueError(f"max_activations must be one number for all ranks, at least 1; got {cap!r}.")
        if not isinstance(kept, Real) or not 0 <= kept <= 1:
            raise ValueError(f"kept is a share, from 0 to 1; got {kept!r}.")
        links = [costs.link(rank, rank + 1, stages) for rank in range(stages - 1)]
        # The search does not let transfers queue for a link.
        comm = [link.latency + link.wire_time(size) for link, size in zip(links, costs.cut_bytes(stages))]
        cap = min(float(cap), microbatches) + ROUNDING
        return cls(
            stages, microbatches, costs.durations(stages), costs.scales(microbatches), comm, cap, float(kept)
        )

    def fits(self, forwards: int, inputs: int, weights: int) -> bool:
        """Is a rank within the cap after this many of each kind?"""
        return activations_held(forwards, inputs, weights, self.kept) <= self.cap

    def allows(self, pattern: str) -> bool:
        """Each I after its F, each W after its I, and never over the cap."""
        forwards = inputs = weights = 0
        for kind in pattern:
            if kind == "F":
                forwards += 1
                if not self.fits(forwards, inputs, weights):
                    return False
            elif kind == "I":
                inputs += 1
            else:
                weights += 1
            if not weights <= inputs <= forwards:
                return False
        return True

    def spans(self, patterns: Patterns) -> list[float] | None:
        """Each rank's first start to last end; None for a deadlock."""
        # A search times thousands of candidates. At S=8 and M=24, this loop is twice as quick as filling
        # a Draft, and nine times as quick as making a Schedule to simulate. A test holds the three equal.
        ends: dict[str, list[list[float]]] = {kind: [[] for _ in patterns] for kind in "FIW"}
        position = [0] * self.stages
        first_start = [0.0] * self.stages
        free = [0.0] * self.stages
        awake = [0]
        while awake:
            rank = awake.pop()
            pattern = patterns[rank]
            at = position[rank]
            now = free[rank]
            senders_ends = {
                "F": ends["F"][rank - 1] if rank > 0 else None,
                "I": ends["I"][rank + 1] if rank + 1 < self.stages else None,
                "W": None,
            }
            while at < len(pattern):
                kind = pattern[at]
                own_ends = ends[kind][rank]
                microbatch = len(own_ends)
                sent = senders_ends[kind]
                if sent is not None:
                    if len(sent) <= microbatch:
                        break
                    link = rank - 1 if kind == "F" else rank
                    now = max(now, sent[microbatch] + self.comm[link])
                if at == 0:
                    first_start[rank] = now
                now += self.times[kind][rank] * self.scales[microbatch]
                own_ends.append(now)
                at += 1
            if at > position[rank]:
                position[rank] = at
                free[rank] = now
                awake += [other for other in (rank - 1, rank + 1) if 0 <= other < self.stages]
        if position != [len(pattern) for pattern in patterns]:
            return None
        return [end - start for start, end in zip(first_start, free)]

    def as_schedule(self, patterns: Patterns) -> Schedule:
        moves = [[(rank, kind) for kind in pattern] for rank, pattern in enumerate(patterns)]
        return Schedule((numbered(row, self.microbatches) for row in moves), "Searched")

    def busy(self) -> list[float]:
        return [sum(self.scales) * (f + self._both_halves(rank)) for rank, f in enumerate(self.times["F"])]

    def least_span(self) -> float:
        """No schedule within the cap has a shorter longest span."""
        shortest = min(self.scales)
        f, i, w = ([time * shortest for time in self.times[kind]] for kind in "FIW")
        count = self.microbatches
        slots = int(self.cap)
        owed = self._most_owed(1)  # when a rank starts its last I
        # A micro-batch's way through a rank and back, with the link before that rank, or the one after it.
        trips_in = [f[rank + 1] + i[rank + 1] + 2 * comm for rank, comm in enumerate(self.comm)]
        trips_out = [f[rank] + i[rank] + 2 * comm for rank, comm in enumerate(self.comm)]
        bounds = []
        for rank, busy in enumerate(self.busy()):
            round_trip = sum(trips_in[rank:])
            # Until its first gradient is back, a rank has only forwards to run.
            opening = max(0.0, round_trip - (slots - 1) * self.times["F"][rank] * max(self.scales))
            # Each activation is held for a whole round trip, and only `slots` can be held at once.
            in_turn = math.ceil(count / slots) * (f[rank] + round_trip + i[rank]) + w[rank]
            # Rank 0 starts before this rank's first forward, and ends after its last I has come back.
            to_last_input = opening + count * (f[rank] + i[rank]) + (count - 1 - owed) * w[rank]
            # After its last forward, it has only the backwards of what it holds.
            closing = max(0.0, round_trip - self._most_held_work(rank)) if count > slots else 0.0
            bounds += [busy + opening + closing, in_turn, sum(trips_out[:rank]) + to_last_input + w[0]]
        return max(bounds)

    def _both_halves(self, rank: int) -> float:
        """The search splits every backward, and I and W need not add up to B."""
        return self.times["I"][rank] + self.times["W"][rank]

    def _most_held_work(self, rank: int) -> float:
        """The most I and W time that a rank can have waiting, besides one whole activation."""
        work = [
            whole * self._both_halves(rank) + self._most_owed(whole + 1) * self.times["W"][rank]
            for whole in range(int(self.cap))
        ]
        return max(work) * max(self.scales)

    def _most_owed(self, whole: int) -> int:
        """How many Ws a rank can owe while it holds this many activations whole."""
        others = self.microbatches - whole
        return min(others, int((self.cap - whole) / self.kept)) if self.kept else others
