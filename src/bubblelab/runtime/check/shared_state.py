"""Find state that a forward writes and two virtual stages share, since no message carries it across the cut.

It goes wrong in two ways. Two ranks each have a copy, so neither sees what the other writes. Two chunks of
one rank have the same copy, but other micro-batches' forwards run between theirs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

from torch import Tensor

from ..processes.failures import Failure
from ..shipping.places import Key
from .mismatch import ONLY_A_LOG, MismatchError
from .runs import Model, Runner
from .writes import Writes, checksums, name_of, shared_by_chunks

PASS_IT_ON = (
    "Remedy: pass such a value, an auxiliary loss for one, on with each layer's output, or give each layer "
    f"its own. {ONLY_A_LOG}."
)


class SharedState:
    """Make it before a step on a scratch copy of the model. All processes then call `require_unwritten`."""

    def __init__(self, runner: Runner, model: Model) -> None:
        self.runner = runner
        self.of_ranks = model.shared
        self.of_chunks = shared_by_chunks(model, runner.part.last_stage)
        self.before = checksums(self.of_ranks)
        self.attributes: dict[Key, str] = {}  # one that was written, of each object
        # The checksum of what each chunk's latest forward left in a place, or None if it wrote nothing.
        self.left: dict[Key, dict[int, int | None]] = defaultdict(dict)

    @contextmanager
    def around_forward(self, stage: int, microbatch: int) -> Iterator[None]:
        own = self.of_chunks.get(stage, [])
        writes = Writes([*self.of_ranks, *own])
        try:
            yield
        finally:
            written = dict(writes.latest())
            self.attributes |= written
            for place in own:
                # A class that arrives in a message has its attributes set anew.
                is_setting = isinstance(place.owner, type) and not isinstance(place.get(), Tensor)
                is_written = place.key in written and not is_setting
                self.left[place.key][stage] = checksums([place])[0] if is_written else None

    def require_unwritten(self, failure: Failure | None, step_again: Callable[[], object]) -> None:
        """All may fill a cache alike. Unlike a counter, it is full when the micro-batch comes again."""
        also = f" The forward also failed ({failure.kind}: {failure.message:.200})." if failure else ""
        after = checksums(self.of_ranks)
        _refuse_on_ranks(self._unlike_on_ranks(after), also)
        if not any(self.runner.gather(after != self.before or bool(self._unlike_in_chunks()))):
            return
        step_again()
        again = zip(self.of_ranks, after, checksums(self.of_ranks))
        moving = [name_of(place, self.attributes) for place, old, new in again if new != old]
        _refuse_on_ranks(list(chain(*self.runner.gather(moving))), also)
        for name in chain(*self.runner.gather(self._unlike_in_chunks())):
            raise MismatchError(
                f"A forward writes to {name}, which two chunks of one rank share, or one shares with the "
                f"loss. Other micro-batches' forwards would overwrite it before it is read. {PASS_IT_ON}"
            )

    def _unlike_on_ranks(self, after: list[int]) -> list[str]:
        """Under torchrun each process has keys of its own, so copies are matched by name and contents."""
        copies = [(name_of(place), new) for place, new in zip(self.of_ranks, after)]
        written = [
            (name_of(place, self.attributes), copy, self.runner.holders[place.key])
            for place, copy, old, new in zip(self.of_ranks, copies, self.before, after)
            if new != old
        ]
        held, ranks_written = zip(*self.runner.gather((set(copies), written)))
        return [
            name for name, copy, ranks in chain(*ranks_written) if any(copy not in held[r] for r in ranks)
        ]

    def _unlike_in_chunks(self) -> list[str]:
        unlike = [p for p in chain(*self.of_chunks.values()) if len(set(self.left[p.key].values())) > 1]
        return [name_of(place, self.attributes) for place in unlike]


def _refuse_on_ranks(names: list[str], also: str) -> None:
    if names:
        raise MismatchError(
            f"A forward writes to {names[0]}, which layers on different ranks share, or which they share "
            "with the loss. Each rank has a copy of its own, so none sees what the others write. "
            f"{PASS_IT_ON}{also}"
        )
