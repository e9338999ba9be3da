"""Inside a worker: keep a learner's answer from using all the memory, or the toolkit's own answer."""

import builtins
import resource
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import psutil

from ... import _HOMES
from ...locations import PACKAGE
from ..exercise import Answer

MEMORY_BYTES = 2**30  # beyond what the process has mapped already
# Data types, plots and plumbing. They answer no exercise, so every answer may use them.
HARMLESS = (
    "__init__",
    "apps.explore",
    "course",
    "files",
    "models",
    "view",
    "schedules.actions",
    "schedules.schedule",
    "schedules.validation",
    "analysis.causes",
    "analysis.costs",
    "analysis.events",
    "analysis.trace",
    "runtime.devices",
    "runtime.processes.watchdog",
    "runtime.recording.meter",
    "runtime.recording.recorder",
)


class NotAllowed(Exception):
    pass


def limit_memory() -> None:
    """An allocation beyond the limit raises in the answer and harms nothing else. macOS has no such limit."""
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def offer_display() -> None:
    """A notebook has `display` without an import. A worker has no screen, so there it prints."""

    def display(*values: object, **options: object) -> None:
        for value in values:
            print(value)

    vars(builtins).setdefault("display", display)


def guarded(answer: Answer, may_use: Sequence[str]) -> Answer:
    """`answer`, refused if it calls the toolkit. Watching calls sees through any alias or import."""
    toolkit = f"{PACKAGE}/"
    allowed = _source_paths([*HARMLESS, *(_HOMES[name] for name in may_use)])
    theirs_allowed = "to_pytorch" in may_use  # its stages and its result are PyTorch's own pipelining
    used: list[str] = []

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        file = frame.f_code.co_filename
        name = frame.f_code.co_qualname
        ours = file.startswith(toolkit) and not file.startswith(allowed)
        theirs = not theirs_allowed and "/distributed/pipelining/" in file
        if (ours or theirs) and frame.f_back and not _importing(frame):
            caller = frame.f_back.f_code.co_filename
            if caller == __file__ or not caller.startswith(toolkit):
                used.append(name)
                raise NotAllowed

    def call(*args: Any, **kwargs: Any) -> Any:
        sys.setprofile(watch)
        try:
            return answer(*args, **kwargs)
        finally:
            sys.setprofile(None)
            if used:  # also if the answer caught the first refusal
                but = f", except {', '.join(may_use)}" if may_use else ""
                raise NotAllowed(f"it calls `{used[0]}`, and this exercise may not use the toolkit{but}")

    setattr(call, "__wrapped__", answer)  # noqa: B010  (so that inspect.signature finds its parameters)
    return call


def _source_paths(modules: Iterable[str]) -> tuple[str, ...]:
    """How the path of each module's code begins, whether the module is a file or a folder."""
    stems = [PACKAGE.joinpath(*module.split(".")) for module in modules]
    return tuple(f"{stem}{ending}" for stem in stems for ending in (".py", "/"))


def _importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename != __file__:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
