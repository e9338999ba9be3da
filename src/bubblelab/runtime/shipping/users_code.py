"""Tell the user's own code from a library's, and read which names it uses."""

import dis
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ...locations import PACKAGE

IMPORTS_BY_TEXT = {"import_module", "__import__", "modules"}


class NamesUsed(NamedTuple):
    globals: set[str]
    modules: set[str]  # that it imports
    attributes: set[str]  # all that may name one


@cache
def is_users(module: str | None) -> bool:
    """Is this a notebook, a script or a module of the user's own, and not an installed library?"""
    package = (module or "__main__").partition(".")[0]
    if package == "__main__":
        return True
    if package in ("torch", "transformers", "peft"):  # even from a checkout
        return False
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    return not (package in sys.stdlib_module_names or "-packages" in file or file.startswith(f"{PACKAGE}/"))


def users_classes(objects: Iterable[object]) -> list[type]:
    return [each for each in objects if isinstance(each, type) and is_users(each.__module__)]


def is_library_descriptor(member: object) -> bool:
    """Such as a property, a slot or a named tuple's field."""
    return hasattr(type(member), "__get__") and not is_users(type(member).__module__)


def home_of(function: FunctionType) -> Any:
    """The name of the module that it was written in. Under functools.wraps, `__module__` names another."""
    return function.__globals__.get("__name__")


def function_in(member: object) -> FunctionType | None:
    """The function itself, or the one inside a property, a static or class method, or a cache."""
    if isinstance(member, FunctionType):
        return member
    if not is_library_descriptor(member):
        return None
    inner = [getattr(member, name, None) for name in ("__func__", "fget", "func", "__wrapped__")]
    return next((each for each in inner if isinstance(each, FunctionType)), None)


def is_patch(owner: Any, name: str, function: FunctionType) -> bool:
    """May the user have put this in a class or a library's module, whose file defines something else?"""
    if name.startswith("__") and name != "__call__":  # a dataclass writes these
        return False
    if isinstance(owner, type):
        if function.__code__.co_qualname == f"{owner.__qualname__}.{name}":
            return False
        if owner.__module__ != "__main__" and is_users(owner.__module__) and not name.startswith("_"):
            return True
    return home_of(function) in sys.modules and is_users(home_of(function))


def names_used(function: FunctionType) -> NamesUsed:
    codes = [function.__code__]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
    texts = {each for code in codes for each in code.co_consts if isinstance(each, str)}
    in_fields = [re.findall(r"\w+", text) for text in texts if "{" in text]  # as in "{settings.rate}"
    attributes = texts.union(*in_fields, *(code.co_names for code in codes))
    modules = texts.copy() if attributes & IMPORTS_BY_TEXT else set()
    steps = [step for code in codes for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    package = function.__globals__.get("__package__")
    # An import's number of leading dots is loaded two steps before it.
    for dots, step in zip(steps, steps[2:]):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # it will fail when it runs, too
                modules.add(resolve_name("." * dots.argval + step.argval, package))
    modules |= {name.partition(".")[0] for name in modules}  # `import a.b` gives `a`
    return NamesUsed({step.argval for step in steps if step.opname.endswith("_GLOBAL")}, modules, attributes)
