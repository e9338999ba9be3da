"""Run some micro-batches together, as one process would, and then apart. Do the results agree?

With one micro-batch nothing is cut, so the step itself is the oracle. With `per_microbatch`, one process
would run them in turn. Every process calls this at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..batches.microbatches import Microbatch, together
from ..processes.failures import Failed, Failure
from . import mismatch
from .divisor import Rule, Share, Table, stated_rule
from .probe import Probe
from .runs import AS_GIVEN, Conditions, Run, Runner, floats_in, norm

TOLERANCE = 1e-4  # of a relative difference. Rounding in float32 gives about a hundredth of that.
FLOAT64_TOLERANCE = 1e-6  # for a model in float64; it leaves room for a small number added to a divisor


class Verdict(NamedTuple):
    rule: Rule | None = None  # the nearest; None if the batch gives nothing to go by
    size: float = 0.0  # of the largest relative difference
    error: mismatch.MismatchError | None = None  # if that is too large
    is_random: bool = False  # and no two runs would agree
    only_scalars: bool = False  # the layers have computed the loss
    has_right_grads: bool = False  # so any difference is in the state that the run leaves
    failure: Failure | None = None  # of a run


@dataclass
class Trial:
    runner: Runner
    probed: Probe
    microbatches: Sequence[Microbatch]
    table: Table
    rules: list[Rule]
    is_late: bool  # the loss counts something in the model's output

    def right_rule(self) -> Rule | None:
        """The rule that gives one process's result, or None if a loss of NaN or 0 leaves that open."""
        options = self.runner.options
        verdict = Verdict(self.rules[0])
        cannot_be_joined = options.premade and None in self.microbatches[0].form.dims
        if self._is_uncut or not cannot_be_joined:
            verdict = self._verdict()
        if verdict.failure:
            shares = self.rules[0].shares(self.table)
            self.runner.run(self.microbatches, shares, AS_GIVEN)  # raises if the step would
            if not (options.premade or self._is_uncut):
                raise mismatch.cannot_run(verdict.failure)
        if verdict.error and not verdict.is_random:
            raise verdict.error
        if self._is_uncut:
            return verdict.rule
        if self.probed.batch_norm:
            raise mismatch.known_to_differ(*mismatch.batch_norm(self.probed.batch_norm))
        if verdict.is_random and not stated_rule(options):
            raise mismatch.must_be_stated("a layer or the loss draws random numbers that are not PyTorch's")
        if verdict.only_scalars and verdict.rule and verdict.rule.divisor and not stated_rule(options):
            raise mismatch.must_be_stated("the layers compute the loss themselves, so its divisor is hidden")
        return verdict.rule

    def differs(self) -> bool:
        """Only a difference that is sure counts; a failure or a NaN does not."""
        verdict = self._verdict()
        return bool(verdict.error) and not verdict.is_random and math.isfinite(verdict.size)

    def _verdict(self) -> Verdict:
        """The first attempt is quick. The others rule out noise and rounding, so no alarm is false."""
        how = Conditions(noiseless=self.probed.met_noise)
        verdict = self._attempt(how)
        if (verdict.is_random or verdict.failure) and not how.noiseless:
            how = how._replace(noiseless=True)
            verdict = self._attempt(how)
        if (verdict.failure or not verdict.rule) and self.runner.training:
            how = how._replace(keeps_zeros=True)
            verdict = self._attempt(how)
        if verdict.is_random and self.runner.training:
            how = how._replace(eval_mode=True)
            verdict = self._attempt(how)
        if verdict.error and not verdict.is_random and (self._is_uncut or not self.probed.batch_norm):
            # One rounding can flip a ReLU or a router's choice, and that is no small difference.
            second = self._attempt(how._replace(noiseless=True, at_least=torch.float64, nudged=True))
            verdict = verdict if second.failure else second
        return verdict

    def _attempt(self, how: Conditions) -> Verdict:
        distinct: dict[tuple[Share, ...], Rule] = {}
        for rule in self.rules:
            distinct.setdefault(tuple(rule.shares(self.table)), rule)
        verdicts = []
        try:
            whole = self._in_one_process(how._replace(in_turn=True))
            for shares, rule in distinct.items():
                verdicts.append(self._compare(rule, self.runner.run(self.microbatches, shares, how), whole))
                if verdicts[-1].size <= self._tolerance / 10:
                    break
            is_replicated = self.runner.options.replicas > 1 and len(shares) > 1
            if self._is_uncut and is_replicated and not verdicts[0].error:
                return self._compare(rule, self._on_two_replicas(shares, how, whole), whole, replicated=True)
        except Failed as error:
            return Verdict(self.rules[0], failure=error.failure)
        return min(verdicts, key=lambda verdict: (not verdict.has_right_grads, verdict.size))

    def _in_one_process(self, how: Conditions) -> Run:
        if self._is_uncut:
            return self.runner.run(self.microbatches, self.rules[0].shares(self.table), how)
        return self.runner.run([together(self.microbatches)], [Share(1.0)], how)

    def _on_two_replicas(self, shares: Sequence[Share], how: Conditions, whole: Run) -> Run:
        """Each half starts from the same state. Buffers are left to the real step."""
        middle = len(shares) // 2
        first = self.runner.run(self.microbatches[:middle], shares[:middle], how)
        second = self.runner.run(self.microbatches[middle:], shares[middle:], how)
        summed = {
            name: grad + first.grads[name] for name, grad in second.grads.items() if name in first.grads
        }
        return whole._replace(
            grads=first.grads | second.grads | summed,
            loss=first.loss + second.loss,
            output_grads=first.output_grads + second.output_grads,
        )

    def _compare(self, rule: Rule, apart: Run, whole: Run, replicated: bool = False) -> Verdict:
        has_samples = any(each.numel() != 1 for each in floats_in(whole.outputs))
        # An output that all samples share, such as a weight, comes with every micro-batch.
        ours, theirs = (sum(x.numel() for x in floats_in(run.outputs) if x.dim()) for run in (apart, whole))
        own = _gaps(apart.grads, whole.grads), _gaps(apart.state, whole.state), has_samples, ours != theirs
        ranks_grads, ranks_state, have_samples, have_shared = zip(*self.runner.gather(own))
        grads = list(chain(*ranks_grads))
        output_grads = math.sqrt(whole.output_grads) if any(have_samples) else 0.0
        gradient = math.hypot(output_grads, *(size for _, _, size in grads))
        if not 0 < abs(whole.loss) + gradient < math.inf:
            return Verdict()

        # A loss or a gradient that is nearly zero is all rounding, so each is held against the whole too.
        floor = gradient / 100
        sizes = {"the loss": _relative(apart.loss - whole.loss, abs(whole.loss) + floor)}
        if any(have_samples) and not any(have_shared):
            sizes["the loss's gradient"] = _relative(
                math.sqrt(apart.output_grads) - output_grads, output_grads
            )
        sizes |= {f"the gradient of {name}": _relative(gap, size + floor) for name, gap, size in grads}
        has_right_grads = max(sizes.values()) <= self._tolerance
        if has_right_grads:
            state = chain(*ranks_state)
            sizes |= {f"the state {name}": _relative(gap, size + 1e-3) for name, gap, size in state}
        where = max(sizes, key=sizes.__getitem__)
        verdict = Verdict(
            rule, sizes[where], only_scalars=not any(have_samples), has_right_grads=has_right_grads
        )
        if verdict.size <= self._tolerance:
            return verdict
        if self._is_uncut:
            error = (mismatch.replicas_differ if replicated else mismatch.order_matters)(verdict.size, where)
        else:
            samples = sum(len(each.samples) for each in self.microbatches)
            cause = self._cause(where, sizes["the loss"], apart, whole)
            error = mismatch.differs(verdict.size, where, samples, *cause)
        return verdict._replace(error=error, is_random=whole.is_random)

    def _cause(self, where: str, in_loss: float, apart: Run, whole: Run) -> tuple[str, str]:
        if self.probed.batch_norm:
            return mismatch.batch_norm(self.probed.batch_norm)
        if where.startswith("the state"):
            return mismatch.MOVING_STATE
        if self.probed.has_scalars:
            return mismatch.LOSS_IN_LAYERS
        ours, theirs = _largest(floats_in(apart.outputs)), _largest(floats_in(whole.outputs))
        gap = _relative(norm(ours - theirs), norm(theirs)) if len(ours) == len(theirs) else math.inf
        if max(self.runner.gather(gap)) > self._tolerance:
            return mismatch.LAYERS_MIX
        if in_loss <= self._tolerance / 10:
            return mismatch.OWN_GRADIENT
        if stated_rule(self.runner.options):
            return mismatch.wrongly_stated(self.runner.options)
        return mismatch.LATE_COUNT if self.is_late else mismatch.LOSS_MIXES

    @property
    def _is_uncut(self) -> bool:
        """Each micro-batch has a loss of its own, so only the order of the actions is on trial."""
        return self.runner.options.per_microbatch or len(self.microbatches) == 1

    @property
    def _tolerance(self) -> float:
        return TOLERANCE if self.probed.has_narrow_floats else FLOAT64_TOLERANCE


def _gaps(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> list[tuple[str, float, float]]:
    """For each name, the norm of the difference and the norm of one process's value."""
    rows = []
    for name in {**theirs, **ours}:
        one, other = (each.get(name, torch.zeros(())).detach().to_dense() for each in (ours, theirs))
        if not (one.is_floating_point() or one.is_complex()):
            one, other = one.double(), other.double()
        if one.shape == other.shape or name not in ours or name not in theirs:
            rows.append((name, norm(one - other), norm(other)))
    return rows


def _largest(tensors: list[Tensor], count: int = 1000) -> Tensor:
    """Their largest numbers in order, which do not depend on the dimension that holds the samples."""
    numbers = torch.cat([torch.empty(0), *(each.detach().to_dense().flatten().cpu() for each in tensors)])
    return numbers.topk(min(count, len(numbers))).values


def _relative(difference: float, size: float) -> float:
    if difference == 0 or not math.isfinite(size):
        return 0.0
    return abs(difference) / size if size > 0 and math.isfinite(difference) else math.inf
