"""The explorer's one image, stacked from strips: timelines, their legend, and a row of small charts.

It is redrawn while a slider moves. Making axes and setting text are matplotlib's slow parts, so the axes are
made once, the tick labels are drawn as one artist, and Pillow writes the titles.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import findfont
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from ...analysis.trace import Trace
from ..figure import FAINT, INK, MUTED, PINK, RULE, WIDTH, Colour, Figure, figure
from ..plots.marks import DIGIT_WIDTH, add_boxes, add_labels
from ..plots.panel import add_legend, draw_events, heading, key, place, points_per_unit, rows_height
from .setting import RANGES, Outcome

COLOURS = (MUTED, PINK)  # of the first and the second schedule; the timeline's hues mean F, B and W
CHARTS = ("bubble", "memory", "transfers")
LEFT, RIGHT, TITLE, BELOW, CHART = 0.7, 0.25, 0.32, 0.24, 1.15  # inches
TICK_SIZE, TITLE_SIZE = 8.5, 10  # points

Ticks = dict[float, str]


class Picture:
    def __init__(self, panels: Collection[str]) -> None:
        self._has_timeline = "timeline" in panels
        self._timeline, (self._timeline_axes,) = _strip(1)
        self._chart_names = [name for name in CHARTS if name in panels]
        self._charts, self._chart_axes = _strip(len(self._chart_names))
        self._image = Image.new("RGB", (1, 1), "white")
        self._cursor_spans: list[tuple[float, float]] = []
        self._until = 1.0

    def draw(self, outcomes: Sequence[Outcome]) -> None:
        timelines = []
        for outcome in outcomes:
            if self._has_timeline or outcome.measured:
                timelines.append((outcome.simulated, 1.0))
            if outcome.measured:
                timelines.append((outcome.measured, outcome.unit))
        self._until = max((trace.makespan / unit for trace, unit in timelines), default=1.0)
        strips: list[Image.Image] = []
        self._cursor_spans = []
        for trace, unit in timelines:
            top = sum(strip.height for strip in strips)
            strips.append(self._draw_timeline(trace, self._until * unit))
            dpi = self._timeline.dpi
            self._cursor_spans.append((top + TITLE * dpi - 3, top + strips[-1].height - BELOW * dpi))
        if timelines:
            strips.append(_legend(tuple(key(trace for trace, _ in timelines).items())))
        if self._chart_names:
            strips.append(self._draw_charts(outcomes))
            names = {outcome.title: colour for outcome, colour in zip(outcomes, COLOURS)}
            strips.append(_legend(tuple(names.items()), idle=False))
        self._image = Image.new("RGB", (strips[0].width, sum(strip.height for strip in strips)))
        top = 0
        for strip in strips:
            self._image.paste(strip, (0, top))
            top += strip.height

    def image(self, time: float | None) -> Image.Image:
        """What was last drawn, with a line at `time` across every timeline."""
        if time is None:
            return self._image
        image = self._image.copy()
        x = (LEFT + (WIDTH - LEFT - RIGHT) * time / self._until) * self._timeline.dpi
        for top, bottom in self._cursor_spans:
            ImageDraw.Draw(image).line([(x, top), (x, bottom)], fill=INK, width=3)
        return image

    def _draw_timeline(self, trace: Trace, until: float) -> Image.Image:
        ax, ranks = self._timeline_axes, len(trace.rows)
        rows = 0.85 * rows_height(ranks)
        self._timeline.set_figheight(TITLE + rows + BELOW)
        place(ax, LEFT, TITLE, WIDTH - LEFT - RIGHT, rows)
        _reset(ax, f"{heading(trace)}, bubble {trace.bubble:.1%}", (0, until), (ranks - 0.45, -0.5))
        times = _round_numbers(until, 10, "{:g}" if trace.kind == "simulated" else "{:g} s")
        times[0] = "0 time units" if trace.kind == "simulated" else "0 s"
        _ticks(ax, times, {rank: f"rank {rank}" for rank in range(ranks)})
        draw_events(ax, trace.events)
        return _titled(self._timeline)

    def _draw_charts(self, outcomes: Sequence[Outcome]) -> Image.Image:
        self._charts.set_figheight(TITLE + CHART + BELOW)
        pitch = (WIDTH - RIGHT) / len(self._chart_axes)
        for column, (name, ax) in enumerate(zip(self._chart_names, self._chart_axes)):
            place(ax, LEFT + column * pitch, TITLE, pitch - LEFT, CHART)
            if name == "bubble":
                _bubble_chart(ax, outcomes)
            elif name == "memory":
                held = [np.divide(o.simulated.peak_activations, o.chunks) for o in outcomes]
                _rank_chart(ax, "Peak activations held" + " ÷ v" * any(o.chunks > 1 for o in outcomes), held)
            else:
                _rank_chart(ax, "Transfers sent", [_sent(outcome.simulated) for outcome in outcomes])
        return _titled(self._charts)


def _bubble_chart(ax: Axes, outcomes: Sequence[Outcome]) -> None:
    most = int(RANGES["microbatches"].high)
    has_formula = any(outcome.formula(1) is not None for outcome in outcomes)
    _reset(ax, f"Bubble: {'formula —, ' * has_formula}simulated ●", (0, most), (0, 1))
    _ticks(ax, {m: f"M={m}" if m == 1 else str(m) for m in (1, 16, 32, 48, most)}, _percentages(), grid=True)
    counts = range(1, most + 1)
    for outcome, colour, size in zip(outcomes, COLOURS, (8, 5)):  # equal results must not hide each other
        if outcome.formula(1) is not None:
            ax.plot(counts, np.array([outcome.formula(m) for m in counts]), color=colour, linewidth=size / 4)
        trace = outcome.simulated
        ax.plot(
            trace.schedule.microbatches, trace.bubble, "o", color=colour, ms=size, clip_on=False, zorder=3
        )


def _percentages() -> Ticks:
    return {share: f"{share:.0%}" for share in (0, 0.25, 0.5, 0.75, 1)}


def _rank_chart(ax: Axes, title: str, series: Sequence[np.ndarray]) -> None:
    """A bar for each rank and schedule."""
    ranks, top = len(series[0]), 1.05 * max(1, *(values.max() for values in series))
    _reset(ax, title, (-0.5, ranks - 0.5), (0, top))
    named = range(0, ranks, 1 if ranks <= 6 else 2 if ranks <= 10 else 4)
    _ticks(ax, {r: str(r) if r else "rank 0" for r in named}, _round_numbers(top, 5, "{:g}"), grid=True)
    width = 0.8 / len(series)
    for number, (values, colour) in enumerate(zip(series, COLOURS)):
        left = np.arange(ranks) - 0.4 + number * width
        add_boxes(ax, left, left + width, values / 2, values, facecolors=colour, linewidths=0)


def _sent(trace: Trace) -> np.ndarray:
    return np.bincount([transfer.source for transfer in trace.transfers], minlength=len(trace.rows))


def _strip(panels: int) -> tuple[Figure, list[Axes]]:
    fig = figure("One strip of the explorer's picture.", WIDTH, 0.28)
    fig.set_layout_engine("none")
    axes = [fig.add_axes((0, 0, 1, 1), autoscale_on=False) for _ in range(panels)]
    for ax in axes:
        ax.set_axis_off()
    return fig, axes


@lru_cache(maxsize=64)
def _legend(entries: tuple[tuple[str, Colour | str], ...], idle: bool = True) -> Image.Image:
    fig, _ = _strip(0)
    add_legend(fig, dict(entries), idle=idle)
    return fig.pixels()


def _reset(ax: Axes, title: str, across: tuple[float, float], up: tuple[float, float]) -> None:
    for artist in [*ax.collections, *ax.lines]:
        artist.remove()
    ax.set_label(title)
    ax.set_xlim(across)
    ax.set_ylim(up)


def _titled(fig: Figure) -> Image.Image:
    image = fig.pixels()
    font = _font(TITLE_SIZE * fig.dpi / 72)
    for ax in fig.axes:
        corner = (ax.bbox.x0, (TITLE - 0.09) * fig.dpi)
        ImageDraw.Draw(image).text(corner, str(ax.get_label()), INK, font, anchor="ls")
    return image


@lru_cache
def _font(pixels: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(findfont("DejaVu Sans")), pixels)  # comes with matplotlib


def _round_numbers(top: float, most: int, form: str) -> Ticks:
    values = MaxNLocator(most, steps=[1, 2, 5, 10], integer=True).tick_values(0, top)
    return {value: form.format(value) for value in values if 0 <= value <= top}


def _ticks(ax: Axes, below: Ticks, beside: Ticks, grid: bool = False) -> None:
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    across, down = points_per_unit(ax)
    under = bottom - np.sign(top - bottom) * TICK_SIZE / down
    outside = left - (4 + DIGIT_WIDTH * TICK_SIZE * max(map(len, beside.values())) / 2) / across
    x = [*below, *[outside] * len(beside)]
    y = [*[under] * len(below), *beside]
    add_labels(ax, [*below.values(), *beside.values()], x, y, TICK_SIZE, MUTED)
    rules = [*(beside if grid else []), bottom]
    colours = [*[FAINT] * (len(rules) - 1), RULE]
    add_boxes(ax, left, right, rules, 0.8 / down, facecolors=colours, linewidths=0, clip_on=False, zorder=0)
