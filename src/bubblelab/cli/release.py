"""Write a student edition: the lessons, chosen labs with no solutions, the manual, and this package."""

import argparse
import sys
from pathlib import Path

from ..course.handout import materials
from ..course.labs import LabId, course_order
from ..files import require_writable
from ..runtime.processes.windows import refuse_windows
from .console import command_line
from .options import add_grading_rules, count, lab_id

DEFAULT_MINUTES = 10  # Gradescope's default time limit
MOST_MINUTES = 40  # the longest that it offers
MINUTES_A_LAB = 3  # if all of its answers hang


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument(
        "--labs", type=lab_id, nargs="+", metavar="N", help="numbers, or project (default: all)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="varies the numeric questions")
    parser.add_argument(
        "--gradescope", type=Path, metavar="ZIP", help="also write the autograder, outside DIR"
    )
    parser.add_argument(
        "--gradescope-minutes",
        type=count,
        metavar="N",
        help="the time limit that you will set on Gradescope (default: 10, as there)",
    )
    parser.add_argument(
        "--repository", metavar="URL", help="for the README to link to; it should hold no solutions"
    )
    add_grading_rules(parser)


def run(args: argparse.Namespace) -> None:
    from ..teaching.exercises import own
    from ..teaching.gradescope.autograder import Settings, write_autograder
    from ..teaching.release import pins, repository
    from ..teaching.release.edition import require_room, write_edition
    from ..teaching.release.proof import prove

    labs = sorted(set(args.labs or materials.labs_with_notebooks()), key=course_order)
    require_room(args.folder)
    _require_possible(args, labs)
    address = repository.address(args.repository)
    minutes = args.gradescope_minutes or DEFAULT_MINUTES
    rules = args.seed, args.hidden_seed, args.timeout, None, args.part_marks, args.seed_per_student
    settings = Settings(*rules, labs=labs, minutes=minutes)
    with own.use(args.exercises or []) as exercises:
        prove(exercises, labs, settings)
        write_edition(args.folder, labs, args.seed, args.seed_per_student, address)
        if args.gradescope:
            write_autograder(args.gradescope, settings)
    print(f"Wrote labs {', '.join(map(str, labs))} with seed {args.seed} to {args.folder}.")
    print(f"It pins the versions that you have here, among them {pins.requirement('torch')}.")
    if address:
        print(f"Its README links to {address}.")
    for name in pins.unpinned():
        print(f"Warning: {name} is not pinned, since no final release is installed.", file=sys.stderr)
    print(f"Grade it with: {_grade_command(args)}")
    if args.gradescope:
        print(f"Wrote {args.gradescope} with --hidden-seed {args.hidden_seed}. Keep both from students.")
        print(f"On Gradescope, choose Ubuntu 22.04, 768 MB or more, and a time limit of {minutes} minutes.")
        if minutes < MINUTES_A_LAB * len(labs):
            print(f"That may be too short for {len(labs)} labs: split them, or raise --gradescope-minutes.")


def _require_possible(args: argparse.Namespace, labs: list[LabId]) -> None:
    """All that can be refused is refused before anything is written."""
    for lab in labs:
        materials.lab_path(lab)
    if args.exercises == []:
        raise ValueError("--exercises needs at least one file.")
    if args.exercises:
        refuse_windows()  # workers prove them
    if args.gradescope:
        if args.gradescope.resolve().is_relative_to(args.folder.resolve()):
            raise ValueError(f"The autograder holds the hidden seed, so write it outside {args.folder}.")
        require_writable(args.gradescope)
    if args.gradescope_minutes and not args.gradescope:
        raise ValueError("--gradescope-minutes is for the autograder; give --gradescope ZIP too.")
    if (args.gradescope_minutes or 0) > MOST_MINUTES:
        raise ValueError(f"Gradescope allows {MOST_MINUTES} minutes at most; got {args.gradescope_minutes}.")


def _grade_command(args: argparse.Namespace) -> str:
    words = ["bubblelab", "grade", "SUBMISSIONS", "--csv", "grades.csv", "--seed", str(args.seed)]
    if args.seed_per_student:
        words.append("--seed-per-student")
    if args.part_marks:
        words.append("--part-marks")
    if args.exercises:
        words += ["--exercises", *map(str, args.exercises)]
    return command_line(words)
