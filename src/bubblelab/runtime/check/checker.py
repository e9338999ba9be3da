"""The caller's side of the check: when to make it, and what to tell."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from ..batches import Microbatches, Premade
from ..placement import Layer
from .dropped import dropped_from_inputs, dropped_from_model
from .explanations import CUTS_REMEDY
from .mismatch import Finding, Teller
from .trial import Verdict, check

Split = Microbatches | Premade


class Checker:
    """The trial is made on the first batch, and again on any batch that is cut in another way."""

    def __init__(self, model: object, layers: list[Layer], trials: bool) -> None:
        self.model = model
        self.layers = layers
        self.trials = trials
        self.teller = Teller()
        self.checked: set[tuple] = set()
        self.if_it_runs: list[Finding] = []
        self.last_way: tuple = ()

    def before(
        self,
        given: object,
        inputs: Split,
        targets: Split,
        training: bool,
        on_ranks: Callable[[Callable[..., Verdict]], list[Verdict]],
    ) -> None:
        """`given` is the inputs as the user gave them. `on_ranks` calls a function of (rank, batch)."""
        way = (training, len(inputs) > 1, _way_cut(inputs), _way_cut(targets))
        self.if_it_runs = []
        if way in self.checked:
            return
        findings = list(dropped_from_model(self.model, self.layers, inputs[0]))
        if training:
            findings += dropped_from_inputs(given)
        verdicts = on_ranks(partial(check, training=training)) if self.trials else []
        for verdict in verdicts:
            findings += verdict.findings
            self.if_it_runs += verdict.if_it_runs
        self.last_way = way
        if all(verdict.conclusive for verdict in verdicts):
            self.checked.add(way)
        self.teller.tell(findings)

    def after(self, findings: Iterable[Finding]) -> None:
        """The batch has run. The loss may have met something new in it."""
        self.teller.tell([*self.if_it_runs, *findings])

    def after_failure(self, inputs: Split) -> str:
        """What to add to the error. If the trial failed too, a wrong guess at the cut may be the cause."""
        if not self.if_it_runs:
            return ""
        self.checked.discard(self.last_way)
        if isinstance(inputs, Premade) or not any(part.guessed for part in inputs.parts):
            return ""
        if isinstance(inputs[0], Tensor):  # the samples may still lie along another dimension, but rarely
            return ""
        taken = f"The inputs were taken as {inputs}; lists and arrays are not cut."
        return f"\n{taken} If that is wrong, {CUTS_REMEDY}."


def _way_cut(split: Split) -> tuple[int | None, ...]:
    return () if isinstance(split, Premade) else tuple(part.dim for part in split.parts)
