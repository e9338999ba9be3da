"""What a worker reports when it fails or waits, and the error that the parent makes of it."""

import concurrent.futures
import contextlib
import linecache
import signal
import threading
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from ...locations import PACKAGE

Line = tuple[str, int, str]  # file, line number, function
THREAD_POOLS = f"{Path(concurrent.futures.__file__).parent}/"
PLUMBING = (
    f"{Path(torch.__file__).parent}/",
    f"{PACKAGE}/",
    threading.__file__,
    contextlib.__file__,
    THREAD_POOLS,
)
WORKER = str(Path(__file__).with_name("worker.py"))


class WorkerError(RuntimeError):
    """A run on several processes failed. Its workers have been stopped, unless a Pipeline's layer,
    loss or optimizer raised the error: then they live on with their weights, until the pipeline is closed.

    `kind` is the name of the exception that a worker raised, or "deadlock", "timeout" or "killed".
    `rank` is the rank at fault, where there is just one.
    """

    reason = ""  # the message of that exception
    first_kind = ""  # the name of the exception that led to it, or else its own
    errno: int | None = None  # its number, if it is an OSError
    exit_code: int | None = None  # of a worker that was killed

    def __init__(self, message: str, kind: str = "", rank: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.rank = kind, rank

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the launcher's own frames."""
        return [f"WorkerError: {self}", *getattr(self, "__notes__", [])]


class Failure(NamedTuple):
    kind: str
    message: str
    lines: list[Line]
    process: int
    errno: int | None = None
    first_kind: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Failed):
            return error.failure
        lines = lines_of(traceback.walk_tb(error.__traceback__))
        process = dist.get_rank() if dist.is_initialized() else 0
        first = error.__cause__ or error.__context__ or error
        errno = error.errno if isinstance(error, OSError) else None
        return cls(type(error).__name__, str(error)[:5000], lines, process, errno, type(first).__name__)


def failure_of(error: BaseException | None) -> Failure | None:
    return None if error is None else Failure.of(error)


def first_of(failures: Iterable[Failure | None]) -> Failure | None:
    return next(filter(None, failures), None)


class Failed(Exception):
    """Raised on every process at once, when all have learned of a failure on one."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Status(NamedTuple):
    lines: list[Line]
    waiting: str  # for whom, if the rank is inside a wait
    still: bool  # in the same waits as at the last heartbeat, computing nothing, with no thread free to go on


def lines_of(frames: Iterable[tuple[FrameType, int | None]]) -> list[Line]:
    """The user's own lines, outermost first; the innermost lines if none is theirs."""
    codes = [(frame.f_code, number) for frame, number in frames]  # a loop's jump back may have no number
    lines = [(code.co_filename, number or code.co_firstlineno, code.co_name) for code, number in codes]
    start = next((i for i, (file, _, _) in enumerate(lines) if file == WORKER), 0)
    theirs = [line for line in lines[start:] if not line[0].startswith(PLUMBING)]
    return theirs[-8:] or lines[-2:]


def users_lines(failure: Failure) -> str:
    return _listed(line for line in failure.lines if not line[0].startswith(PLUMBING))


def raised(rank: int, failure: Failure, advice: str = "") -> WorkerError:
    where = _listed(failure.lines)
    error = WorkerError(
        f"On rank {rank}, {failure.kind}: {failure.message}{where}{advice}", failure.kind, rank
    )
    error.reason = failure.message
    error.errno = failure.errno
    error.first_kind = failure.first_kind
    return error


def killed(rank: int, exit_code: int | None) -> WorkerError:
    code = exit_code or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hints: dict[int, str] = {
        signal.SIGKILL: " The system does that when memory runs out.",
        signal.SIGABRT: " gloo does that when a message is larger than the tensor given to receive it.",
    }
    error = WorkerError(f"The process of rank {rank} {how}.{hints.get(-code, '')}", "killed", rank)
    error.exit_code = code
    return error


def unfinished(kind: str, opening: str, statuses: Mapping[int, Status | None], ranks: int) -> WorkerError:
    """Where each rank is. `statuses` holds the ranks that have not finished."""
    report = [opening]
    for rank in range(ranks):
        if status := statuses.get(rank):
            report.append(f"  rank {rank} {status.waiting or 'is running'} at {_show(status.lines[-1])}")
            callers = [line for line in reversed(status.lines[:-1]) if not line[0].startswith(PLUMBING)]
            report += [f"    called from {_show(line)}" for line in dict.fromkeys(callers)]
        else:
            report.append(f"  rank {rank} {'does not answer' if rank in statuses else 'has finished'}")
    return WorkerError("\n".join(report), kind)


def _listed(lines: Iterable[Line]) -> str:
    return "".join(f"\n  {_show(line)}" for line in lines)


def _show(line: Line) -> str:
    """Run in the parent, because only the kernel knows the source of a cell."""
    file, number, function = line
    in_cell = "ipykernel_" in file or file.startswith("<ipython")
    source = linecache.getline(file, number).strip()
    place = f"line {number} of {'its cell' if in_cell else Path(file).name}, in {function}"
    return f"{place}: {source}" if source else place
