"""Notice when a load into the caller's model may not be meant to overwrite what a pipeline has trained.

Another pipeline may train that model too, as in a sweep. Or the values may be the model's own, read when the
workers had long moved on, as in `best = deepcopy(model.state_dict())`.

>>> model = nn.Linear(2, 2)
>>> first, second = Loads([model]), Loads([model])
>>> model in first.shared, model in second.shared
(True, False)
"""

import threading
import traceback
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..training.placement import modules_of

OWN_READERS = ("bubblelab.runtime.client", "bubblelab.runtime.profiling", "bubblelab.models")
STALE = (
    "Your own model's state_dict() has been read without the training, which is in the workers. "
    "Remedy: take pipeline.state_dict() in its place, or load that into the model first."
)
SHARED = (
    "Another pipeline trains this model too. Remedy: give each a copy.deepcopy of the model. To go on "
    "from this one's own weights, first call model.load_state_dict(pipeline.state_dict())."
)

load_counts: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
_all: WeakSet["Loads"] = WeakSet()  # one for each pipeline
_lock = threading.RLock()


class Loads:
    """`layers` are those that the pipeline trains: none if it has no optimizer."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.modules = set(modules_of(layers).modules())
        self.shared: set[nn.Module] = set()  # that another pipeline has used since this one's last update
        self.stale: set[nn.Module] = set()  # that have not been loaded since then
        self.read_stale: set[nn.Module] = set()  # whose state_dict was taken meanwhile
        self.note_use()

    def note_use(self) -> None:
        with _lock:
            _all.add(self)
            for other in _all:
                if other is not self:
                    other.shared |= self.modules & other.modules

    def note_update(self) -> None:
        self.shared, self.stale = set(), set(self.modules)


def add_hooks(module: nn.Module) -> list[RemovableHandle]:
    return [
        module.register_load_state_dict_post_hook(_note_load),
        module.register_state_dict_pre_hook(_note_read),
    ]


def _note_load(module: nn.Module, incompatible_keys: object) -> None:
    load_counts[module] = load_counts.get(module, 0) + 1
    with _lock:
        for loads in _all:
            loads.stale.discard(module)


def _note_read(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    with _lock:
        ahead = [loads for loads in _all if module in loads.stale]
    is_trained = any(each.requires_grad for each in module.parameters(recurse=False))
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    if ahead and is_trained and not any(name.startswith(OWN_READERS) for name in callers if name != __name__):
        for loads in ahead:
            loads.read_stale.add(module)
        warnings.warn(STALE, stacklevel=1)
