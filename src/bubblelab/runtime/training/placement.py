"""Which layers and which shared weights each rank holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from ...arguments import require_cuts, takes
from ...schedules.generators import even_ranges
from ...schedules.schedule import Schedule
from ..host.random_state import kept_random_state, seed_generators
from ..options import Layer


@dataclass(frozen=True)
class Tie:
    """The names of one weight, first name first, and the rank that holds each."""

    names: tuple[str, ...]
    ranks: tuple[int, ...]


def checked_layers(layers: Iterable[Layer]) -> list[Layer]:
    if not isinstance(layers, Iterable):
        raise ValueError(
            f"layers must be a list of modules or an nn.Sequential; got one {type(layers).__name__}."
        )
    layers = list(layers)
    for number, layer in enumerate(layers):
        if not isinstance(layer, nn.Module) and not takes(layer, 0):
            raise ValueError(
                f"Layer {number} must be an nn.Module, or a function of no arguments that builds one; "
                f"got {layer!r:.60}."
            )
    return layers


def modules_of(layers: Sequence[Layer]) -> nn.ModuleList:
    """Those that exist already, each under its number."""
    return nn.ModuleList(each if isinstance(each, nn.Module) else nn.Identity() for each in layers)


def cut(layers: int, virtual_stages: int, cuts: Sequence[int] | None) -> list[range]:
    """The layers of each virtual stage. `cuts` are boundaries, from 0 to the number of layers."""
    if virtual_stages > layers:
        raise ValueError(f"{layers} layers cannot fill {virtual_stages} virtual stages; lower S or v.")
    if cuts is None:
        return even_ranges(layers, virtual_stages)
    bounds = require_cuts(cuts, layers, virtual_stages)
    return [range(start, stop) for start, stop in pairwise(bounds)]


def ranks_of_layers(parts: list[range], schedule: Schedule) -> dict[int, int]:
    return {number: schedule.placement[stage] for stage, part in enumerate(parts) for number in part}


def find_ties(
    layers: list[Layer], declared: Iterable[Sequence[str]], parts: list[range], schedule: Schedule
) -> list[Tie]:
    rank_of = ranks_of_layers(parts, schedule)
    return [
        Tie(tuple(names), tuple(rank_of[layer_number(name)] for name in names))
        for names in tied_names(layers, declared)
    ]


def tied_names(layers: list[Layer], declared: Iterable[Sequence[str]]) -> list[list[str]]:
    """Parameters that modules share, and those `declared` for layers that do not exist yet."""
    names: dict[int, set[str]] = {}
    order: dict[str, int] = {}  # one process calls a weight by the first of its names
    for name, parameter in modules_of(layers).named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), set()).add(name)
        order[name] = len(order)
    groups = [group for group in names.values() if len(group) > 1]
    numbers = {str(number) for number in range(len(layers))}
    for group in declared:
        if isinstance(group, str) or not all(str(name).split(".")[0] in numbers for name in group):
            raise ValueError(
                f"tied needs groups of names, such as [('0.weight', '5.weight')]; got {group!r}."
            )
        merged = set(group).union(*(other for other in groups if other & set(group)))
        groups = [other for other in groups if not other & merged] + [merged]
    return [
        sorted(group, key=lambda name: (layer_number(name), order.get(name, 0), name)) for group in groups
    ]


def build_layer(number: int, layer: Layer, seed: int) -> nn.Module:
    if isinstance(layer, nn.Module):
        return layer
    with kept_random_state():
        seed_generators(seed + number)  # the same weights wherever the layer lands
        module = layer()
    if not isinstance(module, nn.Module):
        raise ValueError(f"the function for layer {number} must return an nn.Module; got {module!r:.60}")
    return module


def layer_number(name: str) -> int:
    return int(name.split(".")[0])
