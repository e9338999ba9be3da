import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bubblelab as bl
from bubblelab.runtime.split_backward import input_half

MODELS = {
    "linear": lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)),
    "transformer": lambda: nn.Sequential(*bl.gpt(2, width=8)[1:]),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 6, 3), nn.ReLU(), nn.Conv1d(6, 2, 3)),
    "one layer twice": lambda: nn.Sequential(*[nn.Linear(8, 8)] * 2, nn.Linear(8, 8)),
}


def flops(action):
    with FlopCounterMode(display=False) as counter:
        result = action()
    return counter.get_total_flops(), result


@pytest.mark.parametrize("name", MODELS)
def test_i_and_w_together_do_exactly_the_work_of_b(name, float64):
    model, x = MODELS[name](), torch.randn(3, 4, 8, requires_grad=True)
    y = model(x)
    grad = torch.randn_like(y)
    whole, expected = flops(lambda: torch.autograd.grad(y, [x, *model.parameters()], grad))

    y = model(x)
    first, weight_half = flops(lambda: input_half([y], [grad], x))
    torch.testing.assert_close(x.grad, expected[0])
    assert list(model.parameters())[-1].grad is None
    second, _ = flops(weight_half)
    torch.testing.assert_close([x.grad, *(p.grad for p in model.parameters())], list(expected))
    assert first + second == whole
    assert 0 < second <= first
