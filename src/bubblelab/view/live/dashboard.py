"""What the widgets share: controls above one picture that changes in place, and figures as text.

Each part has the CSS class `bl-` and its name.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets
from PIL import Image
from traitlets import Unicode

from ..figure import CSS_DPI, WIDTH, bundle

HALF, WHOLE = "calc(50% - 4px)", "calc(100% - 4px)"  # widths of a control, less its margins

# The colours follow JupyterLab's theme, and fall back to the page's own elsewhere.
STYLE = """<style>
.bl-dashboard .widget-html-content { line-height: 1.5; color: var(--jp-ui-font-color1, inherit); }
.bl-dashboard .widget-dropdown > select { appearance: auto; background-image: none; }
.bl-dashboard table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.bl-dashboard th, .bl-dashboard td { padding: 2px 18px 2px 0; text-align: left; vertical-align: top;
  border-bottom: 1px solid var(--jp-border-color2, #8884); }
.bl-dashboard tbody th { font-weight: normal; white-space: nowrap; }
.bl-dashboard .bl-message p { margin: 2px 0; padding-left: 8px; border-left: 3px solid #E69F00; }
</style>"""


class DescribedImage(widgets.Image):
    """ipywidgets cannot set an image's alt text, but a screen reader falls back on its `tooltip`."""

    description = Unicode("").tag(sync=True)  # the browser applies a tooltip only where this is ""


class Dashboard(widgets.VBox):
    def __init__(self, name: str, style: str = "") -> None:
        super().__init__(layout={"max_width": f"{WIDTH * CSS_DPI:.0f}px"})
        named(name, named("dashboard", self))
        self._style = widgets.HTML(STYLE + style, layout={"display": "none"})
        self._still: tuple[Image.Image, str] | None = None
        self.message, self.figures = named("message", widgets.HTML()), named("figures", widgets.HTML())
        self.image = named(
            "picture", DescribedImage(format="jpeg", layout={"width": "100%", "margin": "4px 0"})
        )

    def _arrange(self, controls: Sequence[Any], *below: Any) -> None:
        # The controls come first, so that they stay under the pointer when the picture's height changes.
        top = widgets.Box(controls, layout={"flex_flow": "row wrap", "align_items": "center"})
        self.children = [self._style, top, self.message, self.image, self.figures, *below]

    def _say(self, notes: Iterable[str]) -> None:
        self.message.value = "".join(f'<p role="status">{escape(note)}</p>' for note in notes)

    def _paint(self, picture: Image.Image | None, alt: str = "") -> None:
        self._still = (picture, alt) if picture else None
        self.image.layout.display = None if picture else "none"
        if picture:
            file = io.BytesIO()
            # A PNG would take a third of the time between a slider's move and the new picture.
            picture.save(file, "jpeg", quality=92, subsampling=0)
            with self.image.hold_sync():
                self.image.value, self.image.tooltip = file.getvalue(), alt

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The live widget, and a still picture for wherever the notebook is read without a kernel."""
        still, metadata = bundle(*self._still, repr(self), WIDTH) if self._still else ({}, {})
        return super()._repr_mimebundle_(**kwargs) | still, metadata


def named(name: str, widget: Any) -> Any:
    return widget.add_class(f"bl-{name}")


def labelled(name: str, control: Any, label: str, width: str = HALF) -> Any:
    control.description = label
    control.style.description_width = "120px"
    control.layout = {"width": width, "min_width": "300px"}
    return named(name, control)


def comparison(columns: Iterable[str], rows: Mapping[str, tuple[str, Sequence[str]]]) -> str:
    """A table from each row's heading and texts. A cell's CSS class is `bl-value-` and its row's name."""
    head = "".join(f'<th scope="col">{escape(column)}</th>' for column in columns)
    body = ""
    for name, (heading, texts) in rows.items():
        cells = "".join(f'<td class="bl-value-{name}">{text}</td>' for text in texts)
        body += f'<tr><th scope="row">{heading}</th>{cells}</tr>'
    return f"<table><thead><tr><td></td>{head}</tr></thead><tbody>{body}</tbody></table>" if body else ""
