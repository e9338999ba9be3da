"""What a lab asks of the notebook's kernel. In a script, or in a grader's worker, there is none."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_watchers: dict[object, Callable[[], None]] = {}


def shell() -> "InteractiveShell | None":
    ipython = sys.modules.get("IPython")  # not imported here, so that a worker which loads a Lab need not
    return ipython.get_ipython() if ipython else None


def namespace() -> dict[str, Any]:
    """The global names of the notebook, or of the script."""
    return vars(sys.modules["__main__"])


def show(value: object) -> None:
    from IPython.display import display

    display(value)


def show_markdown(text: str) -> None:
    from IPython.display import display

    display({"text/markdown": text, "text/plain": text}, raw=True)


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
