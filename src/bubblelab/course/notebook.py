"""What is read from a lab notebook: its cells' text. Saved outputs are never read."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..files import decode_json
from .lab_calls import read_calls
from .labs import PROJECT, LabId

LAB_FORMAT = 1  # of the `bubblelab` entry in a lab's metadata
ADDED_TEXT = "text_"  # opens the id of the cell that states an instructor's own exercise
SOURCE = re.compile(r'"cell_type":\s*"(\w+)"|"source":\s*')
BLANK_LINES = re.compile(r"\A\s*\n")


@dataclass(frozen=True)
class NotebookCell:
    kind: str
    text: str
    tags: tuple[str, ...] = ()
    graded_as: str = ""  # its nbgrader `grade_id`, if it carries points
    states: str = ""  # the instructor's own exercise whose text it is


@dataclass(frozen=True)
class Notebook:
    name: str
    cells: tuple[NotebookCell, ...] = ()
    lab: LabId | None = None
    seed: int | None = None
    problem: str = ""  # why it could be read only in part, or not at all
    student: str | None = None  # the ID in its `bl.Lab(...)`
    is_of_earlier_release: bool = False  # which had fewer cases, and did not judge all on the strict link
    helpers: tuple[tuple[str, bytes], ...] = ()  # the .py files beside it, each with its name there

    def texts(self, *kinds: str) -> list[str]:
        return [cell.text for cell in self.cells if cell.kind in kinds]


def read(path: Path) -> Notebook:
    return parse(path.name, path.read_bytes())


def parse(name: str, data: bytes) -> Notebook:
    """Never raises: a file that is no notebook becomes one with no cells and a `problem`."""
    text = decode_json(data)
    try:
        document = json.loads(text)
        problem = ""
        cells = [_cell(cell) for cell in document["cells"] if isinstance(cell, dict)]
    except (ValueError, TypeError, KeyError, RecursionError):
        document = {}
        cells = _salvage(text)
        problem = (
            f"The file is damaged; {len(cells)} cells were recovered."
            if cells
            else "The file is not a readable notebook."
        )
    stamp = _entry(_entry(document, "metadata"), "bubblelab")
    if isinstance(stamp.get("format"), int) and stamp["format"] > LAB_FORMAT:
        return Notebook(name, problem="The notebook comes from a newer bubblelab; upgrade this one.")
    is_earlier = _whole(stamp.get("lab")) is not None and "link" not in stamp
    return Notebook(
        name, tuple(cells), problem=problem, is_of_earlier_release=is_earlier, **_set_up(cells, stamp)
    )


def _set_up(cells: list[NotebookCell], stamp: dict[str, Any]) -> dict[str, Any]:
    """The lab, seed and student. Colab and some editors drop the metadata, but the code says the same."""
    calls = read_calls(cell.text for cell in cells if cell.kind == "code").set_ups
    calls = [call for call in calls if _lab_id(call.get("number")) is not None]
    lab = _lab_id(stamp.get("lab", calls[0]["number"] if calls else None))
    calls = [call for call in calls if call["number"] == lab] or calls
    seed = _whole(calls[0].get("seed", 0)) if calls else None
    students = [student.strip() for call in calls if isinstance(student := call.get("student"), str)]
    return {
        "lab": lab,
        "seed": _whole(stamp.get("seed")) if seed is None else seed,
        "student": next(filter(None, reversed(students)), None),
    }


def _cell(cell: dict[str, Any]) -> NotebookCell:
    kind = str(cell.get("cell_type"))
    source = cell.get("source")
    text = "".join(map(str, source)) if isinstance(source, list) else str(source or "")
    text = text.replace("\r\n", "\n").encode(errors="replace").decode().rstrip()
    # IPython runs a cell that is indented as a whole, so the first line of code keeps its indentation.
    text = BLANK_LINES.sub("", text) if kind == "code" else text.lstrip()
    metadata = _entry(cell, "metadata")
    tags = metadata.get("tags")
    nbgrader = _entry(metadata, "nbgrader")
    graded_as = str(nbgrader.get("grade_id", "")) if nbgrader.get("grade") else ""
    tags = tuple(map(str, tags)) if isinstance(tags, list) else ()
    name = str(cell.get("id"))
    states = name.removeprefix(ADDED_TEXT) if name.startswith(ADDED_TEXT) else ""
    return NotebookCell(kind, text, tags, graded_as, states)


def _salvage(text: str) -> list[NotebookCell]:
    """The cells that are still whole in a file that was cut short or has merge conflicts."""
    cells = []
    kind = "code"
    for match in SOURCE.finditer(text):
        if match[1]:
            kind = match[1]
            continue
        with suppress(ValueError, RecursionError):
            cells.append(
                _cell({"cell_type": kind, "source": json.JSONDecoder().raw_decode(text, match.end())[0]})
            )
    return cells


def _entry(mapping: object, key: str) -> dict[str, Any]:
    return mapping[key] if isinstance(mapping, dict) and isinstance(mapping.get(key), dict) else {}


def _whole(value: object) -> int | None:
    return value if type(value) is int else None


def _lab_id(value: object) -> LabId | None:
    return PROJECT if value == PROJECT else _whole(value)
