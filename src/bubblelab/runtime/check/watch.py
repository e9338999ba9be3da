"""Watch a real step for what only it can show. That is too late to weigh by, but in time to stop the update.

A count of something that comes through the layers, such as a mask, is *late*. So is a write to shared state
that the probe did not meet: a mask may be stored only once a batch has padding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..batches.microbatches import Microbatch
from ..step.loss import LossFn, Term
from .counts import CountingMode, Counts, totals
from .writes import LateWrites, Write


@dataclass
class Watch:
    """Of one call, on one process. Micro-batches go by their numbers in the call."""

    microbatches: Sequence[Microbatch]
    late_writes: LateWrites | None  # if any stages share anything
    terms: list[Term] = field(default_factory=list)  # none, to predict
    counts_layers: bool = False
    counts_loss: bool = False
    counts: dict[int, Counts] = field(default_factory=lambda: defaultdict(dict))
    writes: dict[Write, int] = field(default_factory=dict)  # each with the first micro-batch that made it

    @contextmanager
    def around_forward(self, first: int, stage: int, microbatch: int) -> Iterator[None]:
        """The step's micro-batch 0 is number `first` of the call."""
        number = first + microbatch
        with CountingMode() if self.counts_layers else nullcontext() as mode:
            yield
        if mode:
            self._note(number, mode.counts, f"stage {stage}")
        if self.late_writes:
            self.writes |= dict.fromkeys(self.late_writes.latest(but=self.writes), number)

    def counting_loss(self, loss_fn: LossFn, number: int, output: Any, targets: Any) -> Tensor:
        with CountingMode(output, targets) as mode:
            loss = loss_fn(output, targets)
        self._note(number, mode.branch | mode.counts | mode.choices | totals(output, "output"), "loss")
        return loss

    def _note(self, number: int, counts: Counts, where: str) -> None:
        self.counts[number] |= {name._replace(late_in=where): value for name, value in counts.items()}
