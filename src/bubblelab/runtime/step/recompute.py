"""Keep only a forward's input, and run that forward again, exactly as before, when its backward is due."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor, nn

from ..comm.messages import Message
from ..host.random_state import RandomState, kept_random_state
from .chunk import Chunk, Graph


class Moment:
    """The random state, and each module's buffers and attributes, as they were before a forward."""

    def __init__(self, layers: nn.Module) -> None:
        self.layers = layers
        self.random_state = RandomState.capture()
        self.attributes = _attributes(layers)

    @contextmanager
    def again(self) -> Iterator[None]:
        """Inside it, dropout draws the same mask. BatchNorm updates only copies of its statistics."""
        latest = {module: vars(module) for module in self.layers.modules()}
        if latest.keys() != self.attributes.keys():  # some were lazy then
            self.attributes = _attributes(self.layers) | self.attributes
        for module, attributes in latest.items():
            module.__dict__ = self.attributes.get(module, attributes)
        try:
            with kept_random_state():
                self.random_state.restore()
                yield
        finally:
            for module, attributes in latest.items():
                module.__dict__ = attributes


@dataclass
class RecomputingChunk(Chunk):
    saved: dict[int, tuple[Message | None, Moment]] = field(default_factory=dict)

    def forward(self, microbatch: int, received: Message | None) -> Message | None:
        self.saved[microbatch] = received, Moment(self.layers)
        if received is not None:  # the layers may change their input in place, and it is needed again
            received = received._replace(tensors=[tensor.clone() for tensor in received.tensors])
        output, _ = self.run_layers(microbatch, received)
        return output

    def pop_graph(self, microbatch: int) -> Graph:
        received, moment = self.saved.pop(microbatch)
        with moment.again():
            _, graph = self.run_layers(microbatch, received)
        return graph


def _attributes(layers: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """A tensor with a graph is kept without it, which would hold an earlier forward's activations."""
    clone = cache(lambda buffer: None if buffer is None else buffer.clone())  # once, if modules share one
    found: dict[nn.Module, dict[str, Any]] = {}
    for module in layers.modules():
        if not any(map(nn.parameter.is_lazy, [*module.parameters(False), *module.buffers(False)])):
            found[module] = {
                name: value.detach() if isinstance(value, Tensor) and value.grad_fn else value
                for name, value in vars(module).items()
            }
            buffers = found[module]["_buffers"]
            found[module]["_buffers"] = {name: clone(buffer) for name, buffer in buffers.items()}
    return found
