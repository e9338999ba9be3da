"""Stop state that moves on with every forward, such as a counter, where a forward does not run once in turn.

A recomputation would move it twice, a replica only for its own micro-batches, and a batch that is cut once
for each micro-batch. It may have no effect until later, so no trial need show it.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain

from torch import Tensor, nn

from ..host.random_state import RandomState
from ..shipping.places import Contents, Place, TensorPlace, entries_of
from ..shipping.search import find_places
from ..step.recompute import Moment
from .mismatch import ONLY_A_LOG, OTHER_MEANING, known_to_differ
from .runs import Model, Runner
from .writes import Writes, checksums, name_of

WITH_REPLICAS = "each replica's would see only its own micro-batches", "use replicas=1"
WITH_RECOMPUTE = (
    "its recomputation would change it again",
    "keep it in a layer's own buffer, number or list, which a recomputation puts back, or leave out "
    "recompute=True",
)


def require_no_moving_state(
    runner: Runner, model: Model, first_draws: RandomState, step_again: Callable[[], object]
) -> None:
    """After a step on this copy of the model, which began with `first_draws`. All processes call it."""
    options, has_replicas = runner.options, runner.options.replicas > 1
    if not (runner.training and _is_in_turn(runner) and (has_replicas or options.recompute)):
        return
    places, before = _state(model, has_replicas)
    writes = Writes(places)
    first_draws.restore()
    with nullcontext() if has_replicas else Moment(model.layers).again():
        step_again()
    places, after = _state(model, has_replicas)
    attributes = dict(writes.latest())
    new = Counter(after) - Counter(before)
    moved = [name_of(place, attributes) for place, state in zip(places, after) if state in new]
    for name in sorted(chain(*runner.part.channel.all_gather(moved)), key=lambda name: "`" not in name):
        cause, remedy = WITH_REPLICAS if has_replicas else WITH_RECOMPUTE
        raise known_to_differ(f"each forward changes {name}, and {cause}", f"{remedy}. {ONLY_A_LOG}")


class Growth:
    """Of a memory bank, which a layer may use only once it is full. Make it before a step on this copy."""

    def __init__(self, runner: Runner, model: Model) -> None:
        self.runner = runner
        self.holders = (model.layers, model.loss_fn) if runner.training and not _is_in_turn(runner) else ()
        self.held = self._numbers_held()

    def require_none(self, step_again: Callable[[], object]) -> None:
        """All processes call it. Unlike a bank, a cache is full when the same micro-batch comes again."""
        if self.holders and self._grown():
            step_again()
            for name in self._grown():
                cause = f"each forward adds to {name}, where a micro-batch would find its own batch's others"
                raise known_to_differ(cause, f"{OTHER_MEANING}. {ONLY_A_LOG}")

    def _grown(self) -> list[str]:
        before, self.held = self.held, self._numbers_held()
        return list(chain(*self.runner.gather(list(self.held - before))))

    def _numbers_held(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for place in find_places(self.holders).places:
            for name, value in entries_of(place, place.get()).items() if isinstance(place, Contents) else ():
                if type(value) is Tensor:
                    held[name_of(place, {place.key: name})] += value.numel()
        return held


def _is_in_turn(runner: Runner) -> bool:
    """Otherwise one process has one forward to a batch, so a counter differs in any case."""
    return runner.options.per_microbatch or runner.options.schedule.microbatches == 1


def _state(model: Model, has_replicas: bool) -> tuple[list[Place], list[tuple[str, int]]]:
    """The places, and each one's name and checksum. A forward may put a new container for an equal one."""
    found = find_places((model.layers, model.loss_fn)).places
    places = _without_statistics(found, model.layers) if has_replicas else found
    return places, list(zip(map(name_of, places), checksums(places, among=found)))


def _without_statistics(places: list[Place], layers: nn.Module) -> list[Place]:
    """The replicas join BatchNorm's after every step."""
    norms = [each for each in layers.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    modules, tables = set(map(id, norms)), {id(vars(each)["_buffers"]) for each in norms}
    return [p for p in places if id(p.owner) not in (modules if isinstance(p, TensorPlace) else tables)]
