"""A trace in Chrome's trace event format, which Perfetto opens."""

import json

from ..schedules.actions import KIND_NAMES
from .trace_data import TraceData, require_trace

FORMAT = 1


def to_chrome_json(trace: TraceData) -> str:
    """Each rank is a process, with its actions, the transfers that reach it, and its memory.

    The format counts in microseconds. One unit of simulated time is shown as a second.
    `start` and `end` are ours: the times in seconds and unrounded, for `Trace.load`.
    """
    require_trace(trace)
    events: list[dict[str, object]] = []

    def add(phase: str, name: str, rank: int, time: float, **more: object) -> None:
        where = {"pid": rank + 1, "tid": rank + 1, "ts": microseconds(time), "start": float(time)}
        events.append({"ph": phase, "name": name, **where, **more})

    for rank in range(len(trace.rows)):
        add("M", "process_name", rank, 0, args={"name": f"rank {rank} ({trace.label})"})
        for time, level in trace.held(rank):
            add("C", "activations held", rank, time, args={"chunks": level})
    for rank, action, start, end in trace.events:
        length = microseconds(end) - microseconds(start)
        meaning = KIND_NAMES[action.kind]
        add("X", str(action), rank, start, dur=length, end=float(end), cat=meaning, args=action._asdict())
    for number, (source, target, action, start, end, size) in enumerate(trace.transfers):
        # Transfers may overlap, which only asynchronous slices can.
        details = {"result of": str(action), "bytes": float(size)}
        add("b", f"from rank {source}", target, start, cat="transfer", id=number, args=details)
        add("e", f"from rank {source}", target, end, cat="transfer", id=number)
    for rank, time, level in trace.memory:
        add("C", "activation memory", rank, time, args={"bytes": level})
    about = {
        "bubblelab_format": FORMAT,
        "kind": trace.kind,
        "name": trace.name,
        "label": trace.label,
        "device": trace.device,
    }
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about})


def microseconds(seconds: float) -> float:
    """Perfetto truncates a start and a length to nanoseconds apart, and drops a slice that then overlaps.

    Eighths of a microsecond are exact both as floats and as nanoseconds, so nothing is truncated.
    """
    return round(float(seconds) * 8e6) / 8
