"""Tell whether one of the caller's tensors or arrays has been written to.

>>> array = np.zeros(3)
>>> watched = WatchedTensor(array, sampled=False)
>>> array[0] = 1
>>> watched.is_written(watched.fingerprint())
True
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from ..shipping.places import version_of
from .data_writes import counter_of

SAMPLED = 2**12  # numbers of each tensor, at least. Reading them all would take longer than a step on GPUs.
INTEGERS = {1: torch.int8, 2: torch.int16}  # stand in for the narrow floats that NumPy lacks


class Fingerprint(NamedTuple):
    checksum: int  # a write through NumPy shows only here
    version: int = 0
    address: int = 0
    requires_grad: bool = False


class WatchedTensor:
    def __init__(self, tensor: Any, sampled: bool) -> None:
        self.tensor = tensor
        self.sampled = sampled
        is_parameter = isinstance(tensor, nn.Parameter)
        self.view = self._numbers(Tensor.numpy) if is_parameter else None
        self.data_writes = counter_of(tensor) if is_parameter else None
        self.first = self.fingerprint()

    def numbers(self) -> np.ndarray:
        """A layer may resize a buffer. That frees the memory of a view, and `.numpy()` would forbid it."""
        return self._numbers(np.from_dlpack) if self.view is None else self.view

    def fingerprint(self) -> Fingerprint:
        numbers = self.numbers()
        checksum = xxh3_64_intdigest(numbers.ravel("K"))  # type: ignore[arg-type]
        if isinstance(self.tensor, np.ndarray):
            return Fingerprint(checksum)
        version = version_of(self.tensor) + (0 if self.data_writes is None else self.data_writes._version)
        address = self.tensor.data_ptr() if numbers.size else 0
        return Fingerprint(checksum, version, address, self.tensor.requires_grad)

    def is_written(self, latest: Fingerprint) -> bool:
        """Freezing is a change, and no write."""
        return latest._replace(requires_grad=self.first.requires_grad) != self.first

    def _numbers(self, as_array: Callable[[Tensor], np.ndarray]) -> np.ndarray:
        array = tensor = self.tensor
        if isinstance(tensor, Tensor):
            array = np.empty(0)
            with suppress(RuntimeError, TypeError, ValueError, BufferError):  # it is sparse or lazy
                if tensor.is_cpu:
                    array = as_array(tensor.detach().view(INTEGERS.get(tensor.itemsize, tensor.dtype)))
        if self.sampled and array.flags.c_contiguous:
            array = array.reshape(-1)[:: array.size // SAMPLED | 1]  # odd, to fall in step with few rows
        return array
