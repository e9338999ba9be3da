"""One real step, measured."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..schedules.schedule import Schedule
from .loss import LossFn
from .pipeline import Pipeline, Result
from .placement import Layer
from .processes.machine import warn_if_crowded


def run_step(
    layers: Iterable[Layer], inputs: Any, targets: Any, loss_fn: LossFn, schedule: Schedule, **options: Any
) -> Result:
    """The loss and gradients of `loss_fn(nn.Sequential(*layers)(inputs), targets)`, and the step's trace.

    `options` are Pipeline's: cuts, pace, recompute, loss_weight and the rest. Memory is measured by default.
    """
    with Pipeline(layers, loss_fn, schedule, **{"memory": True, **options}) as pipeline:
        result = pipeline.backward(inputs, targets)
        result = replace(result, grads=pipeline.grads())
    if result.trace.kind == "measured" and "CPU" in result.trace.device:
        warn_if_crowded(schedule.stages)
    return result
