"""Copies of a model or a loss that a check may run, leaving the original as it was."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ..shipping.containers import flatten, unflatten
from ..shipping.generators import GENERATORS, Generators
from ..shipping.places import CODE, OtherValues, Variable
from ..shipping.search import find_places

SMALL = 2**18  # numbers. Some layers change a parameter in their forward, so a small one is copied too.

T = TypeVar("T")


class Copier(Generic[T]):
    def __init__(self, value: T) -> None:
        places = find_places(value).places
        self.variables = [
            each for each in places if isinstance(each, Variable) and isinstance(each.owner, CODE)
        ]
        values = [variable.get() for variable in self.variables]
        kinds = (Tensor, *CODE, *GENERATORS)
        self.structure, self.found = flatten((value, values), lambda each: isinstance(each, kinds))

    def copy(
        self, at_least: torch.dtype | None = None, instead: Mapping[int, Tensor] = {}
    ) -> "ScratchCopy[T]":
        """It has buffers, counters and gradients of its own. Its numbers are `at_least` that wide.

        `instead` has what is to stand for some of the tensors, by their ids.
        """
        found = [_copied(each, at_least, instead) for each in self.found]
        value, values = unflatten(self.structure, found)
        tensors = [each for each in found if isinstance(each, Tensor)]
        generators = Generators()
        generators.add(dict(enumerate(found)))
        return ScratchCopy(value, tensors, generators, OtherValues(zip(self.variables, values)))


@dataclass
class ScratchCopy(Generic[T]):
    """Functions and classes are not copied. Inside a `with` block, their variables lead to this copy."""

    value: T
    tensors: list[Tensor]
    generators: Generators
    variables: OtherValues

    def __enter__(self) -> T:
        self.variables.swap()
        return self.value

    def __exit__(self, *error: object) -> None:
        self.variables.swap()


def widened(tensor: Tensor, at_least: torch.dtype | None) -> Tensor:
    if at_least is None or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, at_least))


def is_small(parameter: Tensor) -> bool:
    return nn.parameter.is_lazy(parameter) or parameter.numel() <= SMALL


def _copied(value: object, at_least: torch.dtype | None, instead: Mapping[int, Tensor]) -> object:
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, Tensor):
        return instead[id(value)] if id(value) in instead else _copied_tensor(value, at_least)
    return value


def _copied_tensor(tensor: Tensor, at_least: torch.dtype | None) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        dtype = widened(torch.empty(0, dtype=tensor.dtype), at_least).dtype
        return lazy(tensor.requires_grad, tensor.device, dtype)
    values = widened(tensor.detach(), at_least)
    if not isinstance(tensor, nn.Parameter):
        return values.clone().requires_grad_(tensor.requires_grad)
    parameter = nn.Parameter(values.clone() if is_small(tensor) else values, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter
