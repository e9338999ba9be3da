"""One row for each student and lab of a batch, also for a student who handed in nothing usable."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PurePosixPath

from ...course.digests import digest
from ...course.labs import LabId, course_order, current_name, lab_name
from ...course.notebook import Notebook
from ...course.study.hints import MARKER
from ..marking.choice import better, doubted, with_rival
from ..marking.grade import Grade, Rules, lab_of, nothing
from ..roster.lateness import last_of, lateness, lateness_again
from ..roster.owners import WORK, Owner
from ..roster.students import Student, squeezed
from ..roster.submissions import File
from ..roster.tables import cell
from .row import Row, Status, labs_set, seen_in

Copies = list[tuple[File, Grade]]
NAMED = 5  # files in one note
DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".pages")


def to_grade(owners: list[Owner], lab: LabId | None) -> list[File]:
    """Each owner's labs. Their other notebooks are run only if they have nothing better."""
    chosen = []
    for owner in owners:
        labs = [(file, lab_of(file.notebook)) for file in owner.files if file.notebook]
        wanted = [file for file, its_lab in labs if its_lab is not None and lab in (None, its_lab)]
        unreadable = [file for file, _ in labs if file.notebook and not file.notebook.cells]
        chosen += [*wanted, *unreadable] if wanted else [file for file, _ in labs]
    return chosen


def make_rows(
    owners: list[Owner], graded: Copies, rules: Rules, due: datetime | None, earlier: list[Row]
) -> list[Row]:
    names = Counter(mark.name for _, grade in graded for mark in grade.marks)
    grades = {id(file): _as_the_class_was_set(_checked(file, grade), names) for file, grade in graded}
    results = [[(file, grades[id(file)]) for file in each.files if id(file) in grades] for each in owners]
    handed_in = (lab for result in results for lab in dict.fromkeys(grade.lab for _, grade in result))
    labs: list[LabId | None] = [rules.lab] if rules.lab is not None else [*labs_set(handed_in)] or [None]
    with_notebooks = {(file.source, each.student) for each in owners for file in each.files if file.notebook}
    unmatched = [
        (owner, grade) for owner, result in zip(owners, results) if owner.doubt for _, grade in result
    ]
    rows = []
    for owner, result in zip(owners, results):
        by_lab = defaultdict(list)
        for file, grade in result:
            by_lab[grade.lab].append((file, grade))
        rivals = [grade for other, grade in unmatched if owner.listed and _is_candidate(owner.student, other)]
        mine = [_best_row(owner, copies, rivals, rules, due, earlier) for copies in by_lab.values()]
        if not by_lab.keys().isdisjoint(labs):
            mine = [row if row.grade.lab in (*labs, None) else _of_an_unset_lab(row) for row in mine]
        lacking = [lab for lab in labs if lab not in by_lab]
        if owner.listed or owner.student.canvas_id:
            mine = [row for row in mine if row.grade.lab is not None or labs == [None]]
        elif mine or not _stands_for_a_student(owner, with_notebooks):
            lacking = []
        others = [row.grade.submission for row in mine if row.grade.lab not in labs]
        has_no_lab = all(row.grade.lab is None for row in mine)
        for lab in lacking:
            if rivals:
                mine.append(_unsure_row(owner, lab, rivals))
            elif owner.files and has_no_lab:
                mine.append(_unusable_row(owner, lab, due))
            else:
                mine.append(_missing_row(owner, lab, others, bool(unmatched)))
        rows += sorted(mine, key=lambda row: course_order(row.grade.lab or 0))
    return rows


def _checked(file: File, grade: Grade) -> Grade:
    """A notebook that cannot be read, or is another lab's, does not show that an answer is not there."""
    if not file.notebook or not file.notebook.cells:
        return doubted(grade, "The file cannot be read.")
    if grade.lab is not None and not grade.fault and lab_of(file.notebook) != grade.lab:
        return doubted(grade, "It may be the wrong file.", _failed(grade))
    return grade


def _as_the_class_was_set(grade: Grade, names: Counter[str]) -> Grade:
    """A paste may pass an earlier release's exercise, so it counts only in a class that was set it."""
    for mark in grade.marks:
        if grade.lab is not None and names[today := current_name(grade.lab, mark.name)] > names[mark.name]:
            grade = doubted(
                grade, f"It answers {mark.name}, where most of the class has {today}.", [mark.name]
            )
    return grade


def _of_an_unset_lab(row: Row) -> Row:
    """A whole folder also holds labs that were not begun, or that were finished after their deadline."""
    why = "It came with another lab, and few handed this one in. If it counts, grade this notebook alone."
    return replace(row, grade=doubted(row.grade, why))


def _is_candidate(student: Student, owner: Owner) -> bool:
    return any(each.record is student.record for each in owner.candidates)


def _stands_for_a_student(owner: Owner, with_notebooks: set[tuple[Path, Student]]) -> bool:
    """A folder of their own does. A file beside a notebook, or loose among the class's, does not."""
    return bool(owner.student.name) and (owner.files[0].source, owner.student) not in with_notebooks


