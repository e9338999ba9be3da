"""One virtual stage during one step: its forwards, and what it keeps for their backwards."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .batches import Pieces
from .comm.messages import Message, pack, unpack
from .devices import device
from .loss import Loss
from .recompute import Replay, snapshot
from .split_backward import input_half


class Entry(torch.autograd.Function):
    """Starts a graph at a received tensor and catches its gradient.

    A leaf that requires a gradient would do the same, but could not be changed in place without a copy.
    """

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, box: list[Tensor], caught: list[Tensor | None], slot: int
    ) -> Tensor:
        ctx.caught, ctx.slot = caught, slot
        ctx.set_materialize_grads(False)
        return box[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        # A copy, because autograd may make this memory a parameter's .grad while the send is pending.
        ctx.caught[ctx.slot] = None if grad is None else grad.clone()
        return None, None, None, None


class Graph(NamedTuple):
    outputs: list[Tensor]
    caught: list[Tensor | None]  # the inputs' gradients, once the backward has run


@dataclass
class Chunk:
    layers: nn.Module
    hold: Callable[[Tensor], None]  # counts a tensor as activation memory
    inputs: Pieces | None = None  # on the first virtual stage
    loss: Loss | None = None  # on the last
    recompute: bool = False
    autocast: torch.dtype | None = None
    anchor: Tensor = field(default_factory=lambda: torch.zeros((), requires_grad=True, device=device()))
    graphs: dict[int, Graph] = field(default_factory=dict)
    replays: dict[int, tuple[Message | None, Replay]] = field(default_factory=dict)
    weight_halves: dict[int, Callable[[], None]] = field(default_factory=dict)

    def forward(self, microbatch: int, message: Message | None) -> Message | None:
        if self.recompute and torch.is_grad_enabled():
            self.replays[microbatch] = message, snapshot(self.layers)
            if message:  # the layers may change their input in place, and it is needed again
                message = message._replace(tensors=[tensor.clone() for tensor in message.tensors])
        result, graph = self._run(self.layers, microbatch, message)
        if torch.is_grad_enabled() and not self.recompute:
            self.graphs[microbatch] = graph
        return result

    def backward(self, microbatch: int, message: Message | None) -> Message:
        outputs, grads, caught = self._prepare(microbatch, message)
        if outputs:
            torch.autograd.backward(outputs, grads)
        return _gradient_message(caught)

    def backward_input(self, microbatch: int, message: Message | None) -> Message:
        outputs, grads, caught = self._prepare(microbatch, message)
        self.weight_halves[microbatch] = input_half(outputs, grads, self.anchor)
        result = _gradient_message(caught)
        caught.clear()
        return result

    def backward_weight(self, microbatch: int) -> None:
        self.weight_halves.pop(microbatch)()

    def _run(
        self, layers: Callable, microbatch: int, message: Message | None
    ) -> tuple[Message | None, Graph]:
        caught: list[Tensor | None] = []
        value = self.inputs[microbatch] if self.inputs else self._enter(message, caught)
        with torch.autocast(device().type, self.autocast) if self.autocast else nullcontext():
            value = layers(value)
            if self.loss:
                return None, Graph(self.loss.of(microbatch, value), caught)
        result, outputs = pack(value)
        for output in outputs:
            self.hold(output)
        return result, Graph(outputs, caught)

    def _enter(self, message: Message | None, caught: list[Tensor | None]) -> Any:
        assert message is not None
        tensors = list(message.tensors)
        for number, differentiable in enumerate(message.differentiable):
            if differentiable:
                caught.append(None)
                tensors[number] = Entry.apply(self.anchor, [tensors[number]], caught, len(caught) - 1)
        return unpack(message._replace(tensors=tensors))

    def _prepare(self, microbatch: int, message: Message | None) -> tuple[list, list, list[Tensor | None]]:
        """The outputs that got a gradient, those gradients, and the list that will catch the inputs'."""
        if self.recompute:
            received, replay = self.replays.pop(microbatch)
            outputs, caught = self._run(replay, microbatch, received)[1]
        else:
            outputs, caught = self.graphs.pop(microbatch)
        grads = unpack(message) if message else [self.loss.gradient(microbatch) for _ in outputs if self.loss]
        grads = grads if isinstance(grads, list) else [grads]
        used = [number for number, grad in enumerate(grads) if grad is not None]
        return [outputs[number] for number in used], [grads[number] for number in used], caught


def _gradient_message(caught: list[Tensor | None]) -> Message:
    """A single gradient travels bare, which `pack` takes the short way; `_prepare` makes it a list again."""
    return pack(caught[0] if len(caught) == 1 else caught)[0]
