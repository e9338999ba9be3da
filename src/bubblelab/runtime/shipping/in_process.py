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


@dataclass
class Loan:
    value: Any


loans: WeakValueDictionary[int, Loan] = WeakValueDictionary()  # by the value's id


def is_imported(place: Place) -> bool:
    return isinstance(place, Variable) and (isinstance(place.owner, ModuleType) or is_importable(place.owner))


def lend(found: Found) -> dict[int, Loan]:
    """The values of imported variables, but for layers and what holds them. Keep it while they are lent."""
    values = [place.get() for place in found.places if is_imported(place)]
    values = [each for each in values if not isinstance(each, (*CODE, Tensor))]
    own = [each for each in values if id(each) in found.objects and not _holds_weights(each)]
    return {id(each): loans.setdefault(id(each), Loan(each)) for each in own}


def _holds_weights(value: object) -> bool:
    _, found = flatten(value, lambda each: isinstance(each, (nn.Module, nn.Parameter, *CODE)))
    return not all(isinstance(each, CODE) for each in found)