def _best_row(
    owner: Owner, copies: Copies, rivals: list[Grade], rules: Rules, due: datetime | None, earlier: list[Row]
) -> Row:
    lab = copies[0][1].lab
    digests = {file.location: _digest(file) for file, _ in copies}
    own = [
        row for row in earlier if row.student.is_same_as(owner.student) or row.files.items() & digests.items()
    ]
    before = seen_in(row for row in own if row.grade.lab == lab)
    last = last_of(before, due) if before.keys() >= set(digests.values()) else ""
    timed = {}
    for file, _ in copies:
        work = digests[file.location]
        timed[file.location] = lateness_again(owner.student, file, due, before.get(work), work == last)
    late = [each for file, each in copies if timed[file.location].late]
    grade = better([grade for _, grade in copies], late)
    file = next(file for file, each in copies if each.submission == grade.submission)
    if elsewhere := _work_elsewhere(owner, copies, grade):
        grade = doubted(grade, f"The work may be in {_few(elsewhere)}, which was not graded.", _failed(grade))
    grade = replace(grade, documents=_documents(owner))
    for rival in (each for each in rivals if each.lab == grade.lab):
        grade = with_rival(grade, rival, f"{rival.submission} may be theirs too, and earn more.")
    if len(owner.places) > 1 and len({each.total for _, each in copies}) > 1:
        grade = doubted(grade, "Only their names say that these notebooks are all this student's.")
    if owner.doubt:
        grade = doubted(grade, f"{owner.doubt} So far it earns {grade.total:g}.")
    if owner.listed and grade.student and squeezed(grade.student) not in map(squeezed, owner.student.ids):
        note = f"The notebook gives the ID {grade.student}, but the roster's is {owner.student.id}."
        grade = doubted(grade, note) if rules.per_student else replace(grade, notes=(*grade.notes, note))
    usable = grade.lab is not None and file.notebook is not None and bool(file.notebook.cells)
    status: Status = "not graded" if grade.fault else "graded" if usable else "unusable"
    files = {file.location: digests[file.location]} | digests
    seen = {digests[place]: timed[place] for place in reversed(files)}  # of two alike, the one that counts
    timing, remark = timed[file.location], ""
    came_apart = seen.keys() - {digests[each.location] for each, _ in copies if each.source == file.source}
    if timing.late and timing.submitted and any(seen[each] == timing for each in came_apart):
        remark = "The roster has one time for several submissions, and this may be an earlier one."
    return Row(owner.student, grade, status, timing, bool(owner.doubt), files, seen, remark)


def _work_elsewhere(owner: Owner, copies: Copies, grade: Grade) -> list[str]:
    """What they handed in that may hold the answers which the graded notebook lacks."""
    code = {text for file, _ in copies if file.notebook for text in file.notebook.texts("code")}
    found = []
    for file in owner.files:
        if file.solution and lab_of(file.solution) == grade.lab:
            unseen = set(file.solution.texts("code")) - code
            is_their_own = unseen and not any(map(MARKER.search, unseen))  # the course's solutions have marks
            is_suspect = is_their_own or not grade.total
        elif file.notebook:
            is_suspect = not grade.total and lab_of(file.notebook) is None and grade.lab is not None
        else:
            is_suspect = not grade.total and not file.edition and file.name.lower().endswith(WORK)
        if is_suspect and file.name != grade.submission:
            found.append(file.name)
    return found if _failed(grade) else []


def _documents(owner: Owner) -> str:
    """All their files but the labs. An edition has code, text files and pictures of its own."""
    others = [file for file in owner.files if not file.notebook or lab_of(file.notebook) is None]
    own = [
        file for file in others if file.notebook or not file.edition or file.name.lower().endswith(DOCUMENTS)
    ]
    typed = ["the worksheet's Online text"] if cell(owner.student.record, "onlinetext").strip("-") else []
    return _few([*typed, *(file.name for file in own)])


def _unsure_row(owner: Owner, lab: LabId | None, rivals: list[Grade]) -> Row:
    why = f"{_few([each.submission for each in rivals])} may be theirs."
    return Row(owner.student, _no_notebook(lab, "is certainly theirs", why), "not graded")


def _unusable_row(owner: Owner, lab: LabId | None, due: datetime | None) -> Row:
    first = owner.files[0]
    names = _few([PurePosixPath(file.name).name for file in owner.files])
    grade = _no_notebook(lab, f"was handed in, only {names}", owner.doubt, first.name)
    files = {file.location: _digest(file) for file in owner.files[:NAMED]}
    late = lateness(owner.student, first, due)
    grade = replace(grade, documents=_documents(owner))
    return Row(owner.student, grade, "unusable", late, bool(owner.doubt), files)


def _missing_row(owner: Owner, lab: LabId | None, others: list[str], has_unmatched: bool) -> Row:
    """It has no mark, since their work may be in another batch. `others` are their labs that were not set."""
    doubts = []
    if others:
        doubts.append(f"They handed in {_few(others)}, of a lab that was not set. It may be the wrong file.")
    if has_unmatched:
        doubts.append("See first whether a submission that matches nobody is theirs.")
    grade = _no_notebook(lab, "was handed in", " ".join(doubts))
    return Row(owner.student, replace(grade, regrade=bool(doubts)), "missing", unmatched=bool(owner.doubt))


def _no_notebook(lab: LabId | None, what: str, doubt: str, submission: str = "") -> Grade:
    why = f"No lab {what}." if lab is None else f"No notebook for {lab_name(lab)} {what}."
    return doubted(nothing(Notebook(submission), lab, why), doubt or why)


def _failed(grade: Grade) -> list[str]:
    return [mark.name for mark in grade.marks if not mark.passed]


def _few(names: list[str]) -> str:
    return ", ".join(names[:NAMED]) + (f" and {len(names) - NAMED} more" if len(names) > NAMED else "")


def _digest(file: File) -> str:
    """Of the work, whatever its name. A file that was not read is known only by its name."""
    notebook = file.notebook
    work = (notebook.texts("code", "markdown", "raw"), notebook.helpers) if notebook else file.parts[-1]
    return digest(ascii(work))
