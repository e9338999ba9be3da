"""A micro-batch: some of a batch's samples, which a rank copies to its device when their turn comes.

>>> from .cutting import Cutter
>>> first, second = Cutter(microbatches=2).cut(torch.arange(5), torch.arange(10))
>>> second.load_inputs(), second.load_targets()
(tensor([3, 4]), tensor([6, 7, 8, 9]))
>>> together([second, first]).load_inputs()
tensor([3, 4, 0, 1, 2])
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..host.devices import device
from ..shipping.containers import checksum, unflatten
from .longest import Longest, uneven
from .sample_dims import Part


class Data(NamedTuple):
    """A batch's inputs or its targets, taken apart. Its micro-batches all refer to this one copy."""

    structure: bytes
    parts: list[Part]

    def load(self, samples: range) -> Any:
        """A copy on this rank's device, so a layer may change it in place."""
        return unflatten(self.structure, [part.take(samples, device()) for part in self.parts])

    def __str__(self) -> str:
        return ", ".join(map(str, self.parts))


class Form(NamedTuple):
    """What every rank knows of a micro-batch, though only two of them hold its data."""

    dims: tuple[int | None, ...]  # along which each part of the inputs and targets was cut
    sample_size: int  # the numbers in one sample's inputs
    family: int  # micro-batches of one family can be joined
    switched_on: int  # a score of the batch's coefficients and flags. One near 0 or 1 may hide a term.
    longest: Longest = ()


class Microbatch(NamedTuple):
    inputs: Data | None  # sent only to the rank with the first virtual stage
    targets: Data | None  # and to that with the last
    samples: range
    form: Form

    def load_inputs(self) -> Any:
        assert self.inputs
        return self.inputs.load(self.samples)

    def load_targets(self) -> Any:
        assert self.targets
        return self.targets.load(self.samples)

    def singles(self) -> list["Microbatch"]:
        return [self._replace(samples=range(sample, sample + 1)) for sample in self.samples]

    def halves(self) -> list["Microbatch"]:
        middle = len(self.samples) // 2
        return [self._replace(samples=self.samples[:middle]), self._replace(samples=self.samples[middle:])]


def form_of(inputs: Data, targets: Data, samples: int, in_family: bool, switched_on: int) -> Form:
    """Without `in_family`, its family is 0: it will meet no micro-batches but those of its own batch."""
    parts = [*inputs.parts, *targets.parts]
    size = sum(part.size for part in inputs.parts if part.dim is not None) // samples
    family = checksum([inputs.structure, targets.structure, *map(_but_samples, parts)]) if in_family else 0
    return Form(tuple(part.dim for part in parts), size, family, switched_on)


def uneven_lengths(microbatches: Sequence[Microbatch]) -> dict[tuple, int]:
    """Each way in which their longest samples differ, with a micro-batch that differs so from the first."""
    found = uneven([each.form.longest for each in microbatches])
    return {(microbatches[0].form.dims, measure): number for measure, number in found.items()}


def checksum_of(microbatches: Sequence[Microbatch]) -> int:
    """The same in every process that was given the same batch. A script's class is pickled anew by each."""
    sides = {id(side): side for each in microbatches for side in (each.inputs, each.targets) if side}
    values = [unflatten(side.structure, [part.value for part in side.parts]) for side in sides.values()]
    return checksum([values, [(each.samples, each.form.dims) for each in microbatches]])


def together(
    microbatches: Sequence[Microbatch], change: Callable[[Tensor], Tensor] = Tensor.detach
) -> Microbatch:
    """Micro-batches of one family, as one, with `change(tensor)` in place of each tensor."""

    def join(sides: list[Any]) -> Data | None:
        if sides[0] is None:
            return None
        columns = zip(*(side.parts for side in sides))
        parts = [_joined(column, [each.samples for each in microbatches]) for column in columns]
        parts = [replace(p, value=change(p.value)) if isinstance(p.value, Tensor) else p for p in parts]
        return Data(sides[0].structure, parts)

    inputs = join([each.inputs for each in microbatches])
    targets = join([each.targets for each in microbatches])
    samples = sum(len(each.samples) for each in microbatches)
    return Microbatch(inputs, targets, range(samples), microbatches[0].form)


def _joined(parts: Sequence[Part], samples: list[range]) -> Part:
    first = parts[0]
    if first.dim is None:
        return first
    pieces = [part.take(own, torch.device("cpu")) for part, own in zip(parts, samples)]
    if isinstance(first.value, Tensor):
        return replace(first, value=torch.cat(pieces, first.dim))
    if isinstance(first.value, np.ndarray):
        return replace(first, value=np.concatenate(pieces, first.dim))
    return replace(first, value=type(first.value)(item for piece in pieces for item in piece))


def _but_samples(part: Part) -> object:
    """All of a part that two micro-batches must have in common to be joined."""
    if part.dim is None:
        return part.value
    shape = [size for dim, size in enumerate(getattr(part.value, "shape", ())) if dim != part.dim]
    return f"{part.dim} {part.rows} {shape} {getattr(part.value, 'dtype', '')}"
