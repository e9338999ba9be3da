"""Under torchrun each process is its own worker, and the two share the modules that they import.

So a list in such a module is the worker's too. A layer that holds that list must not get a copy of it.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from .containers import flatten
from .decorated import is_importable
from .places import CODE, Found, Place, Variable
from .search import find_places


@dataclass
class Loan:
    value: Any


loans: WeakValueDictionary[int, Loan] = WeakValueDictionary()  # by the value's id


def is_imported(place: Place) -> bool:
    return isinstance(place, Variable) and (isinstance(place.owner, ModuleType) or is_importable(place.owner))


def lend(found: Found) -> dict[int, Loan]:
    """What imported variables lead to, unless that has layers in it. Keep the result while they are lent."""
    values = [place.get() for place in found.places if is_imported(place)]
    own = [each for each in values if not isinstance(each, Tensor) and not _holds_weights(each)]
    objects = find_places(own, left_out=lambda each: isinstance(each, (*CODE, Tensor))).objects
    return {n: loans.setdefault(n, Loan(each)) for n, each in objects.items() if n in found.objects}


def _holds_weights(value: object) -> bool:
    _, found = flatten(value, lambda each: isinstance(each, (nn.Module, nn.Parameter, *CODE)))
    return not all(isinstance(each, CODE) for each in found)
