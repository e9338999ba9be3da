"""Find every place that a model or a loss could read, by following its objects and its own code.

>>> import torch
>>> [type(place).__name__ for place in find_places([torch.ones(2)]).places]
['Contents', 'TensorPlace']
"""

import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import isbuiltin, unwrap
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from .containers import flatten
from .decorated import is_compiled, is_dispatcher
from .generators import GENERATORS
from .pickling import UNSENT
from .places import (
    CODE,
    CONTAINERS,
    Contents,
    Definitions,
    Found,
    Overloads,
    Place,
    TensorPlace,
    Variable,
    cells_of,
)
from .registries import functions_near, put_by_the_user
from .users_code import (
    function_in,
    home_of,
    is_library_descriptor,
    is_patch,
    is_users,
    names_used,
    users_classes,
)

BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "attrgetter"}  # with these, any text may name one


def find_places(value: object, left_out: Callable[[Any], bool] | None = None) -> Found:
    search = _Search(left_out)
    search.visit(value)
    while search.waiting:
        search.follow(search.waiting.popleft())
        if not search.waiting:  # last, since a module can be passed to any of the code
            search.follow_named()
            search.follow_libraries()
    owners = [*search.functions, *(variable.owner for variable in search.variables)]
    objects = search.objects | {id(owner): owner for owner in owners}
    own = [each for each in objects.values() if isinstance(each, FunctionType) and is_users(home_of(each))]
    codes = [Variable.attribute(function, "__code__") for function in own]
    places = [*search.variables, *_places_in(objects)]
    definitions = list(search.definitions())
    return Found(places, objects, definitions, codes, search.replaceable, search.awaited, search.names)


def classes_in(batch: object) -> list[type]:
    """Those that are the user's."""
    if isinstance(batch, Tensor):
        return []
    _, found = flatten(batch, lambda each: isinstance(each, (*CODE, Tensor, np.ndarray)))
    return users_classes(found)


