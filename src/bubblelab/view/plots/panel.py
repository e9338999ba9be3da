"""One panel of a description on one pair of axes: a row for each rank and a box for each action."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb, to_rgba_array
from matplotlib.patches import Patch

from ..description import Json
from ..figure import INK, MUTED, Figure
from .marks import DIGIT_WIDTH, add_boxes, add_labels

FADE = 0.72  # of the way to white
BOX_HEIGHT = 0.84  # of a row
SMALLEST_TEXT, LARGEST_TEXT = 5.5, 9.0  # points
FAULT_STYLE: dict[str, Any] = {"facecolor": "none", "edgecolor": "#E0243F", "linewidth": 2.2}


def rows_height(ranks: int) -> float:
    """Inches for a panel: roomy rows for a few ranks, thinner ones for many."""
    return min(0.3 * ranks, 0.9 + 0.13 * ranks, 4.5)


def add_placed(
    fig: Figure, left: float, top: float, width: float, height: float, sharex: Axes | None = None
) -> Axes:
    """Axes at inches from the figure's top left corner. A layout engine would draw everything twice."""
    fig.set_layout_engine("none")
    across, down = fig.get_size_inches()
    return fig.add_axes(
        (left / across, 1 - (top + height) / down, width / across, height / down), sharex=sharex
    )


def frame(ax: Axes, ranks: int, until: float) -> None:
    """Ranks from the top down, time from 0 to `until`."""
    ax.set_xlim(0, until if until > 0 else 1)
    ax.set_ylim(ranks - 0.45, -0.5)
    named = range(0, ranks, math.ceil(ranks / 16))
    ax.set_yticks(named, [f"rank {rank}" for rank in named])
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def set_title(ax: Axes, text: str) -> None:
    ax.set_title(text, x=0, ha="left", fontsize=10.5, color=INK, parse_math=False)


def draw_boxes(
    ax: Axes, panel: Json, faded: Sequence[int] = (), box_height: float = BOX_HEIGHT, edged: bool = False
) -> None:
    """Draw on axes that already have their place and frame, which decide what text fits.

    With `edged`, the boxes that are not faded get a dark edge, since a later chunk's are pale too.
    """
    if not panel["boxes"]:
        return
    look, microbatch, start, end = map(np.array, zip(*panel["boxes"]))
    start, end = start / panel["unit"], end / panel["unit"]

    def of_looks(name: str) -> list:
        return [each[name] for each in panel["looks"]]

    fills, inks = to_rgba_array(of_looks("fill"))[look, :3], to_rgba_array(of_looks("ink"))[look, :3]
    fills[list(faded)] += FADE * (1 - fills[list(faded)])
    inks[list(faded)] = to_rgb(MUTED)
    middle = np.array(of_looks("rank"), float)[look]
    height = np.full(len(look), box_height)
    for box, half in panel["halves"]:
        middle[box] += (half - 0.5) * box_height / 2
        height[box] /= 2

    across, down = points_per_unit(ax)
    widths = (end - start) * across
    # A seam parts neighbouring boxes, but would wash out thin ones.
    seam = np.where(widths > 2, np.minimum(0.8, widths / 8), 0) / across
    boxes = add_boxes(ax, start, end - seam, middle, height, facecolors=fills, linewidths=0, zorder=2)
    if edged:
        boxes.set(edgecolor=INK, linewidth=np.where(np.isin(range(len(look)), faded), 0, 0.9))
    boxes.set_antialiased(bool(seam.any()))
    if at := panel["faults"]:
        outline(ax, start[at], end[at], middle[at], height[at])
    if "dashed" in panel:
        ax.axvline(panel["dashed"] / panel["unit"], color=INK, linestyle="dashed", zorder=4, gid="dashed")

    digits = len(str(microbatch.max()))
    # The font size that fits. Numbers of several digits need a gap, or 10 and 11 would read as 1011.
    room = np.minimum((widths - 1) / (DIGIT_WIDTH * (digits + 0.6 * (digits - 1))), down * height)
    # Kinds are numbered or not as a whole, and all at one size, so that the picture stays even.
    kind = np.array(of_looks("kind"))[look]
    usual = {k: float(np.median(room[kind == k])) for k in set(kind.tolist())}
    legible = {k: size for k, size in usual.items() if size >= SMALLEST_TEXT}
    if legible:
        size = min(LARGEST_TEXT, *legible.values())
        fits = np.flatnonzero(np.isin(kind, list(legible)) & (room >= 0.85 * size))
        numbers = [str(microbatch[box]) for box in fits]
        add_labels(ax, numbers, (start + end - seam)[fits] / 2, middle[fits], size, inks[fits])


def outline(ax: Axes, left: Any, right: Any, middle: Any, height: Any, linestyle: str = "-") -> None:
    boxes = add_boxes(ax, left, right, middle, height, zorder=5, clip_on=False, gid="faults")
    boxes.set(linestyle=linestyle, **FAULT_STYLE)


def points_per_unit(ax: Axes) -> tuple[float, float]:
    across, down = np.abs(np.divide(ax.bbox.size, ax.viewLim.size)) * 72 / ax.figure.dpi
    return across, down


def add_legend(
    fig: Figure, entries: Iterable[Json], *more: Patch, idle: bool = True, remark: str = ""
) -> None:
    """One line along the bottom of the figure, with any `remark` above it."""
    handles = [Patch(facecolor=entry["colour"], label=entry["text"]) for entry in entries]
    if idle:
        handles.append(Patch(facecolor="none", edgecolor=MUTED, linewidth=0.6, label="idle"))
    handles += more
    legend = fig.legend(
        handles=handles,
        loc="lower center",
        ncols=len(handles),
        title=remark,
        title_fontsize=9,
        frameon=False,
        fontsize=9,
        labelcolor=INK,
        handlelength=1.1,
        handleheight=1.1,
        handletextpad=0.5,
        columnspacing=1.5,
        borderaxespad=0.2,
    )
    for text in [legend.get_title(), *legend.get_texts()]:
        text.set_parse_math(False)  # a schedule's name may hold dollar signs
