"""A value on its way to a worker, and the later changes that keep the worker's copy in step with it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from .classes import replacing_classes
from .containers import checksum, flatten, unflatten
from .pickling import dumps
from .places import Found, Key, Place, TensorPlace, Variable

Change = tuple[Place, Any]  # a place, and what its `set` is to be given


class Parcel(NamedTuple):
    structure: bytes
    reused: list[int]  # the objects that an earlier parcel brought, by their ids in the caller
    sender: int


def make_parcel(value: object, found: Found, changes: list[Change], sent: Found) -> Parcel:
    """`found` is all that the worker's copy should now hold, and `sent` what it held until now."""
    old = {place.key for place in [*sent.places, *sent.codes]}
    # A module that the worker imports for itself has only the values that its file gives.
    variables = [
        (p, p.get()) for p in [*found.places, *found.codes] if isinstance(p, Variable) and p.key not in old
    ]
    contents = value, Found(found.places, found.objects), [*variables, *changes]
    if not sent.objects:  # with nothing to look for, pickling is much quicker
        return Parcel(dumps(contents), [], os.getpid())
    structure, reused = flatten(contents, lambda each: id(each) in sent.objects)
    return Parcel(structure, [id(each) for each in reused], os.getpid())


class Copy:
    """In a worker: what the parcels have brought."""

    def __init__(self) -> None:
        self.found = Found([], {})
        self.checksums: dict[Key, int] = {}  # of each module's tensors, as they were when they last came
        self.replaced: dict[Key, tuple[Variable, Any]] = {}  # the code that this process had imported

    def receive(self, parcel: Parcel) -> Any:
        reused = [self.found.objects[number] for number in parcel.reused]
        with self._as_imported(), replacing_classes():
            value, self.found, changes = unflatten(parcel.structure, reused)
        # Under torchrun the caller is its own worker, and what was sent by name is no copy.
        at_home = parcel.sender == os.getpid()
        originals = {number for number, each in self.found.objects.items() if at_home and id(each) == number}
        for place, change in changes:
            if id(place.owner) not in originals:
                if isinstance(place, Variable) and callable(place.get()):
                    self.replaced.setdefault(place.key, (place, place.get()))
                place.set(change)
            if isinstance(place, TensorPlace) and change[0] is not None:
                self.checksums.pop(place.key, None)
        return value

    def note_values(self) -> None:
        """Of the tensors that have just come. Call it when they are on their device."""
        for place in self._tensors():
            if place.key not in self.checksums:
                self.checksums[place.key] = _checksum_of_copy(place.get())

    def moved(self, keys: frozenset[Key]) -> list[str]:
        """Those of these tensors that this process has changed since they came."""
        places = [each for each in self._tensors() if each.key in keys]
        moved = [each for each in places if _checksum_of_copy(each.get()) != self.checksums[each.key]]
        return [f"{each.name} of a {type(each.owner).__name__}" for each in moved]

    @contextmanager
    def _as_imported(self) -> Iterator[None]:
        """Code comes by name. To undo a patch, the name must lead to what its file defines."""
        patches = [(variable, variable.get()) for variable, _ in self.replaced.values()]
        for variable, imported in self.replaced.values():
            variable.set(imported)
        yield
        for variable, patch in patches:
            variable.set(patch)

    def _tensors(self) -> list[TensorPlace]:
        return [place for place in self.found.places if isinstance(place, TensorPlace) and place.name]

    def places(self, keys: frozenset[Key]) -> list[Place]:
        return [place for place in self.found.places if place.key in keys]


def _checksum_of_copy(tensor: Tensor) -> int:
    """A buffer that NumPy has read can no longer be resized."""
    return 0 if nn.parameter.is_lazy(tensor) else checksum(tensor.detach().to("cpu", copy=True))
