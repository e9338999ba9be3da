"""Choose a schedule and its cuts from a profile.

>>> from .profile import LayerProfile
>>> block = LayerProfile("block", forward=1, backward=2, input=2, weight=2)
>>> head = LayerProfile("head", forward=3, backward=6, input=6, weight=6)
>>> choice = tune(Profile((block, block, block, head)), stages=2, microbatches=8, schedules=["gpipe"])
>>> choice.cuts, choice.predicted.makespan
([0, 3, 4], 81.0)
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...arguments import require_count, require_positive
from ...schedules.catalog import CATALOG, lookup, schedule, title
from ...schedules.exports import Cut, megatron_layout, torchtitan_pipeline
from ...schedules.generators import even_ranges
from ...schedules.schedule import Schedule
from ...tables import milliseconds, size, table
from ..costs import Costs
from ..trace import Trace
from .cuts import best_cuts
from .fitting import Cuts, Fitting
from .profile import Profile

MOST_CHUNKS = 4


@dataclass(frozen=True, repr=False)
class Choice:
    """A schedule and cuts to give `bl.Pipeline`. It prints with its rivals, and why it beat them."""

    schedule: Schedule
    cuts: list[int]
    predicted: Trace  # simulated, in seconds
    costs: Costs  # from which it was simulated
    activation_bytes: list[int]  # each rank's peak
    peak_bytes: list[int]  # the same with weights, gradients and the optimizer's state
    fits: bool
    proven: bool  # no other cuts are faster under this schedule
    profile: Profile  # that it was chosen from
    rivals: tuple["Choice", ...] = ()  # every other schedule with its own best cuts, the fastest first
    reason: str = ""

    @property
    def label(self) -> str:
        chunks = f", v={self.schedule.chunks}" if self.schedule.chunks > 1 else ""
        return title(self.schedule.name) + chunks

    def megatron_layout(self) -> str:
        """The cuts, for Megatron-LM's --pipeline-model-parallel-layout."""
        return megatron_layout(self._cut())

    def torchtitan_settings(self, csv: str | Path | None = None) -> dict[str, Any]:
        """The schedule and the cuts. An order that torchtitan lacks is written to `csv`."""
        return torchtitan_pipeline(self._cut(), csv)

    def _cut(self) -> Cut:
        """Both frameworks count blocks alone, where `cuts` counts the embedding and the head too."""
        names = [layer.name for layer in self.profile.layers]
        kinds = set(names[1:-1])
        if len(kinds) != 1 or kinds & {names[0], names[-1]}:
            raise ValueError(
                "Megatron-LM and torchtitan cut an embedding, blocks of one class, and a head. Profile the "
                f"model as such a list, with the last norm inside the head; this one is {names!s:.200}."
            )
        layers = [stop - start for start, stop in pairwise(self.cuts)]
        layers[0] -= 1
        layers[-1] -= 1
        tied = any(group.layers == {0, len(names) - 1} for group in self.profile.weights)
        return Cut(self.schedule.name, self.schedule.stages, self.schedule.microbatches, tuple(layers), tied)

    def __repr__(self) -> str:
        rows = [["schedule", "cuts", "step, ms", "bubble", "fullest rank"]]
        for each in (self, *self.rivals):
            cuts = str(each.cuts) + ("" if each.proven else "*")
            step = milliseconds(each.predicted.makespan)
            memory = size(max(each.peak_bytes)) + ("" if each.fits else " (too much)")
            rows.append([each.label, cuts, step, f"{each.predicted.bubble:.0%}", memory])
        lines = [self.reason, table(rows)]
        if not all(each.proven for each in (self, *self.rivals)):
            lines.append("* The best cuts found; there were too many to try them all.")
        return "\n".join(filter(None, lines))


