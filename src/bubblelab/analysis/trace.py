"""What happened in one step, whether simulated or run."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from os import PathLike

from .causes import Wait, find_critical_path, waits
from .events import Event
from .pacing import is_disturbed
from .trace_data import Kind, TraceData, require_trace
from .trace_files import storage
from .trace_files.clocks import clock_offsets

File = str | PathLike[str]


@dataclass(frozen=True, repr=False)
class Trace(TraceData):
    """A step's events and figures, as in `TraceData`, with its files and the reasons for its waits."""

    @classmethod
    def join(cls, parts: Iterable["Trace"], name: str = "custom", *, one_clock: bool = True) -> "Trace":
        """Merge what each rank recorded into one trace that starts at 0.

        Without `one_clock`, the parts are one whole step, and their clocks are aligned by its messages.
        """
        parts = list(parts) if isinstance(parts, Iterable) else [parts]
        for part in parts:
            require_trace(part)
        recorded = [event for part in parts for event in part.events]
        if not recorded:
            raise ValueError("There is nothing to join: no rank recorded an action.")
        ahead = defaultdict(float, {} if one_clock else clock_offsets(recorded))
        first_start = min(start - ahead[rank] for rank, _, start, _ in recorded)
        zero = defaultdict(lambda: first_start, {rank: first_start + by for rank, by in ahead.items()})
        events = [Event(r, action, start - zero[r], end - zero[r]) for r, action, start, end in recorded]
        transfers = [
            t._replace(start=t.start - zero[t.source], end=t.end - zero[t.target])
            for part in parts
            for t in part.transfers
        ]
        memory = [s._replace(time=max(0.0, s.time - zero[s.rank])) for part in parts for s in part.memory]
        paces = {rank: pace for part in parts for rank, pace in part.paces.items()}
        first = parts[0]
        return cls(first.kind, name, tuple(events), tuple(transfers), tuple(memory), first.device, paces)

    @classmethod
    def load(
        cls,
        path: File | Iterable[File],
        *,
        kind: Kind | None = None,
        step: int | None = None,
        stages: int | None = None,
    ) -> "Trace":
        """Read a CSV table (rank,action,start,end), our JSON, MegatronApp's, or torch.profiler's, one a rank.

        A table is taken as measured unless `kind` says otherwise. `step` chooses among a profiler's steps,
        counting from 0. `stages` is the number of ranks to expect.
        """
        data = storage.load(path, kind, step, stages)
        return cls(**{field.name: getattr(data, field.name) for field in fields(data)})

    def save(self, path: File) -> None:
        """Write a .csv with the actions' times, or a .json that keeps everything and opens in Perfetto."""
        storage.save(self, path)

    def why(self, rank: int, time: float) -> Wait | None:
        """What `rank` waits for at `time`; None if it is busy or has finished."""
        if not isinstance(time, Real) or not float(time) >= 0:
            raise ValueError(f"time must be a number, 0 or more; got {time!r}.")
        gaps = self._waits_by_rank[self.require_rank(rank)]
        begun = bisect_right(gaps, time, key=lambda wait: wait.start)
        if begun > 0 and time < gaps[begun - 1].end:
            return gaps[begun - 1]
        return None

    @cached_property
    def _waits_by_rank(self) -> list[list[Wait]]:
        by_rank: list[list[Wait]] = [[] for _ in self.rows]
        for wait in waits(self):
            by_rank[wait.rank].append(wait)
        return by_rank

    @cached_property
    def critical_path(self) -> tuple[Event, ...]:
        """The events, first to last, that set the makespan: each one held up the next."""
        return find_critical_path(self)

    @cached_property
    def disturbed(self) -> bool:
        """Did a paced run take clearly longer than its own order does at that pace?"""
        return self.kind == "paced" and (self.saved_disturbed or is_disturbed(self))
