"""Keep only a forward's input, and run that forward again, exactly as before, when its backward is due."""

from collections.abc import Callable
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
    """
    state = RandomState.capture()
    buffers = {name: each.clone() for name, each in layers.named_buffers() if not nn.parameter.is_lazy(each)}

    def rerun(value: Any) -> Any:
        old = dict(buffers)
        for name, buffer in layers.named_buffers():
            # A lazy buffer has no earlier value. A cache that has grown must stay so, as its layer knows.
            if name not in old or (buffer.shape != old[name].shape and name not in layers.state_dict()):
                old[name] = buffer.clone()
        with kept_random_state():
            state.restore()
            return torch.func.functional_call(layers, old, (value,)) if old else layers(value)

    return rerun
