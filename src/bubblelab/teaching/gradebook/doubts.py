"""The sheet on which the instructor types a mark where there is none. It is those marks' only store."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...course.digests import digest
from ..marking.grade import ExerciseMark
from ..roster.students import squeezed
from ..roster.tables import Record, cell, csv_text, read_records
from ..written.sheet import POINTS
from .row import Row

COLUMNS = ["code", "name", "id", "lab", "submission", "exercise", "mark", "possible", "earned", "why"]
WHOLE_LAB = "whole lab"  # with its written answer
EARLIER = "before the points changed"
CODE = re.compile(r"d[0-9a-f]{10}")
NUMBER = re.compile(r"\d+|\d*[.,]\d\d?")


@dataclass(frozen=True)
class Typed:
    mark: float | None
    place: str
    line: Record


TypedMarks = dict[str, Typed]  # by code


def read(path: Path) -> TypedMarks:
    """The lines that have a mark, or something in a column of the instructor's own."""
    if not path.exists():
        return {}
    typed: TypedMarks = {}
    for number, record in read_records(path, COLUMNS, f"Restore it: {','.join(COLUMNS)}").items():
        place = f"{path}, line {number}"
        if "mark" not in map(str.lower, record):
            raise ValueError(f"{path} has lost its column `mark`; restore it.")
        code, mark = cell(record, "code").lower(), cell(record, "mark")
        own = {name: text for name, text in record.items() if text and squeezed(name) not in COLUMNS}
        if not mark and not (own and CODE.fullmatch(code)):
            continue
        if mark and not NUMBER.fullmatch(mark):
            raise ValueError(
                f"{place}: {mark[:40]!r} is not a mark. Type a number with at most two decimals."
            )
        if not CODE.fullmatch(code) or code in typed:
            raise ValueError(f"{place}: a mark needs the code that its line had, and a code takes one mark.")
        line = {column: cell(record, column) for column in COLUMNS}
        typed[code] = Typed(float(mark.replace(",", ".")) if mark else None, place, line | own)
    return typed


def settled(row: Row, typed: TypedMarks) -> Row:
    """With the marks that have been typed for it."""
    marks = {mark.name: mark for mark in row.grade.marks}
    by_hand = []
    for line in _lines(row):
        entry = typed.get(line["code"])
        if entry and entry.mark is not None and not _is_rescaled(entry, line):
            name, possible = line["exercise"], int(line["possible"])
            if entry.mark > possible:
                raise ValueError(f"{entry.place}: {entry.mark:g} is more than {possible}.")
            if name == WHOLE_LAB:
                return replace(row, by_hand=entry.mark)
            marks[name] = ExerciseMark(name, entry.mark, possible, f"{name}: marked by your instructor.")
            by_hand.append(name)
    if not by_hand:
        return row
    notes = (*row.grade.notes, f"Marked by hand: {', '.join(by_hand)}.")
    return replace(row, grade=replace(row.grade, marks=tuple(marks.values()), notes=notes, regrade=False))


def sheet(rows: list[Row], typed: TypedMarks) -> str:
    """Every doubt of these unsettled rows. A typed line stays, to count again if its work comes back."""
    lines = {line["code"]: line for row in rows for line in _lines(row)}
    for code, entry in typed.items():
        mark = "" if entry.mark is None else f"{entry.mark:g}"
        own = {"mark": mark}
        if mark and code in lines and _is_rescaled(entry, lines[code]):
            own = {"mark": "", EARLIER: f"{mark} of {entry.line['possible']}"}
        lines[code] = entry.line | lines.get(code, {}) | own
    columns = dict.fromkeys(column for line in lines.values() for column in line)
    return csv_text(list(columns), lines.values()) if lines else ""


def _is_rescaled(entry: Typed, line: Record) -> bool:
    """The instructor has changed an exercise's points since this mark was typed."""
    then = entry.line["possible"]
    return then.isdecimal() and int(then) != int(line["possible"])


def _lines(row: Row) -> Iterator[Record]:
    """Work that is nobody's has none, since it needs an owner and not a mark."""
    grade = row.grade
    if row.unmatched or grade.lab is None:
        return
    if row.status == "graded":
        doubts = [
            (mark.name, mark.possible, f"{mark.points:g}", mark.doubt) for mark in grade.marks if mark.doubt
        ]
    else:
        doubts = [(WHOLE_LAB, grade.possible + POINTS, "", grade.doubt or " ".join(grade.notes))]
    for exercise, possible, earned, why in doubts:
        about = [row.student.name, row.student.id, str(grade.lab), grade.submission, exercise]
        yield dict(zip(COLUMNS, [_code(row, exercise), *about, "", str(possible), earned, why]))


def _code(row: Row, exercise: str) -> str:
    """A mark holds for one piece of one student's work. With the letter, no spreadsheet sees a number."""
    what = (row.student.id or row.label, row.grade.lab, exercise, sorted(row.files.values()))
    return "d" + digest(ascii(what))[:10]
