"""Copy the lessons and labs into a folder of your own, or bring that copy up to date.

A notebook that you have edited is never replaced.
"""

import argparse
import sys
from pathlib import Path

from ..course.handout.refresh import REPLACED, Outcome, refresh
from ..locations import PACKAGE
from .console import command_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument(
        "--beside",
        action="store_true",
        help="put the new version of each notebook that you have edited beside yours, as NAME-new.ipynb",
    )


def run(args: argparse.Namespace) -> None:
    from ..course.handout.start_page import START_PAGE, write_start_page

    folder: Path = args.folder
    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder for your copy of the course.")
    own_package = folder / "src" / PACKAGE.name
    if own_package.is_dir() and not own_package.samefile(PACKAGE):
        raise ValueError(
            f"{folder} is another copy of the course, whose checks would stay as they are. "
            "Work in the newer copy, and bring your notebooks there."
        )
    outcome = refresh(folder, args.beside)
    print(f"Copied {len(outcome.copied)} of the course's notebooks to {folder}.")
    if outcome.refreshed:
        print(f"Refreshed {len(outcome.refreshed)} that you had not edited.", end=" ")
        print(f"Their old files are in {folder / REPLACED}.")
    if outcome.edited:
        print(f"Kept these, which you have edited; the course has nothing newer:{_listed(outcome.edited)}")
    if outcome.unreadable:
        print(f"Kept these, which cannot be read; rename one to get a new copy:{_listed(outcome.unreadable)}")
    notice = _notice(outcome, folder)
    if notice:
        print(notice)
    if write_start_page(folder, notice):
        print(f"Open the start page with: {command_line([_program('jupyter'), 'lab', folder / START_PAGE])}")
    else:
        print(f"Kept {folder / START_PAGE}, which is not the course's start page; rename it to get one.")
        print(f"Open the course with: {command_line([_program('jupyter'), 'lab', folder])}")


def _notice(outcome: Outcome, folder: Path) -> str:
    """For the terminal, and for the start page too, because JupyterLab's log soon buries it."""
    if not outcome.outdated:
        return ""
    kept = (
        f"Kept these, which you have edited, though the course has changed them:{_listed(outcome.outdated)}"
    )
    if outcome.beside:
        advice = "Keep all of a lab's answers in one of the two."
        return f"{kept}\nThe new versions are beside yours:{_listed(outcome.beside)}\n{advice}"
    command = command_line([_program("bubblelab"), "init", folder, "--beside"])
    return f"{kept}\nTo get the new versions beside yours, run `{command}`."


def _program(name: str) -> str:
    """In a checkout the commands are in .venv/bin, which is not on the PATH."""
    own = Path(sys.argv[0])
    return str(own.with_stem(name)) if own.stem == "bubblelab" and own.with_stem(name).exists() else name


def _listed(names: list[str]) -> str:
    return "\n" + "".join(f"- {name}\n" for name in names)
