"""An optimizer's function that reaches past its argument acts on what is trained, or stops."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, mlp, sized
from one_launch import check_each
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import StepLR

import bubblelab as bl

pytestmark = pytest.mark.usefixtures("float64")


def from_the_model(model, settings):
    return lambda parameters: AdamW(model.parameters(), lr=0.1)


def a_group_for_each_layer(model, settings):
    return lambda parameters: SGD(
        [{"params": each.parameters(), "lr": 0.3**n} for n, each in enumerate(model)]
    )


def by_identity(model, settings):
    head = list(model[2].parameters())

    def make(parameters):
        ids = set(map(id, head))
        return SGD(
            [{"params": head, "lr": 0.5}, {"params": [p for p in parameters if id(p) not in ids]}], 0.1
        )

    return make


def with_a_hook_on_a_weight_a_buffer_and_the_loss(model, settings):
    @torch.no_grad()
    def after_step(*arguments):
        model[0][0].weight.clamp_(-settings.limit, settings.limit)
        model[1][1].running_mean += 0.1
        settings.updates += 1

    def make(parameters):
        optimizer = SGD(parameters, lr=0.1)
        optimizer.register_step_post_hook(after_step)
        return optimizer

    return make


RECIPES = [from_the_model, a_group_for_each_layer, by_identity, with_a_hook_on_a_weight_a_buffer_and_the_loss]


def trains_and_resumes_as_one_process(recipe):
    model, x = nn.Sequential(*mlp(3)), torch.randn(8, 5)
    model[1][1] = nn.BatchNorm1d(5).eval()
    model[2][0].weight = model[1][0].weight
    if recipe is a_group_for_each_layer:  # PyTorch refuses a weight that is in two groups
        model[2][0].weight = copy.deepcopy(model[1][0].weight)
    plain = copy.deepcopy(model)
    ours, theirs = (SimpleNamespace(limit=0.3, updates=0) for _ in range(2))
    optimizer = recipe(plain, theirs)(list(plain.parameters()))

    def loss_fn(out, y, settings=ours):
        return F.mse_loss(out, y) / (1 + settings.updates)

    with bl.Pipeline(model, loss_fn, sized("1f1b"), recipe(model, ours)) as pipeline:
        for _ in range(3):
            plain.zero_grad()
            loss = loss_fn(plain(x), x, theirs)
            loss.backward()
            optimizer.step()
            assert pipeline.step(x, x).loss == pytest.approx(loss.item(), abs=1e-10)
            ours.limit = theirs.limit = theirs.limit / 2
            pipeline.load_optimizer_state(pipeline.optimizer_state())
        assert_close(pipeline.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "recipe", [RECIPES[0], *(pytest.param(r, marks=pytest.mark.slow) for r in RECIPES[1:])]
)
def test_a_function_that_uses_the_model(recipe):
    trains_and_resumes_as_one_process(recipe)


@pytest.mark.slow
def test_those_functions_under_torchrun():
    check_each(trains_and_resumes_as_one_process, RECIPES)


@pytest.mark.slow
def test_a_hook_that_starts_to_clip_later_stops_until_it_is_switched_off():
    settings, x = SimpleNamespace(limit=None), torch.randn(8, 5)

    def clip(optimizer, *arguments):
        if settings.limit:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], settings.limit)

    def make(parameters):
        optimizer = SGD(parameters, lr=0.1)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    with bl.Pipeline(mlp(2), F.mse_loss, sized("1f1b"), make) as pipeline:
        pipeline.step(x, x)
        settings.limit, before = 0.1, pipeline.state_dict()
        for _ in range(2):
            with pytest.raises(bl.MismatchError, match="optimizer's update differs"):
                pipeline.step(x, x)
        assert_close(pipeline.state_dict(), before, tolerance=0)
        settings.limit = None
        assert pipeline.step(x, x).loss > pipeline.step(x, x).loss


def clipping_through(model):
    def make(parameters):
        optimizer = SGD(parameters, lr=0.1)
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 1.0) and None
        )
        return optimizer

    return {"optimizer": make}


def made_outside(model):
    optimizer = SGD(model.parameters(), lr=0.1)
    return {"optimizer": lambda parameters: optimizer}


def scheduling_another(model):
    other = SGD(model.parameters(), lr=0.1)
    return {"optimizer": SGD, "scheduler": lambda optimizer: StepLR(other, 1)}


def of_another_model(model):
    other = copy.deepcopy(model)
    return {"optimizer": lambda parameters: SGD(other.parameters())}


def with_master_weights(model):
    return {"optimizer": lambda parameters: SGD([each.detach().clone() for each in parameters])}


def with_ids_taken_outside(model):
    ids = {id(model[1][0].bias)}
    return {"optimizer": lambda parameters: SGD([each for each in parameters if id(each) not in ids])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (clipping_through, "optimizer's update differs"),
        (made_outside, "made outside the pipeline"),
        (scheduling_another, "made outside the pipeline"),
        (of_another_model, "not one of the pipeline's parameters"),
        (with_master_weights, "not one of the pipeline's parameters"),
        (with_ids_taken_outside, r"has the id of 1\.0\.bias"),
    ],
)
def test_what_no_rank_could_follow_stops(options, words):
    model, x = nn.Sequential(*mlp(2)), torch.randn(8, 5)
    with pytest.raises(bl.MismatchError, match=f"{words}.*Remedy"):
        bl.Pipeline(model, F.mse_loss, sized("1f1b"), **options(model)).step(x, x)
