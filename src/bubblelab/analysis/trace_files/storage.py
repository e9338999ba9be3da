"""Choose a trace file's format by its suffix, and read or write it."""

import gzip
import json
import os
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...arguments import require_count
from ...files import decode_json, read_text, replacing, require_writable
from ...schedules.actions import ScheduleError
from ...schedules.validation import require_backwards, validate
from ..chrome import to_chrome_json
from ..collector import young_collections_only
from ..trace_data import KIND_LABELS, Kind, TraceData
from .checks import Entry, recorded_step
from .chrome_json import is_ours, parse_chrome
from .megatron_app import is_megatron_app, read_steps
from .profiler import join_profiles
from .profiler_rank import GPIPE_SPAN, RankProfile, read_rank
from .table import format_table, parse_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")  # a spreadsheet gives the last two to a table with tabs
JSON_SUFFIXES = (".json", ".json.gz")
MAX_JSON_BYTES = 2**30  # a profiler's file of one step can have hundreds of MiB

Step = TypeVar("Step")


class Recording(NamedTuple):
    """The times that another program took."""

    name: str
    steps: list[list[Entry]]
    device: str = ""


def save(trace: TraceData, file: object) -> None:
    path = _path(file)
    if path.suffix.lower() not in (".csv", ".json"):
        raise ValueError(f"A trace's name must end in .csv or .json; got {path}.")
    require_writable(path)
    if not trace.events:
        raise ValueError("This trace has no actions to save.")
    text = to_chrome_json(trace) if path.suffix.lower() == ".json" else _as_table(trace, path)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _as_table(trace: TraceData, path: Path) -> str:
    try:
        validate(trace.schedule)
        if trace.schedule.stages == 1:  # or it could not be told from a table that is cut off
            require_backwards(trace.schedule)
    except ScheduleError as error:
        raise ValueError(f"A CSV holds one whole step, so save this trace as .json. {error}") from None
    if trace.kind != "measured":
        warnings.warn(
            f"{path.name} holds only times, and cannot say that they are {trace.kind}. "
            f"Load it with kind={trace.kind!r}, or save as .json, which keeps everything.",
            stacklevel=4,
        )
    return format_table(trace)


@young_collections_only()
def load(files: object, kind: Kind | None, step: int | None, stages: int | None) -> TraceData:
    if kind not in (None, *KIND_LABELS):
        raise ValueError(f"kind must be one of {', '.join(KIND_LABELS)}; got {kind!r:.60}.")
    step = None if step is None else require_count("step", step, least=0)
    stages = None if stages is None else require_count("stages", stages)
    paths = _paths(files)
    found = [_read(path) for path in paths]
    profiles = [each for each in found if isinstance(each, RankProfile)]
    if len(paths) > 1 and len(profiles) < len(paths):
        other = next(path for path, each in zip(paths, found) if not isinstance(each, RankProfile))
        raise ValueError(f"{other} is a trace by itself; only torch.profiler's files come one a rank.")
    recording = _joined(profiles) if isinstance(found[0], RankProfile) else found[0]
    if isinstance(recording, Recording):
        events = recorded_step(_chosen(recording.steps, step), paths[0].suffix.lower() in TABLE_SUFFIXES)
        trace = TraceData(kind or "measured", recording.name, events, device=recording.device)
    else:
        trace = _chosen([recording], step)
        if kind not in (None, trace.kind):
            raise ValueError(f"{paths[0]} says that it is {trace.kind}, not {kind}.")
    if stages not in (None, len(trace.rows)):
        raise ValueError(f"Expected {stages} ranks in {', '.join(map(str, paths))}; found {len(trace.rows)}.")
    return trace


def _joined(profiles: list[RankProfile]) -> Recording:
    name = "gpipe" if GPIPE_SPAN.fullmatch(profiles[0].spans[0].name) else "torch.profiler"
    return Recording(name, join_profiles(profiles), " and ".join(sorted({each.device for each in profiles})))


def _chosen(steps: list[Step], step: int | None) -> Step:
    last = len(steps) - 1
    if step is None and last:
        warnings.warn(
            f"These files hold {len(steps)} steps, and the last was read; "
            f"choose one with step=0 to step={last}.",
            stacklevel=6,
        )
    if step is not None and step > last:
        held = f"steps 0 to {last}" if last else "one step, as a table always must"
        raise ValueError(f"These files hold {held}; got step={step}.")
    return steps[last if step is None else step]


def _path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise ValueError(f"Expected the path of a file; got {file!r:.60}.")
    return Path(file).expanduser()


def _paths(files: object) -> list[Path]:
    if isinstance(files, str | bytes) or not isinstance(files, Iterable):
        return [_path(files)]
    paths = [_path(file) for file in files]
    if not paths:
        raise ValueError("The list of files is empty; give one torch.profiler file for each rank.")
    return paths


def _read(path: Path) -> TraceData | Recording | RankProfile:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the files in it.")
    if path.suffix.lower() in TABLE_SUFFIXES:
        return Recording(path.stem, [parse_table(read_text(path), str(path))])
    if not path.name.lower().endswith(JSON_SUFFIXES):
        raise ValueError(f"A trace's name must end in .csv, .tsv, .txt, .json or .json.gz; got {path}.")
    document = _read_document(path)
    if is_ours(document):
        return parse_chrome(document, str(path))
    try:
        if is_megatron_app(document["traceEvents"]):
            return Recording("MegatronApp", read_steps(document["traceEvents"], str(path)), "GPUs")
        return read_rank(document, str(path))
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged, or is from another profiler ({error!r:.100}).") from None


def _read_document(path: Path) -> dict[str, Any]:
    text = _unzip(path) if path.suffix.lower() == ".gz" else read_text(path, MAX_JSON_BYTES)
    try:
        document = json.loads(text, strict=False)  # a profiler may leave control characters in a name
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}, column {error.colno}: it is cut off or damaged ({error.msg})."
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a trace.") from None
    if isinstance(document, list):  # Chrome's format may be the events alone
        document = {"traceEvents": document}
    if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
        raise ValueError(f"{path} has no traceEvents, so it is neither our trace nor torch.profiler's.")
    return document


def _unzip(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"There is no file called {path}.")
    try:
        with gzip.open(path) as file:
            data = file.read(MAX_JSON_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is cut off, or is not a gzip file ({error}).") from None
    if len(data) > MAX_JSON_BYTES:
        raise ValueError(f"{path} unpacks to more than {MAX_JSON_BYTES // 2**20:,} MiB; record fewer steps.")
    return decode_json(data)
