"""Notice a reset, such as `layer.hidden = None` or `layer.cache.clear()`.

Only the workers run the forwards. So the caller's attribute is still None and its cache is still empty, and
to compare them before and after would show nothing.

>>> layer, resets = nn.Identity(), Resets()
>>> layer.hidden, layer.cache = None, {}
>>> resets.watch([layer, layer.cache])
>>> layer.hidden = None
>>> layer.cache.clear()
>>> resets.pending() == {(id(layer), "hidden"), (id(layer.cache), "")}
True
>>> resets.close()
"""

import gc
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..shipping.decorated import CACHED
from ..shipping.places import Key

PLAIN_SETATTR = nn.Module.__setattr__
OWN_TABLES = vars(nn.Module()).keys()  # of hooks, parameters and so on
CLEARED = dict.__sizeof__({})  # in bytes. An empty dict that has held an item is larger, until it is cleared.
_watching: list["Resets"] = []  # one for each open pipeline


class Resets:
    def __init__(self) -> None:
        self.modules: set[int] = set()  # their ids
        self.caches: dict[int, dict] = {}  # the entries of each dict or functools cache, by its id
        self.seen: set[Key] = set()  # an owner's id, and the attribute's name unless it was cleared

    def watch(self, objects: Collection[Any]) -> None:
        modules = [each for each in objects if isinstance(each, nn.Module)]
        tables = {id(vars(module).get(name)) for module in modules for name in OWN_TABLES}
        caches = {id(x): _entries(x) for x in objects if isinstance(x, dict | CACHED) and id(x) not in tables}
        _note_cleared(caches)
        self.modules, self.caches = set(map(id, modules)), caches
        if self not in _watching:
            _watching.append(self)
        nn.Module.__setattr__ = _noting_setattr  # type: ignore[method-assign, assignment]

    def pending(self) -> set[Key]:
        _note_cleared(self.caches)
        return self.seen

    def close(self) -> None:
        if self in _watching:
            _watching.remove(self)
        if not _watching:
            nn.Module.__setattr__ = PLAIN_SETATTR  # type: ignore[method-assign]


def _noting_setattr(module: nn.Module, name: str, value: Any) -> None:
    PLAIN_SETATTR(module, name, value)
    if name != "training" and not torch.compiler.is_compiling():  # many loops call train() at every step
        for resets in _watching:
            if id(module) in resets.modules:
                resets.seen.add((id(module), name))


def _note_cleared(caches: dict[int, dict]) -> None:
    """For every pipeline, since making room in a dict again removes the sign."""
    for number, entries in caches.items():
        if dict.__sizeof__(entries) == CLEARED:
            dict.__setitem__(entries, None, None)
            dict.__delitem__(entries, None)
            for resets in _watching:
                if number in resets.caches:
                    resets.seen.add((number, ""))


def _entries(cache: Any) -> dict:
    """A functools cache shows its dict only to the garbage collector."""
    if isinstance(cache, dict):
        return cache
    return [each for each in gc.get_referents(cache) if type(each) is dict and each is not vars(cache)][-1]
