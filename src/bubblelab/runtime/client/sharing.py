"""Several pipelines may be given one model, as in a sweep. A load into it may then be meant for any one.

>>> model = nn.Linear(2, 2)
>>> first, second = Sharing([model]), Sharing([model])
>>> first.is_used_by_another(model), second.is_used_by_another(model)
(True, False)
"""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from torch import nn

from ..training.placement import modules_of

_all: WeakSet["Sharing"] = WeakSet()  # one for each pipeline
_lock = threading.Lock()


class Sharing:
    def __init__(self, layers: Sequence[Any]) -> None:
        self.modules = set(modules_of(layers).modules())
        self.used_by_others: set[nn.Module] = set()  # since this pipeline's last update
        self.note_use()

    def note_use(self) -> None:
        with _lock:
            _all.add(self)
            for other in _all:
                if other is not self:
                    other.used_by_others |= self.modules & other.modules

    def note_update(self) -> None:
        self.used_by_others = set()

    def is_used_by_another(self, module: nn.Module) -> bool:
        return module in self.used_by_others
