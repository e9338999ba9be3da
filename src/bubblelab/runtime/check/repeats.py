"""Stop state that moves on with every forward, such as a counter, where a forward does not run once in turn.

A recomputation would move it twice, and a replica only for its own micro-batches. It may have no effect
until later, so no trial need show it.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain

from torch import nn

from ..host.random_state import RandomState
from ..shipping.places import Place, TensorPlace
from ..shipping.search import find_places
from ..step.recompute import Moment
from .mismatch import known_to_differ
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
    # Otherwise one process has one forward to a batch, so such state counts differently in any case.
    is_in_turn = options.per_microbatch or options.schedule.microbatches == 1
    if not (runner.training and is_in_turn and (has_replicas or options.recompute)):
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
        log = "If it is only a log, remove it: it would never reach you"
        raise known_to_differ(f"each forward changes {name}, and {cause}", f"{remedy}. {log}")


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
