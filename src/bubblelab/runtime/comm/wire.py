"""Tensors as contiguous bytes, and the small headers that say how to receive them."""

import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

HEADER_BYTES = 32 * 1024  # always sent whole; a longer header's remainder follows as a second message


class Layout(NamedTuple):
    """Strides are kept, because `view` in the next layer may depend on them."""

    shape: list[int]  # of the tensor as it lies in memory, outermost dimension first
    order: list[int]  # the permutation that turns that into the tensor
    dtype: torch.dtype


def to_wire(tensor: Tensor, device: torch.device) -> tuple[Tensor, Layout]:
    dims = list(range(tensor.dim()))
    outermost_first = dims if tensor.is_contiguous() else sorted(dims, key=lambda d: -tensor.stride()[d])
    if outermost_first != dims:
        tensor = tensor.permute(outermost_first)
    tensor = tensor.resolve_conj().resolve_neg().contiguous().to(device)
    return tensor, Layout(list(tensor.shape), [outermost_first.index(d) for d in dims], tensor.dtype)


def from_wire(buffer: Tensor, layout: Layout, device: torch.device) -> Tensor:
    buffer = buffer.to(device)
    return buffer if layout.order == sorted(layout.order) else buffer.permute(layout.order).detach()


def as_bytes(tensor: Tensor) -> Tensor:
    """The same memory, in the one dtype that every backend carries."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Headers:
    """Tagged messages on a gloo group of their own, where they never queue behind a payload."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.expected: dict[int, tuple[bytearray, Any]] = {}

    def expect(self, peer: int, number: int) -> None:
        self.expected[number] = self._receive(HEADER_BYTES, peer, 2 * number)

    def send(self, header: Any, peer: int, number: int) -> list[Any]:
        """The handles, which the caller must keep and wait for."""
        body = pickle.dumps(header)
        data = bytearray(max(HEADER_BYTES, 8 + len(body)))
        data[: 8 + len(body)] = len(body).to_bytes(8) + body
        whole = torch.frombuffer(data, dtype=torch.uint8)
        pieces = [whole] if len(data) == HEADER_BYTES else [whole[:HEADER_BYTES], whole[HEADER_BYTES:]]
        return [self.group.send([piece], peer, 2 * number + index) for index, piece in enumerate(pieces)]

    def take(self, peer: int, number: int) -> Any:
        data, work = self.expected.pop(number)
        work.wait()
        if (missing := 8 + int.from_bytes(data[:8]) - HEADER_BYTES) > 0:
            rest, work = self._receive(missing, peer, 2 * number + 1)
            work.wait()
            data = data + rest
        return pickle.loads(memoryview(data)[8:])

    def _receive(self, size: int, peer: int, tag: int) -> tuple[bytearray, dist.Work]:
        data = bytearray(size)
        return data, self.group.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, tag)
