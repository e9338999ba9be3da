"""One micro-batch, run on copies and watched. It finds what is wrong however the batch is cut."""

import math
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from ...models.modules import saved_buffers
from ..batches.microbatches import Microbatch
from ..host.random_state import RandomState
from ..processes.failures import Failed, failure_of, first_of
from ..recording.recorder import StepRecorder
from ..shipping.containers import flatten
from .collectives import no_collectives
from .derivatives import WholeDerivatives
from .divisor import Share
from .generators import require_sound_generators
from .lengths import LengthReads
from .noiseless import Noiseless
from .parameter_copies import ParameterCopies
from .repeats import Growth, require_no_moving_state
from .runs import AS_GIVEN, Model, Runner, TrialLoss, isolated
from .shared_state import SharedState


class Probe(NamedTuple):
    """What all ranks have learned."""

    activation_bytes: float  # on the rank that holds the most
    met_noise: bool
    has_narrow_floats: bool  # a parameter or the loss is not in float64
    has_scalars: bool  # the model's output holds a single number with a gradient: a loss of the layers' own
    batch_norm: str  # the first that takes its statistics from the micro-batch
    reads_lengths: bool


def probe(runner: Runner, microbatch: Microbatch, with_loss: bool) -> tuple[Probe, list]:
    """Every process calls this at once. The list holds the output, on the rank with the last layer."""
    probe_once = partial(_probe_once, runner, microbatch, with_loss)
    try:
        probed, outputs = probe_once(measures=True, noiseless=False)
    except Failed as error:
        if "saved tensor hooks" not in error.failure.message:  # torch.func refuses those that measure
            raise
        probed, outputs = probe_once(measures=False, noiseless=False)
    if probed.met_noise:  # chance may have skipped a layer
        with suppress(Failed):  # a failure that comes with holding noise still is not the model's
            probe_once(measures=False, noiseless=True)
    return probed, outputs


def _probe_once(
    runner: Runner, microbatch: Microbatch, with_loss: bool, measures: bool, noiseless: bool
) -> tuple[Probe, list]:
    scratch = runner.copier.copy()
    with scratch as model, isolated():
        parameters, state = ParameterCopies(runner, model, scratch.tensors), SharedState(runner, model)
        growth = Growth(runner, model)
        versions = [(name, buffer, buffer._version) for name, buffer in saved_buffers(model.layers).items()]
        how = AS_GIVEN._replace(no_grad=not with_loss, noiseless=noiseless)
        step = partial(runner.step, model, [microbatch], [Share(1.0)] if with_loss else [], how)
        recorder = StepRecorder(memory=measures, ignore=scratch.tensors, around_forward=state.around_forward)
        reader = Noiseless(None, watched=parameters.of_other_ranks)
        random_state = RandomState.capture()
        lengths = LengthReads()
        with reader if reader.watched else nullcontext(), WholeDerivatives(), lengths, no_collectives():
            loss = step(recorder)
        found = _learned(model, loss, recorder, random_state.has_moved(), lengths.is_seen)
        runner.moving_buffers = [name for name, buffer, version in versions if buffer._version != version]

        probes, failures = zip(*runner.part.channel.all_gather((found, failure_of(loss.error))))
        failure = first_of(failures)
        parameters.require_in_step(reader.used)
        require_sound_generators(runner, scratch)
        state.require_unwritten(failure, partial(step, StepRecorder(around_forward=state.around_forward)))
        if failure:
            raise Failed(failure)
        require_no_moving_state(runner, model, random_state, partial(step, StepRecorder()))
        growth.require_none(partial(step, StepRecorder()))
    return Probe(*map(max, zip(*probes))), list(loss.outputs.values())


def _learned(
    model: Model, loss: TrialLoss, recorder: StepRecorder, met_noise: bool, reads_lengths: bool
) -> Probe:
    """On this rank."""
    floats = [*model.layers.parameters(), *loss.values.values()]
    return Probe(
        activation_bytes=max((sample.bytes for sample in recorder.trace().memory), default=math.inf),
        met_noise=met_noise,
        has_narrow_floats=any(each.dtype != torch.float64 for each in floats),
        has_scalars=any(each.requires_grad and each.numel() == 1 for each in flatten(loss.outputs)[1]),
        batch_norm=next((name for name, each in model.layers.named_modules() if _mixes_samples(each)), ""),
        reads_lengths=reads_lengths,
    )


def _mixes_samples(module: nn.Module) -> bool:
    is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and (module.training or module.running_mean is None)
