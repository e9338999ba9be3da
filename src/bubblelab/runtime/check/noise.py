"""Take the randomness out of a check, so that two runs can be compared."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..random_state import kept_random_state

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
NOISES = ("rand", "rand_like", "randn", "randn_like", "normal_", "uniform_")
CONSTANT = 0.6  # a value that any of them may well draw


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0


def has_generator(model: nn.Module) -> bool:
    return any(isinstance(value, GENERATORS) for module in model.modules() for value in vars(module).values())


class ConstantNoise(TorchFunctionMode):
    """Inside it, torch's uniform and normal draws are all one number, and no generator moves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in NOISES:
            return func(*args, **(kwargs or {}))
        with kept_random_state():
            noise = func(*args, **(kwargs or {}))
        noise.detach().fill_(CONSTANT)
        return noise
