"""The explorer's figures, as a table and as charts."""

from collections import Counter
from collections.abc import Collection, Sequence

from ..pages.base import Json
from ..pages.blocks import table_block
from ..pages.charts import Axis, Bar, Chart, Dot, Line, from_zero, numbered
from .setting import RANGES, Outcome


def _formula(outcome: Outcome) -> str:
    schedule = outcome.simulated.schedule
    bubble = outcome.formula(schedule.microbatches)
    if bubble is None:
        return "no formula"
    if outcome.chunks > 1 and schedule.microbatches < schedule.stages:
        return f"{bubble:.1%} (too low: the formula needs M ≥ S)"
    return f"{bubble:.1%}"


def _held(outcome: Outcome) -> str:
    counts = ", ".join(f"{count:g}" for count in outcome.peak_activations)
    return counts + (f" (each 1/{outcome.chunks} the size)" if outcome.chunks > 1 else "")


def figures_table(outcomes: Sequence[Outcome], panels: Collection[str]) -> Json:
    """A column for each schedule."""
    steps = [outcome.simulated for outcome in outcomes]
    measured = [f"{outcome.measured.bubble:.1%}" if outcome.measured else "" for outcome in outcomes]
    rows = {"makespan": ("step, simulated (time units)", [f"{round(step.makespan, 2):g}" for step in steps])}
    if "bubble" in panels and any(outcome.formula(1) is not None for outcome in outcomes):
        rows["formula"] = "bubble, formula (free links)", [_formula(outcome) for outcome in outcomes]
    rows["bubble"] = "bubble, simulated", [f"{step.bubble:.1%}" for step in steps]
    if (spans := [f"{step.span_bubble:.1%}" for step in steps]) != rows["bubble"][1]:
        rows["span"] = "span bubble, simulated", spans
    if any(measured):
        rows["measured"] = "bubble, measured with paced compute", measured
    if "memory" in panels:
        rows["held"] = "peak activations held, by rank", [_held(outcome) for outcome in outcomes]
    if "transfers" in panels:
        rows["transfers"] = "transfers between ranks", [str(len(step.transfers)) for step in steps]
    return table_block("figures", [outcome.title for outcome in outcomes], rows)


def bubble_chart(outcomes: Sequence[Outcome]) -> Chart:
    lines, dots = [], []
    for tone, outcome in enumerate(outcomes):
        trace = outcome.simulated
        sentence = f"{outcome.title}: {trace.bubble:.1%} at M={trace.schedule.microbatches}"
        dots.append(Dot(trace.schedule.microbatches, trace.bubble, tone, sentence))
    most = int(max(RANGES["microbatches"].high, *(dot.x for dot in dots)))
    for tone, outcome in enumerate(outcomes):
        bubbles = {m: outcome.formula(m) for m in range(1, most + 1)}
        if points := [(m, round(bubble, 4)) for m, bubble in bubbles.items() if bubble is not None]:
            lines.append(Line(points, tone))
    quarters = [most * quarter // 4 for quarter in (1, 2, 3, 4)]
    across = Axis(0, most, [(m, str(m)) for m in (1, *quarters)], "M")
    up = Axis(0, 1, [(share, f"{share:.0%}") for share in (0, 0.5, 1)])
    title = "Bubble: formula —, simulated ●" if lines else "Bubble, simulated"
    return Chart(title, across, up, lines=lines, dots=dots)


def memory_chart(outcomes: Sequence[Outcome]) -> Chart:
    held = [[count / outcome.chunks for count in outcome.peak_activations] for outcome in outcomes]
    chunked = any(outcome.chunks > 1 for outcome in outcomes)
    return _rank_chart("Peak activations held ÷ v" if chunked else "Peak activations held", outcomes, held)


def transfers_chart(outcomes: Sequence[Outcome]) -> Chart:
    sent = []
    for outcome in outcomes:
        counts = Counter(transfer.source for transfer in outcome.simulated.transfers)
        sent.append([counts[rank] for rank in range(len(outcome.simulated.rows))])
    return _rank_chart("Transfers sent", outcomes, sent)


def _rank_chart(title: str, outcomes: Sequence[Outcome], series: Sequence[Sequence[float]]) -> Chart:
    """A bar for each rank and schedule."""
    width = 0.8 / len(series)
    bars = []
    for tone, (outcome, heights) in enumerate(zip(outcomes, series)):
        for rank, height in enumerate(heights):
            left = rank - 0.4 + tone * width
            bars.append(Bar(left, left + width, height, tone, f"{outcome.title}, rank {rank}: {height:.4g}"))
    ranks = numbered("rank", range(max(map(len, series))), 8)
    return Chart(title, ranks, from_zero(max(2.1, *(1.05 * bar.height for bar in bars))), bars)


CHARTS = {"bubble": bubble_chart, "memory": memory_chart, "transfers": transfers_chart}
