"""Keep a notebook's or a script's classes whole when their objects are unpickled.

cloudpickle sends such a class by value. Where it exists already, it is given the copies of its methods, and
those have a copy of their globals. So after a `predict`, the caller's class would miss its own variables.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

# The id of the process that defined each class, or None for a class that came from another.
_homes: WeakKeyDictionary[type, int | None] = WeakKeyDictionary()
_names: WeakKeyDictionary[type, str] = WeakKeyDictionary()  # which all of torchrun's processes agree on
_namesakes: Counter[str] = Counter()


def sparing_the_original(cls: type, reduced: Any) -> Any:
    """`reduced` is cloudpickle's recipe. For a class sent by value, that ends in a function to fill it in."""
    if not isinstance(reduced, tuple) or len(reduced) < 6:
        return reduced
    _homes.setdefault(cls, os.getpid())
    make, arguments, state, *_, fill = reduced
    if cls in _names:
        arguments = *arguments[:-2], _names[cls], arguments[-1]
    return make, arguments, (os.getpid(), fill, state), None, None, _fill_in


def name_alike(classes: Iterable[type]) -> None:
    """Under torchrun each process defines the script's classes for itself, and they must pass for the same.

    cloudpickle would give each a random name. Every process calls this with its own, in the same order.
    """
    for cls in classes:
        if cls not in _names and _homes.get(cls, os.getpid()):
            name = f"{cls.__module__}.{cls.__qualname__}"
            _namesakes[name] += 1
            _names[cls] = f"{name} {_namesakes[name]}"
        # One that came from a notebook, through `launch`, keeps the name that it came with.
        _names.setdefault(cls, cloudpickle.cloudpickle._get_or_create_tracker_id(cls))
        cloudpickle.cloudpickle._lookup_class_or_track(_names[cls], cls)
        _homes[cls] = os.getpid()


def _fill_in(cls: type, sent: tuple[int, Callable, Any]) -> None:
    sender, fill, state = sent
    if cls not in _homes or os.getpid() not in (sender, _homes[cls]):
        _homes.setdefault(cls, None)
        fill(cls, state)
