"""Join the micro-batches' outputs into the whole batch's.

Where the samples lie is not guessed. It is read from how the output grows when it has more of them:

>>> first, second = {"y": torch.zeros(2, 2)}, {"y": torch.ones(2, 1)}
>>> dims = find_dims(first, larger={"y": torch.ones(2, 3)})
>>> dims
{'y': 1}
>>> join([first, second], dims)["y"].tolist()
[[0.0, 0.0, 1.0], [0.0, 0.0, 1.0]]
"""

import copy
from collections.abc import Mapping
from dataclasses import is_dataclass
from operator import setitem
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..shipping.containers import flatten
from .sample_dims import Dims

REMEDY = "Return a row for each sample, or give premade=True to get each micro-batch's output apart."
RAGGED = ", as after a pad_packed_sequence with no total_length="
SQUEEZED = ", as if squeeze() had dropped a dimension of size 1"


def find_dims(output: Any, larger: Any, place: str = "output") -> Dims:
    """`larger` is the output for more samples. The result is shaped like them, as `input_dims` is."""
    if isinstance(output, Tensor | np.ndarray):
        grown = [dim for dim, sizes in enumerate(zip(output.shape, larger.shape)) if sizes[0] != sizes[1]]
        shapes = f"{list(output.shape)} for one micro-batch and {list(larger.shape)} for two"
        if output.ndim != larger.ndim:
            raise _cannot_join(place, f"its shape is {shapes}{SQUEEZED}")
        if len(grown) > 1:
            raise _cannot_join(place, f"its shape is {shapes}{RAGGED}")
        return grown[0] if grown else None
    if isinstance(output, list | tuple):
        if len(output) != len(larger):
            return "items"
        return [find_dims(*pair, f"{place}[{n}]") for n, pair in enumerate(zip(output, larger))]
    if (fields := _fields(output)) is not None:
        _require_same_names([output, larger], list(fields), place)
        return {name: find_dims(fields[name], _field(larger, name), f"{place}[{name!r}]") for name in fields}
    return None


def join(pieces: list[Any], dims: Dims, place: str = "output") -> Any:
    first = pieces[0]
    if dims is None:
        if not all(_same(first, piece) for piece in pieces[1:]):
            raise _cannot_join(place, "it differs between micro-batches, and has no dimension of samples")
        return first
    if isinstance(dims, int):
        shapes = [list(piece.shape) for piece in pieces]
        if len({len(shape) for shape in shapes}) > 1:
            raise _cannot_join(place, f"the micro-batches gave the shapes {shapes}{SQUEEZED}")
        if len({(*shape[:dims], *shape[dims + 1 :]) for shape in shapes}) > 1:
            raise _cannot_join(place, f"the micro-batches gave the shapes {shapes}{RAGGED}")
        return torch.cat(pieces, dims) if isinstance(first, Tensor) else np.concatenate(pieces, dims)
    if dims == "items":
        return type(first)(item for piece in pieces for item in piece)
    if isinstance(dims, Mapping):
        _require_same_names(pieces, list(dims), place)
        whole = copy.copy(first)
        put: Any = setitem if isinstance(whole, Mapping) else object.__setattr__  # it may be frozen
        for name, dim in dims.items():
            value = join([_field(piece, name) for piece in pieces], dim, f"{place}[{name!r}]")
            put(whole, name, value)
        return whole
    if any(len(piece) != len(dims) for piece in pieces):
        raise _cannot_join(place, f"the micro-batches gave the lengths {[len(piece) for piece in pieces]}")
    items = [join([piece[n] for piece in pieces], dim, f"{place}[{n}]") for n, dim in enumerate(dims)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


def _fields(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value) or isinstance(value, SimpleNamespace) or flatten(value)[1]:
        state = object.__getstate__(value)  # the attributes; or those and the slots
        return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state  # type: ignore[return-value]
    return None


def _field(value: Any, name: str) -> Any:
    return value[name] if isinstance(value, Mapping) else getattr(value, name)


def _require_same_names(values: list[Any], names: list[str], place: str) -> None:
    for value in values:
        if set(found := _fields(value) or ()) != set(names):
            raise _cannot_join(place, f"it has {names} for some samples and {list(found)} for others")


def _same(first: Any, second: Any) -> bool:
    structure, tensors = flatten(first)
    other_structure, others = flatten(second)
    return structure == other_structure and all(map(torch.equal, tensors, others))


def _cannot_join(place: str, reason: str) -> ValueError:
    return ValueError(f"predict cannot join the micro-batches' {place}: {reason}. {REMEDY}")
