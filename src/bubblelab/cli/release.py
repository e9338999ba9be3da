"""Write a student edition: the lessons, chosen labs with no solutions, and this package."""

import argparse
from pathlib import Path

from ..course.handout import materials
from ..course.labs import course_order
from ..files import require_writable
from .options import add_grading_rules, lab_id


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument(
        "--labs", type=lab_id, nargs="+", metavar="N", help="numbers, or project (default: all)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="varies the numeric questions")
    parser.add_argument(
        "--gradescope", type=Path, metavar="ZIP", help="also write the autograder, outside DIR"
    )
    add_grading_rules(parser)


def run(args: argparse.Namespace) -> None:
    from ..course.handout.edition import write_autograder, write_edition

    labs = sorted(set(args.labs or materials.labs_with_notebooks()), key=course_order)
    if args.gradescope:
        if args.gradescope.resolve().is_relative_to(args.folder.resolve()):
            raise ValueError(f"The autograder holds the hidden seed, so write it outside {args.folder}.")
        require_writable(args.gradescope)
    write_edition(args.folder, labs, args.seed)
    print(f"Wrote labs {', '.join(map(str, labs))} with seed {args.seed} to {args.folder}.")
    if args.gradescope:
        write_autograder(args.gradescope, labs, args.seed, args.hidden_seed, args.timeout)
        print(f"Wrote {args.gradescope} with --hidden-seed {args.hidden_seed}. Keep both from students.")
