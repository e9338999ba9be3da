"""What one process would run and a pipeline never sees, because it is given only the layers."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.containers import flatten
from ..random_state import kept_random_state
from .copies import scratch_copy
from .graphs import nodes_of, parameters_in
from .mismatch import Finding

MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def dropped_from_model(model: object, layers: Iterable[object], microbatch: Any) -> Iterator[Finding]:
    """`model` is what the layers were given in."""
    for number, layer in enumerate(layers):
        if isinstance(layer, nn.Module):
            for name, parameter in layer.named_parameters(str(number)):
                if any(getattr(parameter, hooks) for hooks in TENSOR_HOOKS):
                    yield Finding(
                        "parameter hook",
                        f"{name} has a hook, which stays in this process and is never called. Remedy: "
                        "change the gradient in the optimizer, with register_step_pre_hook, or use clip=.",
                    )
    if isinstance(model, nn.Module):
        name = type(model).__name__
        remedy = "Remedy: make that a layer of its own."
        if any(getattr(model, hooks) for hooks in MODULE_HOOKS):
            yield Finding("model", f"Only this {name}'s layers are run, so its own hooks are not. {remedy}")
        elif _has_own_forward(model) and not _acts_as_its_layers(model, list(layers), microbatch):
            yield Finding(
                "model", f"Only this {name}'s layers are run, and its own forward does more. {remedy}"
            )


def dropped_from_inputs(inputs: object) -> Iterator[Finding]:
    _, tensors = flatten(inputs)
    if parameters_in(nodes_of(tensors)):
        yield Finding(
            "inputs",
            "The inputs were computed from parameters outside the pipeline, and no gradient goes back to "
            "those. Remedy: make that computation the first layer, or detach the inputs.",
        )


def _has_own_forward(model: nn.Module) -> bool:
    forward = getattr(model.forward, "__func__", model.forward)
    return forward not in (nn.Sequential.forward, nn.ModuleList.forward)


def _acts_as_its_layers(model: nn.Module, layers: list[Any], microbatch: Any) -> bool:
    def output(module: nn.Module) -> list[Tensor]:
        with kept_random_state(), torch.no_grad():
            return flatten(scratch_copy(module)(scratch_copy(microbatch)))[1]

    with suppress(Exception):
        torch.testing.assert_close(output(model), output(nn.Sequential(*layers)), rtol=0, atol=0)
        return True
    return False
