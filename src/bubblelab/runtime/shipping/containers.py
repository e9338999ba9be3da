"""Find the tensors in any container, and put others in their places.

>>> structure, tensors = flatten({"x": torch.ones(2), "note": "kept"})
>>> unflatten(structure, [2 * tensors[0]])
{'x': tensor([2., 2.]), 'note': 'kept'}
"""

import io
import pickle
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from .pickling import Pickler

Wanted = Callable[[Any], bool]
JUST_THE_TENSOR = b"T"  # the usual structure, which needs no pickle


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def flatten(value: object, wanted: Wanted = is_tensor) -> tuple[bytes, list[Any]]:
    """All of `value` but its tensors (or whatever is `wanted`), and those, each once. pickle searches."""
    if wanted is is_tensor and isinstance(value, Tensor):
        return JUST_THE_TENSOR, [value]
    file = io.BytesIO()
    flattener = _Flattener(file, wanted)
    flattener.dump(value)
    return file.getvalue(), flattener.found


def unflatten(structure: bytes, found: Sequence[Any]) -> Any:
    return found[0] if structure == JUST_THE_TENSOR else _Unflattener(structure, found).load()


def map_tensors(fn: Callable[[Tensor], Tensor], value: object) -> Any:
    structure, tensors = flatten(value)
    return unflatten(structure, [fn(tensor) for tensor in tensors])


def checksum(value: object, unordered: Any = (set, frozenset)) -> int:
    """The same for equal values that were built in the same way, in any process. Code counts by its name."""
    structure, found = flatten(value, lambda each: isinstance(each, (Tensor, type, FunctionType, *unordered)))
    total = xxh3_64(structure)
    names = [each.__qualname__ for each in found if isinstance(each, type | FunctionType)]
    # An item may lead back to its set, so the sets inside one are taken in the order that they have.
    sets = [sorted(checksum(item, ()) for item in each) for each in found if isinstance(each, unordered)]
    total.update(f"{names} {sets}".encode())
    for tensor in filter(is_tensor, found):
        dense = tensor.detach().to_dense().resolve_conj().cpu().contiguous()
        total.update(as_bytes(dense).numpy().data)
    return total.intdigest()


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor that has no gaps, in the one dtype that every backend carries."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Flattener(Pickler):
    def __init__(self, file: io.BytesIO, wanted: Wanted) -> None:
        self.wanted = wanted
        self.found: list[object] = []
        self.indices: dict[int, int] = {}  # by id
        super().__init__(file)

    def persistent_id(self, obj: object) -> int | None:
        if not self.wanted(obj):
            return None
        if id(obj) not in self.indices:
            self.indices[id(obj)] = len(self.found)
            self.found.append(obj)
        return self.indices[id(obj)]


class _Unflattener(pickle.Unpickler):
    def __init__(self, structure: bytes, found: Sequence[Any]) -> None:
        self.found = found
        super().__init__(io.BytesIO(structure))

    def persistent_load(self, index: int) -> Any:
        return self.found[index]
