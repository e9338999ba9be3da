"""Whatever passes between two layers, taken apart into tensors and a description of the rest."""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..processes.pickling import Pickler

ALONE = b""  # the structure of the usual message, one tensor and nothing else


class Message(NamedTuple):
    tensors: list[Tensor]  # dense, and cut off from their graph
    differentiable: list[bool]  # for each of them: does the sender want a gradient back?
    structure: bytes
    recipes: list[tuple]  # how each tensor in the structure is made from `tensors`


def flatten(value: Any) -> tuple[bytes, list[Tensor]]:
    """The tensors in `value`, each once, and the rest of it. pickle finds them in any container."""
    if type(value) is Tensor:
        return ALONE, [value]
    found: dict[int, tuple[int, Tensor]] = {}

    def number(obj: Any) -> int | None:
        return found.setdefault(id(obj), (len(found), obj))[0] if isinstance(obj, Tensor) else None

    file = io.BytesIO()
    _Flattener(file, number).dump(value)
    return file.getvalue(), [tensor for _, tensor in found.values()]


def unflatten(structure: bytes, tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if structure == ALONE else _Unflattener(structure, tensors).load()


def map_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    structure, tensors = flatten(value)
    return unflatten(structure, [fn(tensor) for tensor in tensors])


def pack(value: Any) -> tuple[Message, list[Tensor]]:
    """`value` as a message, and those of the message's tensors that are differentiable, with their graph."""
    if type(value) is Tensor and value.layout == torch.strided:  # the usual case, the short way
        wanted = value.requires_grad
        return Message([value.detach()], [wanted], ALONE, [(0,)]), [value] * wanted
    structure, tensors = flatten(value)
    bases = [_base(tensor) for tensor in tensors]
    users = Counter(map(id, bases))
    sent: dict[int, tuple[int, Tensor]] = {}
    recipes: list[tuple] = []
    for tensor, base in zip(tensors, bases):
        recipe: tuple = ()
        # Views of one tensor travel as that tensor, so a change in place to one still shows in the other.
        if users[id(base)] > 1 and tensor is not base:
            offset = tensor.storage_offset() - base.storage_offset()
            tensor, recipe = base, ("view", tensor.shape, tensor.stride(), offset)
        elif tensor.layout != torch.strided:
            tensor, recipe = tensor.to_dense(), ("sparse", tensor.layout)
        recipes.append((sent.setdefault(id(tensor), (len(sent), tensor))[0], *recipe))
    whole = [tensor for _, tensor in sent.values()]
    message = Message([t.detach() for t in whole], [t.requires_grad for t in whole], structure, recipes)
    return message, [tensor for tensor in whole if tensor.requires_grad]


def unpack(message: Message) -> Any:
    tensors = []
    for number, *recipe in message.recipes:
        tensor = message.tensors[number]
        match recipe:
            case ["view", shape, stride, offset]:
                tensor = tensor.as_strided(shape, stride, tensor.storage_offset() + offset)
            case ["sparse", layout]:
                tensor = tensor.to_sparse(layout=layout)
        tensors.append(tensor)
    return unflatten(message.structure, tensors)


def _base(tensor: Tensor) -> Tensor:
    base = tensor._base
    if base is None or tensor.layout != torch.strided or tensor.is_conj() or not base.is_contiguous():
        return tensor
    return base if (base.dtype, base.requires_grad) == (tensor.dtype, tensor.requires_grad) else tensor


class _Flattener(Pickler):
    def __init__(self, file: io.BytesIO, number: Callable[[Any], int | None]) -> None:
        self.number = number
        super().__init__(file)

    def persistent_id(self, obj: Any) -> int | None:
        return self.number(obj)


class _Unflattener(pickle.Unpickler):
    def __init__(self, structure: bytes, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        super().__init__(io.BytesIO(structure))

    def persistent_load(self, number: int) -> Tensor:
        return self.tensors[number]
