"""Run micro-batches through the whole pipeline, on scratch copies. Every process calls these at once.

Each rank copies only its own layers, so no process holds the whole model.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...models.modules import saved_buffers
from ..batches.microbatches import Microbatch, together
from ..host.random_state import RandomState, kept_random_state
from ..host.settings import FULL_PRECISION, changed_settings
from ..options import Options
from ..processes.failures import Failed, Failure, failure_of, first_of
from ..recording.recorder import StepRecorder
from ..shipping.containers import flatten, map_tensors
from ..shipping.places import Holders, Place
from ..step.executor import RankPart, pipeline_step
from ..step.loss import Loss, Term
from .copies import Copier, is_small, widened
from .divisor import Share
from .mismatch import MismatchError
from .noiseless import Noiseless

FOLD = 262_139  # numbers; a prime, so as to fall in step with no row of a matrix

T = TypeVar("T")


class Model(NamedTuple):
    """What one rank holds."""

    layers: nn.Module  # all of them, by their numbers in the whole model
    stages: dict[int, nn.Module]
    loss_fn: Any  # None, but on the last virtual stage
    shared: list[Place]  # the places of which other ranks have a copy too


class Conditions(NamedTuple):
    """How the copies are run. By default it is in float32 or wider, so that 16-bit rounding hides nothing."""

    at_least: torch.dtype | None = torch.float32
    noiseless: bool = False
    eval_mode: bool = False  # even though the checker is for training
    no_grad: bool = False  # to predict, where a layer may count on it, as `.numpy()` does
    keeps_zeros: bool = False  # among the weights, where other values are out of their range
    nudged: bool = False  # off a perfect fit, where the gradients are all rounding
    in_turn: bool = False  # as one process would: each backward follows its own forward, which runs once


AS_GIVEN = Conditions(at_least=None)  # with the types, the autocast and the buffers of the real step


class Run(NamedTuple):
    """What came of a run. The first three are this rank's, and the rest is the same on all."""

    outputs: list[Any]
    grads: dict[str, Tensor]
    state: dict[str, Tensor]  # the small weights and the buffers afterwards
    loss: float
    output_grads: float  # the sum of the squares of the outputs' gradients, if no backward ran
    is_random: bool


class TrialLoss(Loss):
    """A loss that keeps the outputs that pass into it. With no terms, that is all that it does."""

    def __init__(self, terms: Sequence[Term], takes_grads: bool) -> None:
        super().__init__(terms)
        self.takes_grads = takes_grads  # of the outputs, in a trial with no backward
        self.first = 0  # the number of the step's first micro-batch
        self.outputs: dict[int, Any] = {}
        self.output_grads = 0.0
        self.error: Exception | None = None

    def forward(self, number: int, microbatch: Microbatch, output: Any) -> list[Tensor]:
        number += self.first
        self.outputs[number] = map_tensors(
            lambda x: x.detach().clone().requires_grad_(x.requires_grad), output
        )
        if not self.terms:
            return []
        if not self.takes_grads:
            return super().forward(number, microbatch, output)
        # Two wrong weights can give the right loss, but not the right gradient too.
        leaves = map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), output)
        losses = super().forward(number, microbatch, map_tensors(Tensor.clone, leaves))
        sized = [each for each in floats_in(leaves) if each.dim()]
        if losses and sized:
            grads = torch.autograd.grad(losses, sized, materialize_grads=True)
            self.output_grads += sum(norm(each) ** 2 for each in grads)
        return []


