"""Charts other than the timeline: memory, the bubble's formula, the loss, and where the layers live."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ...analysis.formulas import bubble_formula
from ...analysis.trace import Trace
from ...arguments import require_count
from ...schedules.generators import even_ranges
from ..description import DISTURBED, heading
from ..figure import CYCLE, FAINT, INK, MUTED, RULE, WIDTH, Figure, figure, shade
from ..palette import ink_on
from .marks import add_boxes
from .panel import set_title
from .timeline import as_traces, time_groups

DASHES = ("-", "--", ":", "-.")


def plot_memory(*traces: Trace | Iterable[Trace]) -> Figure:
    """Each rank's memory through the step: bytes where they were measured, else activations held."""
    shown = as_traces(traces)
    columns = min(len(shown), 3 if len(shown) % 3 == 0 else 2)
    rows = math.ceil(len(shown) / columns)
    alt = " ".join(
        f"Memory over time by rank for {': '.join(heading(t))}; the peak is {_peak(t)}." for t in shown
    )
    fig = figure(alt, WIDTH if columns > 1 else 7.5, 0.4 + 2.9 * rows)
    ranks = max(len(trace.rows) for trace in shown)
    colours = colormaps["viridis"](np.linspace(0, 0.88, ranks))
    first_axes: dict[bool, Axes] = {}
    for number, (trace, group) in enumerate(zip(shown, time_groups(shown)), start=1):
        measured = bool(trace.memory)
        ax = fig.add_subplot(rows, columns, number, sharey=first_axes.get(measured))
        first_axes.setdefault(measured, ax)
        longest = max(other.makespan for other in group)
        until = 1.01 * longest if longest > 0 else 1
        for rank in range(len(trace.rows)):
            steps = _memory_steps(trace, rank)
            times, levels = zip(*steps, (trace.makespan, steps[-1][1]))
            ax.step(times, levels, where="post", color=colours[rank], linewidth=1.6, label=f"rank {rank}")
        what, how = heading(trace)
        how = how.replace("(disturbed) ", "\n(disturbed) ")  # one line has no room for it
        title = f"{what}, peak {_peak(trace)}\n{how}"
        ax.set_title(title, x=0, ha="left", fontsize=10, color=INK, parse_math=False)
        unit = "time units" if all(other.kind == "simulated" for other in group) else "seconds"
        ax.set(xlim=(0, until), xlabel=f"time ({unit})")
        ax.set_ylabel("activation memory" if measured else "activations held")
        ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        if measured:
            ax.yaxis.set_major_formatter(EngFormatter("B"))
        ax.grid(axis="y")
    for ax in first_axes.values():
        ax.set_ylim(bottom=0)
    lines = max((ax.get_lines() for ax in fig.axes), key=len)
    if lines:
        named = lines[:: math.ceil(ranks / 8)]  # the legend has room for eight
        legend = fig.legend(
            handles=named, loc="outside lower center", ncols=8, frameon=False, fontsize=9, handlelength=1.2
        )
        if any(trace.disturbed for trace in shown):
            legend.set_title(DISTURBED)
            legend.get_title().set_fontsize(9)
    return fig


def _memory_steps(trace: Trace, rank: int) -> list[tuple[float, float]]:
    """(time, level from then on), starting from nothing."""
    if not trace.memory:
        return [(0, 0), *trace.held(rank)]
    samples = [sample for sample in trace.memory if sample.rank == rank]
    samples.sort(key=lambda sample: sample.time)
    return [(0, 0), *((sample.time, sample.bytes) for sample in samples)]


def _peak(trace: Trace) -> str:
    if trace.memory:
        return EngFormatter("B", places=1)(max(trace.peak_bytes))
    return f"{max(trace.peak_activations, default=0):g} held"


def plot_bubble(
    stages: int | Iterable[int] = (2, 4, 8),
    chunks: int | Iterable[int] = (1, 2),
    microbatches: Iterable[int] = range(1, 65),
) -> Figure:
    """The bubble against M, from the formula: a colour for each S and a dash pattern for each v."""
    stages = _counts("stages", stages)
    chunks = _counts("chunks", chunks)
    microbatches = _counts("microbatches", microbatches)
    alt = f"The bubble, from the formula, falling as M grows, for S in {stages} and v in {chunks}."
    fig = figure(alt, 7.5, 3.6)
    ax = fig.add_subplot()
    for s, colour in zip(stages, cycle(CYCLE)):
        for v, dash in zip(chunks, cycle(DASHES)):
            bubbles = [float(bubble_formula("interleaved", s, m, v) or 0) for m in microbatches]
            label = f"S={s}" if chunks == [1] else f"S={s}, v={v}"
            marker = "o" if len(microbatches) <= 16 else ""
            ax.plot(microbatches, bubbles, color=colour, ls=dash, marker=marker, ms=3.5, label=label)
    formula = "(S−1)/(M+S−1)" if chunks == [1] else "(S−1)/(vM+S−1) once M ≥ S"
    set_title(ax, f"The bubble, from the formula: {formula}")
    ax.set(xlabel="micro-batches, M", ylabel="bubble (idle / total time)", xlim=(0, None), ylim=(0, 1))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(axis="y")
    ax.legend(ncols=min(len(stages), 4), frameon=False, fontsize=9, loc="upper right")
    return fig


