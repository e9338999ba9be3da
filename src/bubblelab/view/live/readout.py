"""The explorer's figures as HTML text, which a screen reader can read and a learner can copy."""

from collections.abc import Callable, Collection, Sequence
from html import escape

from matplotlib.colors import to_hex

from ...analysis.trace import Trace
from ..figure import ink_on, shade
from .dashboard import comparison
from .setting import Outcome

STYLE = """<style>
.bl-explorer .bl-ranks { display: grid; grid-template-columns: repeat(auto-fill, 101px); gap: 3px;
  margin: 2px 0; font-size: 12px; }
.bl-explorer .bl-elsewhere { min-height: 1.5em; margin-bottom: 4px; font-size: 12px; }
.bl-explorer .bl-rank { padding: 2px 5px; white-space: nowrap;
  border: 1px solid var(--jp-border-color1, #888); }
</style>"""


def _percent(share: float | None, otherwise: str = "") -> str:
    return otherwise if share is None else f"{share:.1%}"


def _formula(outcome: Outcome) -> str:
    return _percent(outcome.formula(outcome.simulated.schedule.microbatches), "no formula")


def _measured(outcome: Outcome) -> str:
    return _percent(outcome.measured.bubble if outcome.measured else None)


def _held(outcome: Outcome) -> str:
    counts = ", ".join(f"{count:g}" for count in outcome.simulated.peak_activations)
    return counts + (f" (each 1/{outcome.chunks} the size)" if outcome.chunks > 1 else "")


# For each CSS class: the panel that asks for the row (None: any), its heading, and its text.
ROWS: dict[str, tuple[str | None, str, Callable[[Outcome], str]]] = {
    "makespan": (None, "step, simulated (time units)", lambda o: f"{round(o.simulated.makespan, 2):g}"),
    "formula": ("bubble", "bubble, formula (free links)", _formula),
    "bubble": (None, "bubble, simulated", lambda o: _percent(o.simulated.bubble)),
    "measured": (None, "bubble, measured with paced compute", _measured),
    "held": ("memory", "peak activations held, by rank", _held),
    "transfers": ("transfers", "transfers between ranks", lambda o: str(len(o.simulated.transfers))),
}


def figures(outcomes: Sequence[Outcome], panels: Collection[str]) -> str:
    """A table with a column for each schedule."""
    rows = {
        name: (heading, texts)
        for name, (panel, heading, text) in ROWS.items()
        if (panel is None or panel in panels) and any(texts := [text(outcome) for outcome in outcomes])
    }
    return comparison([outcome.title for outcome in outcomes], rows)


def whereabouts(outcomes: Sequence[Outcome], time: float) -> str:
    """Which micro-batch each rank works on at `time`, and where the others are."""
    return "".join(
        f"<div><b>{escape(outcome.title)}</b>, simulated, at time {time:.1f}</div>"
        f'<div class="bl-ranks">{_on_ranks(outcome, time)}</div>'
        f'<div class="bl-elsewhere">{_off_ranks(outcome.simulated, time)}</div>'
        for outcome in outcomes
    )


def _on_ranks(outcome: Outcome, time: float) -> str:
    cards = ""
    for rank, row in enumerate(outcome.simulated.rows):
        doing, style = "idle", ""
        if action := next((event.action for event in row if event.start <= time < event.end), None):
            chunk = sorted({event.action.stage for event in row}).index(action.stage)
            fill = shade(action.kind, chunk, outcome.chunks)
            doing = f"<b>{action.kind}{action.microbatch}</b>"
            style = f"background: {to_hex(fill)}; color: {to_hex(tuple(ink_on(fill)))}"
        cards += f'<span class="bl-rank" style="{style}">rank {rank}: {doing}</span>'
    return cards


def _off_ranks(trace: Trace, time: float) -> str:
    begun = {event.action.microbatch for event in trace.events if event.start <= time}
    unfinished = {event.action.microbatch for event in trace.events if event.end > time}
    running = {event.action.microbatch for event in trace.events if event.start <= time < event.end}
    on_link = {sent.action.microbatch for sent in trace.transfers if sent.start <= time < sent.end}
    groups = {
        "not begun": unfinished - begun,
        "on a link": on_link,
        "waiting for a rank": (begun & unfinished) - running - on_link,
        "done": begun - unfinished,
    }
    places = "; ".join(f"{place}: {_spans(numbers)}" for place, numbers in groups.items() if numbers)
    return f"Micro-batches {places}." if places else ""


def _spans(numbers: set[int]) -> str:
    """{0, 1, 2, 5} as "0–2, 5"."""
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    return ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in zip(firsts, lasts))
