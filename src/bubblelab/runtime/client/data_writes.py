"""Count the writes through a parameter's `.data`, which PyTorch leaves out of the parameter's version.

The numbers cannot tell of them all. Masking the caller's weights a second time changes nothing there, and in
one process it would have masked the trained ones.

>>> weight = nn.Parameter(torch.zeros(3))
>>> counter = counter_of(weight)
>>> _ = weight.data.clamp_(-1, 1)
>>> weight._version, counter._version
(0, 1)
"""

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

PLAIN_DATA: Any = Tensor.data
_counters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by the parameter's id


def counter_of(parameter: nn.Parameter) -> Tensor:
    """An empty tensor whose version counts them, for as long as you keep both it and the parameter."""
    nn.Parameter.data = COUNTED_DATA  # type: ignore[assignment]
    with torch.inference_mode(False):
        return _counters.setdefault(id(parameter), torch.empty(0))


def _get(parameter: nn.Parameter) -> Tensor:
    data = PLAIN_DATA.__get__(parameter)
    if (counter := _counters.get(id(parameter))) is not None and type(data) is Tensor:
        with suppress(RuntimeError):  # it is sparse, or has no memory
            counted = counter.detach()  # which shares the counter's version,
            counted.data = data  # and now has the parameter's memory
            return counted
    return data


def _set(parameter: nn.Parameter, data: Tensor) -> None:
    if (counter := _counters.get(id(parameter))) is not None:
        with suppress(RuntimeError, ValueError, AttributeError):  # it is sparse, lazy or no tensor
            if data.data_ptr() != parameter.data_ptr():  # `model.to` assigns the same, if nothing is to move
                torch.autograd.graph.increment_version(counter)
    PLAIN_DATA.__set__(parameter, data)


COUNTED_DATA = property(_get, _set)
