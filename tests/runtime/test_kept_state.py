"""What a layer or the loss keeps from one call to the next is one process's, or the pipeline stops."""

import copy
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, mlp, sized
from torch import nn
from torch.distributed import all_reduce, get_world_size, group, is_initialized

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


class Scaled(nn.Linear):
    """By the largest of its latest inputs, as with FP8's delayed scaling."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.history = deque(maxlen=4)

    def forward(self, x):
        self.history.append(x.abs().max().item())
        return super().forward(x / max(self.history))


class Observed(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.observer = SimpleNamespace(largest=0)

    def forward(self, x):
        self.observer.largest = max(self.observer.largest, x.abs().max().item())
        return super().forward(x / self.observer.largest)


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
        (Scaled, "gpipe", 4),
        (Scaled, "1f1b", 1),
        (Observed, "gpipe", 4),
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


def test_a_lazy_layers_first_values_do_not_shift_a_recomputed_dropout_mask():
    layers, x = [nn.LazyLinear(5, bias=False), nn.Dropout(), nn.Identity()], torch.randn(16, 5)
    options = {"cuts": [0, 2, 3], "recompute": True}
    with bl.Pipeline(layers, lambda out, y: (out * y).sum(), SCHEDULE, **options) as pipeline:
        loss = pipeline.backward(x, x).loss  # linear in the weight, if both passes drop the same numbers
        assert (pipeline.state_dict()["0.weight"] * pipeline.grads()["0.weight"]).sum() == pytest.approx(loss)


class Late(nn.Linear):
    """What it counts has no effect until after the check. `kept` says where the count is."""

    def __init__(self, kept):
        super().__init__(5, 5)
        if kept == "buffer":
            self.register_buffer("calls", torch.zeros(()), persistent=False)
        else:
            self.calls = torch.zeros(()) if kept == "tensor" else [SimpleNamespace(so_far=0)]

    def forward(self, x):
        if isinstance(self.calls, list):
            calls = self.calls[0].so_far = self.calls[0].so_far + 1
        else:
            calls = self.calls.add_(1)
        return super().forward(x) * (1 if calls < 10 else 2)


@pytest.mark.parametrize(
    ("kept", "options", "words"),
    [
        ("object in a list", {"recompute": True}, "`so_far` of a SimpleNamespace, and its recomputation"),
        ("tensor", {"recompute": True}, "`calls`.*, and its recomputation"),
        ("buffer", {"replicas": 2}, "`calls`, and each replica's"),
    ],
)
def test_a_counter_that_a_recomputation_or_a_replica_would_get_wrong_stops(kept, options, words):
    pipeline = bl.Pipeline([Late(kept)], F.mse_loss, sized("1f1b", 1), SGD, per_microbatch=True, **options)
    with pipeline, pytest.raises(bl.MismatchError, match=f"each forward changes .*{words}"):
        pipeline.step(*torch.randn(2, 16, 5))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_loss_that_learns_in_a_buffer_stops_and_resumes_once_a_layer_holds_it(recompute):
    layers, loss_fn, batches = mlp(2), Centred(), torch.randn(2, 2, 16, 5)
    make = partial(bl.Pipeline, schedule=SCHEDULE, optimizer=SGD, per_microbatch=True, recompute=recompute)
    with make(layers, loss_fn) as pipeline, pytest.raises(bl.MismatchError, match="changes.*centre"):
        pipeline.step(*batches[0])
    layers = [*layers, nn.Linear(5, 5)]
    layers[-1].loss = loss_fn
    expected = trained_in_turn(layers, loss_fn, batches)
    for x, y in batches:
        with make(layers, loss_fn) as pipeline:
            pipeline.step(x, y)
        nn.Sequential(*layers).load_state_dict(pipeline.state_dict())
    assert_close(pipeline.state_dict(), expected)


def test_a_loss_that_begins_to_learn_later_stops_before_that_update():
    class Patient(Centred):
        def forward(self, out, y):
            return super().forward(out, y) if y.mean() > 5 else F.mse_loss(out, y)

    layers, (x, y) = mlp(2), torch.randn(2, 16, 5)
    with bl.Pipeline(layers, Patient(), SCHEDULE, SGD, per_microbatch=True) as pipeline:
        pipeline.step(x, y)
        with pytest.raises(bl.MismatchError, match="its own centre"):
            pipeline.step(x, y + 10)
    assert_close(pipeline.state_dict(), trained_in_turn(layers, F.mse_loss, [(x, y)]))


class Banked(nn.Linear):
    """It uses its bank only once that has more rows than the check ever gives it."""

    def __init__(self, bank):
        super().__init__(5, 5)
        self.bank = bank

    def forward(self, x):
        rows = torch.cat([x[:0], *self.bank]) if isinstance(self.bank, deque) else self.bank
        if isinstance(self.bank, deque):
            self.bank.append(x.detach())
        else:
            self.bank = torch.cat([rows, x.detach()])[-40:]
        return super().forward(x - rows.mean(0) if len(rows) == 40 else x)


@pytest.mark.parametrize("bank", [deque(maxlen=10), torch.zeros(0, 5)])
def test_a_memory_bank_stops_unless_micro_batches_take_turns(bank):
    layers, batches = [nn.Linear(5, 5), Banked(bank)], torch.randn(4, 2, 16, 5)
    pipeline = bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD)
    with pipeline, pytest.raises(bl.MismatchError, match=r"each forward adds to .*(a deque|`bank`)"):
        pipeline.step(*batches[0])
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD, per_microbatch=True) as pipeline:
        for x, y in batches:
            pipeline.step(x, y)
    assert_close(pipeline.state_dict(), trained_in_turn(layers, F.mse_loss, batches))


class Weighted(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.register_buffer("weights", weights)

    def forward(self, out, y):
        self.weights = torch.ones(5) if self.weights is None else self.weights.to(out)
        return ((out - y) * self.weights).square().mean()


@pytest.mark.parametrize("weights", [None, torch.ones(5, dtype=torch.float32)])
def test_a_loss_that_only_makes_or_casts_its_buffer_trains(weights):
    layers, batches = mlp(2), torch.randn(1, 2, 16, 5)
    expected = trained_in_turn(layers, Weighted(weights), batches)
    with bl.Pipeline(layers, Weighted(weights), SCHEDULE, SGD) as pipeline:
        pipeline.step(*batches[0])
    assert_close(pipeline.state_dict(), expected)


class Reporting(nn.Linear):
    def forward(self, x):
        self.report = {"shape": list(x.shape), "largest": x.max().item()}
        return super().forward(x)


def test_a_report_that_each_forward_writes_anew_is_no_fault():
    layers, batches = [Reporting(5, 5)], torch.randn(1, 2, 16, 5)
    expected = trained_in_turn(layers, F.mse_loss, batches)
    options = {"replicas": 2, "recompute": True, "per_microbatch": True}
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b", 1, 2), SGD, **options) as pipeline:
        pipeline.step(*batches[0])
    assert_close(pipeline.state_dict(), expected)


def test_a_buffer_that_only_logs_the_loss_is_named_in_place_of_the_divisor():
    def logged(out, y):
        last.latest = F.mse_loss(out, y).detach()
        return F.mse_loss(out, y)

    last = nn.Linear(5, 5)
    last.register_buffer("latest", torch.zeros(()))
    with pytest.raises(bl.MismatchError, match="the state 1.latest differs"):
        bl.run_step([nn.Linear(5, 5), last], *torch.randn(2, 16, 5), logged, SCHEDULE)


class Uncounted(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (partial(WarmingUp, 5), "the attribute `calls` of a WarmingUp"),
        (partial(Remembering, 5), "With replicas, .* differs by"),
        (Uncounted, "the buffer 0.running_mean"),
    ],
)
def test_state_that_each_replica_would_move_in_its_own_way_stops(make, words):
    pipeline = bl.Pipeline([make(5)], F.mse_loss, sized("1f1b", 1), SGD, replicas=2, per_microbatch=True)
    with pipeline, pytest.raises(bl.MismatchError, match=words):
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
    return (out - y).square().sum() / (len(y) / (get_world_size() if is_initialized() else 1))


def with_a_summed_count(out, y):
    count = torch.tensor(len(y))
    if is_initialized():
        all_reduce(count)
    return (out - y).square().sum() / count


def over_the_group(out, y):
    return F.mse_loss(out, y) * (group.WORLD.size() if is_initialized() else 1)


@pytest.mark.parametrize("loss_fn", [over_the_world, with_a_summed_count, over_the_group])
def test_a_loss_that_was_written_for_ddp_stops(loss_fn):
    where = f"test_kept_state.py, in {loss_fn.__name__}"
    with pytest.raises(bl.MismatchError, match=f"(?s)calls get_world_size or a collective.*{where}"):
        bl.run_step(mlp(2), *torch.randn(2, 16, 5), loss_fn, SCHEDULE, timeout=30)
