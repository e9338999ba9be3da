"""Find state that a forward writes and two virtual stages share, since no message carries it across the cut.

It goes wrong in two ways. Two ranks each have a copy, so neither sees what the other writes. Two chunks of
one rank have the same copy, but other micro-batches' forwards run between theirs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from logging import Logger
from typing import Any
from weakref import ReferenceType

from torch import Tensor, nn

from ..processes.failures import Failure
from ..shipping.containers import checksum, flatten
from ..shipping.places import CODE, GONE, Contents, Key, Place, items_in, version_of
from ..shipping.search import find_places
from .mismatch import MismatchError
from .runs import Model, Runner

PASS_IT_ON = (
    "Remedy: pass such a value, an auxiliary loss for one, on with each layer's output. If it is only a log, "
    "remove it: it would never reach you."
)


class SharedState:
    """Make it before a step on a scratch copy of the model. All processes then call `require_unwritten`."""

    def __init__(self, runner: Runner, model: Model) -> None:
        self.runner = runner
        self.of_ranks = model.shared
        self.of_chunks = _shared_by_chunks(model, runner.part.last_stage)
        self.before = _checksums(self.of_ranks)
        self.first_values = {p.key: p.get() for p in chain(self.of_ranks, *self.of_chunks.values())}
        # The checksum of what each chunk's latest forward left in a place, or None if it wrote nothing.
        self.left: dict[Key, dict[int, int | None]] = defaultdict(dict)

    @contextmanager
    def around_forward(self, stage: int, microbatch: int) -> Iterator[None]:
        places = self.of_chunks.get(stage, [])
        items = [_items(place) for place in places]  # kept, so that no new object takes one's id
        before = list(map(_marks, items))
        try:
            yield
        finally:
            for place, old in zip(places, before):
                is_written = old != _marks(_items(place))
                self.left[place.key][stage] = _checksums([place])[0] if is_written else None

    def require_unwritten(self, failure: Failure | None, step_again: Callable[[], object]) -> None:
        """Stages may all write the same, as to a counter. And they may fill a cache, which they do once."""
        after = _checksums(self.of_ranks)
        self._require_alike_on_ranks(after, failure)
        places = list(chain(*self.of_chunks.values()))
        if counters := {new for old, new in zip(self.before, after) if new != old}:
            places = [place for place in places if _checksums([place])[0] not in counters]
        if not any(self.runner.gather(self._unlike(places))):
            return
        step_again()
        for name in chain(*self.runner.gather(self._unlike(places))):
            raise MismatchError(
                f"A forward writes to {name}, which two chunks of one rank share, or one shares with the "
                f"loss. Other micro-batches' forwards would overwrite it before it is read. {PASS_IT_ON}"
            )

    def _require_alike_on_ranks(self, after: list[int], failure: Failure | None) -> None:
        """Under torchrun each process has keys of its own, so copies are matched by name and contents."""
        copies = [(_name_of(place), new) for place, new in zip(self.of_ranks, after)]
        written = [
            (copy, self._written_in(place), self.runner.holders[place.key])
            for place, copy, old, new in zip(self.of_ranks, copies, self.before, after)
            if new != old
        ]
        ranks_copies, ranks_written = zip(*self.runner.gather((set(copies), written)))
        also = f" The forward also failed ({failure.kind}: {failure.message:.200})." if failure else ""
        for copy, name, holders in chain(*ranks_written):
            if any(copy not in ranks_copies[rank] for rank in holders):
                raise MismatchError(
                    f"A forward writes to {name}, which layers on different ranks share, or which they share "
                    "with the loss. Each rank has a copy of its own, so none sees what the others write. "
                    f"{PASS_IT_ON}{also}"
                )

    def _unlike(self, places: list[Place]) -> list[str]:
        return [self._written_in(place) for place in places if len(set(self.left[place.key].values())) > 1]

    def _written_in(self, place: Place) -> str:
        if isinstance(place, Contents) and place.of_attributes:
            for name, value in place.get().items():
                if value is not self.first_values[place.key].get(name, GONE):
                    return f"the attribute `{name}` of {_name_of(place)}"
        return _name_of(place)


def _shared_by_chunks(model: Model, last_stage: int) -> dict[int, list[Place]]:
    if len(model.stages) == 1:
        return {}
    found = {
        stage: find_places((layers, model.loss_fn if stage == last_stage else None)).places
        for stage, layers in model.stages.items()
    }
    users = Counter(key for places in found.values() for key in {place.key for place in places})
    return {
        stage: [each for each in places if users[each.key] > 1 and not isinstance(each.owner, Logger)]
        for stage, places in found.items()
    }


def _name_of(place: Place) -> str:
    if isinstance(place, Contents):
        return f"a {type(place.owner).__name__}"
    return f"`{place.name}`" if place.name else "a tensor"


def _checksums(places: Sequence[Place]) -> list[int]:
    """Parameters are left out. So are the containers inside a container, which are places themselves."""
    containers = {id(place.owner) for place in places if isinstance(place, Contents)}
    return [_checksum(place.get(), containers if isinstance(place, Contents) else set()) for place in places]


def _checksum(value: object, left_out: set[int]) -> int:
    opaque = (Tensor, ReferenceType, *CODE)  # an RNN has weak references, which it leaves out when pickled
    structure, found = flatten(value, lambda each: id(each) in left_out or isinstance(each, opaque))
    tensors = [each for each in found if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
    return checksum([structure, *(each for each in tensors if not nn.parameter.is_lazy(each))])


def _items(place: Place) -> list[Any]:
    if isinstance(place.owner, type) and not isinstance(place.get(), Tensor):
        return []  # a class that arrives in a message has its attributes set anew
    return items_in(place, place.get())


def _marks(items: list[Any]) -> list[tuple[int, int]]:
    """These show a write even of the same numbers."""
    return [(id(each), version_of(each) if type(each) is Tensor else 0) for each in items]
