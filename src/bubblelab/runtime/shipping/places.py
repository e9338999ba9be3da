"""The places that a model or a loss keeps its state in: containers, attributes, variables and tensors.

A worker gets copies of them, which is one process's meaning only while the copies stay in step. Knowing the
places lets the caller send on what it changes, and lets the check find state that two ranks both write.
"""

import gc
from collections import deque
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

CODE = (type, FunctionType, ModuleType)  # often sent by name, so what they refer to must be followed
CONTAINERS = (dict, list, set, deque)
GONE = ...  # stands for an entry that has been deleted
Key = tuple[int, str]  # the same for every copy of a place that one caller has sent
Holders = dict[Key, set[int]]  # the ranks that have a copy of each


@dataclass(frozen=True, eq=False)
class Contents:
    """The items of a container, or the attributes of an object."""

    key: Key
    owner: Any
    of_attributes: bool = False

    @property
    def container(self) -> Any:
        return vars(self.owner) if self.of_attributes else self.owner

    def get(self) -> Any:
        return dict(self.container) if isinstance(self.container, dict) else list(self.container)

    def set(self, contents: Any) -> None:
        """For a dictionary, `contents` need hold only the entries that differ."""
        container = self.container
        if not isinstance(container, dict):
            container.clear()
            container.update(contents) if isinstance(container, set) else container.extend(contents)
            return
        for name, value in contents.items():
            if value is GONE:
                container.pop(name, None)
            elif self.of_attributes and name == "__class__":
                self.owner.__class__ = value
            else:
                container[name] = value


class Overloads(Contents):
    """What has been registered with a `functools.singledispatch` function."""

    @property
    def container(self) -> Any:
        return gc.get_referents(self.owner.registry)[0]

    def set(self, contents: Any) -> None:
        for kind, function in contents.items():
            self.owner.register(kind, function)


@dataclass(frozen=True, eq=False)
class Variable:
    """A global or an outer variable that a function uses, an attribute of code, or an object's slot."""

    key: Key
    owner: Any
    name: str
    is_attribute: bool = False

    @classmethod
    def attribute(cls, owner: Any, name: str) -> "Variable":
        """A module's has the key of the global that it also is."""
        namespace = vars(owner) if isinstance(owner, ModuleType) else owner
        return cls((id(namespace), name), owner, name, is_attribute=True)

    def get(self) -> Any:
        if self.is_attribute and isinstance(self.owner, type):  # getattr would bind a method, or inherit
            return vars(self.owner).get(self.name, GONE)
        if self.is_attribute:
            return getattr(self.owner, self.name, GONE)
        cell = cells_of(self.owner).get(self.name)
        return cell.cell_contents if cell else self.owner.__globals__.get(self.name, GONE)

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if value is GONE:
            delattr(self.owner, self.name) if self.is_attribute else self.owner.__globals__.pop(self.name)
        elif self.is_attribute:
            assign: Any = setattr if isinstance(self.owner, CODE) else object.__setattr__  # it may be frozen
            assign(self.owner, self.name, value)
        elif cell := cells_of(self.owner).get(self.name):
            cell.cell_contents = value
        else:
            self.owner.__globals__[self.name] = value


@dataclass(frozen=True, eq=False)
class Entry(Variable):
    """One item of a table, which is the attribute `name` of a Python module."""

    item: str = ""

    def get(self) -> Any:
        return getattr(self.owner, self.name).get(self.item, GONE)

    def set(self, value: Any) -> None:
        """Transformers takes a kind of mask only if it came through the table's `register`."""
        table = getattr(self.owner, self.name)
        if value is not self.get() and value is not GONE:
            getattr(table, "register", table.__setitem__)(self.item, value)


@dataclass(frozen=True, eq=False)
class Definitions:
    """The functions of a class or a Python module, and the attributes that it may yet be given.

    One that changes is sent as a Variable.
    """

    owner: Any
    names: frozenset[str]

    def get(self) -> dict[str, Any]:
        defined = vars(self.owner)
        return {name: defined[name] for name in self.names.intersection(defined)}


@dataclass(frozen=True, eq=False)
class TensorPlace:
    """A tensor or an array. A module's goes by its name there, since a forward may replace it."""

    key: Key
    owner: Any
    name: str = ""

    def get(self) -> Any:
        return getattr(self.owner, self.name, None) if self.name else self.owner

    def set(self, change: tuple[Any, bool]) -> None:
        """`change` is the new numbers, or None if they stay, and `requires_grad`."""
        values, requires_grad = change
        own = self.get()
        if isinstance(own, np.ndarray):
            own[...] = values
            return
        if values is not None:
            if torch.nn.parameter.is_lazy(own):
                own.materialize(values.shape)
            with torch.no_grad():
                own.copy_(values)
        if own.is_leaf:
            own.requires_grad_(requires_grad)


Place = Contents | Variable | TensorPlace


class OtherValues:
    """A second value for each of some variables. `swap` puts those in, and keeps the ones they replace."""

    def __init__(self, values: Iterable[tuple[Variable, Any]] = ()) -> None:
        self.others = {variable.key: (variable, value) for variable, value in values}

    def set(self, variable: Variable, value: Any) -> None:
        """Until the next swap."""
        self.others.setdefault(variable.key, (variable, variable.get()))
        variable.set(value)

    def swap(self) -> None:
        for key, (variable, value) in self.others.items():
            self.others[key] = variable, variable.get()
            variable.set(value)


class Found(NamedTuple):
    places: list[Place]
    objects: dict[int, Any]  # by id: the places' owners, and all code
    # Only the caller keeps these.
    definitions: Sequence[Definitions] = ()
    codes: Sequence[Variable] = ()  # of the user's functions, whose files may be edited, or reloaded in place
    replaceable: Sequence[Variable] = ()  # libraries' functions, which are sent only if they change
    awaited: Set[str] = frozenset()  # modules that the user's functions import, and the caller has not yet
    names: Set[str] = frozenset()  # whatever may name an attribute in them

    @property
    def watched(self) -> list[Place]:
        return [*self.places, *self.codes, *self.replaceable]


def entries_of(place: Place, value: Any) -> dict[Any, Any]:
    """The objects that make up a value from `place.get()`. A write puts another in the place of one."""
    if not isinstance(place, Contents):
        return {"": value}
    return value if isinstance(value, dict) else dict(enumerate(value))


def changed_names(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    """Of the entries that have been added, deleted, or given another object."""
    return [name for name in old | new if new.get(name, GONE) is not old.get(name, GONE)]


def version_of(tensor: torch.Tensor) -> int:
    """It counts the writes in place."""
    try:
        return tensor._version
    except (RuntimeError, ValueError):  # it is lazy, or was made in inference mode
        return 0


def cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
