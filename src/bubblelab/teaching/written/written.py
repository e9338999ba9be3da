"""Lay the written answers out to be marked without names, and carry their marks from one grading to the next.

The sheet is the only store. An answer's code has two halves, a digest of who wrote it and a digest of what
they wrote, so a mark can never pass to other words than those that earned it.
"""

import base64
import hashlib
import shlex
from dataclasses import replace
from pathlib import Path

from ...course.labs import LabId, course_order
from ...course.labs.written import key
from ...course.study.hints import WRITTEN, worked_solution
from ..marking.grade import Grade, title
from ..marking.prose import is_short
from . import sheet
from .masking import masked
from .public import as_handed_out
from .sheet import POINTS, Entry

NO_ANSWER = "(no answer)"
INSTRUCTIONS = f"""\
Under each answer, type 0 to {POINTS} after `Mark:`, and any words for the student after `Comment:`.
Then save this file and run `bubblelab grade --marks-only --csv {{csv}}`, which runs no code.
Grading again keeps every mark and comment. An entry that says only {NO_ANSWER} earns 0 unless you mark it."""
NO_MODEL_ANSWER = """\
This copy of the course has no `solutions/`, so the model answer is not here. Run the command at the top from
a checkout of the course, and it will be."""
EARLIER_QUESTION = """\
This notebook does not draw the question's numbers from a seed, so the key is not for it. An earlier release
asked the question with fixed numbers; mark it by the model answer, and the rubric in the notebook."""
SET_ASIDE = """\
# Set aside

These answers were marked, and have since changed or left the batch. Their marks count for nobody now, and
count again if the answer comes back."""


def sheet_path(csv: Path) -> Path:
    return csv.with_name(f"{csv.stem}-written.md")


def update(grades: list[Grade], csv: Path, names: list[list[str]], owners: list[str]) -> list[Entry]:
    """Write the sheet beside `csv` with the marks typed so far, and return those: one for each grade.

    For each grade, `names` holds what to mask, and `owners` says whose it is, the same way in every grading.
    """
    earlier = sheet.read(sheet_path(csv))
    entries = [_entry(*each) for each in zip(grades, owners, names, strict=True)]
    codes = {entry.code for entry in entries}
    gone = [entry for entry in earlier.values() if entry.code not in codes]
    set_aside = [entry for entry in gone if entry.points is not None or entry.comment]
    entries = [_with_mark(entry, earlier, set_aside) for entry in entries]
    parts = [INSTRUCTIONS.format(csv=shlex.quote(csv.name))]
    for lab in sorted({grade.lab for grade in grades if grade.lab is not None}, key=course_order):
        parts += _section(lab, [(grade, entry) for grade, entry in zip(grades, entries) if grade.lab == lab])
    if set_aside:
        parts += [SET_ASIDE, *(entry.markdown() for entry in set_aside)]
    sheet.write(sheet_path(csv), "\n\n".join(parts))
    for entry in entries:
        if entry.answer == NO_ANSWER and entry.points is None and not entry.note:
            entry.points = 0
    return entries


def _entry(grade: Grade, owner: str, names: list[str]) -> Entry:
    # The same words may be wrong for other numbers.
    is_seeded = grade.lab is not None and not grade.earlier_question and key(grade.lab, grade.seed)
    words = _digest(grade.lab, grade.seed if is_seeded else "", *grade.written.split())
    names = [*names, grade.student or ""]
    lines = masked(grade.written, names).splitlines() or [NO_ANSWER]
    if grade.documents and is_short(grade.written):
        lines.append(f"(They also handed in {masked(grade.documents, names)}.)")
    text = "\n".join("".join(each if each.isprintable() else " " for each in line) for line in lines)
    return Entry(f"{_digest(grade.lab, owner)}-{words}", text)


def _with_mark(entry: Entry, earlier: dict[str, Entry], set_aside: list[Entry]) -> Entry:
    author, words = entry.code.split("-")
    has_words = not entry.answer.startswith(NO_ANSWER)
    same_words = [each for each in set_aside if each.code.endswith(f"-{words}") and has_words]
    same_author = [each for each in set_aside if each.code.startswith(f"{author}-")]
    source = earlier.get(entry.code)
    note = ""
    if source is None and len({(each.points, each.comment) for each in same_words}) == 1:
        source = same_words[0]  # the file was renamed, or a roster now says whose it is
        note = f"The written answer takes the mark of answer {source.code}, which has the same words."
    if source:
        entry = replace(entry, points=source.points, comment=source.comment)
    if entry.points is None and same_author:
        changed = "The written answer or its seed has changed, or another of their notebooks has added to it,"
        note = f"{changed} since {_marks(same_author)}; mark it again."
    elif differing := [each for each in same_words if each.points not in (None, entry.points)]:
        note = f"For the same words as this written answer, {_marks(differing)}."
    return replace(entry, note=note)


def _marks(entries: list[Entry]) -> str:
    return " and ".join(
        f"answer {each.code} got {'a comment' if each.points is None else each.points}" for each in entries
    )


def _section(lab: LabId, answers: list[tuple[Grade, Entry]]) -> list[str]:
    keys = {seed: key(lab, seed) for seed in {each.seed for each, _ in answers if not each.earlier_question}}
    shared_key = next(iter(keys.values())) if len(keys) == 1 else ""
    question = [cell.text for cell in as_handed_out(lab).cells if "question" in cell.tags]
    parts = [f"# {title(lab)}", *question, "## Model answer", _model_answer(lab)]
    if shared_key:
        parts += ["## Key to the class's numbers", shared_key]
    parts.append(sheet.RULE)
    by_code = {entry.code: (grade, entry) for grade, entry in answers}
    # Codes are digests, so their order is a shuffle that says nothing of the class list.
    for grade, entry in sorted(by_code.values(), key=lambda it: (it[1].answer == NO_ANSWER, it[1].code)):
        if grade.earlier_question:
            parts.append(entry.markdown(EARLIER_QUESTION))
        elif keys[grade.seed] != shared_key:
            parts.append(entry.markdown(f"Key to this student's numbers: {keys[grade.seed]}"))
        else:
            parts.append(entry.markdown())
    return parts


def _model_answer(lab: LabId) -> str:
    try:
        return worked_solution(lab, WRITTEN)
    except ValueError:
        return NO_MODEL_ANSWER


def _digest(*parts: object) -> str:
    data = " ".join(map(str, parts)).encode(errors="replace")
    return base64.b32encode(hashlib.sha256(data).digest()).decode()[:6].lower()
