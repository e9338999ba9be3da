"""What grading writes for people: the table, and feedback for each student."""

import re
from pathlib import Path

from ...course.labs import PROJECT, lab_name
from ..marking.grade import ExerciseMark
from ..roster.tables import csv_text
from ..written.sheet import POINTS
from .row import Row

STUDENT_COLUMNS = ["name", "id", "status", "late", "hours_late", "submitted"]
MARKING_COLUMNS = ["written", "final", "final_possible", "similarity", "answer"]
NOT_YET = "Not graded yet. This is no mark of 0; ask your instructor."
NAME_BYTES = 120  # of a feedback file's name; file systems allow about 255


def table(rows: list[Row]) -> str:
    exercises = dict.fromkeys(mark.name for row in rows for mark in row.grade.marks)
    columns = ["submission", "lab", "total", "possible", *exercises, "regrade", "notes"]
    return csv_text([*columns, *STUDENT_COLUMNS, *MARKING_COLUMNS], map(_cells, rows))


def _cells(row: Row) -> dict[str, object]:
    grade = row.grade
    notes = [row.remark, *grade.notes, row.written.note if row.written else ""]
    doubts = [grade.fault, *(mark.doubt for mark in grade.marks)]
    for doubt in sorted(doubts, key=len, reverse=True):  # one exercise's may hold another's, or a note
        if doubt not in " ".join(notes):
            notes = [*(note for note in notes if note not in doubt), doubt]
    cells: dict[str, object] = {
        "submission": grade.submission,
        "lab": grade.lab,
        "possible": grade.possible,
        "regrade": "yes" if row.is_flagged else "",
        "notes": _shortened(" ".join(note for note in notes if note)),
        "name": row.student.name,
        "id": row.student.id,
        "status": _status(row),
        "late": {True: "yes", False: "no", None: ""}[row.lateness.late],
        "hours_late": "" if row.lateness.hours is None else f"{row.lateness.hours:g}",
        "submitted": row.lateness.submitted,
        "answer": row.written.code if row.written else "",
        "similarity": _shortened(" ".join(row.alike)),
    }
    if row.status != "not graded" and row.by_hand is None:
        cells |= {mark.name: f"{mark.points:g}" for mark in grade.marks if not mark.doubt}
    if row.has_total and row.by_hand is None:
        cells["total"] = f"{grade.total:g}"
        if not row.awaits_marking:
            cells["written"] = f"{row.score - grade.total:g}"
    if row.has_total or row.has_mark:
        cells["final_possible"] = grade.possible + POINTS
        if not row.awaits_marking:
            cells["final"] = f"{row.score:g}"
    return cells


def _status(row: Row) -> str:
    if row.by_hand is not None:
        return "marked by hand"
    return "not graded" if row.status == "graded" and not row.has_total else row.status


def _shortened(text: str) -> str:
    """The end is kept too, because the notes on whose work it is come last."""
    return text if len(text) <= 2000 else f"{text[:1200]} ... {text[-795:]}"


def feedback_files(rows: list[Row], folder: Path) -> dict[Path, str]:
    texts = {}
    taken: set[str] = set()
    for row in rows:
        name = _file_name(row)
        while not name or name.casefold() in taken:
            name = f"{name}-{len(taken)}"
        taken.add(name.casefold())
        texts[folder / f"{name}.txt"] = feedback(row)
    return texts


def _file_name(row: Row) -> str:
    student, lab = row.student, row.grade.lab
    if student.id or not row.grade.submission:
        parts = [student.name, student.id, "" if lab is None else lab if lab == PROJECT else f"lab{lab}"]
        name = "_".join(dict.fromkeys(part for part in parts if part))
    else:
        name = row.grade.submission.removesuffix(".ipynb")
    safe = re.sub(r"[^\w.-]+", "_", name).strip("._-").encode()
    if len(safe) > NAME_BYTES:  # a student's name is at one end of a path or the other
        safe = safe[: NAME_BYTES // 2] + b"_" + safe[-NAME_BYTES // 2 :]
    return safe.decode(errors="ignore")


def feedback(row: Row) -> str:
    grade = row.grade
    about = [row.student.name, row.student.id, lab_name(grade.lab) if grade.lab is not None else ""]
    title = ", ".join(dict.fromkeys(part for part in [*about, grade.submission] if part))
    title = " ".join((title if row.student.id else grade.submission or title).split())
    if row.by_hand is not None:
        return f"{title}\n{row.by_hand:g} of {grade.possible + POINTS} points, marked by your instructor.\n"
    if row.status == "not graded" or (row.unmatched and not row.has_total):
        return f"{title}\n{NOT_YET}\n"
    points = f"{title}\n{grade.total:g} of {grade.possible} points"
    if not row.has_total:
        parts = [f"{title}\n{NOT_YET}"]
    elif row.status != "graded":
        parts = [f"{points}."]
    elif row.awaits_marking:
        parts = [f"{points}; a person marks the written answer."]
    else:
        parts = [f"{points}; with the written answer, {row.score:g} of {grade.possible + POINTS}."]
    if row.status == "graded":
        parts += map(_about_exercise, grade.marks)
    if row.written and row.written.points is not None:
        parts.append(f"[{row.written.points:g}/{POINTS}] The written answer. {row.written.comment}".strip())
    return "\n\n".join([*parts, *grade.notes]) + "\n"


def _about_exercise(mark: ExerciseMark) -> str:
    """A doubt's cause is for the instructor, since it may name another student."""
    if mark.doubt:
        return f"[-/{mark.possible}] {mark.name}: not graded yet."
    hidden = "\nThis is a hidden case: the answer passes those in your notebook." if mark.hidden else ""
    return f"[{mark.points:g}/{mark.possible}] {mark.message}{hidden}"
