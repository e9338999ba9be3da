"""The live timeline alone, for traces that already exist."""

from collections.abc import Sequence

from ....analysis.events import Event, Transfer
from ....analysis.trace import Trace
from ....schedules.csv_format import parse_action
from ..pages.base import App, Json
from ..pages.timeline import timeline_block

MOST_EVENTS_SAVED = 2000  # a spec is saved in the notebook, which more would swell


class InspectorApp(App):
    """The traces of one group share a time axis."""

    def __init__(self, groups: Sequence[Sequence[Trace]]) -> None:
        self.groups = groups

    def page(self) -> Json:
        labels = "; ".join(trace.label for group in self.groups for trace in group)
        blocks = [timeline_block(f"timeline-{place}", group) for place, group in enumerate(self.groups)]
        return {"label": f"A timeline by rank of {labels}.", "blocks": blocks}

    def spec(self) -> Json | None:
        if sum(len(trace.events) for group in self.groups for trace in group) > MOST_EVENTS_SAVED:
            return None
        groups = [[_as_json(trace) for trace in group] for group in self.groups]
        return {"app": "inspector", "arguments": {"groups": groups}}


def open_inspector(groups: Sequence[Sequence[Json]]) -> InspectorApp:
    """The app that a spec's arguments describe."""
    return InspectorApp([[_as_trace(trace) for trace in group] for group in groups])


def _as_json(trace: Trace) -> Json:
    # One line for each event, since a notebook is saved with each item of a list on a line of its own.
    return {
        "kind": trace.kind,
        "name": trace.name,
        "device": trace.device,
        "disturbed": trace.disturbed,
        "events": [" ".join(map(str, event)) for event in trace.events],
        "transfers": [" ".join(map(str, transfer)) for transfer in trace.transfers],
    }


def _as_trace(stored: Json) -> Trace:
    events = tuple(
        Event(int(rank), parse_action(action), float(start), float(end))
        for rank, action, start, end in map(str.split, stored["events"])
    )
    transfers = tuple(
        Transfer(int(source), int(target), parse_action(action), float(start), float(end), float(size))
        for source, target, action, start, end, size in map(str.split, stored["transfers"])
    )
    return Trace(
        stored["kind"],
        stored["name"],
        events,
        transfers,
        device=stored["device"],
        saved_disturbed=stored.get("disturbed", False),
    )
