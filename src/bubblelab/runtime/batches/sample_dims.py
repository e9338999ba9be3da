"""Which dimension of each thing in a batch holds its samples.

`dims` has the shape of the batch. A number is the dimension of every tensor or array at or below that place,
None says that all samples share what is there, and "items" that a list has one item for each sample.

>>> marked = mark_parts({"x": torch.ones(5, 8), "names": ["a", "b"]}, {"x": 1, "names": "items"}, "dims")
>>> print(marked["x"], "and", marked["names"])
[5, 8] cut along dimension 1 and a list of 2 cut by items
"""

import copy
import math
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..shipping.containers import flatten, is_array, unflatten

Dims = int | None | Literal["auto", "items"] | Mapping[str, "Dims"] | Sequence["Dims"]


@dataclass(frozen=True)
class Part:
    """One tensor, array or list of a batch."""

    value: Any
    dim: int | None  # None if all samples share it
    rows: int = 1  # for each sample
    guessed: bool = False

    @property
    def length(self) -> int:
        return len(self.value) if isinstance(self.value, list | tuple) else self.value.shape[self.dim]

    @property
    def size(self) -> int:
        return len(self.value) if isinstance(self.value, list | tuple) else math.prod(self.value.shape)

    def take(self, samples: range, device: torch.device) -> Any:
        """A copy of these samples."""
        value = self.value
        if self.dim is not None:
            span = slice(self.rows * samples.start, self.rows * samples.stop)
            value = value[(slice(None),) * self.dim + (span,)] if self.dim else value[span]
        if isinstance(value, list | tuple):
            return type(value)(x.to(device, copy=True) if isinstance(x, Tensor) else x for x in value)
        return value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)

    def __reduce__(self) -> tuple:
        """NumPy pickles an array in a tenth of the time that torch takes for a tensor."""
        with suppress(TypeError, RuntimeError):  # it has no bfloat16, and nothing sparse
            if type(self.value) is Tensor:
                return _from_array, (self.value.numpy(), self.dim, self.rows, self.guessed)
        return Part, (self.value, self.dim, self.rows, self.guessed)

    def __str__(self) -> str:
        if isinstance(self.value, list | tuple):
            return f"a list of {len(self.value)} cut by items"
        how = "shared" if self.dim is None else f"cut along dimension {self.dim}"
        return f"{list(self.value.shape)} {how}"


def _from_array(array: np.ndarray, dim: int | None, rows: int, guessed: bool) -> Part:
    return Part(torch.from_numpy(array), dim, rows, guessed)


def mark_parts(batch: Any, dims: Dims, place: str) -> Any:
    """`batch`, with a Part in place of each thing that `dims` speaks of. `place` names `dims` in errors."""
    if dims == "auto":
        return batch
    if dims == "items" or (dims == 0 and _is_plain_list(batch)):
        if not isinstance(batch, list | tuple):
            raise ValueError(f"{place} is 'items', so the batch must have a list there; got {batch!r:.60}.")
        return Part(batch, 0)
    if dims is None or (isinstance(dims, int) and not isinstance(dims, bool)):
        structure, found = flatten(batch, is_array)
        return unflatten(structure, [_part(each, dims, place) for each in found])
    if isinstance(dims, Mapping):
        return _mark_by_name(batch, dims, place)
    if not isinstance(dims, list | tuple):
        raise ValueError(f"{place} must be a number, None, 'items', or a dict or list of them; got {dims!r}.")
    if not isinstance(batch, list | tuple) or len(batch) != len(dims):
        raise ValueError(f"{place} has {len(dims)} entries, so the batch must too; got {batch!r:.60}.")
    items = [mark_parts(item, dim, f"{place}[{n}]") for n, (item, dim) in enumerate(zip(batch, dims))]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)


def _mark_by_name(batch: Any, dims: Mapping[str, Dims], place: str) -> Any:
    """For a dictionary, or an object such as a dataclass."""
    marked = copy.copy(batch)
    fields = marked if isinstance(marked, MutableMapping) else getattr(marked, "__dict__", {})
    if set(fields) != set(dims):
        raise ValueError(f"{place} names {list(dims)}, but the batch has {list(fields)} there.")
    for name, dim in dims.items():
        fields[name] = mark_parts(fields[name], dim, f"{place}[{name!r}]")
    return marked


def _part(value: Tensor | np.ndarray, dim: int | None, place: str) -> Part:
    if dim is None or value.ndim == 0:
        return Part(value, None)
    if not -value.ndim <= dim < value.ndim:
        raise ValueError(f"{place} is {dim}, but a tensor there has the shape {list(value.shape)}.")
    return Part(value, dim % value.ndim)


def _is_plain_list(batch: object) -> bool:
    return isinstance(batch, list | tuple) and not flatten(batch, is_array)[1]
