"""A slider for each cut between layers, over the 1F1B step that the cuts give."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from ....analysis.costs import Costs
from ....analysis.partition import partition
from ....analysis.simulation import simulate
from ....analysis.trace import Trace
from ....arguments import plain_numbers, require_count, require_cuts
from ....schedules.catalog import schedule
from ....schedules.generators import even_ranges
from ....schedules.schedule import Schedule
from ..explorer.setting import RANGES
from ..pages.base import App, Json, on_slider
from ..pages.blocks import button, controls_block, notes_block, slider, table_block
from ..pages.charts import Bar, Chart, chart_block, from_zero, numbered
from ..pages.timeline import timeline_block

MOST_STAGES = 8  # each cut has a slider, and they must fit on a screen with the picture
MOST_MICROBATCHES = int(RANGES["microbatches"].high)


class CutsApp(App):
    LEGEND = {1: "layers of the slowest stage", 0: "other layers"}

    def __init__(
        self,
        times: Iterable[float],
        stages: int = 4,
        microbatches: int = 8,
        cuts: Sequence[int] | None = None,
    ) -> None:
        given = plain_numbers("times", times)
        if not 2 <= require_count("stages", stages) <= MOST_STAGES:
            raise ValueError(f"explore_cuts takes 2 to {MOST_STAGES} stages; got {stages}.")
        self.microbatches = require_count("microbatches", microbatches)
        if self.microbatches > MOST_MICROBATCHES:
            raise ValueError(
                f"explore_cuts takes 1 to {MOST_MICROBATCHES} micro-batches; got {microbatches}."
            )
        self._balanced = partition(given, stages)
        if not any(given):
            raise ValueError("Every layer's time is 0, so there is nothing to balance.")
        self._times = [float(time) for time in given]
        self._uniform = [0, *(part.stop for part in even_ranges(len(given), stages))]
        self.cuts = self._uniform if cuts is None else require_cuts(cuts, len(given), stages)

    def values(self) -> dict[str, Any]:
        cuts = {f"cut-{rank}": cut for rank, cut in enumerate(self.cuts[1:-1], start=1)}
        return {"microbatches": self.microbatches, **cuts}

    def set(self, name: str, value: Any) -> None:
        if name == "uniform":
            self.cuts = self._uniform
        elif name == "balance":
            self.cuts = self._balanced
        elif name == "microbatches":
            self.microbatches = int(on_slider(name, value, 1, MOST_MICROBATCHES))
        elif name in self.values():
            self._drag(int(name.removeprefix("cut-")), value)
        else:
            super().set(name, value)

    def _drag(self, moved: int, value: object) -> None:
        """A cut pushes its neighbours along, and stops where a stage would be left with no layer."""
        stages = len(self.cuts) - 1
        to = int(on_slider("A cut", value, moved, len(self._times) - (stages - moved)))
        before = [min(self.cuts[n], to - (moved - n)) for n in range(moved)]
        after = [max(self.cuts[n], to + (n - moved)) for n in range(moved + 1, stages + 1)]
        self.cuts = [*before, to, *after]

    def spec(self) -> Json:
        size = {"stages": len(self.cuts) - 1, "microbatches": self.microbatches}
        return {"app": "cuts", "arguments": {"times": self._times, **size, "cuts": self.cuts}}

    def _loads(self, cuts: list[int]) -> list[float]:
        return [sum(self._times[start:stop]) for start, stop in pairwise(cuts)]

    def steps(self) -> list[Trace]:
        return [self._step("Your cuts", self.cuts), self._step("Uniform cuts", self._uniform)]

    def _step(self, name: str, cuts: list[int]) -> Trace:
        order = schedule("1f1b", len(cuts) - 1, self.microbatches)
        forwards = [load / 3 for load in self._loads(cuts)]
        return simulate(Schedule(order.rows, name), Costs(forwards))

    def chart(self) -> Chart:
        loads = self._loads(self.cuts)
        bars, regions = [], []
        for rank, (start, stop) in enumerate(pairwise(self.cuts)):
            tone = int(math.isclose(loads[rank], max(loads)))
            regions.append((start - 0.5, stop - 0.5, f"rank {rank}"))
            for layer in range(start, stop):
                time = self._times[layer]
                bars.append(Bar(layer - 0.4, layer + 0.4, time, tone, f"Layer {layer}: {time:.4g}"))
        layers = numbered("layer", range(len(self._times)), 16)
        return Chart("Time of each layer", layers, from_zero(1.3 * max(self._times)), bars, regions=regions)

    def page(self) -> Json:
        steps = self.steps()
        controls = [
            slider("microbatches", RANGES["microbatches"].label, self.microbatches, 1, MOST_MICROBATCHES),
            button("uniform", "Uniform cuts"),
            button("balance", "Balance by time"),
        ]
        # All sliders share one range, so that their handles stand in the order of the cuts.
        cuts = [
            slider(f"cut-{rank}", f"rank {rank} starts at", cut, 1, len(self._times) - 1)
            for rank, cut in enumerate(self.cuts[1:-1], start=1)
        ]
        blocks = [
            controls_block("controls", controls),
            controls_block("cuts", cuts, wide=True),
            notes_block("notes", [self.refusal]),
            chart_block("layers", [self.chart()], self.LEGEND),
            timeline_block("timeline", steps, playable=False),
            self._table(steps),
        ]
        label = f"Each layer's time, cut at {self.cuts}, above its simulated 1F1B step and the uniform cut's."
        return {"label": label, "blocks": blocks}

    def _table(self, steps: list[Trace]) -> Json:
        """A column for each choice of cuts."""
        choices = [self.cuts, self._uniform]
        sizes = [[stop - start for start, stop in pairwise(cuts)] for cuts in choices]
        held = [map(math.prod, zip(layers, step.peak_activations)) for layers, step in zip(sizes, steps)]
        rows = {
            "layers": ("layers, by rank", [_listed(each) for each in sizes]),
            "times": ("time for one micro-batch, by rank", [_listed(self._loads(cuts)) for cuts in choices]),
            "held": ("peak activations held, in layers, by rank", [_listed(each) for each in held]),
            "makespan": ("step, simulated (time units)", [_listed([step.makespan]) for step in steps]),
            "bubble": ("bubble, simulated", [f"{step.bubble:.1%}" for step in steps]),
        }
        return table_block("figures", [step.name for step in steps], rows)


def _listed(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values)
