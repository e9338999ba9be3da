"""A step's timeline, and below it on the same time axis what each cause adds to the step."""

from matplotlib.axes import Axes

from ...analysis.explanation import Explanation
from ..description import describe, drawable
from ..figure import INK, MUTED, PINK, RED, RULE, SKY, WIDTH, Figure, figure
from .panel import add_legend, add_placed, draw_boxes, frame, rows_height, set_title
from .timeline import AXIS_LABEL, LEGEND, REMARK, RIGHT, TICKS, TITLE

LEFT = 1.05  # inches; room for the longest cause's name
BARS = 1.35
COLOURS = {"work": RULE, "fill": SKY, "stages": RED, "microbatches": PINK, "overhead": INK}


def plot_causes(report: Explanation) -> Figure:
    description = describe([drawable(report.trace)])
    (panel,), remark = description["panels"], description["remark"]
    title = f"{panel['title']}: {panel['note']}"
    parts = {name: float(time) for name, time in {"work": report.work, **report.causes}.items()}
    amounts = {name: _amount(time, report) for name, time in parts.items()}
    listed = "; ".join(f"{name} {amount}" for name, amount in amounts.items())
    alt = f"Timeline by rank of {title}, above bars that add up to the step: {listed}."
    rows = rows_height(panel["ranks"])
    fig = figure(alt, WIDTH, 2 * TITLE + rows + BARS + TICKS + AXIS_LABEL + LEGEND + REMARK * bool(remark))

    timeline = add_placed(fig, LEFT, TITLE, WIDTH - LEFT - RIGHT, rows)
    frame(timeline, panel["ranks"], float(max(report.makespans.values())))
    timeline.tick_params(labelbottom=False)
    draw_boxes(timeline, panel)
    set_title(timeline, title)

    bars = add_placed(fig, LEFT, 2 * TITLE + rows, WIDTH - LEFT - RIGHT, BARS, sharex=timeline)
    _draw_bars(bars, parts, amounts)
    bars.set_xlabel(f"time ({description['axis']})", fontsize=9, color=MUTED, labelpad=2)
    set_title(bars, "Where the time goes: each bar starts where the one above ends")
    add_legend(fig, description["legend"], remark=remark)
    return fig


def _draw_bars(ax: Axes, parts: dict[str, float], amounts: dict[str, str]) -> None:
    _, width = ax.get_xlim()
    so_far = 0.0
    for row, (name, time) in enumerate(parts.items()):
        left, right = sorted((so_far, so_far + time))
        ax.barh(row, right - left, 0.7, left, color=COLOURS[name], edgecolor=COLOURS[name], linewidth=0.6)
        if left > 0.2 * width:
            x, side, gap = left, "right", -5
        elif right < 0.8 * width:
            x, side, gap = right, "left", 5
        else:
            x, side, gap = left, "left", 5
        label = ax.annotate(
            amounts[name], (x, row), (gap, 0), textcoords="offset points", ha=side, va="center", fontsize=9
        )
        label.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 1})  # it may lie on its bar
        so_far += time
    ax.set_yticks(range(len(parts)), list(parts))
    ax.set_ylim(len(parts) - 0.45, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def _amount(time: float, report: Explanation) -> str:
    trace = report.trace
    unit = "" if trace.kind == "simulated" else " s"
    digits = 3 if trace.makespan >= 0.1 else 6
    return f"{time:.{digits}f}{unit} ({time / trace.makespan if trace.makespan else 0:.1%})"
