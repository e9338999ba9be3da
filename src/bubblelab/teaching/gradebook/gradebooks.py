"""The files that Canvas and Moodle import. An empty cell would clear a mark there, so none has one."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from ...course.labs import PROJECT, LabId, course_order
from ..marking.grade import title
from ..roster.roster import POINTS_POSSIBLE
from ..roster.students import Student
from ..roster.tables import cell, csv_text
from ..written.sheet import POINTS
from .outputs import Outputs, for_lab
from .row import Row, labs_set

CANVAS_COLUMNS = ["Student", "ID", "SIS User ID", "SIS Login ID", "Section"]
MOODLE_COLUMNS = ["Full name", "ID number", "Email address", "Username"]
WORKSHEET_COLUMNS = ["Identifier", "Full name", "Grade", "Last modified (grade)"]
COMMENTS = "Feedback comments"  # a worksheet's copy of them would replace newer ones
EXCUSED = "EX"  # Canvas's mark

Lines = dict[str, dict[str, str]]  # of one lab's import, by student


@dataclass
class Imports:
    texts: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # what to know before importing them
    arrived: dict[int, float] = field(default_factory=dict)  # our scores that are newly there, by id(row)

    def warn(self, about: str, students: list[str]) -> None:
        if students:
            self.warnings.append(f"{about}: {'; '.join(students)}.")


def imports(rows: list[Row], assignments: dict[str, str], outputs: Outputs) -> Imports:
    """`assignments` are the columns of Canvas's gradebook, with their points."""
    current = labs_set(row.grade.lab for row in rows if row.latest and row.grade.submission)
    made = Imports()
    left = dict.fromkeys(row.label for row in rows if row.has_mark and row.has_left)
    remedy = "grade their work again if you corrected an ID, or give a --roster that has them"
    made.warn(f"To import the marks of those who have left, {remedy}", list(left))
    canvas, worksheets, moodle = {}, {}, {}
    for lab in sorted({row.grade.lab for row in rows if row.grade.lab is not None}, key=course_order):
        marked = [row for row in rows if row.has_mark and not row.has_left and row.grade.lab == lab]
        free = _to_import(made, lab, marked, assignments)
        canvas[lab] = _for_canvas(made, lab, free, _canvas_column(lab, assignments))
        if any(row.student.moodle_id for row in marked):
            worksheets[lab] = _for_a_worksheet(made, lab, free)
        else:
            moodle[lab] = _for_moodle(made, lab, free)
    _add_files(made, canvas, current, outputs.canvas)
    # A worksheet has one grade for each participant, so it shares its file with no other lab.
    _add_files(made, worksheets, current if len(current) == 1 else [], outputs.moodle)
    _add_files(made, moodle, current, outputs.moodle)
    for one, other in combinations(worksheets, 2):
        if worksheets[one].keys() & worksheets[other].keys():
            made.warnings.append(
                f"Moodle's worksheets for {title(one)} and {title(other)} are of one assignment, so each "
                "would replace the other's grades. Upload only that of the lab which the assignment is for."
            )
    return made


def _to_import(made: Imports, lab: LabId, rows: list[Row], assignments: dict[str, str]) -> list[Row]:
    """Whichever system the roster is from, a mark that it is to keep goes into no file."""
    column = _canvas_column(lab, assignments)
    _check_scale(made, f"Canvas's {column}", assignments.get(column, ""), rows)
    rows = _free_to_change(made, f"Canvas's {column}", rows, column)
    if participants := [row.student for row in rows if row.student.moodle_id]:
        _check_scale(made, _moodle_assignment(lab), cell(participants[0].record, "maximumgrade"), rows)
        return _free_to_change(made, _moodle_assignment(lab), rows, "Grade", skips_zeros=True)
    headings = {heading for row in rows for heading in row.student.record | row.later_record}
    columns = [each for each in headings if re.match(rf"(.+: )?{_named(lab)}.*\(Real\)$", each, re.I)]
    if len(columns) == 1:  # the roster is an export of Moodle's gradebook
        return _free_to_change(made, f"Moodle's {columns[0]}", rows, columns[0])
    return rows


def _for_canvas(made: Imports, lab: LabId, rows: list[Row], column: str) -> Lines:
    rows = _known(made, f"Canvas's file for {title(lab)}", rows, lambda it: it.canvas_id or _has_own_id(it))
    lines: Lines = {}
    for row in rows:
        student = row.student
        own_id = "" if student.id == student.canvas_id else student.id
        section = cell(student.record, "section")
        about = [student.name, student.canvas_id, own_id, student.login or student.email, section]
        lines[student.id or student.canvas_id] = dict(zip(CANVAS_COLUMNS, about)) | {column: f"{row.score:g}"}
    if not lines:
        return {}
    points = dict.fromkeys(CANVAS_COLUMNS, "") | {"Student": POINTS_POSSIBLE, column: str(_possible(rows))}
    return {POINTS_POSSIBLE: points} | lines


