"""The functions that make the optimizer and the scheduler, which every rank calls.

One may reach the model, as `lambda p: AdamW(model.parameters())` or a hook that clamps a weight does. It
must then act on what that rank trains. So it is sent after the layers, and with no second copy of them.
"""

from collections.abc import Sized
from contextlib import suppress
from operator import length_hint
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..check.mismatch import MismatchError
from ..options import Layer, Options
from ..shipping.containers import flatten
from ..shipping.parcels import Change, Parcel, make_parcel
from ..shipping.pickling import pickling_errors
from ..shipping.places import CODE, Place, TensorPlace, Variable, entries_of
from ..shipping.search import find_places
from ..training.placement import modules_of
from ..training.rank import Layout
from .changes import Originals

MOST_ITEMS = 1000  # in a container of settings


class Recipes(Originals):
    def __init__(self, options: Options, layers: list[Layer], layout: Layout) -> None:
        makers = options.optimizer, options.scheduler
        super().__init__([({}, makers)], "The optimizer or the scheduler", is_data_or_model)
        self.names = {  # of the layers' parameters, by their ids
            id(parameter): layout.first_name(name)
            for name, parameter in modules_of(layers).named_parameters()
        }
        values = [place.get() for place in self.found[0].places if isinstance(place, Variable)]
        with pickling_errors(self.what):
            _, found = flatten((makers, values), lambda each: self._is_id(each) or _is_opaque(each))
        if number := next(filter(self._is_id, found), None):
            raise MismatchError(
                f"The optimizer's function has the id of {self.names[number]}, which is another in each "
                "worker. Remedy: take ids inside the function, or choose by name from p.named_parameters()."
            )

    def parcels(self, changes: list[Change], layers: Originals) -> list[Parcel]:
        """By rank. Each rank must have been sent its `layers`."""
        with pickling_errors(self.what):
            self._search_again(0, changes)
            helds = [{*self.lent, *self.names, *own.objects} for own in layers.sent]
            return [make_parcel(self.parts[0], self.found[0], changes, self.sent[0], held) for held in helds]

    def _is_id(self, value: object) -> bool:
        return type(value) is int and value in self.names


def values_read_by(options: Options) -> dict[Place, Any]:
    with suppress(Exception):  # what cannot be sent is refused when the workers start
        places = find_places((options.optimizer, options.scheduler), is_data_or_model).places
        return {place: place.get() for place in places if not isinstance(place, TensorPlace)}
    return {}


def changes_since(values: dict[Place, Any]) -> tuple[list[Change], list[Change]]:
    """The changes that lead back to those values, and those that lead to today's again."""
    back = [(place, old) for place, old in values.items() if _ids(place, old) != _ids(place, place.get())]
    return back, [(place, place.get()) for place, _ in back]


def _ids(place: Place, value: Any) -> list[int]:
    return list(map(id, entries_of(place, value).values()))


def is_data_or_model(value: Any) -> bool:
    """A function may take a data set's length, and watching that is slow. A table of rates is watched."""
    if isinstance(value, DataLoader | Dataset | nn.Module | nn.Parameter):
        return True
    if not isinstance(value, Sized) or length_hint(value) <= MOST_ITEMS:
        return False
    return not (isinstance(value, list | np.ndarray) and isinstance(value[0], float))


def _is_opaque(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray, nn.Module, DataLoader, Dataset, *CODE))
