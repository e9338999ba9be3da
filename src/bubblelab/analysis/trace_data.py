"""What a trace holds, and the figures that can be read straight off it.

The code that explains, saves or loads a trace works on this. `Trace` offers that code as methods.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal

from ..arguments import require_count
from ..schedules.actions import Action
from ..schedules.catalog import title
from ..schedules.memory import held_after_each
from ..schedules.schedule import Schedule
from .costs import Costs
from .events import Event, MemorySample, Transfer, is_pair

Kind = Literal["simulated", "measured", "paced"]
KIND_LABELS = {"simulated": "simulated", "measured": "measured", "paced": "measured with paced compute"}


@dataclass(frozen=True, repr=False)
class TraceData:
    """Times start at 0, in seconds for a real run. Each rank's events are in the order it ran them."""

    kind: Kind
    name: str
    events: tuple[Event, ...]
    transfers: tuple[Transfer, ...] = ()
    memory: tuple[MemorySample, ...] = ()  # activation bytes; only a real run has them
    device: str = ""
    paces: dict[int, Costs] = field(default_factory=dict, compare=False)  # by rank, in a paced run
    saved_disturbed: bool = field(default=False, compare=False)  # a file keeps the verdict, not the paces
    # In serving, each pass for which rank 0 waited, with the pass that chose its token; None for an arrival.
    awaited: dict[Action, Action | None] = field(default_factory=dict, compare=False)

    @cached_property
    def rows(self) -> list[list[Event]]:
        """The events of each rank."""
        rows: list[list[Event]] = [[] for _ in range(1 + max((e.rank for e in self.events), default=-1))]
        for event in self.events:
            rows[event.rank].append(event)
        return rows

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(([event.action for event in row] for row in self.rows), self.name)

    @cached_property
    def makespan(self) -> float:
        return max((event.end for event in self.events), default=0.0)

    @cached_property
    def pairs(self) -> dict[Event, Event]:
        """The forward of each overlapped pair, and its backward. Both last as long as the pair does."""
        return {
            first: second for row in self.rows for first, second in pairwise(row) if is_pair(first, second)
        }

    @property
    def busy(self) -> list[float]:
        """The time that each rank spent in actions. An overlapped pair counts once."""
        return [sum(e.end - e.start for e in row if e not in self.pairs) for row in self.rows]

    @property
    def bubble(self) -> float:
        """Idle time over total time, across all ranks and the whole step."""
        return self._idle_share(self.makespan)

    @property
    def span_bubble(self) -> float:
        """The Zero Bubble paper's rate: a step counts as the longest first-start-to-last-end of one rank."""
        return self._idle_share(max((row[-1].end - row[0].start for row in self.rows if row), default=0.0))

    def _idle_share(self, length: float) -> float:
        return max(0.0, 1 - sum(self.busy) / (len(self.rows) * length)) if length else 0.0

    def require_rank(self, rank: int) -> int:
        if require_count("rank", rank, least=0) >= len(self.rows):
            raise ValueError(f"This trace has ranks 0 to {len(self.rows) - 1}; got {rank}.")
        return rank

    def held(self, rank: int, kept: float = 1) -> list[tuple[float, float]]:
        """(time, activations held from then on). `kept` is the share that stays between an I and its W."""
        row = self.rows[rank if rank in range(-len(self.rows), 0) else self.require_rank(rank)]
        if self.schedule.forwards_only:  # no backward will come, so nothing is kept for one
            return [step for event in row for step in ((event.start, 1), (event.end, 0))]
        # A forward takes its memory as it starts, and a backward gives it up as it ends.
        times = [event.start if event.action.kind == "F" else event.end for event in row]
        return list(zip(times, held_after_each((event.action.kind for event in row), kept)))

    @property
    def peak_activations(self) -> list[float]:
        """For each rank, the most forwards begun and not yet finished by a B or a W, counted in chunks."""
        return [max((level for _, level in self.held(rank)), default=0) for rank in range(len(self.rows))]

    @property
    def peak_bytes(self) -> list[int]:
        """For each rank, the most activation bytes measured."""
        if not self.memory:
            raise ValueError(f"This {self.kind} trace has no measured bytes; peak_activations gives counts.")
        return [max((s.bytes for s in self.memory if s.rank == r), default=0) for r in range(len(self.rows))]

    @cached_property
    def disturbed(self) -> bool:
        """What its file said. A `Trace` also holds a run against its `paces`."""
        return self.kind == "paced" and self.saved_disturbed

    @property
    def how_made(self) -> str:
        return KIND_LABELS[self.kind] + (" (disturbed)" if self.disturbed else "")

    @property
    def label(self) -> str:
        """What this is a trace of, and how it was made."""
        s = self.schedule
        chunks = f", v={s.chunks}" if s.chunks > 1 else ""
        return f"{title(self.name)}, S={s.stages}, M={s.microbatches}{chunks}: {self.how_made}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"


def require_trace(trace: object) -> None:
    if not isinstance(trace, TraceData):
        raise ValueError(
            "Expected a trace, such as a run's .trace, bl.simulate(schedule) or bl.Trace.load(path); "
            f"got {trace!r:.60}."
        )