def _counts(name: str, values: int | Iterable[int]) -> list[int]:
    if not isinstance(values, Iterable):
        values = [values]
    counts = [require_count(name, value) for value in values]
    if not counts:
        raise ValueError(f"{name} is empty; give at least one number.")
    return counts


def plot_loss(histories: Mapping[str, Sequence[float]] | Sequence[float]) -> Figure:
    """The loss at each step of one run, or of several named runs."""
    named = histories if isinstance(histories, Mapping) else {"loss": histories}
    try:
        curves = {str(name): [float(loss) for loss in losses] for name, losses in named.items()}
    except (TypeError, ValueError):
        curves = {}
    if not curves or not all(curves.values()):
        raise ValueError(f"Expected a list of losses, or a dict of such lists; got {histories!r:.60}.")
    ends = "; ".join(f"{name} goes from {curve[0]:.3g} to {curve[-1]:.3g}" for name, curve in curves.items())
    fig = figure(f"Loss against training step: {ends}.", 7.5, 3.3)
    ax = fig.add_subplot()
    # Runs that agree lie on top of each other; the dashes keep the lower ones visible.
    for (name, curve), dash in zip(curves.items(), cycle(DASHES)):
        ax.plot(range(1, len(curve) + 1), curve, ls=dash, marker="o" if len(curve) == 1 else "", label=name)
    ax.set(xlabel="training step", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y")
    if isinstance(histories, Mapping):
        # Given the names outright, a legend keeps those that start with an underscore.
        for text in ax.legend(ax.lines, list(curves), frameon=False, fontsize=9).get_texts():
            text.set_parse_math(False)
    return fig


def plot_placement(layers: int, stages: int, chunks: int = 1) -> Figure:
    """Which layers each device holds, counted from 1, and a micro-batch's way forward through them."""
    layers = require_count("layers", layers)
    stages = require_count("stages", stages)
    chunks = require_count("chunks", chunks)
    if stages * chunks > layers:
        raise ValueError(f"{layers} layers cannot fill {stages * chunks} virtual stages; lower S or v.")
    if stages > 16 or chunks > 8:
        raise ValueError(f"The picture has room for 16 stages and 8 chunks; got {stages} and {chunks}.")
    parts = even_ranges(layers, stages * chunks)
    spans = [f"{part[0] + 1}–{part[-1] + 1}" if len(part) > 1 else f"{part[0] + 1}" for part in parts]
    holdings = "; ".join(f"device {d} holds layers {' and '.join(spans[d::stages])}" for d in range(stages))
    fig = figure(f"{layers} layers on {stages} devices: {holdings}.", WIDTH, 0.85 + 0.95 * chunks)
    ax = fig.add_subplot()
    margin = 0.09 * stages
    ax.set(xlim=(-0.5 - margin, stages - 0.5 + margin), ylim=(chunks - 0.45, -0.87))
    ax.set_axis_off()
    title = f"{layers} layers on {stages} devices; arrows follow a micro-batch forward"
    ax.set_title(title, fontsize=10.5, color=INK)
    write = partial(ax.text, ha="center", va="center", fontsize=min(10, 80 / stages + 1.5))
    half = 0.34  # of a chunk's width
    for device in range(stages):
        card = FancyBboxPatch((device - 0.42, -0.82), 0.84, chunks + 0.27, "square,pad=0", fc=FAINT, ec=RULE)
        ax.add_patch(card)
        write(device, -0.6, f"device {device}", color=INK, weight="bold")
    for stage, (part, span) in enumerate(zip(parts, spans)):
        chunk, device = divmod(stage, stages)
        fill = shade("F", chunk, chunks)
        add_boxes(ax, [device - half], device + half, chunk - 0.1, 0.42, facecolors=[fill], zorder=2)
        slices = len(part) if len(part) * stages <= 160 else 1  # one for each layer, if they can be seen
        cuts = np.linspace(device - half, device + half, slices + 1)
        add_boxes(ax, cuts[:-1], cuts[1:], chunk + 0.21, 0.16, facecolors=[fill], edgecolors=FAINT, zorder=2)
        noun = "layers" if len(part) > 1 else "layer"
        words = span if stages > 8 else f"{noun} {span}"
        y = chunk - 0.1
        write(device, y, words, color=ink_on(fill))
        if device < stages - 1:
            _arrow(ax, (device + half, y), (device + 1 - half, y))
        elif chunk < chunks - 1:
            left, right = -0.5, device + 0.5
            between = chunk + 0.49  # this row of chunks and the next
            corners = [(right, y), (right, between), (left, between), (left, y + 1)]
            _arrow(ax, (device + half, y), *corners, (-half, y + 1))
    first = -0.42 - margin / 3
    last = stages - 0.58 + margin / 3
    _arrow(ax, (first, -0.1), (-half, -0.1))
    _arrow(ax, (stages - 1 + half, chunks - 1.1), (last, chunks - 1.1))
    ax.text(first, -0.1, "input ", ha="right", va="center", color=MUTED)
    ax.text(last, chunks - 1.1, " loss", ha="left", va="center", color=MUTED)
    return fig


def _arrow(ax: Axes, *points: tuple[float, float]) -> None:
    ax.add_patch(FancyArrowPatch(path=Path(points), arrowstyle="->", mutation_scale=12, color=INK, zorder=3))
