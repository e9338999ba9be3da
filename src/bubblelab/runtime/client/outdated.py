"""Notice that the caller saves its own model, or a copy of it, when the training is in the workers.

People write `torch.save(model.state_dict(), file)` or `best = deepcopy(model)` from habit. They are told, the
last snapshot is kept for them, and loading such a backup over the training stops.
"""

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, finalize, ref

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..shipping.places import version_of
from .data_writes import counter_of
from .snapshots import Snapshots
from .users_line import users_line

OWN_READERS = ("bubblelab.runtime.", "bubblelab.models.")
READS_ONLY_NAMES = "set_peft_model_state_dict"
STALE = (
    "Your own model, or a copy of it, was read without the training, which is in the workers. Remedy: take "
    "pipeline.state_dict() in its place, or load that into the model before you read or copy it."
)

load_counts: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
_all: WeakSet["Outdated"] = WeakSet()  # one for each pipeline
_kept_alive: WeakKeyDictionary[nn.Module, "Outdated"] = WeakKeyDictionary()  # by an outdated model or copy
_lock = threading.RLock()


class Outdated:
    """It may outlast its pipeline, and so it keeps no model alive."""

    def __init__(self, trained: nn.Module) -> None:
        self.modules = WeakSet(trained.modules())
        self.stale: WeakSet[nn.Module] = WeakSet()  # that have not been loaded since the last update
        self.copies: WeakKeyDictionary[nn.Module, ref] = WeakKeyDictionary()  # made meanwhile, and of which
        self.writes: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()  # with more, it went its own way
        self.read_stale: WeakSet[nn.Module] = WeakSet()  # that were read meanwhile, or whose copy was
        self.edits: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()  # see data_writes.py
        self.read_at = ""  # the user's line that last did so
        self.unhook: Callable[[], object] | None = None  # while it outlasts the workers
        self.snapshots: Snapshots | None = None  # meanwhile they have the only copy of the training
        with _lock:
            _all.add(self)

    def note_update(self) -> bool:
        """Was any module up to date until now?"""
        if was_fresh := len(self.stale) < len(self.modules):
            self.stale |= self.modules
            for module in self.modules:
                self.edits[module] = list(map(counter_of, module.parameters(recurse=False)))
        return was_fresh

    def would_mislead(self, module: nn.Module) -> bool:
        """A frozen weight is as good as the workers', unless an untrained adapter may be merged into it."""
        is_trained = any(each.requires_grad for each in self.original_of(module).parameters(recurse=False))
        return is_trained or any(map(version_of, self.edits.get(module, [])))

    def is_loaded(self) -> bool:
        """Has all that is trained been loaded with something since the last update?"""
        with _lock:
            return not any(map(self.would_mislead, self.stale))

    def is_ahead_of(self, module: nn.Module) -> bool:
        is_outdated = module in self.stale or module in self.copies
        return is_outdated and (module not in self.writes or self.writes[module] == _writes(module))

    def original_of(self, module: nn.Module) -> nn.Module:
        original = self.copies[module]() if module in self.copies else None
        return module if original is None else original

    def outlast_the_workers(self, snapshots: Snapshots) -> None:
        """People save their model after the `with` block, and after the function that it is in."""
        hooks = ExitStack()
        for module in self.stale:
            _kept_alive[module], self.writes[module] = self, _writes(module)
            for hook in add_hooks(module):
                hooks.enter_context(hook)
        self.unhook, self.snapshots = finalize(self, hooks.close), snapshots
        self.rescue()

    def rescue(self) -> None:
        """Whoever has read the model may think that they have saved the training."""
        if self.read_at and self.snapshots:
            self.snapshots.leave(f"{self.read_at} read your own model without the training.")

    def release(self) -> None:
        self.stale.clear()
        self.snapshots = None
        if self.unhook:
            self.unhook()


class _Hook:
    """deepcopy and torch.save copy a module's hooks, and so these see it."""

    def __init__(self, module: nn.Module, note: Callable[[nn.Module], None]) -> None:
        self.module: Callable[[], Any] = ref(module)
        self.note = note

    def __call__(self, module: nn.Module, *details: object) -> None:
        self.note(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hook":
        """No read yet: the trained weights may be loaded into the copy."""
        copy = memo.get(id(self.module()), self.module())
        for outdated, original in _ahead_of(self.module()):
            _kept_alive[copy] = outdated
            outdated.copies[copy] = ref(original)
            outdated.writes[copy] = 0
            parameters = self.module().parameters(recurse=False)
            outdated.edits[copy] = [counter_of(memo.get(id(each), each)) for each in parameters]
        return _Hook(copy, self.note)

    def __reduce__(self) -> tuple:
        """The file gets a hook that does nothing, and needs no bubblelab to be loaded."""
        _note_read(self.module())
        return getattr, (nullcontext(), "__exit__")


def add_hooks(module: nn.Module) -> list[RemovableHandle]:
    with _lock:
        for each in _all:
            if each.unhook and module in each.stale:  # the next run of a sweep has begun
                each.release()
    return [
        module.register_load_state_dict_post_hook(_Hook(module, _note_load)),
        module.register_state_dict_pre_hook(_Hook(module, _note_read)),
    ]


def _note_load(module: nn.Module) -> None:
    load_counts[module] = load_counts.get(module, 0) + 1
    with _lock:
        for each in _all:
            each.stale.discard(module)
            each.copies.pop(module, None)
        _kept_alive.pop(module, None)


def _ahead_of(module: Any) -> list[tuple[Outdated, nn.Module]]:
    """The pipelines whose training it lacks, each with the module that it is or was copied from."""
    with _lock:
        return [(each, each.original_of(module)) for each in _all if each.is_ahead_of(module)]


def _writes(module: nn.Module) -> int:
    return sum(map(version_of, module.parameters(recurse=False)))


def _note_read(module: Any) -> None:
    ahead = [(each, original) for each, original in _ahead_of(module) if each.would_mislead(module)]
    if not ahead:
        return
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    homes = [str(frame.f_globals.get("__name__")) for frame in frames]
    if any(home.startswith(OWN_READERS) for home in homes if home != __name__):
        return
    if any(frame.f_code.co_name == READS_ONLY_NAMES for frame in frames):
        return
    line, level = users_line()
    for outdated, original in ahead:
        outdated.read_stale.add(original)
        outdated.read_at = line
        outdated.rescue()
    warnings.warn(STALE, stacklevel=level)
