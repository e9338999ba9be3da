"""Reading the page that a widget has sent to the browser."""

import json


def block(widget, id):
    return next((each for each in json.loads(widget._page)["blocks"] if each["id"] == id), None)


def row(widget, name):
    """One row of the figures, or [] where it is not shown."""
    rows = (block(widget, "figures") or {"rows": []})["rows"]
    return next((each["cells"] for each in rows if each["name"] == name), [])


def notes(widget):
    return " ".join(block(widget, "notes")["notes"])


def offered(widget):
    return {control["name"]: control for control in block(widget, "controls")["controls"]}


def move(widget, **positions):
    for name, value in positions.items():
        widget.controls[name].value = value
