"""Each mistake in a Pipeline's arguments gets a message that names it."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import mlp, sized
from torch import nn

import bubblelab as bl

X = torch.ones(8, 5)
SGD = partial(torch.optim.SGD, lr=0.1)
STEP_LR = partial(torch.optim.lr_scheduler.StepLR, step_size=1)
BEFORE_THE_WORKERS = [
    ({"scheduler": "cosine"}, X, X, "scheduler must be a function of the optimizer"),
    ({"scheduler": STEP_LR, "optimizer": None}, X, X, "needs an optimizer"),
    ({"manual_scheduler": True}, X, X, "manual_scheduler"),
    ({"loss_weight": 3}, X, X, "function of the targets; got 3"),
    ({"loss_weight": len, "reduction": "sum"}, X, X, "give one of them"),
    ({"autocast": torch.float16}, X, X, "loss scaling"),
    ({"premade": True, "reduction": "mean"}, X, X, "must be a list of micro-batches"),
    ({"premade": True, "reduction": "mean"}, [X] * 3, [X] * 3, "4 micro-batches, but inputs has 3"),
    ({"premade": True, "reduction": "mean"}, [X] * 4, X, "targets must be a list of 4"),
    ({"input_dims": "items"}, X, X, "must have a list there"),
    ({"input_dims": 0.5}, X, X, "must be a number, None"),
    ({"input_dims": {"y": 0}}, {"x": X}, X, r"names \['y'\], but the batch has \['x'\]"),
]
IN_THE_WORKERS = [
    ({"loss_weight": lambda y: -1}, "0 or more; it gave -1"),
    ({"reduction": "tokens"}, "needs one tensor of token ids"),
    ({"optimizer": lambda p: SGD([{"params": []}])}, "check its filter"),
    ({"optimizer": list}, "must return a torch optimizer"),
    ({"scheduler": lambda optimizer: optimizer}, "must return a scheduler"),
    ({"layers": [lambda: 3] * 2}, "must return an nn.Module; got 3"),
    (
        {"layers": [lambda: nn.Linear(5, 4), lambda: nn.Linear(4, 5)], "tied": [("0.weight", "1.weight")]},
        "cannot be tied",
    ),
]


def pipeline(**options):
    usual = {"layers": mlp(2), "loss_fn": F.mse_loss, "schedule": sized("1f1b"), "optimizer": SGD}
    return bl.Pipeline(**usual | options)


@pytest.mark.parametrize(("options", "inputs", "targets", "words"), BEFORE_THE_WORKERS)
def test_before_the_workers_start(options, inputs, targets, words):
    with pytest.raises(ValueError, match=words), pipeline(**options) as refusing:
        refusing.step(inputs, targets)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "words"), IN_THE_WORKERS)
def test_in_the_workers(options, words):
    with pytest.raises(bl.WorkerError, match=f"^.*{words}"), pipeline(**options) as refusing:
        refusing.step(X, X)


def test_a_rate_that_is_no_number_and_a_scheduler_that_steps_itself():
    with pytest.raises(ValueError, match="finite number"):
        pipeline().step(X, X, lr=math.nan)
    with pytest.raises(ValueError, match="needs manual_scheduler=True"):
        pipeline(scheduler=STEP_LR).step_scheduler()
