"""The checks of the exercises that an instructor has added to a lab, each in a file with no solution."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..digests import digest
from ..exercise import Exercise

CARRIED = Path(__file__).with_name("added_checks")  # only an edition or an autograder has this folder
registered: dict[str, str] = {}  # those of the command that is running


@dataclass(frozen=True)
class Addition:
    exercise: Exercise
    replaces: str | None


def register(checks: dict[str, str]) -> None:
    """The source of each check, by a name such as 3-001-mine.py. They take the place of any earlier ones."""
    registered.clear()
    registered.update(checks)


def additions(lab: int | str) -> list[Addition]:
    return [_addition(source, name) for name, source in _checks(lab)]


def digests(lab: int | str) -> dict[str, str]:
    """Of each exercise's check, which the instructor may correct."""
    return {_addition(source, name).exercise.name: digest(source) for name, source in _checks(lab)}


def with_addition(exercises: dict[str, Exercise], addition: Addition) -> dict[str, Exercise]:
    """It takes the place of the exercise that it replaces, or else comes last."""
    new = addition.exercise
    kept = {new.name if name == addition.replaces else name: each for name, each in exercises.items()}
    return kept | {new.name: new}


def run_check_section(source: str, file_name: str) -> dict[str, Any]:
    """It is no module, so its functions go to workers whole, and no bytecode is left beside the file."""
    names: dict[str, Any] = {"__name__": "added_exercise"}
    exec(compile(source, file_name, "exec"), names)
    return names


def _checks(lab: int | str) -> list[tuple[str, str]]:
    carried = [(path.name, path.read_text(encoding="utf-8")) for path in sorted(CARRIED.glob("*.py"))]
    return [(name, source) for name, source in [*carried, *registered.items()] if name.startswith(f"{lab}-")]


@cache
def _addition(source: str, file_name: str) -> Addition:
    names = run_check_section(source, file_name)
    return Addition(names["EXERCISE"], names.get("REPLACES"))
