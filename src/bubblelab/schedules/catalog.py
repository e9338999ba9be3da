"""The schedules that have a name."""

from collections.abc import Callable
from dataclasses import dataclass

from ..arguments import require_count
from . import generators, zero_bubble
from .actions import ScheduleError
from .limits import require_size
from .schedule import Schedule


@dataclass(frozen=True)
class Entry:
    title: str  # as the prose and the plots write it
    generate: Callable[[int, int, int, int], generators.Row]
    usual_chunks: int | None = None  # the v it is known by; None where v is the point of it
    split: bool = False  # its backwards are split, and it exists for its usual v alone


CATALOG = {
    "naive": Entry("Naive", generators.naive, usual_chunks=1),
    "gpipe": Entry("GPipe", generators.gpipe, usual_chunks=1),
    "1f1b": Entry("1F1B", generators.one_f_one_b, usual_chunks=1),
    "interleaved": Entry("Interleaved", generators.interleaved),
    "looped_bfs": Entry("Looped BFS", generators.looped_bfs),
    "zb_h1": Entry("ZB-H1", zero_bubble.zb_h1, usual_chunks=1, split=True),
    "zb_h2": Entry("ZB-H2", zero_bubble.zb_h2, usual_chunks=1, split=True),
    "zb_v": Entry("ZB-V", zero_bubble.zb_v, usual_chunks=2, split=True),
    "dualpipe_v": Entry("DualPipeV", zero_bubble.dualpipe_v, usual_chunks=2, split=True),
}


def lookup(name: str) -> Entry:
    if not isinstance(name, str) or name not in CATALOG:
        raise ScheduleError(f"There is no schedule called {name!r}; choose from {', '.join(CATALOG)}.")
    return CATALOG[name]


def title(name: str) -> str:
    return CATALOG[name].title if name in CATALOG else name


def schedule(name: str, stages: int, microbatches: int, chunks: int = 1) -> Schedule:
    """The named schedule for S `stages`, M `microbatches` and v `chunks` a rank."""
    entry = lookup(name)
    stages = require_count("stages", stages)
    microbatches = require_count("microbatches", microbatches)
    chunks = require_count("chunks", chunks)
    if entry.split and entry.usual_chunks:
        if chunks not in (1, entry.usual_chunks):
            raise ScheduleError(f"{entry.title} always has v={entry.usual_chunks}; got chunks={chunks}.")
        chunks = entry.usual_chunks
    require_size((3 if entry.split else 2) * stages * microbatches * chunks)
    return Schedule((entry.generate(rank, stages, microbatches, chunks) for rank in range(stages)), name)
