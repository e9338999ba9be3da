"""What the explorer's controls say, and what follows from that. No widgets and no drawing."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from ...analysis.costs import Costs
from ...analysis.formulas import bubble_formula
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...arguments import require_count
from ...schedules.actions import ScheduleError
from ...schedules.catalog import lookup, schedule, title


class Range(NamedTuple):
    label: str
    low: float
    high: float
    step: float


RANGES = {
    "stages": Range("stages, S", 1, 16, 1),
    "microbatches": Range("micro-batches, M", 1, 64, 1),
    "chunks": Range("chunks, v", 1, 4, 1),
    "backward": Range("backward cost", 0.5, 4, 0.05),
    "link": Range("link delay", 0, 4, 0.05),
}

# Seconds. A forward much shorter than SHORTEST_FORWARD would measure the operating system, not the schedule.
USUAL_RUN, LONGEST_RUN, SHORTEST_FORWARD, LONGEST_FORWARD = 4.0, 30.0, 0.01, 0.08


@dataclass(frozen=True)
class Outcome:
    """One schedule at the current setting."""

    simulated: Trace
    chunks: int
    measured: Trace | None = None
    unit: float = 1.0  # the seconds that one time unit took in `measured`

    @property
    def title(self) -> str:
        return title(self.simulated.name) + (f", v={self.chunks}" if self.chunks > 1 else "")

    def formula(self, microbatches: int) -> float | None:
        bubble = bubble_formula(self.simulated.name, len(self.simulated.rows), microbatches, self.chunks)
        return None if bubble is None else float(bubble)


@dataclass(frozen=True)
class Setting:
    """Costs are in time units: one unit is a forward through all that one rank holds."""

    schedule: str
    compare: str | None
    stages: int
    microbatches: int
    chunks: int
    backward: float
    link: float

    def __post_init__(self) -> None:
        lookup(self.schedule)
        if self.compare:
            lookup(self.compare)
        for name, (_, low, high, step) in RANGES.items():
            value = getattr(self, name)
            if step == 1:
                require_count(name, value)
            if not isinstance(value, Real) or not low <= float(value) <= high:
                raise ValueError(f"The explorer takes {name} from {low} to {high}; got {value!r}.")

    def costs(self, chunks: int, unit: float = 1.0) -> Costs:
        """One chunk's costs, so that the model stays the same size whatever v is."""
        return Costs(unit, self.backward * unit, comm=self.link * unit).per_chunk(chunks)

    def simulate(self) -> tuple[list[Outcome], list[str]]:
        """The schedules that exist at this setting, and sentences about what was refused or not used."""
        names = list(dict.fromkeys(name for name in (self.schedule, self.compare) if name))
        outcomes, notes = [], []
        for name in names:
            chunks = lookup(name).usual_chunks or self.chunks
            try:
                plan = schedule(name, self.stages, self.microbatches, chunks)
                outcomes.append(Outcome(simulate(plan, self.costs(chunks)), chunks))
            except ScheduleError as refusal:
                notes.append(str(refusal))
        if self.chunks > 1 and outcomes and all(outcome.chunks != self.chunks for outcome in outcomes):
            fixed = " and ".join(f"{title(o.simulated.name)} keeps v={o.chunks}" for o in outcomes)
            notes.append(f"{fixed}; choose {title('interleaved')} to vary it.")
        return outcomes, notes


def seconds_per_unit(outcomes: Sequence[Outcome]) -> float:
    """A pace at which running all of `outcomes` takes a few seconds."""
    units = sum(outcome.simulated.makespan for outcome in outcomes)
    chunks = max(outcome.chunks for outcome in outcomes)
    unit = max(SHORTEST_FORWARD * chunks, min(LONGEST_FORWARD, USUAL_RUN / units))
    if unit * units > LONGEST_RUN:
        raise ValueError(
            f"A run slow enough to time well would take {unit * units:.0f} s here; "
            f"lower S, M or v to bring it under {LONGEST_RUN:.0f} s."
        )
    return unit
