"""Cut a batch into micro-batches. A batch is a tensor, or any container of tensors, with samples first."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..schedules.generators import even_ranges
from .comm.messages import flatten, unflatten
from .devices import device

USUAL = (torch.int64, torch.float32, torch.float64, torch.bool)


@dataclass(frozen=True)
class Pieces:
    """`pieces[m]` is a copy of micro-batch m on this rank's device, so a layer may change it in place."""

    structure: bytes
    tensors: list[Tensor]
    rows_per_sample: list[int]  # 0 for a tensor that all samples share
    ranges: list[range]

    def __getitem__(self, microbatch: int) -> Any:
        samples = self.ranges[microbatch]
        parts = [
            tensor[rows * samples.start : rows * samples.stop] if rows else tensor
            for tensor, rows in zip(self.tensors, self.rows_per_sample)
        ]
        return unflatten(self.structure, [part.to(device(), copy=True) for part in parts])

    def __reduce__(self) -> tuple:
        """A tensor pickles itself through torch.save, which would be a large part of a small model's step."""
        plain = [
            t.numpy() if type(t) is Tensor and t.layout == torch.strided and t.dtype in USUAL else t
            for t in self.tensors
        ]
        return _rebuilt, (self.structure, plain, self.rows_per_sample, self.ranges)


def _rebuilt(structure: bytes, plain: list[Any], rows_per_sample: list[int], ranges: list[range]) -> Pieces:
    return Pieces(structure, [torch.as_tensor(each) for each in plain], rows_per_sample, ranges)


def split_batch(inputs: Any, targets: Any, microbatches: int) -> tuple[Pieces, Pieces]:
    """Near-equal micro-batches. Targets may be flattened, with several rows for each sample."""
    structure, tensors = _compact(inputs)
    size = next((len(tensor) for tensor in tensors if tensor.dim()), None)
    if size is None:
        raise ValueError(f"inputs must be or hold a tensor with one row for each sample; got {inputs!r:.60}.")
    if size < microbatches:
        raise ValueError(
            f"A batch of {size} cannot make {microbatches} micro-batches; use a larger batch or a smaller M."
        )
    ranges = even_ranges(size, microbatches)
    input_pieces = Pieces(structure, tensors, [int(t.shape[:1] == (size,)) for t in tensors], ranges)

    structure, tensors = _compact(targets)
    rows = [len(t) // size if t.dim() and len(t) % size == 0 else 0 for t in tensors]
    if targets is not None and not any(rows):
        got = f"{len(tensors[0])} rows" if tensors and tensors[0].dim() else f"{targets!r:.60}"
        raise ValueError(
            f"targets must be or hold a tensor with a row for each of the {size} samples; got {got}."
        )
    return input_pieces, Pieces(structure, tensors, rows, ranges)


def _compact(batch: Any) -> tuple[bytes, list[Tensor]]:
    """Copies, because pickling a slice of a data set would send the whole data set."""
    structure, tensors = flatten(batch)
    return structure, [tensor.detach().to("cpu", copy=True) for tensor in tensors]
