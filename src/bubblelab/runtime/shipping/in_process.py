"""Under torchrun each process is its own worker, and the two share the user's functions and classes.

The worker still has copies of all that this code refers to. For the length of each job, the code's variables
lead to those copies, and afterwards to the caller's originals again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from .classes import name_alike
from .decorated import CACHED
from .places import Found, Objects, OtherValues
from .users_code import home_of, is_users, users_classes

lent: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id
workers_values: ContextVar[OtherValues | None] = ContextVar("workers_values", default=None)


def lend_code(found: Found) -> Objects:
    """Returns the code that a parcel then need not hold."""
    objects = found.objects.values()
    classes = users_classes(objects)
    name_alike(classes)
    functions = [each for each in objects if isinstance(each, FunctionType) and is_users(home_of(each))]
    code = {id(each): each for each in [*classes, *functions, *(x for x in objects if isinstance(x, CACHED))]}
    lent.update(code)
    return code


@contextmanager
def as_the_worker(values: OtherValues) -> Iterator[None]:
    token = workers_values.set(values)
    values.swap()
    try:
        yield
    finally:
        values.swap()
        workers_values.reset(token)
