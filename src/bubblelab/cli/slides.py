"""Write slides from the lessons: one HTML file each, which needs no network."""

import argparse
from pathlib import Path

from ..course.handout.materials import find_notebook
from ..locations import MATERIALS

CORE = [0, 1, 2, 3, 4]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("slides"), metavar="DIR", help="default: slides"
    )
    parser.add_argument("--lessons", type=int, nargs="+", default=CORE, metavar="N", help="default: 0 to 4")
    parser.add_argument("--no-code", action="store_true", help="leave the code out, and keep what it shows")


def run(args: argparse.Namespace) -> None:
    lessons = [_lesson(number) for number in sorted(set(args.lessons))]
    if args.folder.exists() and not args.folder.is_dir():
        raise ValueError(f"{args.folder} is a file; give the name of a folder.")

    from ..teaching.lecture.pages import write_pages
    from ..teaching.lecture.slides import deck

    decks = {args.folder / f"{path.stem}.html": deck(path, with_code=not args.no_code) for path in lessons}
    args.folder.mkdir(parents=True, exist_ok=True)
    write_pages(decks)
    for path, lesson in zip(decks, lessons):
        print(f"Wrote {path}, from {lesson}.")


def _lesson(number: int) -> Path:
    if path := find_notebook(MATERIALS / "notebooks", number):
        return path
    names = ", ".join(path.stem for path in sorted((MATERIALS / "notebooks").glob("*.ipynb")))
    raise ValueError(f"There is no lesson {number}. This copy of the course has: {names or 'none'}.")
