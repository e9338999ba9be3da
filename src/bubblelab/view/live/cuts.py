"""A widget in which the learner drags the cuts."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import ipywidgets as widgets
import numpy as np
from PIL import Image

from ...analysis.costs import Costs
from ...analysis.partition import partition
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...arguments import require_count, require_cuts
from ...schedules.catalog import schedule
from ...schedules.generators import even_ranges
from ...schedules.schedule import Schedule
from ..figure import INK, MUTED, PINK, WIDTH, figure
from ..plots.marks import add_boxes, add_labels
from ..plots.panel import place
from .dashboard import HALF, WHOLE, Dashboard, comparison, labelled, named
from .picture import LEFT, RIGHT, TITLE, Picture
from .setting import RANGES, Outcome

MOST_STAGES = 8  # each cut has a slider, and they must fit on a screen with the picture
BARS, BELOW = 1.0, 0.3  # inches


def explore_cuts(
    times: Iterable[float], stages: int = 4, *, microbatches: int = 8, cuts: Sequence[int] | None = None
) -> "CutExplorer":
    """A slider for each cut, over a simulated 1F1B step that is shown beside the uniform cut's.

    `times` holds each layer's forward plus backward, in any unit; the forward is taken to be a third of it.
    The sliders start at `cuts`, boundaries as `bl.partition` returns them, or else at the uniform cut.
    """
    times = list(times) if isinstance(times, Iterable) else times
    most = int(RANGES["microbatches"].high)
    if not 2 <= require_count("stages", stages) <= MOST_STAGES:
        raise ValueError(f"explore_cuts takes 2 to {MOST_STAGES} stages; got {stages}.")
    if require_count("microbatches", microbatches) > most:
        raise ValueError(f"explore_cuts takes 1 to {most} micro-batches; got {microbatches}.")
    balanced = partition(times, stages)
    if not any(times):
        raise ValueError("Every layer's time is 0, so there is nothing to balance.")
    return CutExplorer([float(time) for time in times], balanced, microbatches, cuts)


class CutExplorer(Dashboard):
    def __init__(
        self, times: list[float], balanced: list[int], microbatches: int, cuts: Sequence[int] | None
    ) -> None:
        super().__init__("cuts")
        self._times, self._balanced, self._moving = times, balanced, False
        self._uniform = [0, *(part.stop for part in even_ranges(len(times), len(balanced) - 1))]
        start = self._uniform if cuts is None else require_cuts(cuts, len(times), len(balanced) - 1)
        self._bars, self._timelines = _LayerBars(times), Picture(["timeline"])

        # All sliders share one range, so that their handles stand in the order of the cuts.
        self.sliders = [
            _slider(f"cut-{number}", f"rank {number} starts at", cut, len(times) - 1, WHOLE)
            for number, cut in enumerate(start[1:-1], start=1)
        ]
        label, _, most, _ = RANGES["microbatches"]
        self.microbatches = _slider("microbatches", label, microbatches, int(most), HALF)
        self.uniform = named("uniform", widgets.Button(description="Uniform cuts"))
        self.balance = named("balance", widgets.Button(description="Balance by time"))
        self._arrange([self.microbatches, self.uniform, self.balance, *self.sliders])

        for slider in self.sliders:
            slider.observe(self._drag, "value")
        self.microbatches.observe(lambda _: self._show(), "value")
        self.uniform.on_click(lambda _: self._move_to(self._uniform))
        self.balance.on_click(lambda _: self._move_to(self._balanced))
        self._show()

    @property
    def cuts(self) -> list[int]:
        return [0, *(slider.value for slider in self.sliders), len(self._times)]

    def _drag(self, change: Any) -> None:
        """A cut pushes its neighbours along, and stops where a stage would be left with no layer."""
        if self._moving:
            return
        cuts, moved = self.cuts, 1 + self.sliders.index(change.owner)
        stages = len(cuts) - 1
        to = min(max(cuts[moved], moved), len(self._times) - (stages - moved))
        before = [min(cuts[n], to - (moved - n)) for n in range(moved)]
        after = [max(cuts[n], to + (n - moved)) for n in range(moved + 1, stages + 1)]
        self._move_to([*before, to, *after])

    def _move_to(self, cuts: list[int]) -> None:
        self._moving = True
        for slider, cut in zip(self.sliders, cuts[1:]):
            slider.value = cut
        self._moving = False
        self._show()

    def _step(self, name: str, cuts: list[int]) -> Trace:
        order = schedule("1f1b", len(cuts) - 1, self.microbatches.value)
        forwards = [sum(self._times[start:stop]) / 3 for start, stop in pairwise(cuts)]
        return simulate(Schedule(order.rows, name), Costs(forwards))

    def _show(self) -> None:
        choices = {"Your cuts": self.cuts, "Uniform cuts": self._uniform}
        steps = [self._step(name, cuts) for name, cuts in choices.items()]
        self._timelines.draw([Outcome(step, chunks=1) for step in steps])
        strips = [self._bars.draw(self.cuts), self._timelines.image(None)]
        alt = f"Each layer's time, cut at {self.cuts}, above its simulated 1F1B step and the uniform cut's."
        self._paint(Image.fromarray(np.vstack([np.asarray(strip) for strip in strips])), alt)
        self.figures.value = _table(list(choices.values()), steps)

    def __repr__(self) -> str:
        return "<CutExplorer: run this cell in JupyterLab to drag the cuts>"


class _LayerBars:
    """A bar for each layer, with the slowest stage picked out."""

    def __init__(self, times: list[float]) -> None:
        self._times, self._top = np.array(times), 1.3 * max(times)
        self._figure = figure("The time of each layer.", WIDTH, TITLE + BARS + BELOW)
        self._figure.set_layout_engine("none")
        self._axes = ax = self._figure.add_axes((0, 0, 1, 1), autoscale_on=False)
        place(ax, LEFT, TITLE, WIDTH - LEFT - RIGHT, BARS)
        ax.set(xlim=(-0.5, len(times) - 0.5), ylim=(0, self._top))
        ax.set_axis_off()
        title = "Time of each layer, by its number; the slowest stage is pink"
        ax.text(0, 1.08, title, transform=ax.transAxes, size=10, color=INK)

    def draw(self, cuts: list[int]) -> Image.Image:
        ax, times, layers = self._axes, self._times, np.arange(len(self._times))
        for artist in list(ax.collections):
            artist.remove()
        loads = np.add.reduceat(times, cuts[:-1])
        colours = np.repeat(np.where(np.isclose(loads / loads.max(), 1), PINK, MUTED), np.diff(cuts))
        add_boxes(ax, layers - 0.4, layers + 0.4, times / 2, times, facecolors=colours, linewidths=0)
        ax.vlines(np.array(cuts[1:-1]) - 0.5, 0, self._top, color=INK, linewidth=1.2, linestyles="dashed")
        shown = layers[:: -(-len(layers) // 32)]
        add_labels(ax, list(map(str, shown)), shown, -0.12 * self._top, 8.5, MUTED)
        middles = [(start + stop - 1) / 2 for start, stop in pairwise(cuts)]
        add_labels(ax, [f"rank {rank}" for rank in range(len(loads))], middles, 0.9 * self._top, 8.5, INK)
        return self._figure.pixels()


def _table(choices: list[list[int]], steps: list[Trace]) -> str:
    """A column for each choice of cuts."""
    sizes = [np.diff(cuts) for cuts in choices]
    rows = {
        "layers": ("layers, by rank", [_listed(each) for each in sizes]),
        "times": (
            "time for one micro-batch, by rank",
            [_listed(np.divide(step.busy, step.schedule.microbatches)) for step in steps],
        ),
        "held": (
            "peak activations held, in layers, by rank",
            [_listed(each * step.peak_activations) for each, step in zip(sizes, steps)],
        ),
        "makespan": ("step, simulated (time units)", [_listed([step.makespan]) for step in steps]),
        "bubble": ("bubble, simulated", [f"{step.bubble:.1%}" for step in steps]),
    }
    return comparison([step.name for step in steps], rows)


def _listed(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values)


def _slider(name: str, label: str, value: int, most: int, width: str) -> Any:
    return labelled(name, widgets.IntSlider(value, min=1, max=most), label, width)
