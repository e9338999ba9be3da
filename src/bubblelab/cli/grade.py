"""Grade lab notebooks, folders of them or an LMS's zip.

Students' code runs in a sandbox, which on Linux is bubblewrap.
"""

import argparse
import sys
from datetime import datetime
from pathlib import Path
from statistics import mode

from ..files import require_writable
from ..runtime.processes.windows import refuse_windows
from ..teaching.gradebook.outputs import Outputs
from ..teaching.roster.lateness import read_due, submitted_at
from ..teaching.roster.owners import Owner, assign
from ..teaching.roster.roster import Roster, read_roster
from ..teaching.roster.submissions import collect
from .options import add_grading_rules, count, lab_id

DEFAULT_TABLE = Path("grades.csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="*", metavar="PATH")
    parser.add_argument(
        "--csv", type=Path, metavar="FILE", help=f"the rest is written beside it (default: {DEFAULT_TABLE})"
    )
    parser.add_argument(
        "--roster",
        type=Path,
        metavar="FILE",
        help="from Canvas, Moodle or Classroom 50, or a CSV of name,id",
    )
    parser.add_argument("--due", metavar="TIME", help="the deadline, such as 2027-03-05T23:59+01:00")
    parser.add_argument(
        "--marks-only", action="store_true", help="add the marks that you typed, and run no code"
    )
    parser.add_argument(
        "--lab",
        type=lab_id,
        metavar="N",
        help="grade all as this lab: a number, or project (default: as each says)",
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="given to release (default: the batch's commonest)"
    )
    parser.add_argument("--jobs", type=count, metavar="N", help="submissions at once (default: one a core)")
    parser.add_argument(
        "--no-sandbox", action="store_true", help="run students' code with your own permissions"
    )
    add_grading_rules(parser)
    parser.set_defaults(hidden_seed=None)  # a run that was stopped goes on with its own


def run(args: argparse.Namespace) -> None:
    refuse_windows()
    if args.marks_only and (args.paths or args.due):
        raise ValueError("--marks-only uses the last run's submissions and deadline; leave those out.")
    if not args.marks_only and not args.paths:
        raise ValueError("Give the notebooks, folders or zips to grade.")
    outputs = Outputs(args.csv or DEFAULT_TABLE)
    _require_no_loss(args, outputs)
    due = read_due(args.due) if args.due is not None else None
    roster = read_roster(args.roster) if args.roster else Roster()
    for student in roster.students if due else ():
        submitted_at(student, None)  # a time that cannot be read is refused before the work is done
    owners = assign(collect(args.paths, skip=[*outputs.paths, *filter(None, [args.roster])]), roster)
    handed_in = [file for owner in owners for file in owner.files if file.notebook or owner.student.name]
    if args.paths and not handed_in:
        raise ValueError(f"There are no notebooks in {', '.join(map(str, args.paths))}.")
    from ..teaching.exercises import own
    from ..teaching.gradebook.run import check, report, take_fresh_roster

    check(outputs)
    if args.marks_only and args.roster:
        take_fresh_roster(roster, outputs)
    with own.use(args.exercises or []):
        faults = [] if args.marks_only else _grade(args, roster, owners, due, outputs)
        report(outputs)
    if faults:
        raise RuntimeError(
            f"This machine failed to grade {len(faults)}, which got no mark. Mend it, and run the same "
            f"command again. The first fault: {faults[0]}"
        )


def _grade(
    args: argparse.Namespace, roster: Roster, owners: list[Owner], due: datetime | None, outputs: Outputs
) -> list[str]:
    """Returns how the machine failed, for each row that has no mark because it did."""
    from ..course.labs import exercises
    from ..runtime.host.machine import cores, free_memory
    from ..teaching.gradebook.results import Journal
    from ..teaching.gradebook.rows import to_grade
    from ..teaching.gradebook.run import Run, grade_class
    from ..teaching.marking.grade import Rules
    from ..teaching.marking.isolation import Isolation, isolation_for

    if args.lab is not None:
        exercises(args.lab)
    files = to_grade(owners, args.lab)
    notebooks = [file.notebook for file in files if file.notebook]
    isolation = Isolation() if args.no_sandbox else isolation_for(notebooks)
    outputs.table.parent.mkdir(parents=True, exist_ok=True)
    _list_skipped(owners, {file.name for file in files})

    journal = Journal(outputs.journal, args.exercises or [])
    seed = args.seed
    if seed is None:
        seed = mode([each.seed for each in notebooks if each.seed is not None] or [0])
    hidden_seed = journal.hidden_seed if args.hidden_seed is None else args.hidden_seed
    withdraws = args.exercises == []
    rules = Rules(
        seed, hidden_seed, args.timeout, args.lab, args.part_marks, args.seed_per_student, withdraws
    )
    print(f"Running students' code, with --seed {seed} --hidden-seed {hidden_seed}.", flush=True)
    jobs = args.jobs or max(1, min(cores(), free_memory() // 2**30))
    batch = Run(roster, owners, files, rules, due, isolation)
    rows = grade_class(batch, journal, outputs, jobs)
    if due:
        print(f"The deadline is {due.isoformat(timespec='seconds')}.")
        handed_in = [row for row in rows if row.grade.submission and not row.unmatched]
        if unknown := sum(row.lateness.late is None for row in handed_in):
            print(f"For {unknown}, nothing says when they came; add a column `submitted` to the roster.")
    return [row.grade.fault for row in rows if row.grade.fault]


def _require_no_loss(args: argparse.Namespace, outputs: Outputs) -> None:
    written = {path.resolve() for path in outputs.paths}
    table = outputs.table
    if table.suffix.lower() in (".ipynb", ".zip") or any(path.resolve() in written for path in args.paths):
        raise ValueError(f"--csv {table} would overwrite a submission; give a new name that ends in .csv.")
    if args.roster and args.roster.resolve() in written:
        raise ValueError(f"--csv {table} would overwrite the roster; give another name.")
    if args.csv is None and table.is_file() and b"submission,lab," not in table.read_bytes()[:20]:
        raise ValueError(f"{table} was not written by this command; give another name with --csv.")
    for path in (*outputs.imports, outputs.doubts):
        if path.exists() and not outputs.results.exists():
            raise ValueError(f"{path} was not written by this command; move it, or give another --csv.")
    if args.marks_only and not outputs.results.exists():
        raise ValueError(f"There is no {outputs.results}; grade the submissions first, with the same --csv.")
    if outputs.feedback.is_file():
        raise ValueError(
            f"{outputs.feedback} is a file, where the feedback's folder goes; give another --csv."
        )
    for path in (table, outputs.sheet) if table.parent.exists() else ():
        require_writable(path)


def _list_skipped(owners: list[Owner], graded: set[str]) -> None:
    for file in (file for owner in owners for file in owner.files if file.name not in graded):
        if file.notebook:
            print(f"Beside its owner's lab, so not graded: {file.name}", file=sys.stderr)
        elif not file.edition and file.code is None:
            print(f"Not a notebook, so not graded: {file.name}", file=sys.stderr)
