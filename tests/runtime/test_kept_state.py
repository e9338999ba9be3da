"""What a layer or the loss keeps from one call to the next is one process's, or the pipeline stops."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_close, mlp, sized
from torch import nn

import bubblelab as bl

pytestmark = pytest.mark.usefixtures("float64")
SCHEDULE = sized("1f1b")
SGD = partial(torch.optim.SGD, lr=0.1)


class WarmingUp(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(1, self.calls / 10)


class Remembering(nn.Linear):
    """As Transformer-XL does. The memory is an attribute, or a buffer that starts as None."""

    def __init__(self, *sizes, in_buffer=False):
        super().__init__(*sizes)
        if in_buffer:
            self.register_buffer("memory", None, persistent=False)
        else:
            self.memory = None

    def forward(self, x):
        output = super().forward(x if self.memory is None else x + self.memory)
        self.memory = x.detach()
        return output


class Centred(nn.Module):
    """As DINO's loss is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, out, y):
        loss = F.mse_loss(out, y - self.centre)
        self.centre = 0.5 * self.centre + 0.5 * y.mean(0)
        return loss


def trained_in_turn(layers, loss_fn, batches, microbatches=4):
    model, loss_fn = copy.deepcopy((nn.Sequential(*layers), loss_fn))
    optimizer = SGD(model.parameters())
    for x, y in batches:
        for part, targets in zip(x.chunk(microbatches), y.chunk(microbatches)):
            (loss_fn(model(part), targets) / microbatches).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(
    ("make", "name", "microbatches"),
    [
        (WarmingUp, "1f1b", 4),
        (WarmingUp, "gpipe", 1),
        (Remembering, "1f1b", 4),
        (Remembering, "gpipe", 1),
        (partial(Remembering, in_buffer=True), "zb_h1", 4),
    ],
)
def test_a_recomputation_sees_the_attributes_that_its_forward_saw(make, name, microbatches):
    layers, batches = [make(5, 5), make(5, 5)], torch.randn(3, 2, 16, 5)
    schedule, options = sized(name, 2, microbatches), {"per_microbatch": microbatches > 1, "recompute": True}
    expected = trained_in_turn(layers, F.mse_loss, batches, microbatches)
    with bl.Pipeline(layers, F.mse_loss, schedule, SGD, **options) as pipeline:
        for x, y in batches:
            pipeline.step(x, y)
    assert_close(pipeline.state_dict(), expected)


class Normalizing(nn.Linear):
    """A second look at the first batch leaves the mean as it was. At a later one, it does not."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach())
        return super().forward(x - torch.cat(self.seen).mean(0))


def test_a_recomputation_that_differs_only_from_the_second_batch_on_stops_there():
    layers, batches = [Normalizing(5, 5), nn.Linear(5, 5)], torch.randn(2, 2, 16, 5)
    expected = trained_in_turn(layers, F.mse_loss, batches[:1], microbatches=1)
    with bl.Pipeline(layers, F.mse_loss, sized("gpipe", 2, 1), SGD, recompute=True) as pipeline:
        pipeline.step(*batches[0])
        with pytest.raises(bl.MismatchError, match="differs by"):
            pipeline.step(*batches[1])
    assert_close(pipeline.state_dict(), expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_loss_that_learns_in_a_buffer_stops_and_resumes_once_a_layer_holds_it(recompute):
    layers, loss_fn, batches = mlp(2), Centred(), torch.randn(2, 2, 16, 5)
    make = partial(bl.Pipeline, schedule=SCHEDULE, optimizer=SGD, per_microbatch=True, recompute=recompute)
    with make(layers, loss_fn) as pipeline, pytest.raises(bl.MismatchError, match="its buffer centre"):
        pipeline.step(*batches[0])
    layers = [*layers, nn.Linear(5, 5)]
    layers[-1].loss = loss_fn
    expected = trained_in_turn(layers, loss_fn, batches)
    for x, y in batches:
        with make(layers, loss_fn) as pipeline:
            pipeline.step(x, y)
        nn.Sequential(*layers).load_state_dict(pipeline.state_dict())
    assert_close(pipeline.state_dict(), expected)


@pytest.mark.parametrize("make", [WarmingUp, pytest.param(Remembering, marks=pytest.mark.slow)])
def test_an_attribute_that_each_replica_would_move_in_its_own_way_stops(make):
    pipeline = bl.Pipeline([make(5, 5)], F.mse_loss, sized("1f1b", 1), SGD, replicas=2, per_microbatch=True)
    with pipeline, pytest.raises(bl.MismatchError, match="With replicas, .* differs by"):
        pipeline.step(*torch.randn(2, 16, 5))


@pytest.mark.parametrize("use", [lambda g: g.manual_seed(7), lambda g: torch.randn(3, generator=g)])
def test_a_generator_that_the_caller_and_a_layer_both_use_stops(use):
    generator, x = torch.Generator(), torch.randn(16, 5)
    loss_fn = lambda out, y: F.mse_loss(out, y + torch.randn(y.shape, generator=generator))  # noqa: E731
    with bl.Pipeline(mlp(2), loss_fn, SCHEDULE, SGD, per_microbatch=True) as pipeline:
        pipeline.step(x, x)
        pipeline.step(x, x)
        use(generator)
        with pytest.raises(bl.MismatchError, match="seeded or drawn from a random generator"):
            pipeline.step(x, x)


def test_a_generator_that_a_layer_only_holds_is_the_callers_to_use():
    layers = mlp(2)
    layers[0].generator = torch.Generator()
    batches, untrained = [], copy.deepcopy(layers)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD) as pipeline:
        for _ in range(3):
            batches.append(torch.randn(2, 16, 5, generator=layers[0].generator))
            pipeline.step(*batches[-1])
    assert_close(pipeline.state_dict(), trained_in_turn(untrained, F.mse_loss, batches))


def over_the_world(out, y):
    """As DETR's loss counts its boxes."""
    return (out - y).square().sum() / (len(y) / (dist.get_world_size() if dist.is_initialized() else 1))


def with_a_summed_count(out, y):
    count = torch.tensor(len(y))
    if dist.is_initialized():
        dist.all_reduce(count)
    return (out - y).square().sum() / count


@pytest.mark.parametrize(
    ("loss_fn", "name"), [(over_the_world, "get_world_size"), (with_a_summed_count, "all_reduce")]
)
def test_a_loss_that_was_written_for_ddp_stops(loss_fn, name):
    with pytest.raises(bl.MismatchError, match=f"calls torch.distributed.{name},"):
        bl.run_step(mlp(2), *torch.randn(2, 16, 5), loss_fn, SCHEDULE, timeout=30)
