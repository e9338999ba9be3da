"""One virtual stage during one step: its forwards, and what it keeps for their backwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..batches.microbatches import Microbatch
from ..comm.messages import Message, pack, unpack_grads
from ..host.devices import autocast_to
from ..recording.recorder import StepRecorder
from ..split_backward import input_half
from .graph_input import GraphInput
from .loss import Loss, Outputs


class Graph(NamedTuple):
    """The two ends of one micro-batch's autograd graph. While they are kept, so are its activations."""

    input: GraphInput
    outputs: list[Tensor]


@dataclass
class Chunk:
    layers: nn.Module
    microbatches: Sequence[Microbatch]
    loss: Loss | Outputs | None  # on the last virtual stage
    recorder: StepRecorder
    keeps_graphs: bool = True  # False if no backward will follow
    autocast: torch.dtype | None = None
    graphs: dict[int, Graph] = field(default_factory=dict)
    weight_halves: dict[int, Callable[[], None]] = field(default_factory=dict)

    def forward(self, microbatch: int, received: Message | None) -> Message | None:
        output, graph = self.run_layers(microbatch, received)
        if self.keeps_graphs:
            self.graphs[microbatch] = graph
        return output

    def backward(self, microbatch: int, output_grad: Message | None) -> Message:
        graph = self.pop_graph(microbatch)
        outputs, grads = pair_with_grads(graph.outputs, output_grad)
        if outputs:
            torch.autograd.backward(outputs, grads)
        return graph.input.pop_grad()

    def backward_input(self, microbatch: int, output_grad: Message | None) -> Message:
        graph = self.pop_graph(microbatch)
        outputs, grads = pair_with_grads(graph.outputs, output_grad)
        self.weight_halves[microbatch] = input_half(outputs, grads, graph.input.leaf)
        return graph.input.pop_grad()

    def backward_weight(self, microbatch: int) -> None:
        weight_half = self.weight_halves.pop(microbatch)
        weight_half()

    def pop_graph(self, microbatch: int) -> Graph:
        """With recomputation, recompute.py replaces this and `forward`."""
        return self.graphs.pop(microbatch)

    def run_layers(self, microbatch: int, received: Message | None) -> tuple[Message | None, Graph]:
        """The message for the next stage, if there is one, and the graph that led to it."""
        data = self.microbatches[microbatch]
        graph_input = GraphInput()
        x = data.load_inputs() if received is None else graph_input.attach(received)
        with autocast_to(self.autocast):
            x = self.layers(x)
            if self.loss:
                return None, Graph(graph_input, self.loss.forward(microbatch, data, x))
        message, outputs = pack(x)
        for output in outputs:
            self.recorder.hold(output)
        return message, Graph(graph_input, outputs)


def pair_with_grads(outputs: list[Tensor], output_grad: Message | None) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs that have a gradient, and those gradients. The next stage may leave some unused."""
    if output_grad is None:  # the output is the loss, whose gradient with respect to itself is 1
        return outputs, [torch.ones_like(loss) for loss in outputs]
    used = [(output, grad) for output, grad in zip(outputs, unpack_grads(output_grad)) if grad is not None]
    return [output for output, _ in used], [grad for _, grad in used]
