"""Call a user's optimizer function, and find the optimizers inside what it returns.

It may return one optimizer, a list of them, or a wrapper that holds some and steps them.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..options import MakeOptimizer, Parameters

WRAPPER = "wrapper."  # opens the keys of a wrapper's own state, which lies beside its optimizers'


class Member(NamedTuple):
    """A parameter, in a group of an optimizer or of a wrapper."""

    name: str
    parameter: nn.Parameter
    group: dict[str, Any]
    optimizer: Any
    prefix: str

    def write(self, saved: dict[str, dict], values: dict[str, Any]) -> None:
        saved.setdefault(self.name, {}).update({self.prefix + key: value for key, value in values.items()})

    def read(self, saved: dict[str, dict]) -> dict[str, Any]:
        values = saved.get(self.name, {})
        keys = [key for key in values if key.startswith(WRAPPER) == bool(self.prefix)]
        return {key.removeprefix(self.prefix): values[key] for key in keys}


def make_optimizers(
    make: MakeOptimizer,
    own: dict[str, nn.Parameter],
    whole_model: dict[str, nn.Parameter],
    foreign: Container[int] = (),
) -> list[Any]:
    """Those that have something of this rank's to train. Other ranks' parameters are on the meta device.

    Or they are `foreign`, by their ids: copies that came with a loss which holds the whole model.
    """
    if not own:
        return []
    try:
        made = make(Parameters(own.values(), whole_model))
    except ValueError as error:
        if "empty parameter list" not in str(error):
            raise
        made = make(Parameters(whole_model.values(), whole_model))  # a filter left nothing of this rank's
    optimizers = [_checked(each) for each in (made if isinstance(made, list | tuple) else [made])]
    for optimizer, group in groups_in(optimizers):
        _remove_others(optimizer, group, foreign)
    return [each for each in optimizers if any(group["params"] for _, group in groups_in([each]))]


def groups_in(optimizers: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each group with its optimizer, and again with a wrapper that lists it as its own."""
    for optimizer in optimizers:
        yield from groups_in(_inner(optimizer))
        yield from ((optimizer, group) for group in getattr(optimizer, "param_groups", []))


def members_in(optimizers: list[Any], parameters: dict[str, nn.Parameter]) -> list[Member]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [
        Member(names[id(parameter)], parameter, group, optimizer, WRAPPER if _inner(optimizer) else "")
        for optimizer, group in groups_in(optimizers)
        for parameter in group["params"]
        if id(parameter) in names
    ]


def is_builtin(optimizer: object) -> bool:
    """Is this one of PyTorch's own, with no code of the user's in its step?"""
    hooks = any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
    return (
        type(optimizer).__module__.startswith("torch.optim") and not hooks and "step" not in vars(optimizer)
    )


def _inner(optimizer: object) -> list[Optimizer]:
    found = []
    for value in vars(optimizer).values():
        if isinstance(value, dict):
            value = list(value.values())
        items = value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, Optimizer)]
    return list(dict.fromkeys(found))


def _remove_others(optimizer: Any, group: dict[str, Any], foreign: Container[int]) -> None:
    for index, parameter in reversed(list(enumerate(group["params"]))):
        if parameter.is_meta or id(parameter) in foreign:
            getattr(optimizer, "state", {}).pop(parameter, None)
            del group["params"][index]
            if "param_names" in group:
                del group["param_names"][index]


def _checked(optimizer: Any) -> Any:
    is_wrapper = hasattr(optimizer, "step") and hasattr(optimizer, "__dict__") and _inner(optimizer)
    if not isinstance(optimizer, Optimizer) and not is_wrapper:
        raise ValueError(
            f"optimizer must return a torch optimizer, or a list of them; it returned {optimizer!r:.60}"
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS searches over all weights at once, and no stage has them all; use another")
    return optimizer
