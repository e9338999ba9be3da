"""A tensor as contiguous bytes, and what its receiver must know to make it a tensor again."""

from typing import NamedTuple

import torch
from torch import Tensor


class TensorSpec(NamedTuple):
    """The order of the dimensions in memory is kept, because `view` in the next layer may depend on it.

    >>> to_wire(torch.ones(2, 3).T, torch.device("cpu"))[1]
    TensorSpec(shape=[2, 3], permutation=[1, 0], dtype=torch.float32)
    """

    shape: list[int]  # of the tensor as it lies in memory, outermost dimension first
    permutation: list[int]  # turns that into the tensor
    dtype: torch.dtype


def to_wire(tensor: Tensor, device: torch.device) -> tuple[Tensor, TensorSpec]:
    dims = list(range(tensor.dim()))
    outermost_first = dims
    if not tensor.is_contiguous():
        outermost_first = sorted(dims, key=tensor.stride, reverse=True)
        tensor = tensor.permute(outermost_first)
    payload = tensor.resolve_conj().resolve_neg().contiguous().to(device)
    permutation = [outermost_first.index(dim) for dim in dims]
    return payload, TensorSpec(list(payload.shape), permutation, payload.dtype)


def from_wire(buffer: Tensor, spec: TensorSpec, device: torch.device) -> Tensor:
    tensor = buffer.to(device)
    if spec.permutation == sorted(spec.permutation):
        return tensor
    return tensor.permute(spec.permutation).detach()


def as_bytes(tensor: Tensor) -> Tensor:
    """The same memory, in the one dtype that every backend carries."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
