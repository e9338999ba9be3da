"""The checks of each lab: the modules `labN` and `project` list their `EXERCISES`. None holds a solution.

A module's `EARLIER` has the exercises that only released notebooks set, each under the name of its successor.
"""

import pkgutil
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Final, Literal

from ..exercise import Exercise
from . import added

LabId = int | Literal["project"]
PROJECT: Final = "project"


def lab_numbers() -> list[int]:
    """The labs that go with a lesson, which is all but the project."""
    modules = [module.name for module in pkgutil.iter_modules(__path__)]
    return sorted(int(name[3:]) for name in modules if name.startswith("lab") and name[3:].isdigit())


def lab_ids() -> list[LabId]:
    """Every lab that has checks: the numbered ones, then the project."""
    return [*lab_numbers(), PROJECT]


def course_order(lab: LabId) -> tuple[bool, LabId]:
    """A key for sorting, which puts the project last."""
    return lab == PROJECT, lab


def lab_name(lab: LabId) -> str:
    """As it stands in a sentence: "lab 3", or "the project"."""
    return "the project" if lab == PROJECT else f"lab {lab}"


def exercises(lab: LabId, checked: Collection[str] = ()) -> dict[str, Exercise]:
    """In the order of the notebook, with those that an instructor has added.

    `checked` has the names that a notebook uses. An earlier exercise takes its successor's place if the
    notebook has only the earlier name.
    """
    found = {exercise.name: exercise for exercise in _module(lab).EXERCISES}
    for addition in added.additions(lab):
        replaces = addition.replaces and current_name(lab, addition.replaces)
        found = added.with_addition(found, replace(addition, replaces=replaces))
    kept = {name: old for name, old in _earlier(lab).items() if old.name in checked and name not in checked}
    chosen = [kept.get(name, exercise) for name, exercise in found.items()]
    return {exercise.name: exercise for exercise in chosen}


def every_exercise(lab: LabId) -> dict[str, Exercise]:
    """Today's exercises, and those that they succeed."""
    return exercises(lab) | exercises(lab, [old.name for old in _earlier(lab).values()])


def current_name(lab: LabId, name: str) -> str:
    """The name of an earlier exercise's successor. Any other name stays as it is."""
    return next((new for new, old in _earlier(lab).items() if old.name == name), name)


def _earlier(lab: LabId) -> dict[str, Exercise]:
    return getattr(_module(lab), "EARLIER", {})


def _module(lab: LabId) -> ModuleType:
    if not isinstance(lab, int | str) or lab not in lab_ids():
        raise ValueError(f"There is no lab {lab!r}; choose from {', '.join(map(repr, lab_ids()))}.")
    return import_module(f"{__name__}.{PROJECT if lab == PROJECT else f'lab{lab}'}")
