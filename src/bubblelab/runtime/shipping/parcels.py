"""A value on its way to a worker, and the later changes that keep the worker's copy in step with it."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .containers import checksum, flatten, unflatten
from .generators import Generators
from .in_process import loans
from .pickling import dumps
from .places import GONE, Found, Key, OtherValues, Place, TensorPlace, Variable

Change = tuple[Place, Any]  # a place, and what its `set` is to be given


class Parcel(NamedTuple):
    structure: bytes
    reused: list[int]  # the objects that the worker has already, by their ids in the caller
    sender: int


def make_parcel(
    value: object, found: Found, changes: list[Change], sent: Found, held: Collection[int]
) -> Parcel:
    """`found` is all that the worker's copy should now hold, and `sent` what it held until now.

    `held` is what else the worker has already, by its ids in the caller.
    """
    old = {place.key for place in [*sent.places, *sent.codes]}
    # A module that the worker imports for itself has only the values that its file gives.
    variables = [
        (p, p.get()) for p in [*found.places, *found.codes] if isinstance(p, Variable) and p.key not in old
    ]
    return _packed(
        (value, Found(found.places, found.objects), [*variables, *changes]), {*sent.objects, *held}
    )


def parcel_of_resets(resets: set[Key], sent: Found) -> Parcel:
    """Weights and submodules are left out: `weight *= 2` assigns one too, and resets nothing."""
    owners = [(number, name, sent.objects[number]) for number, name in resets if number in sent.objects]
    own = [
        (number, name, vars(owner).get(name) if name else None)
        for number, name, owner in owners
        if not name or name in vars(owner) or getattr(owner, name, GONE) is None
    ]
    return _packed(own, sent.objects)


def _packed(contents: object, held: Collection[int]) -> Parcel:
    if not held:  # with nothing to look for, pickling is much quicker
        return Parcel(dumps(contents), [], os.getpid())
    structure, reused = flatten(contents, lambda each: id(each) in held)
    return Parcel(structure, [id(each) for each in reused], os.getpid())


class Copy:
    """In a worker: what the parcels have brought."""

    def __init__(self) -> None:
        self.found = Found([], {})
        self.checksums: dict[Key, int] = {}  # of each module's tensors, as they were when they last came
        self.imported = OtherValues()  # the code that this process had, before the caller's patches came
        self.originals: set[int] = set()  # the ids of what it shares with a caller in the same process
        self.generators = Generators()

    def receive(self, parcel: Parcel, held: Mapping[int, Any] | None = None) -> Any:
        value, self.found, changes = self._opened(parcel, {**self.found.objects, **(held or {})})
        if parcel.sender == os.getpid():
            self.originals = {number for number, each in self.found.objects.items() if id(each) == number}
        self.generators.add({n: each for n, each in self.found.objects.items() if n not in self.originals})
        for place, change in changes:
            if id(place.owner) in self.originals:
                continue
            if isinstance(place, Variable) and callable(place.get()):
                self.imported.set(place, change)
            else:
                place.set(change)
            if isinstance(place, TensorPlace) and change[0] is not None:
                self.checksums.pop(place.key, None)
        return value

    def reset(self, parcel: Parcel) -> None:
        for number, name, value in self._opened(parcel, self.found.objects):
            owner = self.found.objects[number]
            if name:
                nn.Module.__setattr__(owner, name, value)
            elif id(owner) not in self.originals:
                owner.clear() if isinstance(owner, dict) else owner.cache_clear()

    def note_values(self) -> None:
        """Of the tensors that have just come, once on their device. One that has gone frees its key."""
        known = self.checksums
        self.checksums = {p.key: known.get(p.key) or checksum_of_copy(p.get()) for p in self._tensors()}

    def differing(self, checksums: Mapping[Key, int | None]) -> list[str]:
        """The tensors that do not have these checksums here. None stands for the one that it came with."""
        return [
            f"{each.name} of a {type(each.owner).__name__}"
            for each in self._tensors()
            if each.key in checksums
            and checksum_of_copy(each.get()) != (checksums[each.key] or self.checksums[each.key])
        ]

    def _opened(self, parcel: Parcel, held: Mapping[int, Any]) -> Any:
        """Code comes by name. To undo a patch, the name must lead to what its file defines."""
        reused = [held[number] if number in held else loans[number].value for number in parcel.reused]
        self.imported.swap()
        contents = unflatten(parcel.structure, reused)
        self.imported.swap()
        return contents

    def _tensors(self) -> list[TensorPlace]:
        return [place for place in self.found.places if isinstance(place, TensorPlace) and place.name]

    def places(self, keys: Collection[Key]) -> list[Place]:
        return [place for place in self.found.places if place.key in keys]


def checksum_of_copy(tensor: Tensor) -> int:
    """A buffer that NumPy has read can no longer be resized."""
    has_no_values = tensor.is_meta or nn.parameter.is_lazy(tensor)
    return 0 if has_no_values else checksum(tensor.detach().to("cpu", copy=True))
