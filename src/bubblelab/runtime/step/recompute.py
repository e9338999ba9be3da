"""Keep only a forward's input, and run that forward again, exactly as before, when its backward is due."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor, nn

from ..comm.messages import Message
from ..host.random_state import RandomState, kept_random_state
from .chunk import Chunk, Graph

Rerun = Callable[[Any], Any]


@dataclass
class RecomputingChunk(Chunk):
    saved: dict[int, tuple[Message | None, Rerun]] = field(default_factory=dict)

    def forward(self, microbatch: int, received: Message | None) -> Message | None:
        self.saved[microbatch] = received, snapshot(self.layers)
        if received is not None:  # the layers may change their input in place, and it is needed again
            received = received._replace(tensors=[tensor.clone() for tensor in received.tensors])
        output, _ = self.run_layers(self.layers, microbatch, received)
        return output

    def pop_graph(self, microbatch: int) -> Graph:
        received, rerun = self.saved.pop(microbatch)
        _, graph = self.run_layers(rerun, microbatch, received)
        return graph


def snapshot(layers: nn.Module) -> Rerun:
    """A function that runs `layers` with the random state and buffers of this moment, and changes neither.

    So dropout draws the same mask again, and BatchNorm's running statistics are updated only once.
    A module's attributes go back with its buffers, since one may say how much a cache holds.
    """
    state = RandomState.capture()
    clone = cache(Tensor.clone)  # once for a buffer that several modules hold
    earlier = {
        module: (dict(vars(module)), {name: clone(each) for name, each in buffers.items()})
        for module, buffers in _buffers_by_module(layers).items()
    }

    def rerun(value: Any) -> Any:
        with kept_random_state(), ExitStack() as afterwards:
            state.restore()
            for module, buffers in _buffers_by_module(layers).items():
                afterwards.callback(_put, module, vars(module), buffers)
                attributes, old = earlier.get(module, (vars(module), {}))  # a lazy module has no earlier ones
                new = {name: each.clone() for name, each in buffers.items() if name not in old}
                _put(module, attributes, old | new)
            return layers(value)

    return rerun


def _buffers_by_module(layers: nn.Module) -> dict[nn.Module, dict[str, Tensor]]:
    found = {}
    for module in layers.modules():
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        if buffers and not any(map(nn.parameter.is_lazy, buffers.values())):
            found[module] = buffers
    return found


def _put(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Tensor]) -> None:
    module.__dict__ = attributes
    for name, buffer in buffers.items():
        setattr(module, name, buffer)
