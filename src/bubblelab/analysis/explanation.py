"""Where a step's time goes. Its own order is replayed three times, each nearer to what happened.

>>> from ..schedules.catalog import schedule
>>> from .simulation import simulate
>>> heavy_last = simulate(schedule("1f1b", stages=2, microbatches=4), Costs(forward=[1, 3]))
>>> report = Explanation(heavy_last)
>>> report.work, report.causes
(24.0, {'fill': 6.0, 'stages': 9.0, 'microbatches': 0.0, 'overhead': 0.0})
>>> report.slowest, heavy_last.makespan, report.mended(rank=1).makespan
(1, 39.0, 15.0)
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from statistics import fmean
from typing import TypeVar

from ..arguments import require_count
from ..tables import table
from .causes import ROUNDING, inputs_of
from .collector import young_collections_only
from .costs import Costs
from .replay import Replay
from .trace import Trace
from .trace_data import require_trace
from .trace_files.clocks import on_one_clock, without_waits

Key = TypeVar("Key", bound=Hashable)
PAIR = "F&B"  # an overlapped pair is a kind of its own, since its time cannot be shared out

# Each cause is what a step gains in length when its actions are timed like this.
TIMED_AS = {
    "work": "a rank's mean busy time",
    "fill": "every action at its kind's mean",
    "stages": "every action at its stage's mean",
    "microbatches": "every action at its own duration",
    "overhead": "with the links and the gaps between actions",
}


class Explanation:
    """`work` and the four `causes` add up to the trace's makespan; `makespans` has the running totals."""

    def __init__(self, trace: Trace) -> None:
        require_trace(trace)
        trace = _in_floats(trace)
        with young_collections_only():
            replay = Replay(trace)
            if any(event.start < maker.end for event, maker in inputs_of(trace.events).items()):
                trace = _with_work_alone(trace)
                replay = Replay(trace)
            self.trace, self._replay = trace, replay
            paired = {*trace.pairs, *trace.pairs.values()}
            self._keys = keys = [
                (e.action.stage, PAIR if e in paired else e.action.kind) for e in replay.events
            ]
            kind_means = _means((kind for _, kind in keys), replay.durations)
            stage_means = _means(keys, replay.durations)
            self.replayed = replay.trace(replay.durations)
            self.makespans = {
                "fill": replay.makespan([kind_means[kind] for _, kind in keys]),
                "stages": replay.makespan([stage_means[key] for key in keys]),
                "microbatches": self.replayed.makespan,
                "overhead": trace.makespan,
            }
        self._stage_means = stage_means
        busy = trace.busy
        rounding = ROUNDING * trace.makespan
        self.work = fmean(busy)
        self.slowest = next(rank for rank, time in enumerate(busy) if time >= max(busy) - rounding)
        lengths = pairwise([self.work, *self.makespans.values()])
        self.causes = {
            cause: after - before if abs(after - before) > rounding else 0.0
            for cause, (before, after) in zip(self.makespans, lengths)
        }

    @property
    def costs(self) -> Costs:
        """Each virtual stage's mean times, to try another schedule on these stages. The links are free."""
        schedule = self.trace.schedule
        forward = [self._stage_means[stage, "F"] for stage in range(schedule.virtual_stages)]
        kinds = {kind for _, kind in self._stage_means}
        if kinds == {"F"}:
            raise ValueError("This trace has only forwards, so it does not say what a backward costs.")
        # A stage may run some backwards whole and others split, as under DualPipeV.
        counts = Counter(stage for stage, kind in self._keys if kind in ("B", "I"))
        backward = [0.0] * schedule.virtual_stages
        for (stage, kind), duration in zip(self._keys, self._replay.durations):
            if kind not in ("F", PAIR):
                backward[stage] += duration / counts[stage]
        overlapped = fmean(pair.end - pair.start for pair in self.trace.pairs) if PAIR in kinds else None
        if "W" not in kinds:
            return Costs(forward, backward, overlapped=overlapped)
        weight = [min(b, self._stage_means.get((stage, "W"), b / 2)) for stage, b in enumerate(backward)]
        return Costs(forward, backward, weight, overlapped=overlapped)

    def mended(self, rank: int | None = None, *, stage: int | None = None) -> Trace:
        """The replay, had this rank, or this virtual stage, been as quick on average as the others.

        Its micro-batches keep their proportions, and nothing slows down. The work saved is gone, not moved.
        """
        ailing = self._chosen_stages(rank, stage)
        others: dict[str, list[float]] = defaultdict(list)
        for (each, kind), mean in self._stage_means.items():
            if each not in ailing:
                others[kind].append(mean)
        if not others:
            raise ValueError("Mending makes a stage like the others, and this trace has no others.")
        usual = {kind: fmean(means) for kind, means in others.items()}
        factors = {
            (each, kind): usual[kind] / mean
            for (each, kind), mean in self._stage_means.items()
            if each in ailing and mean > usual.get(kind, mean)
        }
        durations = [time * factors.get(key, 1) for key, time in zip(self._keys, self._replay.durations)]
        what = f"rank {rank}" if stage is None else f"stage {stage}"
        return self._replay.trace(durations, f"with {what} mended")

    def _chosen_stages(self, rank: int | None, stage: int | None) -> set[int]:
        placement = self.trace.schedule.placement
        if (rank is None) == (stage is None):
            raise ValueError("Say what to mend: either rank= or stage=.")
        if stage is not None:
            if require_count("stage", stage, least=0) not in placement:
                raise ValueError(f"This trace has virtual stages 0 to {max(placement)}; got {stage}.")
            return {stage}
        if require_count("rank", rank, least=0) not in placement.values():
            raise ValueError(f"This trace has ranks 0 to {len(self.trace.rows) - 1}; got {rank}.")
        return {each for each, holder in placement.items() if holder == rank}

    def table(self) -> str:
        trace = self.trace
        unit = "time" if trace.kind == "simulated" else "seconds"
        digits = 3 if trace.makespan >= 0.1 else 6
        totals = {"work": self.work, **self.makespans}
        rows = [["", unit, "share", "so far", ""]]
        for name, time in {"work": self.work, **self.causes}.items():
            share = time / trace.makespan if trace.makespan else 0
            rows.append(
                [name, f"{time:.{digits}f}", f"{share:.1%}", f"{totals[name]:.{digits}f}", TIMED_AS[name]]
            )
        where = f" on {trace.device}" if trace.device else ""
        lines = [trace.label + where, table(rows, left=(0, 4)), self._about_slowest()]
        if min(self.causes.values()) < 0:
            lines.append(
                "A cause below 0 saved time: with that unevenness, the step is shorter than without it."
            )
        return "\n".join(lines)

    def _about_slowest(self) -> str:
        most = self.trace.busy[self.slowest]
        if most - self.work <= ROUNDING * self.trace.makespan:
            return "Every rank has the same work."
        gain = 1 - self.mended(self.slowest).makespan / self.replayed.makespan
        return (
            f"Rank {self.slowest} has the most work: {most / self.work:.2f} times the mean.\n"
            f"Were it as quick as the others, the replay would be {gain:.0%} shorter."
        )

    def __repr__(self) -> str:
        return self.table()


def _with_work_alone(trace: Trace) -> Trace:
    """A recorder's action may include its wait for a message, and its ranks may have different clocks."""
    events = tuple(without_waits(on_one_clock(list(trace.events))))
    return Trace.join([replace(trace, events=events, transfers=(), memory=())], trace.name)


def _in_floats(trace: Trace) -> Trace:
    """A simulation keeps fractions exact, and Python 3.11 cannot print one to so many decimals."""
    if not any(isinstance(event.end, Fraction) for event in trace.events):
        return trace
    events = (event._replace(start=float(event.start), end=float(event.end)) for event in trace.events)
    return replace(trace, events=tuple(events))


def _means(keys: Iterable[Key], durations: Iterable[float]) -> dict[Key, float]:
    groups: dict[Key, list[float]] = defaultdict(list)
    for key, duration in zip(keys, durations):
        groups[key].append(duration)
    return {key: fmean(group) for key, group in groups.items()}
