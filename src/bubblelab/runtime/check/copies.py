"""A copy of a model or a loss that a check may run, leaving the original as it was."""

import copy
from typing import TypeVar

from torch import Tensor, nn

from ..comm.containers import map_tensors

T = TypeVar("T")


def scratch_copy(value: T) -> T:
    """Its buffers, counters and gradients are its own. Its weights share the originals' memory."""
    return map_tensors(_stand_in, value)


def _stand_in(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor)
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    parameter = nn.Parameter(tensor.detach(), tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter
