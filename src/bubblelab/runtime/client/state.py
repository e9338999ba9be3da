"""The whole model's gradients, weights and optimizer state, put together from the ranks' parts.

When the workers have ended, the parts come from the last snapshot.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from ..shipping.parcels import checksum_of_copy
from ..training.gradients import total_grad
from ..training.optimizer_state import OptimizerState
from ..training.placement import build_layer, modules_of
from ..training.rank import Rank
from .agreement import wait_for_all_to_end
from .users_line import warn_user
from .workers import Workers

T = TypeVar("T")


def gather_grads(workers: Workers) -> dict[str, Tensor | None]:
    terms: dict[str, list[Tensor | None]] = {}
    dtypes = {}
    for name, (grad, dtypes[name]) in _in_layer_order(workers, workers.call(Rank.grads)):
        terms.setdefault(name, []).append(grad)
    grads = {}
    for name, own in terms.items():
        is_tied = len(own) > workers.options.replicas
        total = total_grad(own, dense=is_tied)
        grads[name] = None if total is None else total.to(dtypes[name])
    return grads


def gather_weights(workers: Workers) -> OrderedDict[str, Any]:
    if not workers.is_closed:
        return OrderedDict(_in_layer_order(workers, workers.call(Rank.state_dict)))
    parts = _saved_parts(workers, "weights") or [_first_weights(workers)]
    state = OrderedDict(_in_layer_order(workers, parts))
    is_restored = workers.updates and workers.outdated.is_loaded() and not workers.sharing.shared
    if is_restored and differs_from(unsent_weights(workers), state):
        warn_user(
            "These are the pipeline's last weights. Your model has been given others, such as its best, "
            "which the closed pipeline cannot take. For those, call the model's own state_dict()."
        )
    return state


def unsent_weights(workers: Workers) -> dict[str, int]:
    """The checksum of each of the caller's parameters that has been written since the ranks were sent it."""
    originals = workers.originals
    written = {id(place.get()) for place in originals.loads if originals.has_new_values(place)}
    own = modules_of(workers.layers).named_parameters()
    return {workers.layout.names.own(name): checksum_of_copy(p) for name, p in own if id(p) in written}


def differs_from(checksums: dict[str, int], state: dict[str, Any]) -> bool:
    return any(checksum_of_copy(state[name]) != checksums[name] for name in checksums.keys() & state.keys())


def gather_optimizer(workers: Workers, first: OptimizerState) -> OptimizerState:
    """`first` is the state before any update."""
    if workers.is_closed:
        parts = [OptimizerState.from_dict(part) for part in _saved_parts(workers, "optimizer")]
    else:
        parts = [part for part in workers.call(Rank.optimizer_state) if part]
    return OptimizerState.join(parts or [first], workers.layout.names)


def from_each_rank(workers: Workers, uses: Mapping[int, Callable[[dict[str, Any]], T]]) -> list[T]:
    """What each function makes of its own rank's weights. No process holds more than one rank's at a time."""
    if not workers.is_closed:
        answers = workers.call(Rank.use_weights, uses=uses)
    else:
        answers = _from_snapshot(workers, "weights", lambda rank, part: rank in uses and uses[rank](part))
    if not answers:
        raise RuntimeError("This pipeline ended before it kept any update; there is none to save.")
    return [answers[rank] for rank in uses]


def _saved_parts(workers: Workers, name: str) -> list[Any]:
    """Under torchrun, a process that has them all needs no other."""
    snapshots = workers.snapshots
    if snapshots.is_whole and snapshots.updates == workers.updates:
        return [snapshots.load(name, rank) for rank in range(workers.schedule.stages)]
    return _from_snapshot(workers, name, lambda rank, part: part)


def _from_snapshot(workers: Workers, name: str, use: Callable[[int, Any], T]) -> list[T]:
    """What `use` makes of each rank and its part; nothing if there is no snapshot."""
    pool, snapshots = workers.pool, workers.snapshots
    if pool is None:
        return []
    wait_for_all_to_end(pool)
    if any(pool.gather(snapshots.updates < workers.updates and not workers.has_failed)):
        raise RuntimeError("This pipeline is closed, and its last snapshot could not be saved.")
    if len(set(pool.gather(snapshots.updates))) > 1:
        raise RuntimeError("The ranks' last snapshots are of different updates, so they make no one model.")
    if snapshots.updates < workers.updates:
        warn_user(
            f"This is the state after update {snapshots.updates}. The run had made {workers.updates}, and "
            "the later ones were lost with its workers."
        )
    if snapshots.folder is None:
        return []
    ranks = [rank for rank in pool.local_ranks if rank < workers.schedule.stages]
    own = [use(rank, snapshots.load(name, rank)) for rank in ranks]
    return [answer for each in pool.gather(own) for answer in each]


def _first_weights(workers: Workers) -> dict[str, Any]:
    layout = workers.layout
    model = nn.Sequential(*(build_layer(n, layer, layout.seed) for n, layer in enumerate(workers.layers)))
    state = model.state_dict()
    for tie in layout.ties:
        state.update(dict.fromkeys(tie.names, state[tie.names[0]]))
    return {
        layout.names.own(name): value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in state.items()
    }


def _in_layer_order(workers: Workers, ranks: Iterable[dict[str, T]]) -> list[tuple[str, T]]:
    items = [item for named in ranks for item in named.items()]
    return sorted(items, key=lambda item: workers.layout.names.layer_number(item[0]))