@dataclass
class Runner:
    """An error in a layer or the loss raises Failed, on every process."""

    part: RankPart
    model: Model
    options: Options
    training: bool
    autocast: torch.dtype | None
    holders: Holders  # of the model's shared places
    moving_buffers: Sequence[str] = ()  # those that a forward writes to

    def run(self, microbatches: Sequence[Microbatch], shares: Sequence[Share], how: Conditions) -> Run:
        """With no shares, the loss is not called."""
        scratch = self.copier.copy(how.at_least)
        with scratch as model, isolated():
            before = RandomState.capture()
            loss = self.step(model, microbatches, shares, how, StepRecorder())
            is_random = before.has_moved()
        is_random |= any(
            not isinstance(each, torch.Generator) for each, _ in scratch.generators.moved().values()
        )
        ranks = self.gather((loss.total(), loss.output_grads, is_random), loss.error)
        totals: Any = map(sum, zip(*ranks))  # a rank without the loss gives 0 for it
        parameters = dict(model.layers.named_parameters())
        grads = {name: _folded(each.grad) for name, each in parameters.items() if each.grad is not None}
        small = {name: each for name, each in parameters.items() if is_small(each)}
        outputs = [output for _, output in sorted(loss.outputs.items())]
        return Run(outputs, grads, small | saved_buffers(model.layers), *totals)

    def step(
        self,
        model: Model,
        microbatches: Sequence[Microbatch],
        shares: Sequence[Share],
        how: Conditions,
        recorder: StepRecorder,
    ) -> TrialLoss:
        """As many steps as these micro-batches need, on a copy of the model."""
        if how.eval_mode or not self.training:
            model.layers.eval()
        if how.at_least:
            widen = partial(widened, at_least=how.at_least)
            microbatches = [together([each], widen) for each in microbatches]
            for name in self.moving_buffers:
                _perturb(model.layers.get_buffer(name))
            for parameter in model.layers.parameters() if self.training and not how.keeps_zeros else ():
                _move_off_zero(parameter)
            for parameter in model.layers.parameters() if how.nudged else ():
                if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                    parameter.data = parameter.data * (1 - 1e-6)
        autocast = None if how.at_least else self.autocast
        recompute = self.part.recompute and not how.in_turn
        part = replace(self.part, stages=model.stages, sizes=None, recompute=recompute)
        backward = self.training and bool(shares)
        takes_grads = not backward and how.at_least is not None
        loss = TrialLoss([share.term(model.loss_fn) for share in shares], takes_grads)
        room = 1 if how.in_turn else self.options.schedule.microbatches
        with (
            torch.set_grad_enabled(not how.no_grad),
            Noiseless(how.at_least) if how.noiseless else nullcontext(),
        ):
            for first in range(0, len(microbatches), room):
                loss.first = first
                error = pipeline_step(
                    part, microbatches[first : first + room], loss, recorder, backward, autocast
                )
                loss.error = loss.error or error
        return loss

    def gather(self, own: T, error: Exception | None = None) -> list[T]:
        """The value of each rank of the first replica, unless some process has an error."""
        values, failures = zip(*self.part.channel.all_gather((own, failure_of(error))))
        if failure := first_of(failures):
            raise Failed(failure)
        return list(values[: self.part.channel.grid.stages])

    @cached_property
    def copier(self) -> Copier[Model]:
        failure = None
        try:
            copier = Copier(self.model)
        except Exception as error:  # a layer that its rank built need not be picklable
            failure = Failure.of(error)
        if failure := first_of(self.part.channel.all_gather(failure)):
            raise MismatchError(
                f"The check works on copies of the layers, and could not make them ({failure.kind}: "
                f"{failure.message:.200}). Remedy: compare the result yourself, then give reduction= and "
                "check=False."
            )
        return copier


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(widened(tensor.detach().to_dense(), torch.float32)))


def floats_in(value: object) -> list[Tensor]:
    return [each for each in flatten(value)[1] if each.is_floating_point()]


@contextmanager
def isolated() -> Iterator[None]:
    """At full precision and uncompiled, and leaving the random generators as they were."""
    with (
        kept_random_state(),
        changed_settings(FULL_PRECISION),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _folded(grad: Tensor) -> Tensor:
    """A large gradient, cut into lengths that are added up with mixed signs. A difference survives that.

    So a rank need not hold one run's gradients through the next.
    """
    if grad.numel() <= 2 * FOLD:
        return grad
    lengths = grad.to_dense().flatten().split(FOLD)
    signs = random.Random(0).choices([-1, 1], k=len(lengths))
    total = torch.zeros_like(lengths[0])
    for length, sign in zip(lengths, signs):
        total[: len(length)].add_(length, alpha=sign)
    return total


def _perturb(buffer: Tensor) -> None:
    """A buffer that has converged, as spectral_norm's soon does, would not show that it moves M times."""
    if buffer.is_floating_point():
        buffer.mul_(1 + _pattern_like(buffer) / 2)


def _move_off_zero(parameter: nn.Parameter) -> None:
    """A gate, a head or an adapter that starts at 0 would hide the layers before it until it is trained."""
    is_plain = not nn.parameter.is_lazy(parameter) and parameter.layout == torch.strided
    if is_plain and parameter.requires_grad and not parameter.count_nonzero():
        parameter.data = torch.empty_like(parameter).copy_(_pattern_like(parameter) / 10)


def _pattern_like(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).cos().view(tensor.shape)
