"""An app as a notebook's widget: static/ draws its pages, and sends its events back."""

import base64
import io
import json
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import anywidget
from IPython.display import DisplayHandle, display
from PIL import Image
from traitlets import Dict, Unicode

from ..figure import WIDTH, bundle
from .pages.base import App, Json
from .pages.blocks import notes_block
from .stills import still

STATIC = Path(__file__).with_name("static")
MAKE_LIVE = "To make it live in JupyterLab, choose Run > Run All Above Selected Cell, then run this cell."

# Where a widget has lost its kernel, JupyterLab prints "model not found" and ignores the output's picture.
# So a second output holds the picture again, and shows it in the widget's place whenever that is not live.
# In a notebook that it does not trust, JupyterLab shows the first output's picture after all. It then drops
# every <style> and <svg>, and with them the second picture.
STAND_IN = """<style>
.jp-OutputArea-child:has(.bl-stand-in),
.jp-OutputArea-child:has(+ * .bl-stand-in):not(:has(.bl-live)) { display: none; }
.jp-OutputArea-child:not(:has(.bl-live)) + .jp-OutputArea-child:has(.bl-stand-in) { display: flex; }
.jp-OutputArea-child .bl-stand-in { display: block; }
</style><div class="bl-stand-in" hidden>%s</div>"""
PICTURE = """<svg role="img" aria-label="{alt}" viewBox="0 0 {across} {down}"
style="width: min(100%, {width}px)"><image href="data:image/png;base64,{png}"/></svg>"""


class LiveWidget(anywidget.AnyWidget):
    in_still: tuple[str, ...] = ("chart", "timeline")  # the types of block that the still picture shows
    caption = f"A still picture. {MAKE_LIVE}"

    # anywidget loads one module, so widget.js is handed the sources of the others.
    _esm = (STATIC / "widget.js").read_text(encoding="utf-8")
    _css = "\n".join(path.read_text(encoding="utf-8") for path in sorted(STATIC.glob("*.css")))
    _modules = Dict({path.name: path.read_text(encoding="utf-8") for path in STATIC.glob("*.js")}).tag(
        sync=True
    )
    _page = Unicode().tag(sync=True)  # JSON as text, which ipywidgets sends without walking through it

    def __init__(self, app: App) -> None:
        self.app = app
        self._pages_sent = 0
        self._stand_ins: list[tuple[DisplayHandle, str]] = []
        super().__init__(_page=json.dumps(app.page()))
        app.redraw = self.redraw
        self.on_msg(self._receive)

    @property
    def controls(self) -> dict[str, "Control"]:
        """`widget.controls["stages"].value = 8` moves a control from Python."""
        return {name: Control(self, name) for name in self.app.values()}

    def handle(self, name: str, value: Any = None) -> None:
        """Do what the page's control called `name` does."""
        self.app.handle(name, value)
        self.redraw()

    def redraw(self) -> None:
        self._send_page(self.app.page())

    def _send_page(self, page: Json) -> None:
        # The count makes each page differ from the last: the browser waits for an answer to every event.
        self._pages_sent += 1
        self._page = json.dumps(page | {"count": self._pages_sent}, separators=(",", ":"))

    def _receive(self, _widget: object, message: Json, _buffers: object) -> None:
        if message.get("type") == "shown":
            self._fill_stand_ins()
        elif message.get("type") == "event":
            try:
                self.handle(message["name"], message.get("value"))
            except BaseException as error:
                # Even after an interrupt, the browser waits for a page. JupyterLab would only log the error.
                page = json.loads(self._page)
                blocks = [block for block in page["blocks"] if block["id"] != "failure"]
                failure = notes_block("failure", [f"That failed. {type(error).__name__}: {error}"])
                self._send_page(page | {"blocks": [*blocks, failure]})
                raise

    def _ipython_display_(self) -> None:
        data, metadata = self._repr_mimebundle_()
        display(data, metadata=metadata, raw=True)
        picture = MAKE_LIVE
        if png := data.get("image/png"):
            alt, width = metadata["image/png"]["alt"], metadata["image/png"]["width"]
            across, down = Image.open(io.BytesIO(base64.b64decode(png))).size
            picture = PICTURE.format(alt=escape(alt), across=across, down=down, width=width, png=png)
        # It stays empty until a browser shows the widget, so that a run with no browser saves one picture.
        self._stand_ins.append((display({}, raw=True, display_id=True), STAND_IN % picture))

    def _fill_stand_ins(self) -> None:
        while self._stand_ins:
            output, html = self._stand_ins.pop()
            output.update({"text/html": html}, raw=True)

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[Json, Json]:
        """The widget, a still picture for readers with no kernel, and the spec that the book opens."""
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        blocks = [block for block in self.app.page()["blocks"] if block["type"] in self.in_still]
        if drawn := still(blocks, self.caption):
            picture, about = bundle(*drawn, repr(self), WIDTH)
            data |= picture
            metadata |= about
        metadata["bubblelab"] = self.app.spec()
        return data, metadata

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: run this cell in JupyterLab to use it>"


@dataclass
class Control:
    widget: LiveWidget
    name: str

    @property
    def value(self) -> Any:
        return self.widget.app.values()[self.name]

    @value.setter
    def value(self, value: Any) -> None:
        self.widget.app.set(self.name, value)
        self.widget.redraw()
