"""Inside a worker: keep a learner's answer from using all the memory, or the toolkit's own answer."""

import resource
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

import bubblelab

MEMORY_BYTES = 2**30  # beyond what the process has mapped already
PACKAGE = f"{Path(bubblelab.__file__).parent}/"
# Data types, plots and plumbing. They answer no exercise, so every answer may use them.
HARMLESS = (
    *("__init__", "course/", "view/"),
    *(f"schedules/{name}" for name in ("actions", "schedule", "validation")),
    *(f"analysis/{name}" for name in ("costs", "trace")),
    *("models/", "runtime/devices", "runtime/recording/", "runtime/processes/watchdog"),
)


class NotAllowed(Exception):
    pass


def limit_memory() -> None:
    """An allocation beyond the limit raises in the answer and harms nothing else. macOS has no such limit."""
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def guarded(answer: Callable[..., Any], may_use: Sequence[str]) -> Callable[..., Any]:
    """`answer`, refused if it calls the toolkit. Watching calls sees through any alias or import."""
    allowed = HARMLESS + tuple(bubblelab._HOMES[name].replace(".", "/") for name in may_use)
    theirs_allowed = "to_pytorch" in may_use  # its stages and its result are PyTorch's own pipelining
    used: list[str] = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        file, name = frame.f_code.co_filename, frame.f_code.co_qualname
        ours = file.startswith(PACKAGE) and not file.startswith(allowed, len(PACKAGE))
        theirs = not theirs_allowed and "/distributed/pipelining/" in file
        if (ours or theirs) and frame.f_back and not _importing(frame):
            caller = frame.f_back.f_code.co_filename
            if caller == __file__ or not caller.startswith(PACKAGE):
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

    return call


def _importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename != __file__:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
