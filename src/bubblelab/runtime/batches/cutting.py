"""Cut a batch into micro-batches. A batch is a tensor, or any container of tensors."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from ...schedules.generators import even_ranges
from ..shipping.containers import JUST_THE_TENSOR, flatten
from ..shipping.pickling import pickling_errors
from .longest import longest_in
from .microbatches import Data, Microbatch, form_of
from .sample_dims import Dims, Part, mark_parts

MOST_COEFFICIENTS = 100  # in a batch. Any more floats are data.


@dataclass(frozen=True)
class Cutter:
    """How a pipeline cuts its batches. Pipeline explains the options."""

    microbatches: int  # of all replicas
    input_dims: Dims = "auto"
    target_dims: Dims = "auto"
    premade: bool = False
    reduction: str | None = None
    finds_longest: bool = True  # only a comparison with one process reads it

    def cut(
        self, inputs: object, targets: object, allow_fewer: bool = False, in_group: bool = False
    ) -> list[Microbatch]:
        """Near-equal micro-batches. `in_group` says that the batch shares its update with others."""
        if self.premade:
            pairs = self._premade_pairs(inputs, targets, allow_fewer)
            microbatches = [self._cut_into(1, self.as_one(x, y, in_group=True))[0] for x, y in pairs]
            if self.reduction == "mean":
                _require_clear_samples(microbatches)
            return microbatches
        batch = self.as_one(inputs, targets, in_group)
        size = len(batch.samples)
        if size < self.microbatches and not allow_fewer:
            raise ValueError(
                f"A batch of {size} cannot make {self.microbatches} micro-batches; "
                "use a larger batch or a smaller M."
            )
        assert batch.targets
        nothing_is_cut = all(part.dim is None for part in batch.targets.parts)
        if targets is not None and self.target_dims == "auto" and nothing_is_cut:
            rows = [len(part.value) for part in batch.targets.parts if part.value.ndim]
            got = f"{rows[0]} rows" if rows else f"{targets!r:.60}"
            raise ValueError(
                f"targets must be or hold a tensor with a row for each of the {size} samples; got {got}. "
                "If the samples lie along another dimension, give input_dims= and target_dims=; for a list "
                "with an item a sample, target_dims='items'."
            )
        return self._cut_into(min(size, self.microbatches), batch)

    def as_one(self, inputs: object, targets: object, in_group: bool = False) -> Microbatch:
        """The batch as a single micro-batch. Targets may be flattened, with several rows for each sample."""
        input_structure, input_parts = _parts(inputs, self.input_dims, "input_dims")
        size = _samples(input_parts, inputs)
        if size == 0:
            raise ValueError("A batch of 0 cannot make a micro-batch; give at least one sample.")
        target_dims = "auto" if targets is None else self.target_dims
        target_structure, target_parts = _parts(targets, target_dims, "target_dims")
        input_data = Data(input_structure, [_settled(part, size, most_rows=1) for part in input_parts])
        target_data = Data(target_structure, [_settled(part, size) for part in target_parts])
        form = form_of(input_data, target_data, size, in_group, _switched_on(inputs) + _switched_on(targets))
        return Microbatch(input_data, target_data, range(size), form)

    def _cut_into(self, count: int, batch: Microbatch) -> list[Microbatch]:
        assert batch.inputs
        ranges = even_ranges(len(batch.samples), count)
        measured = batch.inputs.parts if self.finds_longest else []
        forms = [batch.form._replace(longest=each) for each in longest_in(measured, ranges)]
        return [batch._replace(samples=samples, form=form) for samples, form in zip(ranges, forms)]

    def _premade_pairs(self, inputs: object, targets: object, allow_fewer: bool) -> list[tuple]:
        count = self.microbatches
        if not isinstance(inputs, list | tuple):
            raise ValueError(
                f"With premade=True, inputs must be a list of micro-batches; got {inputs!r:.60}."
            )
        if len(inputs) != count and not (allow_fewer and 0 < len(inputs) < count):
            raise ValueError(f"The schedule has {count} micro-batches, but inputs has {len(inputs)}.")
        if targets is None:
            targets = [None] * len(inputs)
        if not isinstance(targets, list | tuple) or len(targets) != len(inputs):
            raise ValueError(
                f"With premade=True, targets must be a list of {len(inputs)}; got {targets!r:.60}."
            )
        return list(zip(inputs, targets))


def _require_clear_samples(microbatches: list[Microbatch]) -> None:
    """A graph has nodes, edges and perhaps one target, so its first tensor need not count the samples."""
    firsts = [(each.targets.parts[0], each) for each in microbatches if each.targets and each.targets.parts]
    rows = {len(part.value) / len(each.samples) for part, each in firsts if part.guessed and part.value.ndim}
    if len(rows) > 1 and any(None in each.form.dims for each in microbatches):
        raise ValueError(
            "reduction='mean' counts samples by the first input tensor's rows, but the targets' rows are not "
            "in proportion to those. Say what the loss divides by instead: loss_weight=len for one tensor of "
            "targets, or for a tuple something like lambda y: len(y[1])."
        )


def _parts(batch: object, dims: Dims, option: str) -> tuple[bytes, list[Part]]:
    """Where `dims` does not say, a tensor is guessed to have its samples first."""
    marked = mark_parts(batch, dims, option)
    with pickling_errors("The batch"):
        is_bare = isinstance(marked, Part | Tensor)
        structure, found = (JUST_THE_TENSOR, [marked]) if is_bare else flatten(marked, _is_part)
    parts = []
    for each in found:
        part = each if isinstance(each, Part) else Part(each, 0 if each.dim() > 0 else None, guessed=True)
        parts.append(replace(part, value=_copied(part.value)))
    return structure, parts


def _is_part(value: object) -> bool:
    return isinstance(value, Part | Tensor)


def _samples(parts: list[Part], inputs: object) -> int:
    for part in parts:
        if part.dim is not None:
            return part.length
    raise ValueError(f"inputs must be or hold a tensor with one row for each sample; got {inputs!r:.60}.")


def _settled(part: Part, samples: int, most_rows: float = float("inf")) -> Part:
    """The part with its rows for each sample. If it was only guessed to hold samples, it may be shared."""
    if part.dim is None:
        return part
    rows, left_over = divmod(part.length, samples)
    if part.guessed and (left_over or not 1 <= rows <= most_rows):
        return replace(part, dim=None)
    if left_over or rows == 0:
        raise ValueError(f"The batch has {samples} samples, so it cannot hold {part}.")
    return replace(part, rows=rows)


def _switched_on(batch: object) -> int:
    """A score that rises when a flag is set, or a single number gets ten times as far from 0 or from 1.

    >>> [_switched_on({"beta": beta}) for beta in (0.0, 1e-6, 0.2, 0.7, 1.0)]
    [10, 13, 18, 18, 10]
    """
    if isinstance(batch, Tensor):
        return 0
    _, found = flatten(batch, lambda each: isinstance(each, float | bool | Tensor | np.ndarray))
    singles = [each for each in found if np.ndim(each) == 0][:MOST_COEFFICIENTS]
    numbers = [each if isinstance(each, float | bool) else each.item() for each in singles]
    distances = [abs(x - end) for x in numbers if isinstance(x, float) for end in (0, 1)]
    return sum(x is True for x in numbers) + sum(x >= 10**n for x in distances for n in range(-9, 1))


def _copied(value: Any) -> Any:
    """Pickling a slice of a data set would send the whole data set. A tensor's copy is on the CPU."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)
