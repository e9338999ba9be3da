"""What an autograd graph says about the computation that made it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def nodes_of(outputs: Iterable[Tensor]) -> set[Any]:
    found = set()
    stack: list[Any] = [output.grad_fn for output in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in found:
            found.add(node)
            stack += [child for child, _ in node.next_functions]
    return found


def parameters_in(nodes: Iterable[Any]) -> list[nn.Parameter]:
    leaves = [getattr(node, "variable", None) for node in nodes]
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]


def rounding_of(nodes: Iterable[Any], outputs: Iterable[Tensor] = ()) -> float:
    """The relative rounding error of the coarsest type in the graph."""
    types = {result.dtype for node in nodes for result in node._input_metadata}
    types.update(output.dtype for output in outputs)
    inexact = [each for each in types if each.is_floating_point or each.is_complex]
    return max((torch.finfo(each).eps for each in inexact), default=torch.finfo(torch.float64).eps)


def tolerance(rounding: float) -> float:
    """What rounding alone may explain: 0.03% in float32 and 9% in bfloat16.

    In float64 it is a millionth, which leaves room for the small number that a loss adds to its divisor.
    """
    return max(1e-6, rounding**0.5)
