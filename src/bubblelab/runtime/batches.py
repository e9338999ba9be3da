"""Cut a batch into micro-batches. A batch is a tensor, or any container of tensors, with samples first.

>>> inputs, targets = split_batch(torch.arange(5), torch.arange(10), microbatches=2)
>>> inputs[1], targets[1]
(tensor([3, 4]), tensor([6, 7, 8, 9]))
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..schedules.generators import even_ranges
from .comm.containers import flatten, unflatten
from .devices import device
from .processes.pickling import pickling_errors

SHARED = 0  # the rows for each sample of a tensor that all samples share


@dataclass(frozen=True)
class Microbatches:
    """`microbatches[m]` is a copy on this rank's device, so a layer may change it in place."""

    structure: bytes
    tensors: list[Tensor]
    rows_per_sample: list[int]
    ranges: list[range]  # the samples of each micro-batch

    def __getitem__(self, microbatch: int) -> Any:
        samples = self.ranges[microbatch]
        parts = []
        for tensor, rows in zip(self.tensors, self.rows_per_sample):
            part = tensor if rows == SHARED else tensor[rows * samples.start : rows * samples.stop]
            parts.append(part.to(device(), copy=True))
        return unflatten(self.structure, parts)


def split_batch(inputs: object, targets: object, microbatches: int) -> tuple[Microbatches, Microbatches]:
    """Near-equal micro-batches. Targets may be flattened, with several rows for each sample."""
    structure, tensors = _copy_to_cpu(inputs)
    size = next((len(tensor) for tensor in tensors if tensor.dim() > 0), None)
    if size is None:
        raise ValueError(f"inputs must be or hold a tensor with one row for each sample; got {inputs!r:.60}.")
    if size < microbatches:
        raise ValueError(
            f"A batch of {size} cannot make {microbatches} micro-batches; use a larger batch or a smaller M."
        )
    ranges = even_ranges(size, microbatches)
    rows = [1 if _rows_per_sample(tensor, size) == 1 else SHARED for tensor in tensors]
    split_inputs = Microbatches(structure, tensors, rows, ranges)

    structure, tensors = _copy_to_cpu(targets)
    rows = [_rows_per_sample(tensor, size) for tensor in tensors]
    if targets is not None and all(each == SHARED for each in rows):
        got = f"{len(tensors[0])} rows" if tensors and tensors[0].dim() > 0 else f"{targets!r:.60}"
        raise ValueError(
            f"targets must be or hold a tensor with a row for each of the {size} samples; got {got}."
        )
    return split_inputs, Microbatches(structure, tensors, rows, ranges)


def _rows_per_sample(tensor: Tensor, samples: int) -> int:
    if tensor.dim() == 0 or len(tensor) % samples != 0:
        return SHARED
    return len(tensor) // samples


def _copy_to_cpu(batch: object) -> tuple[bytes, list[Tensor]]:
    """Copies, because pickling a slice of a data set would send the whole data set."""
    with pickling_errors("The batch"):
        structure, tensors = flatten(batch)
    return structure, [tensor.detach().to(torch.device("cpu"), copy=True) for tensor in tensors]