class _Search:
    """Pickling finds the objects. It sends code by name, so what code refers to is followed here."""

    def __init__(self, left_out: Callable[[Any], bool] | None) -> None:
        self.left_out = left_out
        self.objects: dict[int, Any] = {}  # by id
        self.waiting: deque[Any] = deque()  # those of them that are still to be followed
        self.variables: list[Variable] = []
        self.names = {"__getattr__"}  # whatever may name an attribute in the user's code
        self.texts: set[str] = set()  # in the objects
        self.library_names = {"forward", "__call__"}  # what a library's layers may call
        self.unread: list[Variable] = []  # of the user's modules, until some code names them
        self.patches: list[Variable] = []  # likewise
        self.functions: dict[Any, set[str]] = {}  # the names of each class's or module's
        self.libraries: set[ModuleType] = set()  # that have been searched for the user's functions
        self.replaceable: list[Variable] = []  # their functions, in whose place the user may yet put others
        self.awaited: set[str] = set()

    def visit(self, value: object) -> None:
        """Add what pickling `value` would meet."""
        new: dict[int, Any] = {}

        def stops_at(each: Any) -> bool:
            if (
                id(each) in self.objects
                or isinstance(each, UNSENT)
                or (self.left_out and self.left_out(each))
            ):
                return True
            if type(each) is str:
                self.texts.add(each)
            elif (
                isinstance(each, (*CONTAINERS, *GENERATORS, np.ndarray))
                or _has_attributes(each)
                or _slots(each)
            ):
                new[id(each)] = each
            return isinstance(each, (*CODE, Tensor, np.ndarray))

        flatten(value, stops_at)
        self.objects.update(new)
        self.waiting += new.values()

    def follow(self, owner: Any) -> None:
        if isinstance(owner, ModuleType) and is_users(owner.__name__):
            names = [name for name in vars(owner) if not name.startswith("__") or name == "__getattr__"]
            self.unread += [Variable.attribute(owner, name) for name in names]
            self.functions[owner] = set()
        elif isinstance(owner, ModuleType):
            for name, member in vars(owner).items():
                if type(member) is FunctionType and is_patch(owner, name, member):
                    self.patches.append(Variable.attribute(owner, name))
        elif isinstance(owner, type):
            self._follow_class(owner)
        elif is_dispatcher(owner):
            self.visit(tuple(owner.registry.values()))
        elif is_compiled(owner):
            self.visit(owner.__wrapped__)
        elif isinstance(owner, FunctionType):
            self._follow_function(owner)
        elif isinstance(owner, nn.Parameter):
            with suppress(Exception):  # pickling it will say what cannot be sent
                self.visit(tuple(vars(owner).values()))
        elif function := function_in(owner):
            self._follow_wrapped(function)
        for name in _slots(owner):
            self._add(Variable.attribute(owner, name))

    def follow_named(self) -> None:
        """A computed name, as in `getattr(settings, f"rate_{n}")`, is made of texts that are at hand."""
        names, pieces = self.names, []
        if names & BY_COMPUTED_NAME:
            names, pieces = names | self.texts, [name for name in names if name.strip("_")]
        starts = tuple(piece for piece in pieces if piece.endswith("_"))
        ends = tuple(piece for piece in pieces if piece.startswith("_"))
        for variable in list(self.unread):
            if variable.name in names or variable.name.startswith(starts) or variable.name.endswith(ends):
                self.unread.remove(variable)
                self._add(variable)
        for variable in list(self.patches):
            if variable.name in names or variable.name in self.library_names:
                self.patches.remove(variable)
                self._add(variable)

    def follow_libraries(self) -> None:
        modules = {each for each in self.functions if isinstance(each, ModuleType)} - self.libraries
        self.libraries |= modules
        functions = functions_near(modules)
        self.replaceable += functions
        for variable in put_by_the_user(functions):
            if all(variable.key != each.key for each in self.variables):
                self._add(variable)

    def definitions(self) -> Iterator[Definitions]:
        """In what is the user's, a name that the code uses may yet be given a value."""
        for owner, functions in self.functions.items():
            is_own = is_users(owner.__module__ if isinstance(owner, type) else owner.__name__)
            missing = self.names.union(dir(owner)) - vars(owner).keys() if is_own else set()
            public = {name for name in functions | missing if not name.startswith("__") or name == "__call__"}
            yield Definitions(owner, frozenset(public))

    def _follow_class(self, owner: type) -> None:
        if is_users(owner.__module__):
            self.visit((type(owner), *owner.__bases__))
            for name, value in list(vars(owner).items()):
                if name.startswith("__annotate"):  # from Python 3.14; it holds the class's whole namespace
                    continue
                if isinstance(value, FunctionType):
                    self.visit(value)
                elif function := function_in(value):
                    self._follow_wrapped(function)
                elif not name.startswith("__") and _is_setting(value):
                    self._add(Variable.attribute(owner, name))
            self._follow_functions_of(owner)
        elif issubclass(owner, nn.Module):
            self.visit(tuple(base for base in owner.__bases__ if issubclass(base, nn.Module)))
            for each in (owner, sys.modules.get(owner.__module__), nn.functional):
                if each and each not in self.functions:
                    self._follow_functions_of(each)

    def _follow_functions_of(self, owner: Any) -> None:
        """A worker's own import has them as they were written, so only a patch is sent."""
        self.functions[owner] = set()
        for name, member in vars(owner).items():
            function = function_in(member)
            if function or isbuiltin(member):
                self.functions[owner].add(name)
            if function and is_patch(owner, name, function):
                self.patches.append(Variable.attribute(owner, name))
                if isinstance(owner, ModuleType):  # only a class is given helpers that nothing calls
                    self.library_names.add(name)
            elif function:
                self.library_names.update(getattr(unwrap(function), "__code__", function.__code__).co_names)

    def _follow_function(self, function: FunctionType) -> None:
        is_own = is_users(home_of(function))
        # A library's decorator may wrap a user's function.
        if is_own or "<locals>" in function.__code__.co_qualname:
            for name, cell in cells_of(function).items():
                self._add(Variable((id(cell), name), function, name))
        if is_own:
            defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
            for name in [*defaults, *vars(function)]:
                self._add(Variable.attribute(function, name))
            for name in self._read(function):
                self._add(Variable((id(function.__globals__), name), function, name))

    def _follow_wrapped(self, function: FunctionType) -> None:
        """That of a property or a cache. A worker imports it with its module, whose variables it reads."""
        module = sys.modules.get(home_of(function))
        if not module or module.__name__ == "__main__" or "<locals>" in function.__code__.co_qualname:
            self.visit(function)
        elif is_users(module.__name__):
            for name in self._read(function):
                self._add(Variable.attribute(module, name))

    def _read(self, function: FunctionType) -> list[str]:
        """Note the attributes and the modules that it uses. Returns its globals."""
        used = names_used(function)
        self.names |= used.attributes
        self.awaited |= {name for name in used.modules if name not in sys.modules}
        for name in filter(is_users, sorted(used.modules & sys.modules.keys())):
            self.visit(sys.modules[name])
        return sorted(used.globals & function.__globals__.keys())

    def _add(self, variable: Variable) -> None:
        with suppress(Exception):  # it is empty, or cannot be sent: the worker's own import makes one
            self.visit(variable.get())
            if type(variable.get()) not in (object, ModuleType):  # these two are known by identity
                self.variables.append(variable)


def _places_in(objects: dict[int, Any]) -> Iterator[Place]:
    registered = set()
    for number, each in objects.items():
        if isinstance(each, CONTAINERS):
            yield Contents((number, ""), each)
        if is_dispatcher(each):
            yield Overloads((number, ""), each)
        is_bare = isinstance(each, (*CODE, Tensor, np.ndarray)) or type(each) is OrderedDict
        if isinstance(each, nn.Parameter) or (_has_attributes(each) and not is_bare):
            yield Contents((number, "__dict__"), each, of_attributes=True)
        if isinstance(each, nn.Module):
            for name, tensor in [*each.named_parameters(recurse=False), *each.named_buffers(recurse=False)]:
                yield TensorPlace((id(tensor), ""), each, name)
                registered.add(id(tensor))
    for number, each in objects.items():
        if isinstance(each, Tensor | np.ndarray) and number not in registered:
            yield TensorPlace((number, ""), each)


def _has_attributes(value: object) -> bool:
    return bool(type(value).__dictoffset__) or type(value) is threading.local


def _is_setting(member: object) -> bool:
    """Of a class's members that hold no Python function. A static method then holds a built-in one."""
    return type(member) is staticmethod or not is_library_descriptor(member)


def _slots(value: object) -> list[str]:
    """The attributes that `vars` does not show, as those of a `dataclass(slots=True)`."""
    if not hasattr(type(value), "__slots__"):
        return []
    bases = [base for base in type(value).__mro__ if "__slots__" in vars(base) and is_users(base.__module__)]
    return [name for base in bases for name, each in vars(base).items() if type(each) is MemberDescriptorType]
