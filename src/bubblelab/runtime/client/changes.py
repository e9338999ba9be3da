"""Notice what the caller has changed in its layers and functions since the ranks were sent them."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from logging import Logger
from operator import is_
from typing import Any

from torch import Tensor, nn

from ..processes.torchrun import world_size
from ..shipping.classes import name_alike
from ..shipping.generators import Generators
from ..shipping.in_process import Loan, is_imported, lend
from ..shipping.parcels import Change, Parcel, make_parcel, parcel_of_resets
from ..shipping.pickling import pickling_errors
from ..shipping.places import (
    GONE,
    Contents,
    Definitions,
    Found,
    Holders,
    Key,
    Place,
    TensorPlace,
    Variable,
    changed_names,
)
from ..shipping.search import find_places
from ..shipping.users_code import users_classes
from .fingerprints import WatchedTensor
from .outdated import add_hooks, load_counts
from .resets import Resets


class Originals:
    """`parts` has what each rank gets a copy of: its layers by their numbers, and perhaps the loss.

    `what` names them in an error. `also` is followed for every rank.
    """

    def __init__(
        self,
        parts: list[tuple[dict[int, Any], object]],
        what: str = "A layer or the loss function",
        left_out: Callable[[Any], bool] | None = None,
        also: object = None,
    ) -> None:
        self.parts = parts
        self.what = what
        self.left_out = left_out
        self.also = also
        self.lent: dict[int, Loan] = {}
        with pickling_errors(what):
            self.found = [self._search(part) for part in parts]
        self.sent = [Found([], {})] * len(parts)
        self.parameters = self._parameters()
        objects = [each for own in self.found for each in own.objects.values()]
        modules = [each for each in objects if isinstance(each, nn.Module)]
        hooks = [hook for module in modules for hook in add_hooks(module)]
        self.resets = Resets()
        self.generators = Generators()
        self.release = weakref.finalize(self, _release, hooks, self.resets)

    def parcel(self, rank: int, changes: list[Change]) -> Parcel:
        """It holds only what that rank has not been sent."""
        with pickling_errors(self.what):
            self._search_again(rank, changes)
            return make_parcel(self.parts[rank], self.found[rank], changes, self.sent[rank], self.lent)

    def take_resets(self) -> list[Parcel]:
        """By rank. Send them after any changes, whose objects they may use."""
        resets = self.resets.pending()
        parcels = [parcel_of_resets(resets, own) for own in self.sent]
        resets.clear()
        return parcels

    def shared(self) -> Holders:
        """The places of which several ranks have a copy."""
        holders = defaultdict(set)
        for rank, own in enumerate(self.found):
            for place in own.places:
                # Each process has its own loggers, set up in its own way.
                if not isinstance(place.owner, Logger) and place.owner is not self.also:
                    holders[place.key].add(rank)
        return {key: ranks for key, ranks in holders.items() if len(ranks) > 1}

    def remember(self, on_gpus: bool) -> None:
        """Call this when the ranks have their parcels."""
        self.sent = list(self.found)
        places = [place for own in self.sent for place in own.watched]
        self.contents = {place: place.get() for place in places if isinstance(place, Contents)}
        self._list_contents()
        self.kinds = {place: type(place.owner) for place in self.contents if place.of_attributes}
        self.definitions = {each: each.get() for own in self.sent for each in own.definitions}
        self.variables = {place: place.get() for place in places if isinstance(place, Variable)}
        self.imported = [place for place in self.variables if is_imported(place)] if world_size() else []
        self.lent_contents = [place for place in self.contents if id(place.owner) in self.lent]
        self.tensors = {p: WatchedTensor(p.get(), on_gpus) for p in places if isinstance(p, TensorPlace)}
        self.loads = {place: load_counts.get(place.owner) for place in self.tensors if place.name}
        objects = {number: each for own in self.sent for number, each in own.objects.items()}
        self.resets.watch(objects.values())
        self.generators.add(objects)

    def pass_over_forwards(self) -> None:
        """Under torchrun the forwards write to imported modules in this process, and that is no change."""
        self.variables.update((place, place.get()) for place in self.imported)
        if any(map(self._change, self.lent_contents)):
            self.contents.update((place, place.get()) for place in self.lent_contents)
            self._list_contents()

    def have_changed(self) -> bool:
        """This is asked before every call, so it compares all containers at once."""
        return (
            list(map(len, self.containers)) != self.lengths
            or not all(map(is_, chain(*self.views), self.items))
            or any(place.get() is not value for place, value in self.variables.items())
            or any(type(place.owner) is not kind for place, kind in self.kinds.items())
            or any(map(self._redefined, self.definitions))
            or any(map(self.has_imported, range(len(self.parts))))
            or any(each.fingerprint() != each.first for each in self.tensors.values())
        )

    def has_imported(self, rank: int) -> bool:
        """Is there now a module to follow, which until now only that rank had imported?"""
        return not sys.modules.keys().isdisjoint(self.sent[rank].awaited)

    def summary(self, number_of: Callable[[Tensor], int]) -> list[list[int]]:
        """By rank, for each parameter: that number, and is it frozen?"""
        ranks = [nn.ModuleList(own).parameters() for own in self._modules()]
        return [[each for p in own for each in (number_of(p), not p.requires_grad)] for own in ranks]

    def plain_tensors(self) -> list[Tensor]:
        """Those that are no module's parameter or buffer."""
        places = [place for own in self.found for place in own.places if isinstance(place, TensorPlace)]
        return list({p.key: p.owner for p in places if type(p.owner) is Tensor}.values())

    def constants(self) -> set[tuple[tuple[int, ...], int]]:
        """The shape and the checksum of each tensor or array that the layers' state_dict leaves out."""
        saved = nn.ModuleList(chain(*self._modules())).state_dict(keep_vars=True)
        weights = set(map(id, saved.values()))
        tensors = [p.get() for own in self.found for p in own.places if isinstance(p, TensorPlace)]
        watched = [WatchedTensor(each, sampled=False) for each in tensors if id(each) not in weights]
        arrays = [(each.numbers(), each.first.checksum) for each in watched]
        return {(a.shape, checksum) for a, checksum in arrays if a.size > 1 and not a.dtype.hasobject}

    def have_other_parameters(self) -> bool:
        now = self._parameters()
        return len(now) != len(self.parameters) or any(a != b[: len(a)] for a, b in zip(self.parameters, now))

    def changes(self) -> list[list[Change]]:
        """By rank."""
        return [
            [*filter(None, map(self._change, own.watched)), *chain(*map(self._redefined, own.definitions))]
            for own in self.sent
        ]

    def edited(self) -> dict[Key, None]:
        """The modules' tensors that have changed otherwise than by load_state_dict.

        An edit such as `clamp_`, or a forward's, starts from the caller's values, which may be out of date.
        """
        return dict.fromkeys(place.key for place in self._unloaded() if self.has_new_values(place))

    def behind_edits(self) -> dict[Key, None]:
        """An edit to a layer's weight may rest on any other, as a merge does. One number is a setting."""
        own = set(nn.ModuleList(chain(*self._modules())).parameters())
        weights = [place for place in self._unloaded() if place.get() in own]
        is_edited = any(self.has_new_values(place) and place.get().numel() > 1 for place in weights)
        return dict.fromkeys(place.key for place in weights if is_edited)

    def hold_what_was_sent(self) -> bool:
        """Do the modules' tensors still have the numbers that the ranks were sent? A GPU's are not read."""
        watched = [self.tensors[place] for place in self.loads]
        is_read = any(each.numbers().size for each in watched)
        return is_read and all(each.fingerprint().checksum == each.first.checksum for each in watched)

    def has_new_values(self, place: TensorPlace) -> bool:
        watched = self.tensors[place]
        return place.get() is not watched.tensor or watched.is_written(watched.fingerprint())

    def _unloaded(self) -> list[TensorPlace]:
        return [place for place, loads in self.loads.items() if load_counts.get(place.owner) == loads]

    def _list_contents(self) -> None:
        self.containers = [place.container for place in self.contents]
        self.lengths = list(map(len, self.contents.values()))
        filled = [place for place, contents in self.contents.items() if contents]
        self.views = [view for place in filled for view in _views(place.container)]
        self.items = [item for place in filled for view in _views(self.contents[place]) for item in view]

    def _search(self, part: object) -> Found:
        found = find_places((part, self.also), self.left_out)
        if world_size():
            name_alike(users_classes(found.objects.values()))
            self.lent |= lend(found)
        return found

    def _search_again(self, rank: int, changes: list[Change]) -> None:
        """Only a change or an import can lead to new places."""
        if changes or self.has_imported(rank):
            self.found[rank] = self._search(self.parts[rank])

    def _change(self, place: Place) -> Change | None:
        if isinstance(place, Variable):
            return None if place.get() is self.variables[place] else (place, place.get())
        if isinstance(place, TensorPlace):
            watched = self.tensors[place]
            if (latest := watched.fingerprint()) == watched.first:
                return None
            if not watched.is_written(latest):
                return place, (None, latest.requires_grad)
            values = watched.tensor.detach() if isinstance(watched.tensor, Tensor) else watched.tensor.copy()
            return place, (values, latest.requires_grad)
        now, old = place.get(), self.contents[place]
        if place.of_attributes and type(place.owner) is not self.kinds[place]:
            now["__class__"] = type(place.owner)
        if isinstance(now, dict):
            differ = changed_names(old, now)
            return (place, {name: now.get(name, GONE) for name in differ}) if differ else None
        return None if len(now) == len(old) and all(map(is_, now, old)) else (place, now)

    def _redefined(self, definitions: Definitions) -> list[Change]:
        now, old, owner = definitions.get(), self.definitions[definitions], definitions.owner
        names = [] if now == old else [name for name in old | now if now.get(name) is not old.get(name)]
        return [(Variable.attribute(owner, name), now.get(name, GONE)) for name in names]

    def _modules(self) -> list[list[nn.Module]]:
        """By rank, the layers that were not given as functions."""
        return [[each for each in own.values() if isinstance(each, nn.Module)] for own, _ in self.parts]

    def _parameters(self) -> list[tuple]:
        parameters = [each for own in self._modules() for layer in own for each in layer.parameters()]
        return [(id(p),) if nn.parameter.is_lazy(p) else (id(p), p.dtype, p.shape) for p in parameters]


def _views(container: Any) -> tuple[Iterable, ...]:
    """All that it holds, now and later."""
    return (dict.keys(container), dict.values(container)) if isinstance(container, dict) else (container,)


def _release(hooks: list[Any], resets: Resets) -> None:
    resets.close()
    for hook in hooks:
        hook.remove()
