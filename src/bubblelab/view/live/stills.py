"""A page as a still picture, for whoever reads a notebook with no kernel."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from PIL import Image

from ..description import Json
from ..figure import PINK, WIDTH, Figure, figure
from ..plots.panel import add_legend, add_placed
from ..plots.timeline import LEFT, RIGHT, draw_timelines
from .pages.charts import Chart

# A saved picture cannot know its reader's theme. So it has no paper, and a grey for white and black alike.
GREY = "#737B85"
TONES = ("#7B8794", PINK)
TITLE, CHART, BELOW, LINE = 0.36, 1.15, 0.62, 0.2  # inches
LINE_LENGTH = 125  # characters


def still(blocks: Sequence[Json], caption: str) -> tuple[Image.Image, str] | None:
    """The picture and its alt text. The caption is in the pixels, so it goes where they go."""
    figures = [fig for block in blocks for fig in _figures(block)]
    if not figures:
        return None
    figures.append(_words(caption))
    pixels = np.vstack([np.asarray(_on_any_paper(fig).rgba()) for fig in figures])
    return Image.fromarray(pixels), " ".join(fig.alt for fig in figures)


def _figures(block: Json) -> list[Figure]:
    match block["type"]:
        case "timeline":
            return [draw_timelines([block])]
        case "editor":
            return [draw_timelines([block["timeline"] | {"stop": block["stop"]}])]
        case "chart":
            return [_charts([Chart(**chart) for chart in block["charts"]], dict(block["legend"]))]
        case "table":
            return [_words(block["caption"]), _table(block)]
        case "notes":
            return [_words(note) for note in block["notes"]]
        case _:
            (section,) = block["sections"]
            return [_words(section["title"], weight="bold"), *map(_words, section["paragraphs"])]


def _on_any_paper(fig: Figure) -> Figure:
    fig.set_facecolor("none")
    for ax in fig.axes:
        ax.set_facecolor("none")
        ax.tick_params(color=GREY, labelcolor=GREY, grid_color=GREY, grid_alpha=0.2)
        for line in [*ax.spines.values(), *(line for line in ax.lines if line.get_gid() == "dashed")]:
            line.set(color=GREY)
    for text in fig.findobj(Text):
        text.set(color=GREY)
    return fig


def _words(text: str, weight: str = "normal") -> Figure:
    lines = textwrap.wrap(text, LINE_LENGTH)
    fig = figure(text, WIDTH, LINE * len(lines) + 0.05)
    fig.text(LEFT / WIDTH, 0.5, "\n".join(lines), va="center", size=9, weight=weight, parse_math=False)
    return fig


def _table(block: Json) -> Figure:
    rows = [["", *block["columns"]], *([row["heading"], *row["cells"]] for row in block["rows"])]
    fig = figure(f"A table, whose first row is: {', '.join(rows[1][1:])}.", WIDTH, LINE * (len(rows) + 1))
    ax = add_placed(fig, LEFT, 0, WIDTH - LEFT - RIGHT, fig.get_figheight())
    ax.set_axis_off()
    widths = [2 + max(map(len, column)) for column in zip(*rows)]
    shares = [width / sum(widths) for width in widths]
    table = ax.table(rows, colWidths=shares, cellLoc="left", loc="center", edges="open")
    for cell in table.get_celld().values():
        cell.set_height(1 / (len(rows) + 1))
        cell.set_text_props(size=9, color=GREY, parse_math=False)
    return fig


def _charts(charts: Sequence[Chart], legend: dict[int, str]) -> Figure:
    alt = f"Charts: {'; '.join(chart.title for chart in charts)}."
    if legend:
        alt += f" They show {' and '.join(legend.values())}."
    fig = figure(alt, WIDTH, TITLE + CHART + (BELOW if legend else BELOW / 2))
    pitch = (WIDTH - RIGHT) / len(charts)
    for column, chart in enumerate(charts):
        _draw(add_placed(fig, LEFT + column * pitch, TITLE, pitch - LEFT, CHART), chart)
    if legend:
        add_legend(fig, [{"text": text, "colour": TONES[tone]} for tone, text in legend.items()], idle=False)
    return fig


def _draw(ax: Axes, chart: Chart) -> None:
    ax.set_title(chart.title, x=0, ha="left", size=10)
    ax.set_xticks(*zip(*chart.across.ticks))
    ax.set_yticks(*zip(*chart.up.ticks))
    ax.set(xlim=(chart.across.low, chart.across.high), ylim=(chart.up.low, chart.up.high))
    ax.grid(not chart.regions, axis="y")  # a line would cross the regions' names
    ax.set_xlabel(f"{chart.across.name}   ", size=9, ha="right")
    ax.xaxis.set_label_coords(0, -0.085)
    ax.bar(
        [bar.left for bar in chart.bars],
        [bar.height for bar in chart.bars],
        [bar.right - bar.left for bar in chart.bars],
        align="edge",
        color=[TONES[bar.tone] for bar in chart.bars],
    )
    # The second tone is drawn smaller, so that equal results do not hide each other.
    for points, tone in chart.lines:
        ax.plot(*zip(*points), color=TONES[tone], linewidth=(2, 1.2)[tone])
    for dot in chart.dots:
        ax.plot(dot.x, dot.y, "o", color=TONES[dot.tone], markersize=(8, 5)[dot.tone], clip_on=False)
    for start, stop, name in chart.regions:
        ax.text((start + stop) / 2, chart.up.high, name, size=8.5, ha="center", va="top")
    for start, _, _ in chart.regions[1:]:
        ax.axvline(start, color=GREY, linewidth=1, linestyle="dashed")
