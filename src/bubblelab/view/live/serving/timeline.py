"""A server's timeline: each box says what its batch holds, and a line marks the last request's arrival."""

from collections.abc import Sequence

from ....analysis.serving import Piece, Served
from ...palette import BLUE, INK, PINK
from ..pages.base import Json
from ..pages.timeline import timeline_block

PREFILL = {"fill": PINK, "ink": INK}
LEGEND = [{"text": "a batch with prefill", "colour": PINK}, {"text": "only decodes", "colour": BLUE}]


def serving_timeline_block(id: str, runs: Sequence[Served]) -> Json:
    traces = [served.trace for served in runs]
    block = timeline_block(id, traces, titles=[trace.name for trace in traces], playable=False)
    panels = [_with_batches(panel, served) for panel, served in zip(block["panels"], runs)]
    return block | {"panels": panels, "legend": LEGEND}


def _with_batches(panel: Json, served: Served) -> Json:
    """Each box gets a look of its own, since no two batches are alike."""
    looks: list[Json] = []
    boxes = []
    for shared, number, start, end in panel["boxes"]:
        look = panel["looks"][shared]
        batch = served.batches[number]
        contents = ", ".join(_describe(piece, served) for piece in batch)
        says = f"{look['stage']}F{number} takes batch {number} ({contents}) through stage {look['stage']}"
        boxes.append((len(looks), number, start, end))
        looks.append(look | {"says": says} | (PREFILL if any(map(served.is_prefill, batch)) else {}))
    return panel | {
        "looks": looks,
        "boxes": boxes,
        "held": [[] for _ in panel["held"]],  # with no backward, no activation is kept
        "dashed": served.requests[-1].arrival,
        "note": f"{panel['note']}; the long prompt arrives at the dashed line",
    }


def _describe(piece: Piece, served: Served) -> str:
    is_long = piece.request == len(served.requests) - 1
    chat = f"chat {piece.request + 1}"
    if not served.is_prefill(piece):
        return f"a decode of {chat}"
    prompt = "the long prompt" if is_long else f"{chat}'s prompt"
    return f"tokens {piece.cached + 1} to {piece.cached + piece.size} of {prompt}"
