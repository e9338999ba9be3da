"""Add a batch's rows to those of earlier runs, so that only a new mark takes an earlier one's place."""

import math
import os
from dataclasses import replace
from pathlib import Path

from ...course.lab_calls import read_calls
from ...course.labs import LabId, added, every_exercise
from ...course.notebook import Notebook
from ..marking.choice import at_most, better, doubted
from ..marking.grade import Grade
from ..roster.lateness import has_other_timing, last_of, remembered
from ..roster.owners import Owner
from ..roster.roster import Roster
from ..roster.students import Student
from ..roster.submissions import File
from .doubts import TypedMarks, settled
from .row import Row, seen_in

History = list[Row]  # of one student and lab: the rows that may still count, with the latest last


def merged(earlier: list[History], batch: list[Row], roster: Roster, typed: TypedMarks) -> list[History]:
    """Earlier rows keep their order, and new ones follow."""
    kept = {
        place: [replace(_if_left_behind(row, batch), latest=False) for row in history]
        for place, history in enumerate(with_roster(earlier, roster))
    }
    changed = {}
    for end, row in enumerate(batch, start=len(earlier)):
        if earlier and row.status == "missing" and row.grade.lab is None:
            continue  # the batch has no lab to be missing
        same = [place for place, history in kept.items() if _is_regraded_by(history[-1], row)]
        if len(same) == 1 and _brings_no_news(row, kept[same[0]][-1]):
            continue
        before = [each for place in same for each in kept.pop(place)]
        changed[min(same, default=end)] = _with(row, before, typed) if before else [row]
    return [history for _, history in sorted((kept | changed).items())]


def _brings_no_news(new: Row, old: Row) -> bool:
    """Its owner has left, or one download is being graded with each section's roster in turn."""
    is_settled = old.has_mark and new.counted == old.counted
    is_marked_alike = not _other_marking(old.grade, new.grade.part_marks, new.grade.own_checks)
    return new.unmatched and is_settled and is_marked_alike and new.grade.total == old.grade.total


def _if_left_behind(row: Row, batch: list[Row]) -> Row:
    """Those who have left need not be graded again with the class, but keep no mark by its old rules."""
    why = "The class was marked by other rules after this student left. Grade it again."
    if not row.has_left or why in row.grade.doubt:
        return row
    graded = [new.grade for new in batch if new.status == "graded" and new.grade.lab == row.grade.lab]
    if graded and _other_marking(row.grade, graded[0].part_marks, graded[0].own_checks):
        return replace(row, grade=doubted(row.grade, why))
    return row


def disputed(earlier: list[History], batch: list[Row], files: list[File]) -> tuple[list[History], list[Row]]:
    """Both again, after a look for work that was one student's and now comes under another's name.

    If the first file is gone, it was renamed, and its mark is in doubt. Otherwise this may be a copy.
    """
    before = [row for history in earlier for row in history if row.status == "graded" and _is_known(row)]
    lost = [old for old in before if not _is_still_theirs(old, batch)]
    # A later download often takes an earlier one's name, so what it lacks need not have been renamed.
    named_by_hand = [file for file in files if not file.signature]
    unflagged = [old for old in before if not old.remark]
    gained = [new for new in batch if new.files and not _is_among(new, unflagged)]
    changed = {}
    for new in gained:
        same = [old for old in lost if old.has_the_work_of(new) and _has_another_owner(old, new)]
        gone = [old for old in same if any(_is_gone(Path(path), named_by_hand) for path in old.files)]
        if len(gone or same) > sum(map(new.has_the_work_of, gained)):
            continue  # many had this work, as they have an untouched lab
        for old in gone:
            why = f"This work is now {new.label}'s. If this mark was imported, clear it there too."
            changed[id(old)] = replace(old, grade=doubted(old.grade, why), status="not graded")
        if same and not gone:
            remedy = "If it is not theirs, move their file or its zip away, and grade this one again."
            changed[id(new)] = replace(new, remark=f"{same[0].label} has a mark for the same work. {remedy}")
    histories = [[changed.get(id(row), row) for row in history] for history in earlier]
    return histories, [changed.get(id(row), row) for row in batch]


def _has_another_owner(old: Row, new: Row) -> bool:
    """The file of a student who has left matches nobody, and is still theirs."""
    return not (old.student.is_same_as(new.student) or (old.has_left and new.unmatched))


def _is_still_theirs(old: Row, batch: list[Row]) -> bool:
    """The notebook that earned the mark. They may have a lesser one beside it."""
    return any(new.student.is_same_as(old.student) and old.counted in new.files.values() for new in batch)


def _is_among(row: Row, others: list[Row]) -> bool:
    return any(each.student.is_same_as(row.student) and each.has_the_work_of(row) for each in others)


def _is_gone(path: Path, files: list[File]) -> bool:
    """Of work that this batch lacks: it would be among these files, or no file or zip is there any more."""
    was_looked_for = any(path.is_relative_to(os.path.abspath(file.source)) for file in files)
    return was_looked_for or not any(place.is_file() for place in (path, *path.parents))


