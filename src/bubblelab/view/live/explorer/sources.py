"""Where the explorer's schedules come from: a name, a Schedule, or a function of the learner's."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress

from ....schedules.actions import ScheduleError
from ....schedules.catalog import lookup, schedule, title
from ....schedules.schedule import Cell, Schedule

Function = Callable[..., Schedule | Iterable[Iterable[Cell]]]
Source = str | Schedule | Function
Arguments = tuple[tuple[int, ...], dict[str, int]]  # by place, and by name

SIGNATURE = "(stages, microbatches) or (stages, microbatches, chunks)"


def require_source(source: Source) -> None:
    if callable(source):
        _arguments(source, 1, 1, 1)  # it refuses a signature that no call suits
    elif isinstance(source, str):
        lookup(source)
    elif not isinstance(source, Schedule):
        raise ScheduleError(
            f"Expected a schedule's name, a Schedule, or a function of {SIGNATURE}; got {source!r:.60}."
        )


def name_of(source: Source) -> str:
    if isinstance(source, str):
        return title(source)
    name = source.name if isinstance(source, Schedule) else getattr(source, "__name__", "custom")
    return "Your schedule" if name in ("custom", "<lambda>") else title(name)


def takes_chunks(source: Source) -> bool:
    """Is v this source's to choose?"""
    if isinstance(source, str):
        return lookup(source).usual_chunks is None
    if isinstance(source, Schedule):
        return False
    by_place, by_name = _arguments(source, 1, 1, 1)
    return len(by_place) + len(by_name) == 3


def build(source: Source, stages: int, microbatches: int, chunks: int) -> Schedule:
    """Whatever goes wrong in a learner's function is raised as a ScheduleError that gives the line."""
    if isinstance(source, str):
        return schedule(source, stages, microbatches, chunks)
    if isinstance(source, Schedule):
        return source
    try:
        by_place, by_name = _arguments(source, stages, microbatches, chunks)
        made = source(*by_place, **by_name)
        rows = made.rows if isinstance(made, Schedule) else made
        if isinstance(rows, str) or not isinstance(rows, Iterable):
            raise ScheduleError(f"It must return a Schedule, or a row for each rank; got {made!r:.60}.")
        return Schedule(rows, name_of(source))
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        raise ScheduleError(_describe(error)) from error


def _arguments(function: Function, stages: int, microbatches: int, chunks: int) -> Arguments:
    """How to call it. A third parameter with a default counts only under the name of v."""
    signature = inspect.signature(function)
    size = stages, microbatches
    calls: list[Arguments] = [
        (size, {name: chunks}) for name in ("chunks", "v") if name in signature.parameters
    ]
    calls += [(size, {}), ((*size, chunks), {})]
    for by_place, by_name in calls:
        with suppress(TypeError):
            signature.bind(*by_place, **by_name)
            return by_place, by_name
    raise ValueError(f"{name_of(function)} must take {SIGNATURE}; it takes {signature}.")


def _describe(error: BaseException) -> str:
    """The error, and the last line of the learner's own file that led to it."""
    text = str(error) if isinstance(error, ScheduleError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    ours = (__file__, inspect.getfile(Schedule))
    theirs = [frame for frame in frames if frame.filename not in ours]
    if not theirs:
        return text
    last = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
    return f"{text}\nLine {last.lineno}, in {last.name}" + (f": {last.line}" if last.line else "")
