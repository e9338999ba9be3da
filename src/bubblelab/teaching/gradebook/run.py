"""One run of `bubblelab grade`: from the files that were handed in to everything that is written."""

import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from ...course.labs import lab_name
from ...files import replacing
from ..marking import batch
from ..marking.grade import Grade, Rules, faulty
from ..marking.isolation import Isolation
from ..roster.lateness import has_other_timing
from ..roster.owners import Owner
from ..roster.roster import Roster
from ..roster.submissions import File
from ..written import sheet, similarity, written
from . import doubts, gradebooks, history, reports, results
from .leads import with_leads
from .outputs import Outputs, publish
from .row import Row
from .rows import make_rows

INTERRUPTED = "The run was stopped before this was graded."
KEEPING_CHANGES = (
    "If you change marks in the gradebook first, export it again, and give that to --marks-only as --roster."
)
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel reads an accent as two wrong letters


@dataclass(frozen=True)
class Run:
    roster: Roster
    owners: list[Owner]
    files: list[File]  # the notebooks to grade
    rules: Rules
    due: datetime | None
    isolation: Isolation


def check(outputs: Outputs) -> None:
    """Refuse a bad mark or damaged results now, and not after the whole class has been graded."""
    sheet.read(outputs.sheet)
    typed = doubts.read(outputs.doubts)
    for each in results.load(outputs.results).histories:
        history.shown(each, typed)


def grade_class(run: Run, journal: results.Journal, outputs: Outputs, jobs: int) -> list[Row]:
    """Add a batch to the results. Takes up where a stopped run left off; if stopped, writes what it has."""
    notebooks = [file.notebook for file in run.files if file.notebook]
    labs = batch.labs_of(notebooks, run.rules)
    so_far = history.with_roster(results.load(outputs.results).histories, run.roster)
    history.require_the_same_class(so_far, run.roster, run.owners)
    history.require_the_same_marking(so_far, run.owners, labs, run.rules.part_marks)
    submissions = list(zip(notebooks, labs))
    if not run.rules.withdraws:
        history.require_the_same_exercises(so_far, submissions)
    keys = [journal.key(notebook, run.rules) for notebook in notebooks]
    grades = {index: journal.grades[key] for index, key in enumerate(keys) if key in journal.grades}
    left = [index for index in range(len(keys)) if index not in grades]
    if grades:
        print(f"Keeping {len(grades)} from the run that was not finished.", flush=True)

    def keep(position: int, grade: Grade) -> None:
        grades[left[position]] = grade
        if not grade.doubt:
            journal.add(keys[left[position]], grade, run.rules.hidden_seed)

    def add_to_the_results() -> list[Row]:
        known = [grades.get(n) or faulty(*each, INTERRUPTED) for n, each in enumerate(submissions)]
        earlier = results.load(outputs.results)
        earlier_rows = [row for each in earlier.histories for row in each]
        rows = make_rows(run.owners, list(zip(run.files, known)), run.rules, run.due, earlier_rows)
        histories = history.with_roster(earlier.histories, run.roster)
        histories, rows = history.disputed(histories, rows, run.files)
        histories = history.merged(histories, rows, run.roster, doubts.read(outputs.doubts))
        assignments = run.roster.assignments or earlier.assignments
        results.save(outputs.results, results.Results(histories, assignments, earlier.outputs))
        return rows

    try:
        batch.grade_all([submissions[index] for index in left], run.rules, jobs, keep, run.isolation)
    except KeyboardInterrupt:
        add_to_the_results()
        _write_all(outputs)
        print(f"Those graded so far are in {outputs.table}. The same command goes on.", file=sys.stderr)
        raise
    except OSError as error:
        raise RuntimeError(f"This machine failed, and no mark was changed: {error}") from error
    rows = add_to_the_results()
    if not any(grade.fault for grade in grades.values()):
        outputs.journal.unlink(missing_ok=True)
    return rows


def take_fresh_roster(roster: Roster, outputs: Outputs) -> None:
    """For the marks that have been changed in the gradebook since the work was graded."""
    stored = results.load(outputs.results)
    history.require_the_same_class(stored.histories, roster, owners=[])
    histories = history.with_roster(stored.histories, roster)
    if not any(history.listed_as(roster, row).record for *_, row in histories):
        raise ValueError(
            "Nobody on this roster has been graded under this --csv. For Moodle's downloads, give the same "
            "assignment's worksheet."
        )
    assignments = roster.assignments or stored.assignments
    results.save(outputs.results, replace(stored, histories=histories, assignments=assignments))
    last_labs = {row.grade.lab for *_, row in histories if row.latest}  # a typed roster has only their times
    outdated = [
        row.label
        for *_, row in histories
        if (now := history.listed_as(roster, row)).submitted
        and (now.moodle_id or row.grade.lab in last_labs)
        and has_other_timing(row.student, now)
    ]
    if outdated:
        who = "; ".join(dict.fromkeys(outdated))
        print(f"Grade the latest work of these, whose time or extension has changed: {who}.")


