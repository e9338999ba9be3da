"""A load into a model that several pipelines were given overwrites the training of none."""

import copy
from contextlib import closing
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, sized
from torch import nn

import bubblelab as bl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]
SCHEDULE = sized("1f1b")
BATCH = torch.linspace(-1, 1, 32).view(8, 4).double(), torch.ones(8, 4).double()


def new_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def pipeline_of(model, lr):
    return bl.Pipeline(model, F.mse_loss, SCHEDULE, partial(torch.optim.SGD, lr=lr))


def trained(model, lr, steps=1):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(BATCH[0]), BATCH[1]).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("close_first", [False, True])
def test_collecting_a_sweep_through_its_model_keeps_every_run(close_first):
    model = new_model()
    expected = trained(model, 0.5), trained(model, 0.5, steps=2)
    with pipeline_of(model, 0.1) as first, pipeline_of(model, 0.5) as second:
        first.step(*BATCH)
        if close_first:
            first.close()
        second.step(*BATCH)
        model.load_state_dict(first.state_dict())
        with pytest.warns(UserWarning, match="Another pipeline"):
            assert_close(second.state_dict(), expected[0])
        with pytest.raises(bl.MismatchError, match="Another pipeline.*deepcopy"):
            second.step(*BATCH)
        model.load_state_dict(second.state_dict())
        second.step(*BATCH)
        assert_close(second.state_dict(), expected[1])


def test_starting_the_next_run_from_the_first_weights_keeps_the_last_run():
    model = new_model()
    start, expected = copy.deepcopy(model.state_dict()), trained(model, 0.1)
    first = pipeline_of(model, 0.1)
    first.step(*BATCH)
    model.load_state_dict(start)
    with closing(pipeline_of(model, 0.5)), pytest.warns(UserWarning, match="Another pipeline"):
        first.close()
    assert_close(first.state_dict(), expected)


def test_a_load_reaches_a_pipeline_that_only_evaluates_and_one_that_has_trained_since():
    model = new_model()
    start = copy.deepcopy(model.state_dict())
    with pipeline_of(model, 0.1) as training, bl.Pipeline(model, F.mse_loss, SCHEDULE) as evaluating:
        for _ in range(2):
            training.step(*BATCH)
            model.load_state_dict(training.state_dict())
            loss = F.mse_loss(model(BATCH[0]), BATCH[1]).item()
            assert evaluating.evaluate(*BATCH).loss == pytest.approx(loss)
        training.step(*BATCH)
        model.load_state_dict(start)
        assert_close(training.state_dict(), start)
