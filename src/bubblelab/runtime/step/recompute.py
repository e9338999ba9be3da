"""Keep only a forward's input, and run that forward again, exactly as before, when its backward is due."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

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
    buffers = {name: each.clone() for name, each in layers.named_buffers() if not nn.parameter.is_lazy(each)}
    attributes = {module: dict(vars(module)) for module in layers.modules() if _has_buffers(module)}

    def rerun(value: Any) -> Any:
        new = {name: each.clone() for name, each in layers.named_buffers() if name not in buffers}
        with kept_random_state(), _with_attributes(attributes):
            state.restore()
            old = buffers | new  # a lazy buffer has no earlier value
            return torch.func.functional_call(layers, old, (value,)) if old else layers(value)

    return rerun


def _has_buffers(module: nn.Module) -> bool:
    own = list(module.buffers(recurse=False))
    return bool(own) and not any(map(nn.parameter.is_lazy, own))


@contextmanager
def _with_attributes(attributes: dict[nn.Module, dict[str, Any]]) -> Iterator[None]:
    with ExitStack() as restoring:
        for module, old in attributes.items():
            restoring.callback(setattr, module, "__dict__", vars(module))
            module.__dict__ = old
        yield