def tune(
    profile: Profile,
    stages: int,
    microbatches: int,
    *,
    memory_limit: float | None = None,
    optimizer_states: int = 2,
    schedules: Iterable[str] | None = None,
) -> Choice:
    """The named schedule, v and cuts whose simulated step is the shortest. The update is not part of it.

    Args:
        profile: From `bl.profile`, on one micro-batch of the size that the pipeline will run.
        memory_limit: The bytes that one rank may hold in weights, gradients, optimizer state, saved
            activations and messages. Leave room for PyTorch itself, and for what a backward needs briefly.
        optimizer_states: The numbers that the optimizer keeps for each trained one: 2 for Adam, 0 for SGD.
        schedules: The names to choose from; by default, all.
    """
    if not isinstance(profile, Profile):
        raise ValueError(f"tune needs what bl.profile(model, ...) returns; got {profile!r:.60}.")
    stages = require_count("stages", stages)
    microbatches = require_count("microbatches", microbatches)
    require_positive("memory_limit", memory_limit)
    copies = 1 + require_count("optimizer_states", optimizer_states, least=0)
    layers = len(profile.layers)
    choices = []
    for candidate in _candidates(_names(schedules), stages, microbatches, layers):
        fitting = Fitting(profile, candidate, memory_limit, copies)
        choices.append(_choice(fitting, *best_cuts(fitting)))
    if not choices:
        raise ValueError(f"{layers} layers cannot fill the virtual stages of {stages} ranks; lower S or v.")
    choices.sort(key=_merit)
    best = next((choice for choice in choices if choice.fits), None)
    if best is None:
        least = min(choices, key=lambda choice: max(choice.peak_bytes))
        raise ValueError(
            f"Nothing was found that fits in {memory_limit:,.0f} bytes a rank. The least is "
            f"{max(least.peak_bytes):,} bytes, for {least.label} with cuts {least.cuts}; raise memory_limit, "
            "use more stages, or profile a smaller micro-batch."
        )
    best = replace(best, rivals=tuple(choice for choice in choices if choice is not best))
    return replace(best, reason=_reason(best, profile))


def _names(schedules: Iterable[str] | None) -> list[str]:
    if schedules is None:
        return list(CATALOG)
    if isinstance(schedules, str):
        return [schedules]
    names = list(schedules) if isinstance(schedules, Iterable) else []
    if not names:
        raise ValueError(f"schedules must be a list of names, such as ['1f1b']; got {schedules!r:.60}.")
    return names


def _candidates(names: list[str], stages: int, microbatches: int, layers: int) -> Iterator[Schedule]:
    for name in names:
        usual = lookup(name).usual_chunks
        for chunks in [usual] if usual else range(2, MOST_CHUNKS + 1):
            if stages * chunks <= layers:
                yield schedule(name, stages, microbatches, chunks)


def _choice(fitting: Fitting, cuts: Cuts, proven: bool) -> Choice:
    return Choice(
        fitting.schedule,
        list(cuts),
        fitting.simulate(cuts),
        fitting.profile.costs(cuts, split=True),
        fitting.activation_bytes(cuts),
        fitting.peak_bytes(cuts),
        fits=not fitting.excess(cuts),
        proven=proven,
        profile=fitting.profile,
    )


def _merit(choice: Choice) -> tuple[float, int]:
    """Of two steps that differ only by rounding, the one with less memory is the better."""
    return round(choice.predicted.makespan, 10), max(choice.peak_bytes)


def _reason(best: Choice, profile: Profile) -> str:
    step = best.predicted.makespan
    stages = best.schedule.stages
    lines = [f"{best.label} with cuts {best.cuts}: a simulated step of {milliseconds(step)} ms."]
    even = (0, *(part.stop for part in even_ranges(len(profile.layers), stages)))
    plain = profile.simulate(schedule("1f1b", stages, best.schedule.microbatches), even)
    lines.append(f"1F1B with the even cuts {list(even)} would take {milliseconds(plain.makespan)} ms.")
    busiest = [milliseconds(max(trace.busy)) for trace in (best.predicted, plain)]
    lines.append(
        f"The busiest rank works for {busiest[0]} ms in the first, and {busiest[1]} ms in the second."
    )
    if any(lookup(each.schedule.name).splits_backward for each in (best, *best.rivals)):
        lines.append(f"A split backward is priced as measured: {profile.split_price:.2f} times a whole one.")
        if profile.split_price < 0.95:
            lines.append("Splitting saves no work, so that is noise: profile again, with more repeats.")
    if any(not rival.fits for rival in best.rivals):
        lines.append("The memory limit rules out the schedules marked 'too much'.")
    return "\n".join(lines)
