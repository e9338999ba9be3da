import random

import numpy as np
import pytest
import torch
from torch import nn

import bubblelab as bl
from bubblelab.runtime.host.random_state import kept_random_state
from bubblelab.runtime.step.recompute import Moment


def draws(*_):
    return torch.rand(()).item(), np.random.rand(), np.random.randn(), random.random(), random.gauss()


class Noise(nn.Module):
    def forward(self, x):
        return x * torch.tensor(draws())


def test_kept_random_state_undoes_draws_even_after_an_error():
    with pytest.raises(KeyError), kept_random_state():
        inside = draws()
        raise KeyError
    assert draws() == inside


def test_recomputation_replays_every_generator_and_disturbs_none():
    moment = Moment(Noise())
    first = Noise()(torch.ones(5))
    with kept_random_state():
        following = draws()
    with moment.again():
        assert torch.equal(Noise()(torch.ones(5)), first)
    assert draws() == following


def test_each_rank_has_streams_of_its_own_that_follow_manual_seed():
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(np.array(bl.launch(lambda *_: Noise()(torch.ones(5)).tolist(), ranks=2)))
    assert (runs[0] == runs[1]).all()
    assert len(np.unique([runs[0], runs[2]])) == 20
