"""Keep a notebook's or a script's classes whole when their objects are unpickled.

cloudpickle sends such a class by value. Where it exists already, it is given the copies of its methods, and
those have a copy of their globals. So after a `predict`, the caller's class would miss its own variables.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from .users_code import function_in, users_classes

# The id of the process that defined each class, or None for a class that came from another.
_homes: WeakKeyDictionary[type, int | None] = WeakKeyDictionary()
_replacing = ContextVar("replacing", default=False)


def sparing_the_original(cls: type, reduced: Any) -> Any:
    """`reduced` is cloudpickle's recipe. For a class sent by value, that ends in a function to fill it in."""
    if not isinstance(reduced, tuple) or len(reduced) < 6:
        return reduced
    _homes.setdefault(cls, os.getpid())
    make, arguments, state, *_, fill = reduced
    return make, arguments, (os.getpid(), fill, state), None, None, _fill_in


@contextmanager
def replacing_classes() -> Iterator[None]:
    """For a rank's layers. Even under torchrun, their methods must share the globals of the loss's copy."""
    token = _replacing.set(True)
    try:
        yield
    finally:
        _replacing.reset(token)


def methods_of(objects: Iterable[object]) -> list[tuple]:
    classes = users_classes(objects)
    return [
        (cls, name, member) for cls in classes for name, member in vars(cls).items() if function_in(member)
    ]


def restore_methods(methods: list[tuple]) -> None:
    """Where copies have taken their places. A method that the user has replaced since then stays."""
    for cls, name, member in methods:
        now, before = function_in(vars(cls).get(name)), function_in(member)
        if now and before and now.__code__ == before.__code__ and now.__globals__ is not before.__globals__:
            setattr(cls, name, member)


def _fill_in(cls: type, sent: tuple[int, Callable, Any]) -> None:
    sender, fill, state = sent
    if cls not in _homes or os.getpid() not in (sender, _homes[cls]) or _replacing.get():
        _homes.setdefault(cls, None)
        fill(cls, state)
