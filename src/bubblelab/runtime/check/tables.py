"""Find every micro-batch's counts.

Before the step no real output exists, so a copy of the loss is called on the real targets, with an earlier
output standing in. What comes through the layers is left to watch.py.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..batches.microbatches import Microbatch
from ..processes.failures import Failed, Failure
from ..shipping.containers import flatten, map_tensors
from ..step.loss import LossFn
from .copies import Copier, ScratchCopy, widened
from .counts import MEAN_CROSS_ENTROPY, CountingMode, Counts, totals, totals_in_targets
from .divisor import Table, own_counts
from .runs import AS_GIVEN, Runner

_in_float32 = partial(widened, at_least=torch.float32)  # a sum in bfloat16 cannot count to 257


class LossCounter:
    """Every process has one, and gets the same tables. The rank with the last layer calls the loss."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.stand_ins: dict[tuple, Any] = {}
        self.fresh: Microbatch | None = None  # whose own output was the last to be taken
        self.first: CountingMode | None = None  # what the loss counted in its first call on such targets,
        self.kind: object = None  # which are alike in all but their tensors' numbers and sizes
        self.is_late = False
        self.may_branch_late = False  # by the output's numbers, or by a plain value in it, such as a task

    def table(self, microbatches: Sequence[Microbatch], calls_loss: bool, with_sizes: bool = False) -> Table:
        """The sizes of plain means matter only among micro-batches whose samples differ in shape."""
        part = self.runner.part
        last_rank = self.runner.options.schedule.placement[part.last_stage]
        table: list[Counts] = []
        while True:
            rows: Any = None
            if dist.get_rank() == last_rank:
                try:
                    rows = list(self._rows(microbatches[len(table) :], calls_loss, with_sizes))
                except Exception as error:
                    rows = Failure.of(error)
            news = rows, self.is_late, self.may_branch_late
            rows, self.is_late, self.may_branch_late = part.channel.broadcast(news, last_rank)
            if isinstance(rows, Failure):
                raise Failed(rows)
            table += rows
            if len(table) == len(microbatches):
                return table
            unsuited = microbatches[len(table)]
            for output in self.runner.run([unsuited], [], AS_GIVEN).outputs:
                self.take(unsuited, output)

    def take(self, microbatch: Microbatch, output: Any) -> None:
        """Keep a real output, to stand in for others of its shape."""
        is_frozen = not any(each.requires_grad for each in flatten(output)[1])

        def stand_in(tensor: Tensor) -> Tensor:
            wants_grad = tensor.requires_grad or (is_frozen and tensor.is_floating_point())
            return _in_float32(tensor.detach()).requires_grad_(wants_grad)

        if len(self.stand_ins) > 2:  # a batch has at most two sizes, and an output may be large
            self.stand_ins.clear()
        self.stand_ins[_shape(microbatch)] = map_tensors(stand_in, output)
        self.fresh = microbatch
        self.is_late |= bool(totals(output, "output"))
        _, found = flatten(output, lambda each: isinstance(each, Tensor | type | str | int))
        self.may_branch_late |= any(isinstance(each, str | int) for each in found)

    def _rows(
        self, microbatches: Sequence[Microbatch], calls_loss: bool, with_sizes: bool
    ) -> Iterator[Counts]:
        """It stops short at a micro-batch that no stand-in suits, whose own output must then be taken."""
        for microbatch in microbatches:
            try:
                counts = self._counts(microbatch, with_sizes) if calls_loss else {}
            except Exception:
                if microbatch is not self.fresh:
                    return
                self.is_late = True  # the loss cannot be called apart from the layers
                self.first = self.first or CountingMode()
                counts = {}
            yield own_counts(self.runner.options, microbatch) | counts

    def _counts(self, microbatch: Microbatch, with_sizes: bool) -> Counts:
        targets = map_tensors(_in_float32, microbatch.load_targets())
        shapes = [_shape(microbatch)]
        if (kind := _kind_of_targets(microbatch)) != self.kind:
            self.kind, self.first = kind, None
        if (first := self.first) and not (with_sizes and first.sizes):
            if not first.counts:
                return first.branch | totals_in_targets(targets)
            if len(first.counts) == 1 and first.padding is not None:  # the usual loss, which needs no call
                return first.branch | {name: float((targets != first.padding).sum()) for name in first.counts}
            if all(name.function == MEAN_CROSS_ENTROPY for name in first.counts):  # any length will do
                shapes += [shape for shape in self.stand_ins if shape[0] == len(microbatch.samples)]
        stand_in = next(self.stand_ins[shape] for shape in shapes if shape in self.stand_ins)
        with self._loss as loss_fn, torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            output = map_tensors(Tensor.clone, stand_in)  # the loss may work in place
            with CountingMode(output, targets, skips_cross_entropy=True) as mode:
                loss_fn(output, targets)
        mode.origins.clear()
        self.is_late |= mode.needs_output
        self.may_branch_late |= bool(mode.choices)
        if self.first is None:
            self.first = mode
            return self._counts(microbatch, with_sizes)
        return mode.branch | mode.counts | (mode.sizes if with_sizes else {}) | totals_in_targets(targets)

    @cached_property
    def _loss(self) -> ScratchCopy[LossFn]:
        return Copier(self.runner.model.loss_fn).copy(torch.float32)


def _kind_of_targets(microbatch: Microbatch) -> tuple:
    assert microbatch.targets
    structure, parts = microbatch.targets
    return structure, [(getattr(part.value, "dtype", None), getattr(part.value, "ndim", 0)) for part in parts]


def _shape(microbatch: Microbatch) -> tuple:
    return len(microbatch.samples), microbatch.form.sample_size