def require_the_same_class(earlier: list[History], roster: Roster, owners: list[Owner]) -> None:
    """Refuse a batch in which the students of earlier runs would get second rows, or lose an excuse."""
    known = [history[-1].student for history in earlier if history[-1].student.record]
    if known and not roster.students and any(file.notebook for owner in owners for file in owner.files):
        raise ValueError("The earlier marks were matched to a roster. Give --roster again, or a new --csv.")
    ids = {(student.name, student.id.lstrip("0")): student.id for student in known}
    for student in roster.students:
        if (before := ids.get((student.name, student.id.lstrip("0")), student.id)) != student.id:
            raise ValueError(
                f"The roster gives {student.name} the ID {student.id}, and the earlier marks have {before}. "
                "A spreadsheet drops leading zeros. Give the roster as it was then, or a new --csv. To keep "
                "the written marks, first copy their sheet to the new name."
            )


def require_the_same_marking(
    earlier: list[History], owners: list[Owner], labs: list[LabId | None], part_marks: bool
) -> None:
    """Refuse a batch after which some students of a lab would be marked by other rules than the rest."""
    students = [owner.student for owner in owners if owner.files]
    paths = {file.location for owner in owners for file in owner.files}
    for *_, row in earlier:
        is_regraded = any(map(row.student.is_same_as, students)) or paths & row.files.keys()
        if is_regraded or row.has_left or row.grade.lab is None or row.grade.lab not in labs:
            continue
        if how := _other_marking(row.grade, part_marks, added.digests(row.grade.lab)):
            raise ValueError(
                f"The earlier mark of {row.label} was given {how}. "
                "Grade these in the same way, or grade the whole class again."
            )


def _other_marking(grade: Grade, part_marks: bool | None, own_checks: dict[str, str] | None) -> str:
    """How it was marked, if that was not in this way."""
    if grade.part_marks not in (None, part_marks):
        return "without --part-marks" if part_marks else "with --part-marks"
    if grade.own_checks not in (None, own_checks):
        return "with other --exercises, or before you changed one"
    return ""


def require_the_same_exercises(earlier: list[History], batch: list[tuple[Notebook, LabId | None]]) -> None:
    """Refuse a batch that would lose the points of an instructor's exercise, which earlier ones got."""
    marked = {
        (row.grade.lab, mark.name) for *_, row in earlier if not row.has_left for mark in row.grade.marks
    }
    for notebook, lab in batch if marked else ():
        for name in read_calls(notebook.texts("code")).checked:
            if lab is None or added.digests(lab):  # one of the instructor's may have taken its place
                continue
            if (lab, name) in marked and name not in every_exercise(lab):
                raise ValueError(
                    f"The earlier marks include {name}. Give --exercises again. To withdraw it, grade the "
                    "whole class, and give --exercises with no file."
                )


def with_score(history: History, row: Row, arrived: float | None) -> History:
    """Remember the score that it shows, so that in a gradebook this can be told from a person's mark.

    Once a score has `arrived` there, only a person can bring back what was there before.
    """
    scores = [*(each for each in row.scores if each != row.score), row.score] if row.has_mark else row.scores
    if arrived is None:
        return [replace(each, scores=scores) for each in history]
    line = row.student.record | row.later_record
    return [replace(each, scores=scores[scores.index(arrived) :], first_record=line) for each in history]


def shown(history: History, typed: TypedMarks) -> Row:
    """The row that the table, the feedback and the imports give."""
    rows = _with_every_written_answer([settled(row, typed) for row in _standing(history, typed)])
    documents = ", ".join(dict.fromkeys(row.grade.documents for row in rows if row.grade.documents))
    rows = [replace(row, grade=replace(row.grade, documents=documents)) for row in rows]
    best, last = _best(rows), rows[-1]
    if best is last:
        return last
    if last.grade.possible != best.grade.possible:  # one import cannot hold both scales
        remark = f"The earlier mark no longer counts; the exercises were then out of {best.grade.possible}."
        return replace(last, remark=remark)
    work = last.grade.submission or "the last batch"
    remark = f"This earlier mark stays, since {work} has none yet. {last.grade.doubt}".strip()
    if last.has_mark:
        remark = f"The best notebook counts; {work}, which was graded later, earns {last.grade.total:g}."
    return replace(best, remark=remark, latest=last.latest)


def _with_every_written_answer(rows: list[Row]) -> list[Row]:
    """In the words that one batch of all these notebooks would give, so that one mark holds for both."""
    marked = [row for row in rows if row.has_mark]
    if len(marked) < 2:
        return rows
    late = [row.grade for row in marked if row.lateness.late]
    written = better([row.grade for row in marked], late).written
    return [replace(row, grade=replace(row.grade, written=written)) for row in rows]