def _for_a_worksheet(made: Imports, lab: LabId, rows: list[Row]) -> Lines:
    """The roster's own lines, or the least that Moodle reads, with the grades filled in."""
    rows = _known(made, f"Moodle's file for {title(lab)}", rows, lambda student: student.moodle_id)
    zeros = [row.label for row in rows if not row.score]
    made.warn(
        f"{_moodle_assignment(lab)} may skip a grade of 0 in a worksheet, so enter these by hand", zeros
    )
    lines = {}
    for row in rows:
        student = row.student
        record = {column: value for column, value in student.record.items() if column not in (COMMENTS, "")}
        modified = record.get(WORKSHEET_COLUMNS[-1], "-")
        least = [f"Participant {student.moodle_id}", student.name, f"{row.score:g}", modified]
        lines[student.moodle_id] = record | dict(zip(WORKSHEET_COLUMNS, least))
    return lines


def _for_moodle(made: Imports, lab: LabId, rows: list[Row]) -> Lines:
    rows = _known(made, f"Moodle's file for {title(lab)}", rows, _has_own_id)
    lines = {}
    for row in rows:
        about = [row.student.name, row.student.id, row.student.email, row.student.login]
        lines[row.student.id] = dict(zip(MOODLE_COLUMNS, about)) | {title(lab): f"{row.score:g}"}
    return lines


def _add_files(made: Imports, by_lab: dict[LabId, Lines], current: list[LabId], main: Path) -> None:
    """The last batch's labs share the main file if that leaves no cell empty. Any other lab has its own."""
    may_share = len({frozenset(lines) for lab, lines in by_lab.items() if lines and lab in current}) == 1
    files: dict[Path, Lines] = defaultdict(lambda: defaultdict(dict))
    for lab, lines in by_lab.items():
        for student, line in lines.items():
            files[main if may_share and lab in current else for_lab(main, lab)][student] |= line
    for path, lines in files.items():
        columns = dict.fromkeys(column for line in lines.values() for column in line)
        made.texts[path] = csv_text(list(columns), lines.values())


def _known(made: Imports, about: str, rows: list[Row], knows: Callable[[Student], object]) -> list[Row]:
    """Those whom the system knows. If there are any, the others are listed."""
    known = [row for row in rows if knows(row.student)]
    unknown = [row.label for row in rows if known and not knows(row.student)]
    made.warn(f"{about} lacks those for whom it has no ID", unknown)
    return known


def _free_to_change(
    made: Imports, assignment: str, rows: list[Row], column: str, skips_zeros: bool = False
) -> list[Row]:
    """Without those who are excused, or whose mark someone has changed there since their work was graded."""
    free, kept, changed = [], [], []
    for row in rows:
        then = (row.first_record or row.student.record).get(column, "").strip("-")
        now = (row.student.record | row.later_record).get(column, then).strip("-")
        ours = [score for score in [row.score, *row.scores] if _same_number(now, score)]
        if now.upper() == EXCUSED or (now and now != then and not ours):
            has_moved = any(score != row.score for score in row.scores)
            earns = f", though their work now earns {row.score:g}" if has_moved else ""
            kept.append(f"{row.label} keeps {now}{earns}")
            continue
        if ours and now != then:
            made.arrived[id(row)] = ours[0]
        free.append(row)
        if now and not _same_number(now, row.score) and (row.score or not skips_zeros):
            changed.append(f"{row.label} from {now} to {row.score:g}")
    made.warn(f"{assignment} has marks that the import leaves alone", kept)
    made.warn(f"{assignment} has marks that the import changes", changed)
    return free


def _check_scale(made: Imports, assignment: str, its_points: str, rows: list[Row]) -> None:
    if rows and its_points and not _same_number(its_points, ours := _possible(rows)):
        made.warnings.append(
            f"{assignment} is out of {its_points}, but these scores are out of {ours}; set it to that."
        )


def _same_number(text: str, number: float) -> bool:
    try:
        return float(text.replace(",", ".")) == number
    except ValueError:
        return False


def _has_own_id(student: Student) -> bool:
    """A number from the roster, which an institution's systems know."""
    return bool(student.record and student.id)


def _possible(rows: list[Row]) -> int:
    return max(row.grade.possible for row in rows) + POINTS


def _moodle_assignment(lab: LabId) -> str:
    return f"Moodle's assignment for {title(lab)}"


def _canvas_column(lab: LabId, assignments: dict[str, str]) -> str:
    """The gradebook's own column, if just one is this lab's. Of any other, Canvas asks what it is."""
    fitting = [column for column in assignments if re.match(_named(lab), column, re.IGNORECASE)]
    return fitting[0] if len(fitting) == 1 else title(lab)


def _named(lab: LabId) -> str:
    """A pattern for how the name of this lab's assignment begins."""
    return r"project\b" if lab == PROJECT else rf"lab\W*0?{lab}(?![\w.])"
