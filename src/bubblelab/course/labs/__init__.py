"""The checks of each lab: module `labN` lists its `EXERCISES`. None of them holds a solution."""

import pkgutil
from importlib import import_module

from ..exercise import Exercise


def lab_numbers() -> list[int]:
    names = [module.name.removeprefix("lab") for module in pkgutil.iter_modules(__path__)]
    return sorted(int(name) for name in names if name.isdigit())


def exercises(number: int) -> dict[str, Exercise]:
    if not isinstance(number, int) or number not in lab_numbers():
        raise ValueError(f"There is no lab {number!r}; choose from {', '.join(map(str, lab_numbers()))}.")
    return {exercise.name: exercise for exercise in import_module(f"{__name__}.lab{number}").EXERCISES}
