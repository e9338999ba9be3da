"""Tell whether micro-batches differ in their longest sample.

A layer that pads or trims to the longest, as pad_packed_sequence does, is exact until they do. Truncation can
hide that for many batches. What is found here only decides when to compare with one process.

>>> lengths = Part(torch.tensor([9, 4, 7, 9, 2, 3]), dim=0)
>>> longest = longest_in([lengths], [range(0, 2), range(2, 4), range(4, 6)])
>>> longest, uneven(longest)
([(9,), (9,), (3,)], {0: 2})
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from .sample_dims import Part

PADDING_IDS = (-1, 0, 1, 2, 3)  # the usual ones, beside a vocabulary's last
Longest = tuple[float, ...]  # the most of each measure among a micro-batch's samples


def longest_in(inputs: Sequence[Part], microbatches: Sequence[range]) -> list[Longest]:
    found: list[Longest] = [()] * len(microbatches)
    for part in inputs:
        if part.dim is not None and (measures := _measures(part.value, part.dim)):
            starts = [part.rows * samples.start for samples in microbatches]
            most = np.maximum.reduceat(np.nan_to_num(measures), starts, axis=1)
            found = [(*known, *new) for known, new in zip(found, most.T.tolist())]
    return found


def uneven(longest: Sequence[Longest]) -> dict[int, int]:
    """Each measure in which micro-batches differ, with one of them that differs from the first."""
    return {
        measure: number
        for number, own in enumerate(longest)
        for measure, (first, value) in enumerate(zip(longest[0], own))
        if value != first
    }


def _measures(value: Any, dim: int) -> list[np.ndarray]:
    """Each has a number for every sample, which may say how long it is."""
    if isinstance(value, list | tuple):
        with suppress(TypeError):  # the items have no length
            return [np.array([each if isinstance(each, int | np.integer) else len(each) for each in value])]
        return []
    with suppress(TypeError, RuntimeError):  # NumPy has nothing sparse
        array = np.asarray(value.float() if value.dtype is torch.bfloat16 else value)
        if array.size and array.dtype.kind in "biuf":
            return _measures_of(np.moveaxis(array, dim, 0))
    return []


def _measures_of(samples: np.ndarray) -> list[np.ndarray]:
    """A single number may be a length. Otherwise: does the sample reach each end, or is there padding?"""
    if samples.size == len(samples):
        return [samples.ravel()]
    paddings = [0] if samples.dtype.kind == "f" else [*PADDING_IDS, samples.max()]
    ends = [np.moveaxis(samples, dim, 0)[end] for dim in range(1, samples.ndim) for end in (0, -1)]
    return [(end != padding).reshape(len(end), -1).any(axis=1) for end in ends for padding in paddings]
