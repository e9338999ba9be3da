"""The caller's side of Pipeline.predict: run the forwards, and join their outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from ..batches.microbatches import Microbatch, together, uneven_lengths
from ..batches.outputs import find_dims, join
from ..batches.sample_dims import Dims
from ..check import mismatch
from ..check.runs import norm
from ..check.trial import TOLERANCE
from ..shipping.containers import flatten
from ..training.rank import Outcome, Rank
from .workers import Workers


class Predictor:
    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.compares = workers.options.compares
        self.dims: Dims = None  # where the output has its samples,
        self.kind: tuple = ()  # for inputs and outputs of this kind
        self.lengths_tried: set[tuple] = set()  # the ways in which longest samples have differed

    def predict(self, microbatches: list[Microbatch]) -> Any:
        outputs, _ = self._outputs(Rank.predict, microbatches)
        if self.workers.options.premade:
            return outputs
        if len(outputs) == 1:
            return outputs[0]
        kind = _kind(microbatches[0], outputs[0])
        if kind != self.kind:
            (larger,), _ = self._outputs(Rank.predict, [together(microbatches[:2])])
            self.dims = find_dims(outputs[0], larger)
            if self.compares:
                self._compare(microbatches[:2], outputs[:2], larger)
            self.kind = kind
        joined = join(outputs, self.dims)
        for way, other in uneven_lengths(microbatches).items():
            if self.compares and way not in self.lengths_tried:
                two = [microbatches[0], microbatches[other]]
                (larger,), _ = self._outputs(Rank.predict, [together(two)])
                self._compare(two, [outputs[0], outputs[other]], larger)
        return joined

    def _compare(self, two: list[Microbatch], outputs: list, larger: Any) -> None:
        """`larger` is the output of the two as one micro-batch."""
        if _gap(join(outputs, self.dims), larger):
            self._confirm(two)
        self.lengths_tried.update(uneven_lengths(two))

    def _confirm(self, two: list[Microbatch]) -> None:
        """The real outputs differ. Do they still, without noise and rounding?"""
        apart, drew_random = self._outputs(Rank.predict_on_copies, two)
        (whole,), _ = self._outputs(Rank.predict_on_copies, [together(two)])
        if not drew_random and (size := _gap(join(apart, self.dims), whole)):
            samples = sum(len(each.samples) for each in two)
            raise mismatch.differs(size, "the output", samples, *mismatch.OUTPUTS_MIX)

    def _outputs(
        self, method: Callable[..., Outcome], microbatches: Sequence[Microbatch]
    ) -> tuple[list, bool]:
        outcomes = self.workers.with_batches(method, [microbatches])
        self.workers.require_success(outcomes)
        outputs = {number: output for outcome in outcomes for number, output in outcome.outputs.items()}
        return [outputs[m] for m in range(len(microbatches))], any(each.drew_random for each in outcomes)


def _gap(apart: object, whole: object) -> float:
    """The largest relative difference, or 0. Integers are left out, since rounding may flip one."""
    pairs = zip(flatten(apart)[1], flatten(whole)[1])
    floats = [
        (ours, theirs) for ours, theirs in pairs if ours.is_floating_point() and ours.shape == theirs.shape
    ]
    gaps = [norm(ours - theirs) / (norm(theirs) or 1) for ours, theirs in floats]
    return max((gap for gap in gaps if gap > TOLERANCE), default=0.0)


def _kind(microbatch: Microbatch, output: Any) -> tuple:
    """What may move the samples to another dimension, as squeeze() does where there is only one."""
    assert microbatch.inputs
    input_dims = [(part.dim, getattr(part.value, "ndim", 1)) for part in microbatch.inputs.parts]
    one_sample = len(microbatch.samples) == 1
    return microbatch.inputs.structure, input_dims, one_sample, [tensor.ndim for tensor in flatten(output)[1]]
