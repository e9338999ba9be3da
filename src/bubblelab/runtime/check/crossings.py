"""Find what crosses a cut other than in its message: state that layers share, and a derivative."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from logging import Logger
from typing import Any, NamedTuple
from weakref import ReferenceType

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..shipping.containers import checksum, flatten
from ..shipping.places import CODE, Contents, Key, Place
from ..shipping.search import find_places
from ..split_backward import children_first
from .mismatch import MismatchError
from .runs import Model

RECEIVED = "_ReceivedBackward"  # the node at which step/graph_input.py starts a graph
PASS_IT_ON = (
    "Remedy: pass such a value, an auxiliary loss for one, on with each layer's output. If it is only a log, "
    "remove it: it would never reach you."
)


class Held(NamedTuple):
    """One rank's copy of a shared place, after the forward."""

    name: str
    checksum: int
    is_written: bool
    holders: set[int]


def require_alike(ranks: Sequence[list[Held]], also: str) -> None:
    """Stop at a shared place that was written, and whose copies then differ. All may fill a cache alike.

    Under torchrun each process has keys of its own, so copies are matched by their names and contents.
    """
    contents = [{(each.name, each.checksum) for each in rank} for rank in ranks]
    for name, after, is_written, holders in chain(*ranks):
        if is_written and any((name, after) not in contents[rank] for rank in holders):
            raise MismatchError(
                f"A forward writes to {name}, which layers on different ranks share, or which they share "
                "with the loss. Each rank has a copy of its own, so none sees what the others write. "
                f"{PASS_IT_ON}{also}"
            )


def require_unwritten(ranks: Sequence[list[str]]) -> None:
    """Each rank gives `ChunkWrites.unlike()`."""
    for name in chain(*ranks):
        raise MismatchError(
            f"A forward writes to {name}, which two chunks of one rank share, or one shares with the loss. "
            f"Other micro-batches' forwards would overwrite it before it is read. {PASS_IT_ON}"
        )


class ChunkWrites:
    """A rank's chunks share one copy of a place, but other micro-batches' forwards run between theirs."""

    def __init__(self, model: Model, last_stage: int) -> None:
        stages = model.stages if len(model.stages) > 1 else {}
        found = {
            stage: find_places((layers, model.loss_fn if stage == last_stage else None)).places
            for stage, layers in stages.items()
        }
        users = Counter(key for places in found.values() for key in {place.key for place in places})
        self.places = {
            stage: [each for each in places if users[each.key] > 1 and not isinstance(each.owner, Logger)]
            for stage, places in found.items()
        }
        # The checksum of what each stage's forward left in a place, or None if it wrote nothing.
        self.left: dict[Key, dict[int, int | None]] = defaultdict(dict)
        self.passed_over: set[Key] = set()

    @contextmanager
    def around_forward(self, stage: int, microbatch: int) -> Iterator[None]:
        places = self.places.get(stage, [])
        items = [_items(place) for place in places]  # kept, so that no new object takes one's id
        before = list(map(_marks, items))
        try:
            yield
        finally:
            for place, old in zip(places, before):
                self.left[place.key][stage] = None if old == _marks(_items(place)) else checksums([place])[0]

    def pass_over(self, changed: set[int]) -> None:
        """What a step has left changed, as it has on every rank, is a counter. These are its checksums."""
        places = chain(*self.places.values()) if changed else []
        self.passed_over = {place.key for place in places if checksums([place])[0] in changed}

    def unlike(self) -> list[str]:
        """The places that the chunks' latest forwards wrote, and not all alike."""
        places = [each for each in chain(*self.places.values()) if each.key not in self.passed_over]
        return [name_of(place) for place in places if len(set(self.left[place.key].values())) > 1]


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
                    "keep all layers between the tensor and the call in one virtual stage."
                )
        return func(*args, **(kwargs or {}))


def checksums(places: Sequence[Place]) -> list[int]:
    """Parameters are left out. So are the containers inside a container, which are places themselves."""
    containers = {id(place.owner) for place in places if isinstance(place, Contents)}
    return [_checksum(place.get(), containers if isinstance(place, Contents) else set()) for place in places]


def name_of(place: Place) -> str:
    if isinstance(place, Contents):
        return f"a {type(place.owner).__name__}"
    return f"`{place.name}`" if place.name else "a tensor"


def _checksum(value: object, left_out: set[int]) -> int:
    opaque = (Tensor, ReferenceType, *CODE)  # an RNN has weak references, which it leaves out when pickled
    structure, found = flatten(value, lambda each: id(each) in left_out or isinstance(each, opaque))
    tensors = [each for each in found if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
    return checksum([structure, *(each for each in tensors if not nn.parameter.is_lazy(each))])


def _items(place: Place) -> list[Any]:
    value = place.get()
    if isinstance(place.owner, type) and not isinstance(value, Tensor):
        return []  # a class that arrives in a message has its attributes set anew
    if not isinstance(place, Contents):
        return [value]
    return list(value.values()) if isinstance(value, dict) else value


def _marks(items: list[Any]) -> list[tuple[int, int]]:
    """These show a write even of the same numbers."""
    return [(id(each), each._version if type(each) is Tensor else 0) for each in items]
