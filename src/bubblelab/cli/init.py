"""Copy the lessons and labs into a folder of your own. Files that are there already are left alone."""

import argparse
from pathlib import Path

from ..course.handout.materials import copy_missing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")


def run(args: argparse.Namespace) -> None:
    copied, kept = copy_missing(args.folder)
    print(f"Copied {len(copied)} notebooks to {args.folder}.")
    if kept:
        print(f"Left {len(kept)} as they were; for a fresh copy of one, rename yours and run this again.")
    print(f"Open them with: jupyter lab {args.folder}")
