"""Notice that two pipelines train one model, as in a sweep. A load into it may then be meant for only one.

>>> model = nn.Linear(2, 2)
>>> first, second = Sharing(model), Sharing(model)
>>> model in first.shared, model in second.shared
(True, False)
"""

import threading
from weakref import WeakSet

from torch import nn

SHARED = (
    "Another pipeline trains this model too. Remedy: give each a copy.deepcopy of the model. To go on "
    "from this one's own weights, first call model.load_state_dict(pipeline.state_dict())."
)
_all: WeakSet["Sharing"] = WeakSet()  # one for each pipeline
_lock = threading.RLock()  # a signal's handler may call a pipeline while this is held


class Sharing:
    def __init__(self, trained: nn.Module) -> None:
        self.modules = set(trained.modules())
        self.shared: set[nn.Module] = set()  # that another pipeline has used since this one's last update
        self.note_use()

    def note_use(self) -> None:
        with _lock:
            _all.add(self)
            for other in set(_all) - {self}:
                other.shared |= self.modules & other.modules
