"""See a forward write to what two virtual stages share, quickly enough to look in every step.

>>> settings = {"mask": None}
>>> writes = Writes(find_places(settings).places)
>>> settings["mask"] = [True]
>>> [name for _, name in writes.latest()], writes.latest()
(['mask'], [])
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from logging import Logger
from operator import is_
from typing import Any
from weakref import ReferenceType

from torch import Tensor, nn

from ..shipping.containers import checksum, flatten
from ..shipping.places import CODE, Contents, Key, Place, changed_names, entries_of, version_of
from ..shipping.search import find_places
from .runs import Model

Write = tuple[Key, str]  # a place, and the entry's name if it has one


class Writes:
    """It goes by identity and by a tensor's version, and so sees a write even of the same numbers."""

    def __init__(self, places: Iterable[Place]) -> None:
        self.entries = {place: entries_of(place, place.get()) for place in places}
        self._note_versions()

    def latest(self) -> list[Write]:
        """Those since the last call."""
        written = [(key, name) for key, name, tensor, old in self.versions if version_of(tensor) != old]
        for place, old in self.entries.items():
            new = entries_of(place, place.get())
            if len(new) != len(old) or not all(map(is_, new.values(), old.values())):
                written += [(place.key, name) for name in changed_names(old, new)]
                self.entries[place] = new
        if written:
            self._note_versions()
        return [(key, name if isinstance(name, str) else "") for key, name in written]

    def _note_versions(self) -> None:
        self.versions: list[tuple[Key, Any, Tensor, int]] = [
            (place.key, name, value, version_of(value))
            for place, entries in self.entries.items()
            for name, value in entries.items()
            if type(value) is Tensor
        ]


class LateWrites:
    """Those of the real steps that no probe has seen."""

    def __init__(self, model: Model, last_stage: int) -> None:
        of_chunks = shared_by_chunks(model, last_stage).values()
        self.places = {place.key: place for place in chain(model.shared, *of_chunks)}
        self.writes = Writes(self.places.values())
        self.first = dict(zip(self.places, checksums(list(self.places.values()))))
        self.harmless: set[Write] = set()  # a probe has passed these

    def latest(self, but: Iterable[Write]) -> list[Write]:
        """A write of what was there at first shows a probe nothing, so it waits for one that differs."""
        return [
            (key, name)
            for key, name in set(self.writes.latest()).difference(self.harmless, but)
            if checksums([self.places[key]], self.places.values()) != [self.first[key]]
        ]


def shared_by_chunks(model: Model, last_stage: int) -> dict[int, list[Place]]:
    """For each of this rank's virtual stages, the places that another of them has too."""
    if len(model.stages) == 1:
        return {}
    found = {
        stage: find_places((layers, model.loss_fn if stage == last_stage else None)).places
        for stage, layers in model.stages.items()
    }
    users = Counter(key for places in found.values() for key in {place.key for place in places})
    return {
        stage: [each for each in places if users[each.key] > 1 and not isinstance(each.owner, Logger)]
        for stage, places in found.items()
    }


def name_of(place: Place, written: Mapping[Key, str] = {}) -> str:
    """For a message. `written` has the name of an entry that was written, by its place."""
    if not isinstance(place, Contents):
        return f"`{place.name}`" if place.name else "a tensor"
    owner = f"a {type(place.owner).__name__}"
    is_named = place.of_attributes and place.key in written
    return f"the attribute `{written[place.key]}` of {owner}" if is_named else owner


def checksums(places: Sequence[Place], among: Iterable[Place] = ()) -> list[int]:
    """Parameters are left out. So are the containers inside a container, which are places themselves."""
    containers = {id(place.owner) for place in chain(places, among) if isinstance(place, Contents)}
    return [_checksum(place, containers if isinstance(place, Contents) else set()) for place in places]


def _checksum(place: Place, left_out: set[int]) -> int:
    value = place.owner if isinstance(place.owner, set) else place.get()
    opaque = (Tensor, set, ReferenceType, *CODE)  # an RNN has weak references, which pickling leaves out
    structure, found = flatten(value, lambda each: id(each) in left_out or isinstance(each, opaque))
    tensors = [each for each in found if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
    sets = [each for each in found if isinstance(each, set)]
    return checksum([structure, sets, *(each for each in tensors if not nn.parameter.is_lazy(each))])
