"""Keep a notebook's or a script's classes whole when their objects are unpickled.

cloudpickle sends such a class by value, under a random name. Where it exists already, it is given the copies
of its methods, and those have a copy of their globals. So after a `predict`, the caller's class would miss
its own variables. Under torchrun that would happen at once, since there the caller is its own worker.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

Sender = tuple[int, str]  # a process's id, and which of the workers inside it, if any
_worker = ContextVar("worker", default="")
# The id of the process that defined each class, or None for a class that came from another.
_homes: WeakKeyDictionary[type, int | None] = WeakKeyDictionary()
_agreed: dict[str, str] = {}  # for a random name, the one that all of torchrun's processes use
_namesakes: Counter[str] = Counter()


def sparing_the_original(cls: type, reduced: Any) -> Any:
    """`reduced` is cloudpickle's recipe. For a class sent by value, that ends in a function to fill it in."""
    if not isinstance(reduced, tuple) or len(reduced) < 6:
        return reduced
    _homes.setdefault(cls, os.getpid())
    make, arguments, state, *_, fill = reduced
    is_enum = issubclass(cls, Enum)
    if vars(cls).get("__slots__") and not is_enum:  # cloudpickle drops them, and its objects cannot come back
        arguments[3]["__slots__"] = vars(cls)["__slots__"]
    return _find_or_make, (is_enum, make, *arguments), (_here(), fill, state), None, None, _fill_in


@contextmanager
def own_classes(worker: str) -> Iterator[None]:
    """What is unpickled inside gets that worker's copies of the classes, as it would in another process."""
    token = _worker.set(f"@{worker}")
    try:
        yield
    finally:
        _worker.reset(token)


def name_alike(classes: Iterable[type]) -> None:
    """Under torchrun each process defines the script's classes for itself, and they must pass for the same.

    Every process calls this with its own, in the same order.
    """
    for cls in classes:
        name = cloudpickle.cloudpickle._get_or_create_tracker_id(cls)
        if name not in _agreed:
            _namesakes[cls.__qualname__] += 1
            came = cls in _homes and _homes[cls] is None  # through `launch`, with one name for all
            agreed = name if came else f"{cls.__qualname__} {_namesakes[cls.__qualname__]}"
            _agreed[name] = _agreed[agreed] = agreed
            cloudpickle.cloudpickle._lookup_class_or_track(agreed, cls)
            _homes[cls] = os.getpid()


def _here() -> Sender:
    return os.getpid(), _worker.get()


def _find_or_make(is_enum: bool, make: Callable[..., type], *arguments: Any) -> type:
    """A worker shares its caller's enums, since an imported module may hold one of their members."""
    *definition, sent_as, extra = arguments
    name = sent_as.partition("@")[0]
    return make(*definition, _agreed.get(name, name) + ("" if is_enum else _worker.get()), extra)


def _fill_in(cls: type, sent: tuple[Sender, Callable, Any]) -> None:
    sender, fill, state = sent
    if cls not in _homes or (sender != _here() and _homes[cls] != os.getpid()):
        _homes.setdefault(cls, None)
        fill(cls, state)
