"""What nn.Module has no method for."""

from torch import Tensor, nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, kind) for kind in HOOKS)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS)


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    """In place of the parameter or buffer of that name."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
