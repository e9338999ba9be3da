"""The book's playground: the explorer, over a function that the reader types."""

import io
import linecache
import traceback
from contextlib import redirect_stdout
from typing import Any

from ..explorer.app import ExplorerApp
from ..explorer.setting import RANGES
from ..explorer.sources import Function
from ..pages.base import App, Json
from ..pages.blocks import notes_block, section, text_block

NAME = "my_schedule"
FILE = "your code"  # as tracebacks call it
MOST_PRINTED = 2000  # characters
EXAMPLE = f'''\
def {NAME}(stages, microbatches):
    """One row of actions for each rank."""
    rows = []
    for rank in range(stages):
        forwards = [(rank, "F", m) for m in range(microbatches)]
        backwards = [(rank, "B", m) for m in range(microbatches)]
        rows.append(forwards + backwards)
    return rows
'''


class PlaygroundApp(App):
    """The event "source" brings the reader's code. `setting` and the other events are the explorer's."""

    def __init__(self, source: str | None = None, **setting: Any) -> None:
        self._source = source
        self._setting = setting
        self._explorer: ExplorerApp | None = None
        self._error = ""
        self._printed = Printed()
        if source is not None:
            self.handle("source", source)

    def handle(self, name: str, value: Any) -> None:
        self._printed = Printed()
        with redirect_stdout(self._printed):
            if name == "source":
                self._load(str(value))
            elif self._explorer:
                self._explorer.handle(name, value)
                setting = self._explorer.setting
                self._setting = {slider: getattr(setting, slider) for slider in RANGES}
                if isinstance(setting.compare, str):
                    self._setting["compare"] = setting.compare

    def _load(self, source: str) -> None:
        self._source = source
        try:
            self._explorer = ExplorerApp(function_in(source), **self._setting)
            self._error = ""
        except ValueError as error:
            self._explorer = None  # its picture would be of other code
            self._error = str(error)

    def page(self) -> Json:
        blocks = self._explorer.page()["blocks"] if self._explorer else []
        blocks.append(notes_block("error", [self._error]))
        if printed := self._printed.getvalue():
            cut = "…" if len(printed) > MOST_PRINTED else ""
            blocks.append(text_block("printed", [section("Printed", printed[:MOST_PRINTED] + cut)]))
        return {"label": "Your schedule, in the explorer.", "blocks": blocks}

    def spec(self) -> Json:
        return {"app": "playground", "arguments": {"source": self._source, **self._setting}}


class Printed(io.StringIO):
    """Takes no more once it is full, so that an endless loop cannot fill the memory by printing."""

    def write(self, text: str) -> int:
        if self.tell() <= MOST_PRINTED:
            super().write(text)
        return len(text)


def function_in(source: str) -> Function:
    """Run `source`, and return the schedule function that it defines."""
    # With this, a traceback can quote the reader's lines.
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    names: dict[str, Any] = {"__name__": "__main__"}
    try:
        exec(compile(source, FILE, "exec"), names)
    except BaseException as error:  # exit() too must not end the page's Python
        raise ValueError(_describe(error)) from error
    if not callable(names.get(NAME)):
        raise ValueError(f"Define a function called {NAME}, as in: def {NAME}(stages, microbatches):")
    return names[NAME]


def _describe(error: BaseException) -> str:
    """The error, and the last of the reader's lines that led to it."""
    kind = type(error).__name__
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{kind}: {error.msg}\nLine {error.lineno}: {(error.text or '').strip()}"
    theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE]
    where = f"\nLine {theirs[-1].lineno}: {theirs[-1].line}" if theirs else ""
    if isinstance(error, ModuleNotFoundError):
        reason = "This page has only the standard library, and bubblelab's schedules and their analysis."
        return f"{kind}: there is no {error.name} here. {reason}{where}"
    return f"{kind}: {error}{where}"
