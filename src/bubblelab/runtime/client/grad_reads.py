"""Notice a loop that looks for gradients in the caller's model, between a `backward` and its `update`.

They are in the workers. So `clip_grad_norm_` or `zero_grad` finds None, and does nothing without a word.

>>> layer, reads = nn.Linear(2, 2), GradReads()
>>> reads.watch(layer.parameters())
>>> _ = nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
>>> reads.stop(), reads.stop()
(True, False)
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

PLAIN_GRAD: Any = Tensor.grad
_watching: WeakSet["GradReads"] = WeakSet()  # one for each pipeline that has gradients


class GradReads:
    def __init__(self) -> None:
        self.parameters: set[int] = set()  # their ids
        self.found_none = False

    def watch(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = {id(each) for each in parameters if each.requires_grad}
        _watching.add(self)
        nn.Parameter.grad = property(_get, PLAIN_GRAD.__set__, PLAIN_GRAD.__delete__)  # type: ignore[assignment]

    def stop(self) -> bool:
        """Was a gradient looked for in vain?"""
        _watching.discard(self)
        if not _watching and "grad" in vars(nn.Parameter):
            del nn.Parameter.grad
        found_none, self.found_none = self.found_none, False
        return found_none


def _get(parameter: nn.Parameter) -> Tensor | None:
    grad = PLAIN_GRAD.__get__(parameter)
    for reads in _watching:
        reads.found_none |= grad is None and id(parameter) in reads.parameters
    return grad
