"""Grade lab notebooks, folders of them or an LMS's zip.

This executes students' code with your permissions. Run it in a container or another account that holds
nothing of value; the instructor's guide shows how.
"""

import argparse
import sys
from pathlib import Path

from ..course.grading.submissions import find
from ..files import require_writable
from .options import add_grading_rules, count, lab_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="PATH")
    parser.add_argument(
        "--csv", type=Path, required=True, metavar="FILE", help="feedback is written beside it"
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
    add_grading_rules(parser)


def run(args: argparse.Namespace) -> None:
    require_writable(args.csv)
    if args.csv.suffix.lower() in (".ipynb", ".zip") or args.csv.resolve() in map(Path.resolve, args.paths):
        raise ValueError(f"--csv {args.csv} would overwrite a submission; give a name that ends in .csv.")
    feedback = args.csv.with_name(f"{args.csv.stem}-feedback")
    written = args.csv.with_name(f"{args.csv.stem}-written.md")
    require_writable(written)
    ignored: list[str] = []
    submissions = find(args.paths, ignored)
    from ..course.grading import batch, reports
    from ..course.grading.grade import Rules
    from ..course.labs import exercises
    from ..runtime.processes.machine import cores, free_memory

    if args.lab is not None:
        exercises(args.lab)
    for name in ignored:
        print(f"Not a notebook, so not graded: {name}", file=sys.stderr)
    seed = args.seed
    if seed is None:
        seed = batch.usual(each.seed for each in submissions) or 0
    print(f"Running students' code, with --seed {seed} --hidden-seed {args.hidden_seed}.", flush=True)
    jobs = args.jobs or max(1, min(cores(), free_memory() // 2**30))
    grades = batch.grade_all(submissions, Rules(seed, args.hidden_seed, args.timeout, args.lab), jobs)
    reports.write_table(grades, args.csv)
    reports.write_feedback(grades, feedback)
    reports.write_answers(grades, written)
    print(f"Graded {len(grades)}: see {args.csv}, {feedback}/ and {written}.")
    if flagged := [grade for grade in grades if grade.regrade]:
        print(f"{len(flagged)} flagged in the regrade column; the notes column says why.")
