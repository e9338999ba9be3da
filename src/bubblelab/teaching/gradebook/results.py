"""What a run leaves for the next: the rows so far, and the grades of a run that was stopped half way."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...course.notebook import Notebook
from ...files import read_text, replacing
from ...locations import PACKAGE
from ..marking.grade import ExerciseMark, Grade, Rules
from ..roster.lateness import Lateness
from ..roster.students import Student
from .history import History
from .row import Row

RESULTS_FORMAT = 7
JOURNAL_FORMAT = 1
NOT_STORED = ("by_hand", "written", "alike")  # a typed mark's only home is the sheet that it is typed into


@dataclass(frozen=True)
class Results:
    histories: list[History] = field(default_factory=list)
    assignments: dict[str, str] = field(default_factory=dict)  # Canvas's columns, with their points
    outputs: dict[str, str] = field(default_factory=dict)  # the digest of each file, as it was written


def save(path: Path, results: Results) -> None:
    entries = [
        _entry(history[-1]) | {"earlier": [_entry(row) for row in history[:-1]]}
        for history in results.histories
    ]
    document = {
        "format": RESULTS_FORMAT,
        "assignments": results.assignments,
        "outputs": results.outputs,
        "rows": entries,
    }
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> Results:
    if not path.exists():
        return Results()
    text = read_text(path)
    try:
        document = json.loads(text)
        if document["format"] <= RESULTS_FORMAT:
            histories = [[*map(_row, each.get("earlier", ())), _row(each)] for each in document["rows"]]
            outputs = dict(document.get("outputs", {}))
            if not any(Path(name).is_absolute() or ".." in Path(name).parts for name in outputs):
                return Results(histories, dict(document["assignments"]), outputs)
            raise ValueError("It names a file outside its folder.")
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"{path} is damaged; move it away, and grade all the submissions again.") from None
    raise ValueError(f"{path} comes from a newer bubblelab; upgrade this one.")


class Journal:
    """A line for each notebook as soon as it is graded, so that no way of stopping loses it."""

    def __init__(self, path: Path, own_exercises: Sequence[Path] = ()) -> None:
        self.path = path
        checks = [*own_exercises, *sorted((PACKAGE / "course").rglob("*.py"))]
        self.checks = version("bubblelab"), [hashlib.sha256(each.read_bytes()).digest() for each in checks]
        self.hidden_seed = secrets.randbelow(10**9)  # unless a stopped run had one
        self.grades: dict[str, Grade] = {}
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        for line in text.splitlines():
            with suppress(ValueError, TypeError, KeyError):  # a line that was cut short is graded again
                entry = json.loads(line)
                if entry["format"] == JOURNAL_FORMAT:
                    self.grades[entry["key"]] = _grade(entry["grade"])
                    self.hidden_seed = entry["hidden_seed"]

    def add(self, key: str, grade: Grade, hidden_seed: int) -> None:
        entry = {"format": JOURNAL_FORMAT, "key": key, "hidden_seed": hidden_seed, "grade": asdict(grade)}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(entry)}")

    def key(self, notebook: Notebook, rules: Rules) -> str:
        """A grade is used again only for the same notebook, under the same rules and checks."""
        return hashlib.sha256(ascii((notebook, rules, self.checks)).encode()).hexdigest()


def _entry(row: Row) -> dict[str, Any]:
    return {name: value for name, value in asdict(row).items() if name not in NOT_STORED}


def _row(entry: dict[str, Any]) -> Row:
    parts: dict[str, Any] = {
        "student": Student(**entry["student"]),
        "grade": _grade(entry["grade"]),
        "lateness": Lateness(**entry["lateness"]),
        "seen": {digest: Lateness(**each) for digest, each in entry.get("seen", {}).items()},
    }
    row = Row(**{name: value for name, value in (entry | parts).items() if name != "earlier"})
    if "seen" not in entry and row.files:
        row = replace(row, seen={row.counted: row.lateness})
    return replace(row, scores=[row.grade.total]) if "scores" not in entry and row.has_mark else row


def _grade(entry: dict[str, Any]) -> Grade:
    for mark in entry["marks"]:
        mark.pop("timed_out", None)  # earlier releases stored it
    marks = tuple(ExerciseMark(**mark) for mark in entry["marks"])
    return Grade(**{**entry, "marks": marks, "notes": tuple(entry["notes"])})
