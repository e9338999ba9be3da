"""Stop an `autograd.grad` that would have to reach across a cut, where each stage's graph ends."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..split_backward import children_first
from .mismatch import MismatchError

RECEIVED = "_ReceivedBackward"  # the node at which step/graph_input.py starts a graph


class WholeDerivatives(TorchFunctionMode):
    """Stops an `autograd.grad` with respect to a received tensor, from which another may have come."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            outputs, inputs = ([x.grad_fn for x in side if getattr(x, "grad_fn", None)] for side in args[:2])
            received = {node for node in children_first(outputs) if node.name() == RECEIVED}
            if any(node.name() == RECEIVED and received - {node} for node in inputs):
                raise MismatchError(
                    "The loss or a layer calls autograd.grad for a tensor that comes from an earlier stage, "
                    "and that derivative would leave out the earlier stages' layers. Remedy: give cuts= that "
                    "keep all layers between the tensor and the call in one virtual stage. For the "
                    "model's input, that needs stages=1."
                )
        return func(*args, **(kwargs or {}))
