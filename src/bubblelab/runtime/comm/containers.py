"""Find the tensors in any container, and put others in their places.

>>> import torch
>>> structure, tensors = flatten({"x": torch.ones(2), "note": "kept"})
>>> unflatten(structure, [2 * tensors[0]])
{'x': tensor([2., 2.]), 'note': 'kept'}
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..processes.pickling import Pickler


def flatten(value: object, kinds: tuple[type, ...] = (Tensor,)) -> tuple[bytes, list[Any]]:
    """All of `value` but its tensors (or other `kinds`), and those, each once. pickle does the searching."""
    file = io.BytesIO()
    flattener = _Flattener(file, kinds)
    flattener.dump(value)
    return file.getvalue(), flattener.tensors


def unflatten(structure: bytes, tensors: Sequence[Any]) -> Any:
    return _Unflattener(structure, tensors).load()


def map_tensors(fn: Callable[[Tensor], Tensor], value: object) -> Any:
    structure, tensors = flatten(value)
    return unflatten(structure, [fn(tensor) for tensor in tensors])


class _Flattener(Pickler):
    def __init__(self, file: io.BytesIO, kinds: tuple[type, ...]) -> None:
        self.kinds = kinds
        self.tensors: list[object] = []
        self.indices: dict[int, int] = {}  # by a tensor's id
        super().__init__(file)

    def persistent_id(self, obj: object) -> int | None:
        if not isinstance(obj, self.kinds):
            return None
        if id(obj) not in self.indices:
            self.indices[id(obj)] = len(self.tensors)
            self.tensors.append(obj)
        return self.indices[id(obj)]


class _Unflattener(pickle.Unpickler):
    def __init__(self, structure: bytes, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        super().__init__(io.BytesIO(structure))

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]
