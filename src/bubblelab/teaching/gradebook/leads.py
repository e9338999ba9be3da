"""Flag work that may be another row's: it names a missing student, or is a former namesake's."""

from dataclasses import replace

from ..roster.matching import SHORTEST_PART, years_in
from ..roster.students import Student, words
from .row import Row

OPENING = 200  # characters of a notebook's prose, where a name would stand
REMEDY = "If it is theirs, rename it to their ID; if it is a pair's, copy it to that name."
NEW_ID = "If that was this student's ID, grade that work again."


def with_leads(rows: list[Row]) -> list[Row]:
    missing = [row for row in rows if row.status == "missing" and not (row.has_mark or row.has_left)]
    remarks = {id(row): [row.remark] for row in rows}
    for row in (row for row in rows if row.status == "graded"):
        own = set(words(" ".join([row.student.name, *row.student.ids]))) if row.student.record else set()
        own |= years_in(f"{row.grade.submission} {row.grade.written[:OPENING]}")
        in_path = set(words(row.grade.submission)) - own
        in_path |= {word[1:] for word in in_path if word.isalpha()} - own  # an initial, then a surname
        in_prose = set(words(row.grade.written[:OPENING])) - own
        for other in missing:
            if other.grade.lab == row.grade.lab and _is_named(other.student, in_path, in_prose):
                for each in (row, other):
                    remarks[id(each)].append(f"{row.grade.submission} names {other.label}. {REMEDY}")
    for old in (row for row in rows if row.has_left and row.has_mark):
        for row in rows:
            if row.grade.lab == old.grade.lab and _may_have_a_new_id(old, row):
                remarks[id(row)].append(f"{old.label} has a mark, and has left the roster. {NEW_ID}")
    return [replace(row, remark=" ".join(remarks[id(row)]).strip()) for row in rows]


def _may_have_a_new_id(old: Row, new: Row) -> bool:
    has_the_name = not new.has_left and words(new.student.name) == words(old.student.name)
    return has_the_name and not new.unmatched and old.counted not in new.seen


def _is_named(student: Student, in_path: set[str], in_prose: set[str]) -> bool:
    """In prose, one word of a name may be chance."""
    name, ids = set(words(student.name)), {each.casefold() for each in student.ids}
    found = (name | ids) & in_path | ids & in_prose
    return len(name & in_prose) > 1 or any(len(word) >= SHORTEST_PART for word in found)
