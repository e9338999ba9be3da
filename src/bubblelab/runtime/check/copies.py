"""A copy of a model or a loss that a check may run, leaving the original as it was."""

import copy
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from ..comm.containers import flatten, unflatten

SMALL = 2**20  # bytes. Some layers change a parameter in their forward, so one this small is copied too.

T = TypeVar("T")


def copier(value: T) -> Callable[[], T]:
    """Makes copies with buffers, counters and gradients of their own. Large weights are shared."""
    structure, tensors = flatten(value)
    return lambda: unflatten(structure, [_stand_in(tensor) for tensor in tensors])


def scratch_copy(value: T) -> T:
    return copier(value)()


def _stand_in(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor)
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    values = tensor.detach().clone() if tensor.nbytes <= SMALL else tensor.detach()
    parameter = nn.Parameter(values, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter
