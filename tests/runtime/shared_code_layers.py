"""A layer that keeps state in the globals of an imported module, for shared_code_script.py."""

from types import SimpleNamespace

import torch.nn.functional as F
from torch import nn

CALLS = 0
AUX = []
MODE = None
NOTES = SimpleNamespace(last=0.0)


class Keeping(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.aux = AUX

    def forward(self, x):
        global CALLS
        CALLS += 1
        NOTES.last = x.sum().item()
        self.aux.append(x.square().mean())
        return super().forward(x)


def loss_with_aux(output, y):
    return F.mse_loss(output, y) + (AUX.pop() if AUX else 0)
