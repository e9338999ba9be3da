"""What a lab asks of the notebook's kernel. In a script, or in a grader's worker, there is none."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

_watchers: dict[object, Callable[[], None]] = {}


def shell() -> "InteractiveShell | None":
    ipython = sys.modules.get("IPython")  # not imported here, so that a worker which loads a Lab need not
    return ipython.get_ipython() if ipython else None


def namespace() -> dict[str, Any]:
    """The global names of the notebook, or of the script."""
    return vars(sys.modules["__main__"])


def notebook_path(folder: Path) -> Path:
    """The file that the editor says this kernel runs. If it does not say, this is no file."""
    told = namespace().get("__vsc_ipynb_file__") or namespace().get("__session__")
    return folder / Path(told or os.environ.get("JPY_SESSION_NAME", "")).name


def go_on_after_errors() -> None:
    """Let a run of several cells pass one that fails. Its error is still shown, and an interrupt still stops.

    Only under a Jupyter server, where a person is watching: a tool that executes a notebook must see it fail.
    """
    if (running := shell()) and "JPY_SESSION_NAME" in os.environ:
        running.events.register("post_run_cell", _count_as_run)  # a second registration does nothing


def _count_as_run(result: "ExecutionResult | None") -> None:
    """The kernel drops the cells that are waiting if this result still holds an error."""
    if result and not isinstance(result.error_in_exec, KeyboardInterrupt):
        result.error_before_exec = result.error_in_exec = None


def show(value: object, raw: bool = False) -> None:
    """A `raw` value is a dict of its forms, by MIME type."""
    from IPython.display import display

    display(value, raw=raw)


def after_this_cell(action: Callable[[], None]) -> None:
    """What `action` shows then stands below the cell's error."""
    if running := shell():

        def once(result: object) -> None:
            running.events.unregister("post_run_cell", once)
            action()

        running.events.register("post_run_cell", once)


def after_every_cell(key: object, action: Callable[[], None]) -> None:
    """Takes the place of an earlier action with the same key."""
    if running := shell():
        if not _watchers:
            running.events.register("post_run_cell", _run_watchers)
        _watchers[key] = action


def _run_watchers(result: object) -> None:
    for action in list(_watchers.values()):
        action()