def _with(new: Row, earlier: History, typed: TypedMarks) -> History:
    earlier = _standing(earlier, typed)
    old = _best([settled(row, typed) for row in earlier])
    is_rescaled = old.by_hand is not None and old.grade.possible != new.grade.possible
    if new.status == "missing" and (old.has_mark or old.grade.submission) and not is_rescaled:
        return earlier
    new = replace(new, scores=old.scores, seen=seen_in([*earlier, new]))
    if old.has_mark or old.files:  # a mark in the gradebook for no work at all gives way to late work
        new = replace(new, first_record=old.first_record or old.student.record)
    if same := next(filter(new.has_the_work_of, [old, *earlier]), None):
        new = _with_lateness_of(same, new)
    marked = settled(new, typed)
    if old.has_mark and marked.has_mark and marked.by_hand is None:
        new = replace(new, remark=f"{new.remark} {_change(old, marked)}".strip())
    return _standing([*earlier, new], typed)


def _with_lateness_of(old: Row, new: Row) -> Row:
    kept = remembered(old.lateness, new.lateness, old.counted == new.counted)
    is_news = new.student.submitted and has_other_timing(old.student, new.student)
    is_ignored = is_news and kept == old.lateness and kept.late is not None
    if is_ignored and old.counted == new.counted == last_of(new.seen):
        remark = "The roster's time or extension has changed, but not `late`. Give --due and their last work."
        new = replace(new, remark=f"{new.remark} {remark}".strip())
    return replace(new, lateness=kept, seen=new.seen | {new.counted: kept})


def _change(old: Row, new: Row) -> str:
    if old.by_hand is not None:
        return f"This takes the place of the {old.by_hand:g} that you gave by hand."
    timing = ""
    if old.lateness.late is not None and old.lateness.late != bool(new.lateness.late):
        timing = ", which was late" if old.lateness.late else ", which was on time"
    elif old.lateness.hours and new.lateness.hours not in (None, old.lateness.hours):
        timing = f", which was {old.lateness.hours:g} hours late"
    if new.grade.total != old.grade.total or timing:
        earlier = f"An earlier run gave {old.grade.total:g} for {old.grade.submission}{timing}."
        how = _other_marking(old.grade, new.grade.part_marks, new.grade.own_checks)
        if how and old.counted not in new.files.values():
            return f"{earlier} That was {how}, so it counts only if you grade it again too."
        return earlier
    return ""


def _standing(history: History, typed: TypedMarks) -> History:
    """Without the rows whose place a later one has taken."""
    rows = [settled(row, typed) for row in history]
    return [history[n] for n, old in enumerate(rows) if not any(_replaces(new, old) for new in rows[n + 1 :])]


def _replaces(new: Row, old: Row) -> bool:
    """It needs as many marks. Another notebook that is marked in the same way only competes with the old."""
    if _marks(new) < _marks(old):
        return False
    if not _marks(old) or not old.files or not old.status == new.status == "graded":
        return True
    is_regraded = next(iter(old.files)) in new.files or old.counted in new.files.values()
    return is_regraded or bool(_other_marking(old.grade, new.grade.part_marks, new.grade.own_checks))


def _best(rows: list[Row]) -> Row:
    """A later row must be sure to earn as much, and in a tie be as punctual."""
    best, *later = rows
    for row in later:
        most = round(sum(at_most(best.grade).values()), 2)
        is_as_good = (row.grade.total, not row.lateness.late) >= (most, not best.lateness.late)
        if _marks(row) >= _marks(best) and is_as_good:
            best = row
    return best


def _marks(row: Row) -> float:
    """How many of its exercises have a mark."""
    if row.has_mark:
        return math.inf
    return (
        sum(not mark.doubt for mark in row.grade.marks) if row.status == "graded" and not row.unmatched else 0
    )


def with_roster(histories: list[History], roster: Roster) -> list[History]:
    """A roster that has none of a lab's students, such as another section's, says nothing of them."""

    def is_listed(row: Row) -> bool:
        return any(map(row.student.is_same_as, roster.students))

    labs = {row.grade.lab for *_, row in histories if not row.unmatched and is_listed(row)}

    def updated(row: Row) -> Row:
        has_left = bool(row.student.record) and not is_listed(row)
        return replace(row, later_record=listed_as(roster, row).record or row.later_record, has_left=has_left)

    return [[updated(row) if row.grade.lab in labs else row for row in each] for each in histories]


def listed_as(roster: Roster, row: Row) -> Student:
    # Moodle's worksheet for another assignment has other numbers, and says nothing of this one's grade.
    same = (each for each in roster.students if each.moodle_id == row.student.moodle_id)
    return next((each for each in same if each.is_same_as(row.student)), Student())


def _is_regraded_by(old: Row, new: Row) -> bool:
    """It is the same lab, and the same student or the same file."""
    if old.grade.lab not in (None, new.grade.lab):
        return False
    if old.student.is_same_as(new.student):
        return True
    same_name = bool(old.grade.submission) and old.grade.submission == new.grade.submission
    same_path = bool(old.files.keys() & new.files.keys())
    same_work = old.has_the_work_of(new)
    if same_work and (same_path or old.unmatched):
        return True
    if _is_known(old) and _is_known(new):
        return False  # two students, whose files may well have one name
    return same_path or (same_name and (same_work or not old.files))  # format 1 stored only the name


def _is_known(row: Row) -> bool:
    return not row.unmatched and bool(row.student.id or row.student.record)
