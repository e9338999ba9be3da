"""Keep only a forward's input, and run that forward again, exactly as before, when its backward is due."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..comm.messages import Message
from ..host.random_state import RandomState, kept_random_state
from .chunk import Chunk, Graph

CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict)
OF_EVERY_MODULE = set(vars(nn.Module()))  # its tables of parameters, hooks and so on


class Moment:
    """The random state, and each module's buffers, attributes and containers, before a forward."""

    def __init__(self, layers: nn.Module) -> None:
        self.random_state = RandomState.capture()
        if self.random_state.gpus:  # cuDNN's RNNs keep their own dropout state, which only this starts afresh
            self.random_state.restore()
        self.attributes = _attributes(layers)
        self.contents = [(container, container.copy()) for container in _containers(layers)]

    @contextmanager
    def again(self) -> Iterator[None]:
        """Inside it, dropout draws the same mask. BatchNorm updates only copies of its statistics."""
        latest_attributes = {module: vars(module) for module in self.attributes}
        latest_contents = [(container, container.copy()) for container, _ in self.contents]
        try:
            _put(self.attributes, self.contents)
            with kept_random_state():
                self.random_state.restore()
                yield
        finally:
            _put(latest_attributes, latest_contents)


@dataclass
class RecomputingChunk(Chunk):
    saved: dict[int, tuple[Message | None, Moment]] = field(default_factory=dict)

    def forward(self, microbatch: int, received: Message | None) -> Message | None:
        if any(map(is_lazy, [*self.layers.parameters(), *self.layers.buffers()])):
            return super().forward(microbatch, received)  # it makes their values, which happens only once
        self.saved[microbatch] = received, Moment(self.layers)
        if received is not None:  # the layers may change their input in place, and it is needed again
            received = received._replace(tensors=[tensor.clone() for tensor in received.tensors])
        output, _ = self.run_layers(microbatch, received)
        return output

    def pop_graph(self, microbatch: int) -> Graph:
        if microbatch not in self.saved:
            return super().pop_graph(microbatch)
        received, moment = self.saved.pop(microbatch)
        with moment.again():
            _, graph = self.run_layers(microbatch, received)
        return graph


def _attributes(layers: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """A tensor with a graph is kept without it, which would hold an earlier forward's activations."""
    clone = cache(lambda each: each if each is None or is_lazy(each) else each.clone())  # once, if shared
    found: dict[nn.Module, dict[str, Any]] = {}
    for module in layers.modules():
        found[module] = {
            name: value.detach() if isinstance(value, Tensor) and value.grad_fn else value
            for name, value in vars(module).items()
        }
        found[module]["_buffers"] = {name: clone(each) for name, each in vars(module)["_buffers"].items()}
    return found


def _containers(layers: nn.Module) -> list[Any]:
    """The lists and dicts that the modules hold, and the attributes of any helper, such as a meter."""
    held = [
        vars(module)[name] for module in layers.modules() for name in vars(module).keys() - OF_EVERY_MODULE
    ]
    found = [each if type(each) in CONTAINERS else getattr(each, "__dict__", None) for each in held]
    return list({id(each): each for each in found if type(each) in CONTAINERS}.values())


def _put(attributes: dict[nn.Module, dict[str, Any]], contents: list[tuple[Any, Any]]) -> None:
    """A container is filled in place, since the loss may hold it too."""
    for module, own in attributes.items():
        module.__dict__ = own
    for container, items in contents:
        if _ids(container) != _ids(items):
            container.clear()
            container.extend(items) if isinstance(container, list | deque) else container.update(items)


def _ids(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))
