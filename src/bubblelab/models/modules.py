"""What nn.Module has no method for."""

import torch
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


def saved_buffers(layers: nn.Module) -> dict[str, Tensor]:
    """Those that state_dict leaves out are caches and constants."""
    buffers = {name: each for name, each in layers.named_buffers() if not nn.parameter.is_lazy(each)}
    saved = layers.state_dict(keep_vars=True) if buffers else {}
    return {name: buffer for name, buffer in buffers.items() if name in saved}


def has_changed(old: Tensor, new: Tensor | None) -> bool:
    """A buffer that takes another shape is a cache."""
    if new is None or new.shape != old.shape or old.layout != torch.strided or torch.equal(old, new):
        return False
    return not torch.allclose(old, new.to(old.dtype), 0, 0, equal_nan=True)
