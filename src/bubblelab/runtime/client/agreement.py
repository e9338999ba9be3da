"""Under torchrun every process runs the script for itself. Stop all of them where they differ."""

from collections import Counter
from collections.abc import Callable, Set
from typing import Any, TypeVar

from torch import nn

from ..check.mismatch import MismatchError
from ..processes.torchrun import ALL_MUST_CALL
from ..shipping.parcels import Change, checksum_of_copy
from ..shipping.places import GONE, Place, TensorPlace, Variable, version_of
from .changes import Originals
from .interrupts import interrupts
from .snapshots import AnyPool

T = TypeVar("T")
AFTER_THE_END = "a call after the pipeline's end"


def require_same_call(pool: AnyPool, call: str, value: T) -> list[T]:
    """Returns each process's value."""
    calls, values = zip(*_calls(pool, call, value))
    for process, other in enumerate(calls):
        if other != calls[0]:
            raise RuntimeError(
                f"Process 0 has come to {calls[0]}, and process {process} to {other}. {ALL_MUST_CALL}"
            )
    return list(values)


def wait_for_all_to_end(pool: AnyPool) -> None:
    """A process that met no error goes on to its next call, and is stopped there by `require_same_call`."""
    while any(call != AFTER_THE_END for call, _ in _calls(pool, AFTER_THE_END, None)):
        pass


def on_all_or_none(pool: AnyPool, make: Callable[[], T]) -> T:
    """A process that alone refused something would leave the others waiting."""
    try:
        made = make()
    except ValueError as error:
        pool.gather(str(error))
        raise
    if refusal := max(pool.gather("")):
        raise ValueError(refusal)
    return made


def same_changes(pool: AnyPool, originals: Originals) -> list[list[Change]]:
    """Weights and settings must change on all. A log or a cache is each process's own affair."""
    changes = originals.changes()
    if not pool.has_other_callers:
        return changes
    namespaces = {id(place.container) for place in originals.contents if place.of_attributes}
    own = Counter(
        what
        for found, rank in zip(originals.sent, changes)
        for place, new in rank
        if id(place.owner) not in namespaces  # these come again, as attributes
        for what in _weights_and_settings(place, new, originals, found.names)
    )
    first, *others = pool.gather(own)
    for process, theirs in enumerate(others, 1):
        for what in first - theirs:
            raise _only_some(what, 0, process)
        for what in theirs - first:
            raise _only_some(what, process, 0)
    return changes


def require_loads_on_holders(pool: AnyPool, originals: Originals) -> None:
    """Has a process loaded or frozen weights that their holder has not?

    With DDP, it is usual to load on rank 0 alone. Values alone cannot tell, since processes with no common
    seed begin with different ones. Nor can writes alone, since a later load on all may have undone them.
    """
    writes = pool.gather(originals.summary(version_of))
    suspects = [
        (process, rank)
        for process, ranks in enumerate(writes)
        for rank, own in enumerate(ranks)
        if any(ours > holders for ours, holders in zip(own, writes[rank][rank]))
    ]
    values = pool.gather(originals.summary(checksum_of_copy)) if suspects else []
    for process, rank in suspects:
        if values[process][rank] != values[rank][rank]:
            raise _only_some("a weight", process, rank)


def require_same_constants(pool: AnyPool, originals: Originals) -> None:
    """With no common seed each draws its own. Weights may differ, since `state_dict` brings those back.

    A tensor that only some processes have is a cache or a log.
    """
    first, *others = pool.gather(originals.constants())
    for process, theirs in enumerate(others, 1):
        for shape in {shape for shape, _ in first - theirs} & {shape for shape, _ in theirs - first}:
            raise MismatchError(
                f"{originals.what} holds a tensor or an array of shape {list(shape)}, whose numbers "
                f"differ between processes 0 and {process}. Remedy: seed torch and NumPy alike on all, "
                "before you make it; or register it as a layer's buffer."
            )


def _calls(pool: AnyPool, call: str, value: T) -> list[tuple[str, T]]:
    pool.meet(call, give_up=interrupts.raise_pending)
    return pool.gather((call, value))


def _weights_and_settings(place: Place, new: Any, originals: Originals, names: Set[str]) -> list[str]:
    """An attribute counts if it is a layer's own, or has one of the `names` that the layers' code uses."""
    owner = type(place.owner).__name__
    if isinstance(place, TensorPlace):
        return [f"the {place.name} of a {owner}" if place.name else f"a {owner}"]
    if isinstance(place, Variable):
        return [] if _is_a_fill(originals.variables.get(place, new), new) else [f"`{place.name}`"]
    old = originals.contents[place]
    if not isinstance(new, dict):
        return [f"an item of a {owner}"] if len(new) == len(old) else []
    if not place.of_attributes:
        new = {name: value for name, value in new.items() if name in old and value is not GONE}
    elif not isinstance(place.owner, nn.Module):
        new = {name: value for name, value in new.items() if name in names}
    return [f"`{name}` of a {owner}" for name, value in new.items() if not _is_a_fill(old.get(name), value)]


def _is_a_fill(old: object, new: object) -> bool:
    """As when a forward makes its mask on first use."""
    return old is None and not isinstance(new, int | float | str)


def _only_some(what: str, process: int, other: int) -> MismatchError:
    return MismatchError(
        f"Process {process} has changed {what}, and process {other} has not. Each runs its own copy of its "
        "layers. Remedy: load weights and change settings on all processes."
    )