def report(outputs: Outputs) -> None:
    """Write every file, and say what needs a person."""
    rows, news = _write_all(outputs)
    marked = sum(row.has_mark for row in rows)
    print(f"Graded {marked}: see {outputs.table}, {outputs.feedback}/ and {outputs.sheet}.")
    counts = {
        "kept from earlier runs": sum(row.has_mark and not row.latest for row in rows),
        "flagged in the regrade column; the notes column says why": sum(row.is_flagged for row in rows),
        "late; no points were taken off": sum(bool(row.lateness.late) for row in rows),
    }
    for what, count in counts.items():
        if count:
            print(f"{count} {what}.")
    for line in [*_without_marks(rows), *news]:
        print(line)


def _without_marks(rows: list[Row]) -> list[str]:
    groups = defaultdict(list)
    for row in (row for row in rows if not row.has_mark):
        why = {"missing": "missing", "unusable": "with nothing usable"}.get(row.status, "not graded yet")
        lab = "" if row.grade.lab is None else f" in {lab_name(row.grade.lab)}"
        groups[f"{'not matched to the roster' if row.unmatched else why}{lab}"].append(row.label)
    return [
        f"{len(who)} {why}, and so in no file to import: {'; '.join(who)}." for why, who in groups.items()
    ]


def _write_all(outputs: Outputs) -> tuple[list[Row], list[str]]:
    """Runs no student's code. Returns the table's rows, and what the instructor should be told."""
    stored = results.load(outputs.results)
    typed = doubts.read(outputs.doubts)
    rows = with_leads([history.shown(each, typed) for each in stored.histories])
    rows = _with_written_marks_and_likeness(rows, outputs.table)
    imports = gradebooks.imports(rows, stored.assignments, outputs)
    texts = {outputs.table: BYTE_ORDER_MARK + reports.table(rows)}
    texts |= reports.feedback_files(rows, outputs.feedback) | imports.texts
    digests, moved = publish(texts, stored.outputs, outputs)
    histories = [
        history.with_score(each, row, imports.arrived.get(id(row)))
        for each, row in zip(stored.histories, rows, strict=True)
    ]
    results.save(outputs.results, replace(stored, histories=histories, outputs=digests))
    if text := doubts.sheet([row for each in stored.histories for row in each], typed):
        with replacing(outputs.doubts) as draft:
            draft.write_bytes((BYTE_ORDER_MARK + text).encode(errors="replace"))
    else:
        outputs.doubts.unlink(missing_ok=True)

    again = f"then run: bubblelab grade --marks-only --csv {outputs.table}"
    news = [f"To import: {', '.join(map(str, imports.texts))}."] if imports.texts else []
    if imports.texts and (stored.assignments or any(row.student.moodle_id for row in rows)):
        news.append(KEEPING_CHANGES)
    lower = [
        f"{row.label} from {row.scores[-1]:g} to {row.score:g} in {lab_name(row.grade.lab or 0)}"
        for row in rows
        if row.has_mark and row.scores and row.score < row.scores[-1]
    ]
    if lower:
        news.append(f"Scores that are lower than after the last run: {'; '.join(lower)}.")
    if moved:
        news.append(f"{len(moved)} files that may hold your edits had to change; {outputs.kept}/ keeps them.")
    if outputs.table.read_bytes() != texts[outputs.table].encode(errors="replace"):
        news.append(f"{outputs.table} has been edited, and stays so. No mark is read from it.")
    if any(row.remark or not (row.has_mark or row.unmatched) for row in rows) and outputs.doubts.exists():
        news.append(f"To give a mark where there is none, type it in {outputs.doubts}, {again}")
    if unmarked := sum(row.awaits_marking for row in rows):
        lacking = ", and the scores to import lack those points" if imports.texts else ""
        news.append(
            f"Written answers with no mark yet: {unmarked}{lacking}. Mark them in {outputs.sheet}, {again}"
        )
    return rows, [*news, *imports.warnings]


def _with_written_marks_and_likeness(rows: list[Row], table: Path) -> list[Row]:
    graded = [row for row in rows if row.status == "graded"]
    grades = [row.grade for row in graded]
    owners = [row.owner for row in graded]
    names = [[row.student.name, row.student.moodle_id, *row.student.ids] for row in graded]
    marks = written.update(grades, table, names, owners)
    alike = similarity.notes(grades, [row.label for row in graded], owners)
    done = iter(replace(row, written=mark, alike=notes) for row, mark, notes in zip(graded, marks, alike))
    return [next(done) if row.status == "graded" else row for row in rows]
