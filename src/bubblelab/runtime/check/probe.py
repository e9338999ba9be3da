"""One micro-batch, run on copies and watched. It finds what is wrong however the batch is cut."""

import math
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from ..batches.microbatches import Microbatch
from ..host.random_state import RandomState
from ..processes.failures import Failed, failure_of, first_of
from ..recording.recorder import StepRecorder
from ..shipping.containers import flatten
from ..shipping.parcels import checksum_of_copy
from ..shipping.places import Place, TensorPlace
from .crossings import (
    ChunkWrites,
    Held,
    WholeDerivatives,
    checksums,
    name_of,
    require_alike,
    require_unwritten,
)
from .divisor import Share
from .mismatch import MismatchError
from .noiseless import Noiseless
from .runs import AS_GIVEN, Runner, isolated, saved_buffers


class Probe(NamedTuple):
    """What all ranks have learned."""

    activation_bytes: float  # on the rank that holds the most
    met_noise: bool
    has_narrow_floats: bool  # a parameter or the loss is not in float64
    has_scalars: bool  # the model's output holds a single number with a gradient: a loss of the layers' own
    batch_norm: str  # the first that takes its statistics from the micro-batch


def probe(runner: Runner, microbatch: Microbatch, with_loss: bool) -> tuple[Probe, list]:
    """Every process calls this at once. The list holds the output, on the rank with the last layer."""
    watch = partial(_watch, runner, microbatch, with_loss)
    try:
        probed, outputs = watch(measures=True, noiseless=False)
    except Failed as error:
        if "saved tensor hooks" not in error.failure.message:  # torch.func refuses those that measure
            raise
        probed, outputs = watch(measures=False, noiseless=False)
    if probed.met_noise:  # chance may have skipped a layer
        with suppress(Failed):  # a failure that comes with holding noise still is not the model's
            watch(measures=False, noiseless=True)
    return probed, outputs


def _watch(
    runner: Runner, microbatch: Microbatch, with_loss: bool, measures: bool, noiseless: bool
) -> tuple[Probe, list]:
    scratch = runner.copier.copy()
    with scratch as model, isolated():
        own = {id(parameter) for parameter in model.layers.parameters()}
        others = [x for x in scratch.tensors if runner.training and x.requires_grad and id(x) not in own]
        shared = {id(place.get()) for place in model.shared if isinstance(place, TensorPlace)}
        frozen = [place for place in model.shared if _is_frozen(place.get())]
        foreign = [*others, *(place.get() for place in frozen if id(place.get()) not in own)]
        watcher = Noiseless(None, watched=[each for each in foreign if id(each) in shared])  # another rank's
        buffers = [(name, buffer, buffer._version) for name, buffer in saved_buffers(model.layers).items()]
        copied = [
            (name, each, each._version)
            for name, each in model.layers.named_parameters()
            if (runner.options.replicas > 1 or id(each) in shared) and not nn.parameter.is_lazy(each)
        ]
        writes = ChunkWrites(model, runner.part.last_stage)
        recorder = StepRecorder(memory=measures, ignore=scratch.tensors, around_forward=writes.around_forward)
        how = AS_GIVEN._replace(no_grad=not with_loss)
        step = partial(runner.step, model, [microbatch], [Share(1.0)] if with_loss else [], how)
        random_state = RandomState.capture()
        before = checksums(model.shared)
        with watcher if noiseless or watcher.watched else nullcontext(), WholeDerivatives():
            watched = step(recorder)
        after = checksums(model.shared)
        writes.pass_over({new for old, new in zip(before, after) if new != old})
        met_noise = random_state.has_moved()
    runner.moving_buffers = [name for name, buffer, version in buffers if buffer._version != version]
    outputs = list(watched.outputs.values())
    found = Probe(
        activation_bytes=max((sample.bytes for sample in recorder.trace().memory), default=math.inf),
        met_noise=met_noise,
        has_narrow_floats=any(
            x.dtype != torch.float64 for x in [*model.layers.parameters(), *watched.values.values()]
        ),
        has_scalars=any(each.requires_grad and each.numel() == 1 for each in flatten(outputs)[1]),
        batch_norm=next((name for name, each in model.layers.named_modules() if _mixes_samples(each)), ""),
    )
    untrained = [list(each.shape) for each in others if id(each) in watcher.used or each.grad is not None]
    held = [
        Held(name_of(place), new, new != old, runner.holders[place.key])
        for place, old, new in zip(model.shared, before, after)
    ]
    rewritten = [name for name, each, version in copied if each._version != version and each.requires_grad]

    all_gather = runner.part.channel.all_gather
    ranks = all_gather((found, untrained, held, rewritten, writes.unlike(), failure_of(watched.error)))
    probes, all_untrained, all_held, all_rewritten, all_unlike, failures = zip(*ranks)
    failure = first_of(failures)
    also = f" The forward also failed ({failure.kind}: {failure.message:.200})." if failure else ""
    _require_trained([shape for rank in all_untrained[: runner.part.channel.grid.stages] for shape in rank])
    require_alike(all_held[: runner.part.channel.grid.stages], also)
    if any(all_unlike):  # a cache is filled only the first time
        with scratch, isolated(), Noiseless(None) if noiseless else nullcontext():
            step(StepRecorder(around_forward=writes.around_forward))
        require_unwritten(all_gather(writes.unlike()))
    _require_up_to_date(runner, frozen, watcher.used)
    for name in chain(*all_rewritten):
        raise MismatchError(
            f"A forward changes the parameter {name}, as an Embedding's max_norm does, and other processes "
            "hold copies of it that would not follow. Remedy: change it in a hook after the optimizer's step."
        )
    if failure:
        raise Failed(failure)
    return Probe(*map(max, zip(*probes))), outputs


def _require_trained(shapes: list[list[int]]) -> None:
    if shapes:
        raise MismatchError(
            f"The loss or a layer uses {len(shapes)} parameters that its rank does not train (the first has "
            f"the shape {shapes[0]}), so they would never change there. Likely cause: the loss has "
            "parameters of its own, or reaches other layers' through model.parameters(). Remedy: move them "
            "into the last layer, or freeze them with requires_grad_(False); for an L2 penalty, use the "
            "optimizer's weight_decay."
        )


def _require_up_to_date(runner: Runner, frozen: list[Place], used: set[int]) -> None:
    """Another rank may have trained a parameter before it was frozen. This rank's copy is then outdated."""
    channel = runner.part.channel
    borrowed = [(checksum_of_copy(p.get()), runner.holders[p.key]) for p in frozen if id(p.get()) in used]
    if not (all_borrowed := list(chain(*channel.all_gather(borrowed)))):
        return
    values = channel.all_gather({checksum_of_copy(place.get()) for place in frozen})
    if any(value not in values[rank] for value, holders in all_borrowed for rank in holders):
        raise MismatchError(
            "The loss or a layer uses another rank's frozen parameter, and has its values from before it was "
            "trained. Remedy: call model.load_state_dict(pipeline.state_dict()) when you freeze it."
        )


def _is_frozen(value: object) -> bool:
    return type(value) is nn.Parameter and not value.requires_grad


def _mixes_samples(module: nn.Module) -> bool:
    is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and (module.training or module.running_mean is None)
