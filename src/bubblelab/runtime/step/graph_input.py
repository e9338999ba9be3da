"""Start an autograd graph at a received message, and collect the gradients that come back to it.

The lessons write `x.requires_grad_()` and read `x.grad`. That makes x a leaf, and autograd refuses to change
a leaf in place, as `nn.ReLU(inplace=True)` does. So here each received tensor is a function's result instead.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..comm.messages import Message, pack_grads, unpack
from ..host.devices import device


class GraphInput:
    """The input of one micro-batch's graph on one virtual stage."""

    def __init__(self) -> None:
        self.leaf = _leaf(device())
        self.grads: dict[int, Tensor | None] = {}  # by the tensor's number in the message

    def attach(self, received: Message) -> Any:
        """The value that `received` carries, ready for the layers."""
        tensors = list(received.tensors)
        for number, requires_grad in enumerate(received.requires_grad):
            if requires_grad:
                self.grads[number] = None
                tensors[number] = _Received.apply(self.leaf, received, number, self.grads)
        return unpack(received._replace(tensors=tensors))

    def pop_grad(self) -> Message:
        """After the backward: a list with the gradient, or None, of each tensor that asked for one."""
        message = pack_grads(list(self.grads.values()))
        self.grads.clear()
        return message


@cache
def _leaf(device: torch.device) -> Tensor:
    """The one true leaf, from which all received tensors descend. It never gets a gradient."""
    with torch.inference_mode(False):
        return torch.zeros((), requires_grad=True, device=device)


class _Received(torch.autograd.Function):
    """The tensor comes inside its message, since autograd guards any tensor that it sees as an argument."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, received: Message, number: int, grads: dict) -> Tensor:
        ctx.number = number
        ctx.grads = grads
        ctx.set_materialize_grads(False)
        return received.tensors[number].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            earlier = ctx.grads[ctx.number]  # from a backward that a layer or the loss has run itself
            # A copy, because autograd may make this memory a parameter's .grad while the send is pending.
            ctx.grads[ctx.number] = grad.clone() if earlier is None else earlier + grad
        return None, None, None, None
