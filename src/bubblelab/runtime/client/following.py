"""Before each call, bring the ranks' copies up to what the caller has made of the originals."""

from collections.abc import Container, Mapping
from functools import partial

from torch import Tensor, nn

from ..check.mismatch import MismatchError, known_to_differ
from ..shipping.parcels import Change, checksum_of_copy
from ..shipping.places import Key, TensorPlace
from ..training.rank import Rank
from .agreement import on_all_or_none, require_same_call, same_changes
from .outdated import STALE
from .sharing import SHARED
from .workers import Workers

TRAINING_CALLS = {"step", "backward", "update", "load_optimizer_state"}
UNTRAINED = (
    "It gives your model the untrained weights that it had, as an average of model.parameters() would, and "
    "the trained ones were never taken. Remedy: average pipeline.state_dict(). If you do mean to go back to "
    "the start, as when no epoch was better, first call pipeline.state_dict() once."
)


def send_changes(workers: Workers, method: str, arguments: Mapping[str, float | None]) -> bool:
    """Has a layer or the loss changed? Under torchrun, all processes raise or none does."""
    pool = workers.started()
    call = method + "".join(f" with {key}={value}" for key, value in arguments.items() if value is not None)
    has_resets = workers.originals.resets.pending() or workers.recipes.resets.pending()
    moved = set(workers.originals.generators.moved())
    own = workers.originals.have_changed(), workers.recipes.have_changed(), bool(has_resets), bool(moved)
    layers_changed, recipes_changed, any_resets, any_moved = map(
        any, zip(*require_same_call(pool, call, own))
    )
    if layers_changed:
        _send_layers(workers, starts_again=method in TRAINING_CALLS)
    if recipes_changed:
        workers.send_recipes(*same_changes(pool, workers.recipes))
    if any_resets:
        _send_resets(workers)
    if any_moved and any(workers.call(Rank.has_drawn_from, generators=moved)):
        raise known_to_differ(
            "you have seeded or drawn from a random generator, while a layer or the loss draws from a copy",
            "draw that noise in your loop, and give it in the batch; or use torch's global generator",
        )
    return layers_changed


def _send_resets(workers: Workers) -> None:
    layers, (recipes,) = workers.originals.take_resets(), workers.recipes.take_resets()
    workers.run(lambda rank: partial(Rank.take_resets, layers=layers[rank], recipes=recipes))


def _send_layers(workers: Workers, starts_again: bool) -> None:
    pool = workers.started()
    originals = workers.originals
    if any(pool.gather(originals.have_other_parameters())):
        raise MismatchError(
            "A parameter of the layers has been added, removed, replaced or given another type since the "
            "pipeline started, and its optimizer cannot follow. Remedy: load state_dict() into the "
            "model, and make a new Pipeline."
        )
    changes = same_changes(pool, originals)
    if moved := _differing(workers, originals.edited() | originals.behind_edits()):
        raise MismatchError(
            f"Your own model was changed, in place or by running it, while it held the {moved[0]} from "
            "before training. Taking the change would undo the training. Remedy: first call "
            "model.load_state_dict(pipeline.state_dict()). To use your model beside the pipeline, give "
            "the pipeline a copy.deepcopy of it."
        )
    if workers.updates:
        _require_no_lost_training(workers, changes, starts_again)
    workers.outdated.read_stale -= {place.owner for place, _ in _written(changes)}
    ranks = [rank for rank, own in enumerate(changes) if own or originals.has_imported(rank)]
    parcels = on_all_or_none(pool, lambda: {rank: originals.parcel(rank, changes[rank]) for rank in ranks})
    workers.compare_constants(originals)
    shared = originals.shared()
    workers.run(lambda rank: partial(Rank.take_changes, parcel=parcels.get(rank), shared=shared))
    originals.remember(on_gpus=bool(pool.hardware.gpus))


def _require_no_lost_training(workers: Workers, changes: list[list[Change]], starts_again: bool) -> None:
    """Refuse a load over trained weights, where there is a reason to doubt that it was meant."""
    pool, originals, outdated = workers.started(), workers.originals, workers.outdated
    doubts = [(outdated.read_stale, f"See {outdated.read_at}. {STALE}"), (workers.sharing.shared, SHARED)]
    if not starts_again and all(pool.gather(not workers.snapshots.given and originals.hold_what_was_sent())):
        doubts.append((outdated.modules, UNTRAINED))
    for modules, doubt in doubts:
        if lost := _differing(workers, _new_values(modules, changes)):
            raise MismatchError(f"A load would overwrite the trained {lost[0]}. {doubt}")


def _differing(workers: Workers, checksums: Mapping[Key, int | None]) -> list[str]:
    return [name for rank in workers.call(Rank.differing, checksums=checksums) for name in rank]


def _new_values(modules: Container[nn.Module], changes: list[list[Change]]) -> dict[Key, int]:
    """The checksums of what has been written to these modules."""
    return {p.key: checksum_of_copy(values) for p, values in _written(changes) if p.owner in modules}


def _written(changes: list[list[Change]]) -> list[tuple[TensorPlace, Tensor]]:
    tensors = [(place, new[0]) for rank in changes for place, new in rank if isinstance(place, TensorPlace)]
    return [(place, values) for place, values in tensors if place.name and values is not None]
