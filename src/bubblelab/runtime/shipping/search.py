"""Find every place that a model or a loss could read, by following its objects and its own code.

>>> import torch
>>> [type(place).__name__ for place in find_places([torch.ones(2)]).places]
['Contents', 'TensorPlace']
"""

import dis
import sys
from collections import deque
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import cache
from operator import length_hint
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ...locations import PACKAGE
from .containers import flatten
from .places import CODE, CONTAINERS, Contents, Found, Place, TensorPlace, Variable, cells_of

MOST_ITEMS = 1000  # in a container of settings
BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "attrgetter"}  # code that has these may read any attribute


def find_places(value: object, left_out: Callable[[Any], bool] | None = None) -> Found:
    search = _Search(left_out)
    search.visit(value)
    while search.waiting:
        search.follow(search.waiting.popleft())
        if not search.waiting:  # last, since a module can be passed to any of the code
            search.follow_modules()
    places: list[Place] = list(search.variables)
    registered = set()
    for number, each in search.objects.items():
        if _has_contents(each) and not isinstance(each, (*CODE, Tensor, np.ndarray)):
            places.append(Contents((number, ""), each))
        if isinstance(each, nn.Module):
            for name, tensor in [*each.named_parameters(recurse=False), *each.named_buffers(recurse=False)]:
                places.append(TensorPlace((id(tensor), ""), each, name))
                registered.add(id(tensor))
    for number, each in search.objects.items():
        if isinstance(each, Tensor | np.ndarray) and number not in registered:
            places.append(TensorPlace((number, ""), each))
    return Found(places, search.objects)


def is_data_or_model(value: object) -> bool:
    """These are no settings, and watching them is slow."""
    if isinstance(value, DataLoader | Dataset | nn.Module):
        return True
    return isinstance(value, Sized) and length_hint(value) > MOST_ITEMS


class _Search:
    def __init__(self, left_out: Callable[[Any], bool] | None) -> None:
        self.left_out = left_out
        self.objects: dict[int, Any] = {}  # by id
        self.waiting: deque[Any] = deque()  # those of them whose variables are still to be followed
        self.variables: list[Variable] = []
        self.names: set[str] = set()  # whatever may name an attribute in the user's code
        self.modules: dict[
            ModuleType, dict[str, Any]
        ] = {}  # the user's, with the attributes not yet followed

    def visit(self, value: object) -> None:
        """Add what pickling `value` would meet."""
        new: dict[int, Any] = {}

        def stops_at(each: Any) -> bool:
            if id(each) in self.objects or (self.left_out and self.left_out(each)):
                return True
            if _has_contents(each) or isinstance(each, np.ndarray) or _slots(each):
                new[id(each)] = each
            return isinstance(each, (*CODE, Tensor, np.ndarray))

        flatten(value, stops_at)
        self.objects.update(new)
        self.waiting += [each for each in new.values() if isinstance(each, CODE) or _slots(each)]

    def follow(self, owner: Any) -> None:
        if isinstance(owner, ModuleType) and _is_users(owner.__name__):
            self.modules[owner] = {name: each for name, each in vars(owner).items() if name[:2] != "__"}
        elif isinstance(owner, type) and _is_users(owner.__module__):
            self._follow_class(owner)
        elif isinstance(owner, FunctionType):
            self._follow_function(owner)
        for name in _slots(owner):
            self._add(Variable((id(owner), name), owner, name))

    def follow_modules(self) -> None:
        computes_names = self.names & BY_COMPUTED_NAME
        for module, attributes in self.modules.items():
            for name, value in list(attributes.items()):
                may_be_read = computes_names and not (
                    isinstance(value, ModuleType) or is_data_or_model(value)
                )
                if name in self.names or may_be_read:
                    del attributes[name]
                    self._add(Variable((id(vars(module)), name), module, name))

    def _follow_class(self, owner: type) -> None:
        for base in owner.__bases__:
            self.visit(base)
        for name, value in list(vars(owner).items()):
            method = getattr(value, "__func__", getattr(value, "fget", value))
            if isinstance(method, FunctionType):
                self.visit(method)
            elif not name.startswith("__") and not hasattr(type(value), "__get__"):
                self._add(Variable((id(owner), name), owner, name))

    def _follow_function(self, function: FunctionType) -> None:
        is_users = _is_users(function.__globals__.get("__name__"))
        # A library's decorator may wrap a user's function.
        if is_users or "<locals>" in function.__code__.co_qualname:
            for name, cell in cells_of(function).items():
                self._add(Variable((id(cell), name), function, name, is_attribute=False))
        if not is_users:
            return
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        for name in [*defaults, *vars(function)]:
            self._add(Variable((id(function), name), function, name))
        global_names, imported, names = _names_in(function.__code__)
        self.names |= names
        for name in sorted(global_names & function.__globals__.keys()):
            self._add(Variable((id(function.__globals__), name), function, name, is_attribute=False))
        for name in sorted(imported & sys.modules.keys()):
            self.visit(sys.modules[name])

    def _add(self, variable: Variable) -> None:
        with suppress(Exception):  # it is empty, or cannot be sent: the worker's own import makes one
            self.visit(variable.get())
            if type(variable.get()) not in (object, ModuleType):  # these two are known by identity
                self.variables.append(variable)


def _has_contents(value: object) -> bool:
    return isinstance(value, CONTAINERS) or bool(type(value).__dictoffset__)  # or it has attributes


def _slots(value: object) -> list[str]:
    """The attributes that `vars` does not show, as those of a `dataclass(slots=True)`."""
    if not hasattr(type(value), "__slots__"):
        return []
    bases = [base for base in type(value).__mro__ if "__slots__" in vars(base) and _is_users(base.__module__)]
    return [name for base in bases for name, each in vars(base).items() if type(each) is MemberDescriptorType]


def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals that this code uses, the modules that it imports, and all that may name an attribute."""
    codes = [code]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
    instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]
    global_names = {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}
    imported = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    imported |= {name.partition(".")[0] for name in imported}  # `import a.b` gives `a`
    names = {name for each in codes for name in (*each.co_names, *each.co_consts) if isinstance(name, str)}
    return global_names, imported, names


@cache
def _is_users(module: str | None) -> bool:
    """Is this a notebook, a script or a module of the user's own, and not an installed library?"""
    package = (module or "__main__").partition(".")[0]
    if package == "__main__":
        return True
    if package in ("torch", "transformers", "peft"):  # even from a checkout
        return False
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    return not (package in sys.stdlib_module_names or "-packages" in file or file.startswith(f"{PACKAGE}/"))
