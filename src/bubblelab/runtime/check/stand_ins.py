"""Outputs for micro-batches that have not arrived, made by repeating the samples of one that has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..comm.containers import flatten, unflatten


def sample_dims_of(small: list[torch.Size], large: list[torch.Size]) -> list[int | None] | None:
    """For each tensor of an output, the dimension that grew with the samples; None if that is unclear.

    >>> sample_dims_of([torch.Size([7, 2, 5]), torch.Size([])], [torch.Size([7, 4, 5]), torch.Size([])])
    [1, None]
    """
    if [len(shape) for shape in small] != [len(shape) for shape in large]:
        return None
    dims: list[int | None] = []
    for before, after in zip(small, large):
        grown = [dim for dim in range(len(before)) if before[dim] != after[dim]]
        if len(grown) > 1:
            return None
        dims.append(grown[0] if grown else None)
    return dims


@dataclass(frozen=True)
class StandIns:
    structure: bytes
    tensors: list[Tensor]
    dims: list[int | None]
    samples: int
    sizes: list[int]  # the samples of each micro-batch
    carried: list[int]  # the places of tensors with no gradient, such as a mask that the layers pass on
    real: dict[int, dict[int, Tensor]] = field(default_factory=dict)  # those, by micro-batch and place

    @classmethod
    def of(
        cls, output: Any, samples: int, sizes: list[int], dims: list[int | None] | None, carried: list[int]
    ) -> "StandIns":
        structure, tensors = flatten(output)
        if dims is None or len(dims) != len(tensors):
            dims = [0 if tensor.dim() > 0 and len(tensor) % samples == 0 else None for tensor in tensors]
        return cls(structure, [tensor.detach() for tensor in tensors], dims, samples, sizes, carried)

    @property
    def bytes_per_sample(self) -> float:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors) / self.samples

    def leaves(self, microbatches: Sequence[int], at_least: torch.dtype | None = None) -> list[Tensor]:
        """The tensors of the output for these micro-batches together, ready to take a gradient."""
        leaves = []
        for place, (tensor, dim) in enumerate(zip(self.tensors, self.dims)):
            if dim is not None:
                pieces = [self._piece(m, place, dim) for m in microbatches]
                tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
            if at_least and tensor.is_floating_point():
                tensor = tensor.to(torch.promote_types(tensor.dtype, at_least))
            differentiable = tensor.is_floating_point() or tensor.is_complex()
            leaves.append(tensor.detach().requires_grad_(differentiable and place not in self.carried))
        return leaves

    def _piece(self, microbatch: int, place: int, dim: int) -> Tensor:
        if place in self.real.get(microbatch, {}):
            return self.real[microbatch][place]
        tensor = self.tensors[place]
        if self.sizes[microbatch] == self.samples:
            return tensor
        rows = tensor.shape[dim] // self.samples * self.sizes[microbatch]
        return tensor.index_select(dim, torch.arange(rows, device=tensor.device) % tensor.shape[dim])

    def output(self, leaves: list[Tensor], samples: range | None = None) -> Any:
        """The output, or these samples of it. It is a copy, which a loss may change in place."""
        tensors = []
        for leaf, real, dim in zip(leaves, self.tensors, self.dims):
            if dim is not None and samples is not None:
                rows = real.shape[dim] // self.samples
                leaf = leaf.narrow(dim, rows * samples.start, rows * len(samples))
            tensors.append(leaf.clone())
        return unflatten(self.structure, tensors)
