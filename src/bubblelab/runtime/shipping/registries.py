"""Find the functions that a user has put into a library, as into Transformers' table of losses.

It looks in the modules that define the layers, and in those that they take functions from.
"""

import sys
from collections.abc import Iterable, MutableMapping
from types import FunctionType, ModuleType

from .places import Entry, Variable
from .users_code import home_of, is_users


def functions_near(modules: Iterable[ModuleType]) -> dict[Variable, FunctionType]:
    own = {each for each in modules if _is_library(each.__name__)}
    functions = {place: each for module in own for place, each in _functions(module).items()}
    homes = set(map(home_of, functions.values()))
    for module in {sys.modules[home] for home in homes if home in sys.modules and _is_library(home)} - own:
        functions |= _functions(module)
    return functions


def put_by_the_user(functions: dict[Variable, FunctionType]) -> list[Variable]:
    """Tables' entries of one name go together, as an attention function and its kind of mask must."""
    users = {
        place for place, each in functions.items() if home_of(each) in sys.modules and is_users(home_of(each))
    }
    items = {place.item for place in users if isinstance(place, Entry)}
    found = [p for p in functions if p in users or (isinstance(p, Entry) and p.item in items)]
    return sorted(found, key=lambda place: (place.owner.__name__, place.name, place.key[1]))


def _functions(module: ModuleType) -> dict[Variable, FunctionType]:
    """Its own, and those in its tables."""
    found: dict[Variable, FunctionType] = {}
    for name, member in list(vars(module).items()):
        if type(member) is FunctionType:
            found[Variable.attribute(module, name)] = member
        elif _is_table(type(member)) and not name.startswith("__"):
            for item, value in member.items():
                if type(item) is str and type(value) is FunctionType:
                    found[Entry((id(member), item), module, name, item=item)] = value
    return found


def _is_table(kind: type) -> bool:
    """A subclass of dict may load or build a value when it is read."""
    return kind is dict or (issubclass(kind, MutableMapping) and not issubclass(kind, dict))


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return not (package in ("torch", "bubblelab") or package in sys.stdlib_module_names or is_users(module))
