"""The parts of a page, as JSON. static/page.js says what draws each type of block.

>>> controls_block("controls", [button("run", "Run")])["controls"]
[{'kind': 'button', 'name': 'run', 'label': 'Run', 'disabled': False}]
"""

from collections.abc import Iterable, Mapping, Sequence

from .base import Json


def slider(
    name: str, label: str, value: float, low: float, high: float, step: float = 1, hint: str = ""
) -> Json:
    limits = {"low": low, "high": high, "step": step}
    return {"kind": "slider", "name": name, "label": label, "value": value, "hint": hint, **limits}


def stepper(name: str, label: str, value: float, stops: Iterable[float]) -> Json:
    """A slider whose stops are unevenly spaced, and include `value`."""
    options = [(stop, f"{stop:,g}") for stop in sorted({*stops, value})]
    return {"kind": "stepper", "name": name, "label": label, "value": value, "options": options}


def choice(name: str, label: str, value: str | int, options: Iterable[tuple[str | int, str]]) -> Json:
    """A dropdown. Each option is a value and its text."""
    return {"kind": "choice", "name": name, "label": label, "value": value, "options": list(options)}


def button(name: str, label: str, disabled: bool = False) -> Json:
    """A press sends the event `name`, with the value None."""
    return {"kind": "button", "name": name, "label": label, "disabled": disabled}


def controls_block(id: str, controls: Iterable[Json], *, wide: bool = False) -> Json:
    """`wide` gives each control a line of its own."""
    return {"type": "controls", "id": id, "controls": list(controls), "wide": wide}


def notes_block(id: str, notes: Iterable[str]) -> Json:
    """Sentences that a screen reader announces. Keep the block in the page even while it has none."""
    return {"type": "notes", "id": id, "notes": [note for note in notes if note]}


def table_block(
    id: str,
    columns: Iterable[str],
    rows: Mapping[str, tuple[str, Sequence[str]]],
    *,
    caption: str = "",
    chosen: str | None = None,
) -> Json:
    """`rows` maps a name to a heading and a text for each column. The row named `chosen` is picked out."""
    listed = [{"name": name, "heading": heading, "cells": cells} for name, (heading, cells) in rows.items()]
    contents = {"columns": list(columns), "rows": listed, "caption": caption, "chosen": chosen}
    return {"type": "table", "id": id, **contents}


def section(title: str, code: str = "", paragraphs: Iterable[str] = ()) -> Json:
    return {"title": title, "code": code, "paragraphs": list(paragraphs)}


def text_block(id: str, sections: Iterable[Json]) -> Json:
    """Sections side by side, where there is room."""
    return {"type": "text", "id": id, "sections": list(sections)}
