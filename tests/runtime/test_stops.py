"""Models whose pipeline would not be one process: each stops, and the remedy that it names works."""

import copy
import math
import random
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_same, mlp, one_process, sized
from torch import nn
from torch.utils.checkpoint import checkpoint

import bubblelab as bl
from bubblelab.runtime.check import checker
from bubblelab.runtime.check.writes import checksums
from bubblelab.runtime.shipping.containers import checksum
from bubblelab.runtime.shipping.search import find_places

pytestmark = pytest.mark.usefixtures("float64")
SCHEDULE = sized("1f1b")
SGD = partial(torch.optim.SGD, lr=0.1)
AUXILIARY = []  # a worker imports this module, and so has a list of its own
TOTAL = 0
PER_THREAD = threading.local()


class Layer(nn.Module):
    def __init__(self, fn, inner=None):
        super().__init__()
        self.fn, self.inner = fn, inner or nn.Linear(5, 5)

    def forward(self, x):
        return self.fn(self.inner, x)


class Appending(nn.Linear):
    def forward(self, x):
        AUXILIARY.append(self.weight.square().mean() * x.square().mean())
        return super().forward(x)


def with_the_list(out, y):
    loss = F.mse_loss(out, y) + sum(AUXILIARY)
    AUXILIARY.clear()
    return loss


class Adding(nn.Linear):
    def forward(self, x):
        global TOTAL
        TOTAL = TOTAL + super().forward(x).square().mean()
        return super().forward(x)


def with_the_total(out, y):
    global TOTAL
    loss, TOTAL = F.mse_loss(out, y) + TOTAL, 0
    return loss


def in_a_closure():
    kept = {}
    first = Layer(lambda f, x: kept.update(mask=x > 0) or f(x))
    return [first, Layer(lambda f, x: f(x) * kept.get("mask", 1))], F.mse_loss


def in_attributes():
    layers = [Layer(lambda f, x: setattr(f, "extra", f(x).square().mean()) or f(x)) for _ in range(2)]
    return layers, lambda out, y: F.mse_loss(out, y) + sum(getattr(each.inner, "extra", 0) for each in layers)


def in_a_nonlocal():
    extra = 0

    def keep(f, x):
        nonlocal extra
        extra = f(x).square().mean()
        return f(x)

    return [Layer(keep), nn.Linear(5, 5)], lambda out, y: F.mse_loss(out, y) + extra


def in_a_thread_local():
    first = Layer(lambda f, x: setattr(PER_THREAD, "extra", f(x).square().mean()) or f(x))
    return [first, nn.Linear(5, 5)], with_the_threads


def with_the_threads(out, y):
    return F.mse_loss(out, y) + vars(PER_THREAD).pop("extra", 0)


def by_chance():
    first = Layer(lambda f, x: f(x) if torch.tensor(0.01).bernoulli() else x, Appending(5, 5))
    return [first, nn.Linear(5, 5)], with_the_list


SHARING = {
    "a layer that is mostly skipped": by_chance,
    "a global list": lambda: ([Appending(5, 5), Appending(5, 5)], with_the_list),
    "a global number": lambda: ([Adding(5, 5), nn.Linear(5, 5)], with_the_total),
    "a closure": in_a_closure,
    "attributes": in_attributes,
    "a nonlocal": in_a_nonlocal,
    "a thread's own": in_a_thread_local,
}


def stops(words, layers, x, y, loss_fn, schedule=SCHEDULE, **options):
    with bl.Pipeline(layers, loss_fn, schedule, SGD, **options) as pipeline:
        before = pipeline.state_dict()
        with pytest.raises(bl.MismatchError, match=f"(?s){words}.*Remedy"):
            pipeline.step(x, y)
        assert_close(pipeline.state_dict(), before, tolerance=0)


def accumulated(layers, x, y, loss_fn):
    model = copy.deepcopy(nn.Sequential(*layers))
    for pair in zip(x.chunk(4), y.chunk(4)):
        (loss_fn(model(pair[0]), pair[1]) / 4).backward()
    return {name: p.grad for name, p in model.named_parameters()}, model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"per_microbatch": True}, {"schedule": sized("gpipe", 2, 1)}])
@pytest.mark.parametrize("name", SHARING)
def test_state_that_two_ranks_would_each_have_a_copy_of_stops(name, options):
    layers, loss_fn = SHARING[name]()
    stops("a copy of its own", layers, *torch.randn(2, 16, 5), loss_fn, **options)


@pytest.mark.parametrize(
    "name", [name if name == "a closure" else pytest.param(name, marks=pytest.mark.slow) for name in SHARING]
)
def test_state_that_two_chunks_of_one_rank_share_stops(name):
    (first, last), loss_fn = SHARING[name]()
    layers = [first, nn.Linear(5, 5), nn.Linear(5, 5), last]
    stops("two chunks", layers, *torch.randn(2, 16, 5), loss_fn, sized("zb_v"), per_microbatch=True)


@pytest.mark.parametrize("schedule", [SCHEDULE, sized("zb_v")])
def test_the_attribute_that_a_reused_block_writes_is_named(schedule):
    block = Layer(lambda f, x: setattr(f, "attention", f(x).softmax(-1)) or f.attention * x)
    layers = [block, *mlp(2), block]
    stops("the attribute `attention` of a Linear", layers, *torch.randn(2, 16, 5), F.mse_loss, schedule)


def test_a_stack_that_each_ranks_chunks_fill_and_empty_stops():
    skips = []
    down = [Layer(lambda f, x: skips.append(x.detach()) or f(x)) for _ in range(2)]
    up = [Layer(lambda f, x: f(x) + skips.pop()) for _ in range(2)]
    stops("two chunks", down + up, *torch.randn(2, 16, 5), F.mse_loss, sized("zb_v"), per_microbatch=True)


@pytest.mark.parametrize("length", [3, 300])  # Python keeps one object for a small number alone
def test_a_shared_length_stops_when_a_forward_first_changes_it(length):
    config = {"length": length}
    layers = [
        Layer(lambda f, x: config.update(length=x.shape[1]) or f(x)),
        Layer(lambda f, x: f(x) / config["length"]),
    ]
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        pipeline.backward(*torch.randn(2, 8, length, 5))
        with pytest.raises(bl.MismatchError, match="a copy of its own"):
            pipeline.backward(*torch.randn(2, 8, 2, 5))


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("step", {}),
        ("predict", {}),
        pytest.param("evaluate", {}, marks=pytest.mark.slow),
        pytest.param("step", {"schedule": sized("zb_v")}, marks=pytest.mark.slow),
        pytest.param("step", {"replicas": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_shared_mask_stops_when_one_microbatch_first_has_padding(call, options):
    context, x = SimpleNamespace(keep=None), torch.randn(16, 5)
    first = Layer(lambda f, x: setattr(context, "keep", None if x.all() else x != 0) or f(x))
    last = Layer(lambda f, x: f(x) if context.keep is None else f(x) * context.keep)
    options = {"schedule": SCHEDULE, "optimizer": SGD} | options
    with bl.Pipeline([first, *mlp(2), last], F.mse_loss, **options) as pipeline:
        run = pipeline.predict if call == "predict" else lambda x: getattr(pipeline, call)(x, x)
        run(x)
        before, x[9, 3:] = pipeline.state_dict(), 0
        for _ in range(2):
            with pytest.raises(bl.MismatchError, match="writes to (`context`|the attribute `keep`)"):
                run(x)
        assert_close(pipeline.state_dict(), before, tolerance=0)


@pytest.mark.parametrize(("name", "recompute"), [("1f1b", False), ("interleaved", False), ("zb_v", True)])
def test_a_counter_that_all_layers_raise_stops_since_each_rank_would_count_only_its_own(name, recompute):
    calls = Counter()
    layers = [Layer(lambda f, x: calls.update("F") or f(x) * (calls["F"] < 48)) for _ in range(4)]
    stops("writes to `calls`", layers, *torch.randn(2, 16, 5), F.mse_loss, sized(name), recompute=recompute)


def test_a_shared_cache_that_grows_is_probed_once_and_is_no_fault(capsys):
    cache = {}

    def scaled(f, x):
        print("F")
        if x.shape[1] not in cache:
            cache[x.shape[1]] = torch.arange(x.shape[1])[:, None]
        return f(x) * cache[x.shape[1]]

    layers, forwards, losses = [Layer(scaled), Layer(scaled)], [], []
    batches = [torch.randn(8, length, 5) for length in (7, 8, 9, 10)]
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        for x in batches:
            losses.append(pipeline.backward(x, x).loss)
            forwards.append(capsys.readouterr().out.count("F"))
    assert forwards[1:] == [2 * SCHEDULE.microbatches] * 3
    assert losses == pytest.approx([F.mse_loss(nn.Sequential(*layers)(x), x).item() for x in batches])


def test_a_cache_that_two_chunks_of_one_rank_fill_is_no_fault():
    cache, x = {}, torch.randn(16, 5)
    scaled = Layer(lambda f, x: f(x) * cache.setdefault(x.shape[1], torch.arange(5.0)))
    layers = [scaled, *mlp(2), copy.deepcopy(scaled)]
    result = bl.run_step(layers, x, x, F.mse_loss, sized("zb_v"))
    assert_close(result.grads, one_process(layers, x, x, F.mse_loss)[1])


def test_a_derivative_stops_across_a_cut_and_is_exact_within_a_stage():
    def eikonal(out, y):
        (slope,) = torch.autograd.grad(out[0].sum(), out[1], create_graph=True)
        return F.mse_loss(out[0], y) + slope.square().mean()

    first = Layer(lambda f, x: (f(x).tanh(), x))
    skip = Layer(lambda f, pair: (f(pair[0] + pair[1]).tanh(), pair[1]))
    layers, x = [nn.Linear(5, 5), first, skip], torch.randn(16, 5)
    stops("autograd.grad", layers, x, x, eikonal, cuts=[0, 2, 3])
    assert_same(layers, x, x, eikonal, SCHEDULE, cuts=[0, 1, 3])


def with_a_memory(f, x):
    """Too deep for a recomputation to put back."""
    output, f.kept.memory[0] = f(x + f.kept.memory[0]), x.detach()
    return output


def with_a_late_read(f, x):
    output, f.mask = f(x), x > 0
    output.register_hook(lambda grad: grad * f.mask)
    return output


def with_its_own_backward(f, x):
    f(x.detach()).square().sum().backward()
    return f(x)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (with_a_memory, {"per_microbatch": True, "recompute": True}),
        (with_a_memory, {"schedule": sized("gpipe", 2, 1), "recompute": True}),
        (with_a_late_read, {"per_microbatch": True}),
        (with_its_own_backward, {"recompute": True}),
    ],
)
def test_a_layer_that_depends_on_the_order_of_actions_stops(fn, options):
    first = Layer(fn)
    first.inner.kept = SimpleNamespace(memory=[0])
    stops("differs by", [first, nn.Linear(5, 5)], *torch.randn(2, 16, 5), F.mse_loss, **options)


def drawing_from(generator):
    if isinstance(generator, torch.Generator):
        return Layer(lambda f, x: f(x) + torch.randn(x.shape, generator=generator))
    return Layer(lambda f, x: f(x) + torch.tensor(generator.random(x.shape)))


@pytest.mark.parametrize(
    "make", [torch.Generator, pytest.param(np.random.default_rng, marks=pytest.mark.slow)]
)
def test_a_layers_own_generator_stops_where_its_noise_would_repeat_or_be_drawn_again(make):
    noisy, x = drawing_from(make()), torch.randn(16, 5)
    stops("the same noise", [noisy, noisy], x, x, F.mse_loss)
    stops("the same noise", [noisy], x, x, F.mse_loss, sized("1f1b", 1), replicas=2)
    stops("recomputation would draw", [noisy, *mlp(1)], x, x, F.mse_loss, recompute=True)
    layers = [noisy, *mlp(1)]
    result = bl.run_step(layers, x, x, F.mse_loss, SCHEDULE, per_microbatch=True)
    assert_close(result.grads, accumulated(layers, x, x, F.mse_loss)[0])


def test_a_generator_that_no_forward_draws_from_excuses_no_difference():
    centred = Layer(lambda f, x: f(x - x.mean(0)))
    centred.for_initial_weights = random.Random(0)
    stops("mixes samples", [centred, *mlp(1)], *torch.randn(2, 16, 5), F.mse_loss, reduction="mean")


def test_recomputation_follows_frequencies_that_change_with_the_length_as_dynamic_ropes_do():
    def rotated(f, x):
        if x.shape[1] > f.longest:
            f.longest, f.frequencies = x.shape[1], torch.arange(5) / x.shape[1]
        elif x.shape[1] < 4:
            f.longest, f.frequencies = 4, f.original
        return f(x * f.frequencies.cos()).tanh()

    layers = [Layer(rotated), nn.Linear(5, 5)]
    layers[0].inner.longest = 4
    layers[0].inner.register_buffer("frequencies", torch.arange(5) / 4, persistent=False)
    layers[0].inner.register_buffer("original", torch.arange(5) / 4, persistent=False)
    short, long = torch.randn(8, 3, 5), torch.randn(8, 9, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, per_microbatch=True, recompute=True) as pipeline:
        for x in (short, long, short):
            pipeline.backward(x, x, scale=0)
        pipeline.backward(long, long)
        assert_close(pipeline.grads(), accumulated(layers, long, long, F.mse_loss)[0])


def test_a_loss_that_holds_the_whole_model_does_not_hinder_a_prediction():
    model, x = nn.Sequential(*mlp(2)), torch.randn(16, 5)
    with bl.Pipeline(model, lambda out, y: F.mse_loss(out, y) / len(model), SCHEDULE) as pipeline:
        torch.testing.assert_close(pipeline.predict(x), model(x))


def test_two_copies_of_a_set_are_alike_whatever_their_order():
    one, other = {0}, {8}
    one.add(8)
    other.add(0)
    assert list(one) != list(other)
    sums = [checksums(find_places(each).places) for each in (one, other, {0, 9})]
    assert sums[0] == sums[1] != sums[2]
    assert checksum({"tags": one}) == checksum({"tags": other}) != checksum({"tags": {0, 9}})
    node = nn.Identity()
    node.neighbours = {node}
    assert checksum(node) == checksum(node)


def test_recomputation_restores_a_memory_that_grows_in_a_buffer():
    def remembering(f, x):
        output, f.memory = f(x + f.memory.mean(0)), torch.cat([f.memory, x.detach()])
        return output

    layers, x = [Layer(remembering), nn.Linear(5, 5)], torch.randn(16, 5)
    layers[0].inner.register_buffer("memory", torch.zeros(1, 5))
    result = bl.run_step(layers, x, x, F.mse_loss, SCHEDULE, per_microbatch=True, recompute=True)
    assert_close(result.grads, accumulated(layers, x, x, F.mse_loss)[0])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("make", [nn.LazyBatchNorm1d, lambda: nn.utils.spectral_norm(nn.Linear(5, 5))])
def test_lazy_buffers_and_the_older_spectral_norm_train_per_microbatch(make, recompute):
    layers, x = [make(), nn.Linear(5, 5)], torch.randn(16, 5)
    result = bl.run_step(layers, x, x, F.mse_loss, SCHEDULE, per_microbatch=True, recompute=recompute)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD, per_microbatch=True) as pipeline:
        assert pipeline.step(x, x).loss == result.loss
    model = nn.Sequential(*layers)
    for part in x.chunk(4):
        (F.mse_loss(model(part), part) / 4).backward()
    assert_close(result.grads, {name: p.grad for name, p in model.named_parameters()})


def test_the_callers_buffers_can_still_be_resized_as_a_quantizers_are():
    layers, x = [nn.Linear(5, 5), nn.Linear(5, 5)], torch.randn(16, 5)
    layers[0].register_buffer("scale", torch.ones(1))
    bl.run_step(layers, x, x, F.mse_loss, SCHEDULE)
    assert layers[0].scale.resize_(5).shape == (5,)


def test_trials_die_down_for_a_loss_that_loops_over_the_classes(capsys):
    def by_class(out, y):
        masks = [y == each for each in range(5)]
        return sum(F.cross_entropy(out[m], y[m], reduction="sum") for m in masks if m.any()) / len(y)

    layers = [Layer(lambda f, x: print("F") or f(x)), nn.Linear(5, 5)]
    checked = []
    with bl.Pipeline(layers, by_class, SCHEDULE) as pipeline:
        for _ in range(40):
            x, y = torch.randn(16, 5), torch.randint(5, (16,))
            loss = pipeline.backward(x, y).loss
            checked.append(capsys.readouterr().out.count("F") > 4)
            assert loss == pytest.approx(F.cross_entropy(layers[1](layers[0].inner(x)), y).item())
    assert checked[0] and sum(checked) <= 10


def test_a_backward_inside_the_loss_reaches_the_earlier_stages():
    def in_two_parts(out, y):
        out.square().sum().backward(retain_graph=True)
        return F.mse_loss(out, y)

    assert_same(mlp(2), *torch.randn(2, 16, 5), in_two_parts, SCHEDULE)


class Growing(nn.Linear):
    length = 0

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.register_buffer("cos", torch.arange(self.length).cos()[:, None], persistent=False)
        return super().forward(x) * self.cos[: x.shape[1]]


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def with_forces(f, x):
    return torch.func.grad(lambda z: f(z).tanh().sum())(x)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Growing(5, 5), {"recompute": True}),
        (lambda: Recurrent(5, 5, batch_first=True), {}),
        (lambda: nn.utils.weight_norm(nn.Linear(5, 5)), {}),
        (lambda: Layer(with_forces), {}),
    ],
    ids=["a growing cache", "a GRU", "weight_norm", "torch.func"],
)
def test_a_layer_that_every_chunk_uses_raises_no_false_alarm(make, options):
    layers = [make()] * 4
    with bl.Pipeline(layers, F.mse_loss, sized("interleaved"), **options) as pipeline:
        batches = [torch.randn(8, length, 5) for length in (2, 3)]
        losses = [pipeline.backward(x, x).loss for x in batches]
    assert losses == pytest.approx([F.mse_loss(nn.Sequential(*layers)(x), x).item() for x in batches])


def test_a_task_that_comes_through_the_layers_stops_where_its_divisor_is_another():
    def by_task(out, y):
        return {"a": F.mse_loss, "b": F.l1_loss, "c": nn.L1Loss(reduction="sum")}[out[1]](out[0], y)

    layers, x = [Layer(lambda f, pair: (f(pair[0]), pair[1])) for _ in range(2)], torch.randn(16, 5)
    with bl.Pipeline(layers, by_task, SCHEDULE) as pipeline:
        for task in "ab":
            expected = by_task(nn.Sequential(*layers)((x, task)), x).item()
            assert pipeline.backward((x, task), x).loss == pytest.approx(expected)
        with pytest.raises(bl.MismatchError, match="a task"):
            pipeline.backward((x, "c"), x)


def test_a_divisor_that_python_works_out_is_a_count_too():
    def over_at_least(least, out, mask):
        return (out * mask).square().sum() / max(least, mask.numpy().sum())

    masks = [torch.ones(16, 1), (torch.arange(16.0) < 7).double()[:, None]]
    assert_each_the_same(mlp(2), partial(over_at_least, 1), masks)
    with pytest.raises(bl.MismatchError):
        masks[1][:] = torch.tensor([1, 1, 1, 1, 1, 0, 0, 0] * 2)[:, None]
        assert_each_the_same(mlp(2), partial(over_at_least, 2), [masks[0], masks[1].roll(1), masks[1]])


def assert_each_the_same(layers, loss_fn, all_targets, **options):
    """One pipeline takes these targets in turn."""
    x = torch.randn(16, 5)
    with bl.Pipeline(layers, loss_fn, SCHEDULE, **options) as pipeline:
        model = nn.Sequential(*(each if isinstance(each, nn.Module) else each() for each in layers))
        model.load_state_dict(pipeline.state_dict())
        for targets in all_targets:
            expected = loss_fn(model(x), targets).item()
            assert pipeline.backward(x, targets).loss == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("tasks", ["abab", torch.tensor([0, 1, 0]), torch.tensor([[2], [3], [2]])], ids=str)
def test_each_task_of_one_loss_has_a_divisor_of_its_own(tasks):
    def by_task(out, targets):
        task = targets["task"]
        is_first = (task.tolist() if torch.is_tensor(task) else task) in ("a", 0, [2])
        return F.mse_loss(out, targets["y"], reduction="mean" if is_first else "sum")

    assert_each_the_same(mlp(2), by_task, [{"y": torch.randn(16, 5), "task": task} for task in tasks])


@pytest.mark.parametrize("how", ["found", "stated", "over budget"])
@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)])
def test_a_sum_over_at_least_one_positive_is_exact_however_few_there_are(how, order):
    counts = [[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0], [0, 1, 1, 1], [0, 3, 2, 0], [1, 2, 3, 4]][::order]
    all_targets = [(torch.arange(4) < torch.tensor(each)[:, None]).view(16, 1).double() for each in counts]
    layers = [over_budget(partial(nn.Linear, 5, 5))] * 2 if how == "over budget" else mlp(2)
    options = {"loss_weight": torch.sum} if how == "stated" else {}
    assert_each_the_same(
        layers, lambda out, y: (out - y).square().sum() / y.sum().clamp(min=1), all_targets, **options
    )


@pytest.mark.slow
def test_a_list_within_one_rank_and_a_cache_that_all_fill_alike_are_no_fault():
    x = torch.randn(16, 5)
    assert_same([nn.Linear(5, 5), Appending(5, 5)], x, x, with_the_list, SCHEDULE)
    cache = {}
    scaled = [Layer(lambda f, x: f(x) * cache.setdefault(x.shape[1], torch.arange(5.0))) for _ in range(2)]
    result = bl.run_step(scaled, x, x, F.mse_loss, SCHEDULE)
    assert result.loss == pytest.approx(F.mse_loss(nn.Sequential(*scaled)(x), x).item())


@pytest.mark.parametrize("make", [in_a_nonlocal, in_a_thread_local])
def test_a_variable_that_the_last_layer_and_the_loss_share_is_no_fault(make):
    (layers, loss_fn), x = make(), torch.randn(16, 5)
    loss = bl.run_step(layers[::-1], x, x, loss_fn, SCHEDULE, reduction="mean").loss
    assert loss == pytest.approx(loss_fn(nn.Sequential(*layers[::-1])(x), x).item(), abs=1e-10)


def test_a_tensor_in_a_trained_weights_memory_stops():
    layers, x = [nn.Linear(5, 5), nn.Linear(5, 5)], torch.randn(16, 5)
    view = layers[1].weight.detach()
    pipeline = bl.Pipeline(layers, lambda out, y: F.mse_loss(out @ view, y), SCHEDULE, SGD)
    with pytest.raises(bl.MismatchError, match=r"shape \[5, 5\] lies in the memory"):
        pipeline.step(x, x)


def test_a_batch_that_a_gradient_should_reach_stops_but_a_teachers_output_does_not():
    layers, x = mlp(2), torch.randn(16, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD) as pipeline:
        with pytest.raises(bl.MismatchError, match="inputs were computed from parameters"):
            pipeline.step(nn.Parameter(x), x)
        with pytest.raises(bl.MismatchError, match="targets were computed from the layers' parameters"):
            pipeline.step(x, layers[0](x))
        assert pipeline.step(x, nn.Linear(5, 5)(x)).loss > 0


@pytest.mark.slow
def test_builders_that_share_a_weight_must_say_so():
    layers, x = mlp(2), torch.randn(16, 5)
    builders = [lambda: layers[0], lambda: layers[1]]
    assert_close(
        bl.run_step(builders, x, x, F.mse_loss, SCHEDULE).grads, one_process(layers, x, x, F.mse_loss)[1]
    )
    layers[1][0].weight = layers[0][0].weight
    with pytest.raises(bl.MismatchError, match=r"tied=\[\('0.0.weight', '1.0.weight'\)\]"):
        bl.run_step(builders, x, x, F.mse_loss, SCHEDULE)
    result = bl.run_step(builders, x, x, F.mse_loss, SCHEDULE, tied=[("0.0.weight", "1.0.weight")])
    assert_close(result.grads, one_process(layers, x, x, F.mse_loss)[1])


def test_a_short_batch_that_splits_pairs_stops():
    def preference(out, _):
        return -F.logsigmoid(out[::2] - out[1::2]).mean()

    x = torch.randn(24, 5)
    with bl.Pipeline(mlp(2), preference, sized("1f1b", 2, 2), SGD) as pipeline:
        pipeline.step(x[:8], x[:8])
        pipeline.step(x, x)
        with pytest.raises(bl.MismatchError, match="compares samples"):
            pipeline.step(x[:6], x[:6])


@pytest.mark.parametrize(
    "number", [float, *(pytest.param(f, marks=pytest.mark.slow) for f in (bool, torch.tensor))]
)
def test_a_term_whose_coefficient_starts_at_zero_is_checked_when_it_counts(number):
    def loss_fn(out, targets):
        return F.mse_loss(out, targets[0]) + targets[1] * out.square().sum()

    x = torch.randn(16, 5)
    with bl.Pipeline(mlp(2), loss_fn, SCHEDULE, SGD) as pipeline:
        pipeline.step(x, (x, number(0.0)))
        with pytest.raises(bl.MismatchError, match="different counts"):
            pipeline.step(x, (x, number(0.5)))


@pytest.mark.slow
@pytest.mark.parametrize(("first", "later"), [(1e-9, 1e-2), (1.0, 0.7)])
def test_a_coefficient_that_moves_away_from_0_or_1_is_checked_again(first, later):
    layers, x = (
        [Layer(lambda f, b: f(b[0] + b[1] * (1 - b[1]) * b[0].flip(0))), nn.Linear(5, 5)],
        torch.randn(16, 5),
    )
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD) as pipeline:
        pipeline.step((x, first), x)
        with pytest.raises(bl.MismatchError, match="mixes samples"):
            pipeline.step((x, later), x)


def by_boxes(out, samples):
    return sum((row - boxes).abs().sum() for row, boxes in zip(out, samples)) / sum(map(len, samples))


def by_numpy_mask(out, targets):
    return (out - targets[0]).square()[targets[1] > 0].mean()


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [by_boxes, by_numpy_mask])
def test_a_count_that_torch_does_not_see_is_found_when_it_turns_uneven(loss_fn):
    layers, x = mlp(2), torch.randn(8, 5)
    dims = "items" if loss_fn is by_boxes else 0
    with bl.Pipeline(layers, loss_fn, SCHEDULE, target_dims=dims) as pipeline:
        for counts in (np.ones(8), np.array([1.0, 0, 3, 1, 0, 2, 1, 1])):
            y = [torch.randn(int(n), 5) for n in counts] if loss_fn is by_boxes else (x, counts)
            assert pipeline.backward(x, y).loss == pytest.approx(one_process(layers, x, y, loss_fn)[0])


@pytest.mark.slow
@pytest.mark.parametrize("invalid", ["raises", "gives NaN"])
def test_a_weight_that_starts_at_zero_and_may_not_be_negative_is_no_fault(invalid):
    head, x = nn.Linear(5, 5), torch.randn(16, 5)
    nn.init.zeros_(head.bias)

    def loss_fn(out, y):
        mean, variance = out[0], (out[1] + 0.01).expand_as(y)
        if invalid == "raises":
            return F.gaussian_nll_loss(mean, y, variance, reduction="sum")
        return ((mean - y).square() / variance + variance.log()).sum()

    layers = [nn.Linear(5, 5), Layer(lambda f, x: (f(x), f.bias), head)]
    loss = assert_same(layers, x, x, loss_fn, SCHEDULE).loss
    with bl.Pipeline(layers, loss_fn, SCHEDULE) as pipeline:  # the variance is no sample's own
        assert pipeline.evaluate(x, x).loss == pytest.approx(loss)


def test_weights_that_start_at_zero_hide_no_layer_that_mixes_samples():
    layers = [Layer(lambda f, x: f(x - x.mean(0))), nn.Linear(5, 5), nn.Linear(5, 5)]
    for layer in layers[1:]:
        nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    stops("mixes samples", layers, *torch.randn(2, 16, 5), F.mse_loss)


@pytest.mark.slow
def test_a_forward_that_rewrites_a_weight_stops_only_where_that_has_copies():
    layers, ids, y = [nn.Embedding(5, 5, max_norm=1), nn.Linear(5, 5)], torch.arange(8) % 5, torch.ones(8, 5)
    assert_same(layers, ids, y, F.mse_loss, SCHEDULE)
    stops("changes the parameter 0.weight", layers, ids, y, F.mse_loss, sized("1f1b", 1), replicas=2)
    layers[1].weight = layers[0].weight
    stops("changes the parameter 0.weight", layers, ids, y, F.mse_loss)


def test_clipping_the_callers_model_stops_the_update_and_leaves_no_patch():
    model, x = nn.Sequential(*mlp(2)), torch.randn(16, 5)
    with bl.Pipeline(model, F.mse_loss, SCHEDULE, SGD) as pipeline:
        model.zero_grad()
        pipeline.backward(x, x)
        one_process(model, x, x, F.mse_loss)
        pipeline.update()
        trained = pipeline.state_dict()
        pipeline.backward(x, x)
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        with pytest.raises(bl.MismatchError, match="clip_grad_norm_.*Remedy: clip with clip="):
            pipeline.update()
        assert_close(pipeline.state_dict(), trained, tolerance=0)
        assert set(pipeline.grads().values()) == {None}
        pipeline.backward(x, x)
    assert "grad" not in vars(nn.Parameter)


def test_another_ranks_weight_that_the_loss_reads_without_a_gradient_stops():
    layers, x = [nn.Linear(5, 5), nn.Linear(5, 5)], torch.randn(16, 5)
    stops("does not train", layers, x, x, lambda out, y: F.mse_loss(out @ layers[0].weight.detach(), y))


class Average(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.register_buffer("average", torch.zeros(5))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return super().forward(x)


def converged(normed):
    for _ in range(300):
        normed(torch.ones(5)).sum().backward()
    normed.zero_grad()
    return normed


MOVING = {
    "BatchNorm": lambda: nn.BatchNorm1d(5),
    "spectral_norm": lambda: converged(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))),
    "moving average": Average,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MOVING)
def test_state_that_each_forward_moves_stops_and_is_exact_per_microbatch(name):
    layers, (x, y) = [nn.Linear(5, 5), MOVING[name]()], torch.randn(2, 16, 5)
    stops(r"differs by [\d.]+%", layers, x, y, F.mse_loss)
    grads, state = accumulated(layers, x, y, F.mse_loss)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, per_microbatch=True) as pipeline:
        pipeline.backward(x, y)
        assert_close(pipeline.grads(), grads)
        assert_close(pipeline.state_dict(), state)


def balance(f, x):
    chances = f(x).softmax(-1)
    return x * chances, 5 * (chances.mean(0) * F.one_hot(chances.argmax(-1), 5).float().mean(0)).sum()


@pytest.mark.slow
def test_a_routers_balance_loss_stops_under_autocast_and_is_exact_per_microbatch():
    torch.set_default_dtype(torch.float32)
    layers = [Layer(balance), Layer(lambda f, pair: (f(pair[0]), pair[1]))]
    x, y = torch.randn(2, 16, 5)

    def loss_fn(out, y):
        return F.mse_loss(out[0], y) + 0.001 * out[1]

    stops("balance loss", layers, x, y, loss_fn, autocast=torch.bfloat16)
    result = bl.run_step(layers, x, y, loss_fn, SCHEDULE, per_microbatch=True)
    assert_close(result.grads, accumulated(layers, x, y, loss_fn)[0], 1e-6)


def own_loss():
    first = Layer(lambda f, pair: (f(pair[0]), pair[1]))
    return [first, Layer(lambda f, pair: F.cross_entropy(f(pair[0]), pair[1]))], lambda loss, _: loss


@pytest.mark.slow
def test_a_loss_that_the_last_layer_computes_must_be_stated_and_is_still_checked(monkeypatch):
    (layers, loss_fn), x, y = own_loss(), torch.randn(16, 5), torch.randint(5, (16,))
    padded = y.index_fill(0, torch.tensor([5, 6, 9]), -100)
    stops("compute the loss themselves", layers, (x, y), y, loss_fn)
    assert_same(layers, (x, padded), padded, loss_fn, SCHEDULE, reduction="tokens")
    with bl.Pipeline(layers, loss_fn, SCHEDULE, reduction="mean") as pipeline:
        pipeline.backward((x, y), y)
        with pytest.raises(bl.MismatchError, match="differs by"):
            pipeline.backward((x, padded), padded)


def over_budget(make):
    def build():  # in a worker
        checker.TRIAL_BYTES = 0
        return make()

    return build


def test_a_batch_too_large_to_try_whole_is_tried_where_its_counts_differ():
    x, y = torch.randn(16, 5), torch.randint(5, (16,))
    y[5:7] = -100
    layers = [over_budget(partial(nn.Linear, 5, 5))] * 2
    stops("differs by", layers, x, y, F.cross_entropy, reduction="mean")
    first, last = own_loss()[0]
    layers = [over_budget(lambda: first), over_budget(lambda: last)]
    stops("differs by", layers, (x, y), y, lambda loss, _: loss, reduction="mean")


@pytest.mark.slow
def test_what_shows_only_on_longer_samples_stops_when_they_come():
    capped = Layer(lambda f, x: f(x) * (torch.arange(x.shape[:2].numel()) < 40).view(*x.shape[:2], 1))
    with bl.Pipeline([capped, *mlp(1)], F.mse_loss, SCHEDULE) as pipeline:
        pipeline.backward(*torch.randn(2, 8, 2, 5))
        with pytest.raises(bl.MismatchError, match="mixes samples"):
            pipeline.backward(*torch.randn(2, 8, 6, 5))


@pytest.mark.slow
def test_a_layer_that_training_brings_to_mix_samples_stops():
    def with_a_capacity(inner, x):
        over = (x.mean(0) + inner.bias - 5).relu()  # nothing, until the bias has grown
        return inner(x) - over / 2

    x, y = torch.randn(8, 5), torch.full((8, 5), 10.0)
    with bl.Pipeline([Layer(lambda _, x: x), Layer(with_a_capacity)], F.mse_loss, SCHEDULE, SGD) as pipeline:
        pipeline.fit([(x, y)] * 256, progress=False)
        before = pipeline.state_dict()
        for _ in range(2):
            with pytest.raises(bl.MismatchError, match="a layer mixes samples"):
                pipeline.step(x, y)
        assert_close(pipeline.state_dict(), before, tolerance=0)


@pytest.mark.parametrize(("dtype", "rest"), [(torch.float32, 1e-7), (torch.float64, 1e-14)])
def test_no_false_alarm_from_a_model_that_fits_its_targets(dtype, rest):
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 300)).to(dtype)
    x = torch.randn(8, 300, dtype=dtype)
    y = model(x).detach() + rest * torch.randn_like(x)
    assert bl.run_step(model, x, y, F.mse_loss, bl.schedule("1f1b", 2, 4)).loss < 100 * rest**2


@pytest.mark.slow
def test_premade_microbatches_are_checked_too():
    for lengths in ([3, 3, 3, 3], [1, 2, 3, 4]):
        inputs = [torch.randn(2, length, 5) for length in lengths]
        root = lambda out, y: F.mse_loss(out, y).sqrt()  # noqa: E731
        stops("differs by", mlp(2), inputs, inputs, root, premade=True, reduction="mean")


@pytest.mark.slow
def test_noise_that_cannot_be_held_still_must_be_stated():
    noisy = Layer(lambda f, x: f(x) + torch.tensor(np.random.randn(5, len(x)).T))
    x = torch.randn(16, 5)
    stops("not PyTorch's", [noisy, *mlp(1)], x, x, F.mse_loss)
    assert bl.run_step([noisy, *mlp(1)], x, x, F.mse_loss, SCHEDULE, reduction="mean").loss > 0


@pytest.mark.slow
def test_evaluate_stops_too():
    x = torch.randn(16, 5)
    pipeline = bl.Pipeline(mlp(2), lambda out, y: F.mse_loss(out, y).sqrt(), SCHEDULE)
    with pipeline, pytest.raises(bl.MismatchError, match="root of a mean"):
        pipeline.evaluate(x, x)


NOISY = {
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True),
    "recurrent": lambda: Layer(lambda f, x: f(x)[0], nn.LSTM(16, 16, 2, batch_first=True, dropout=0.3)),
    "checkpointed": lambda: Layer(
        lambda f, x: checkpoint(f, x, use_reentrant=False), nn.Sequential(nn.Linear(16, 16), nn.Dropout())
    ),
    "always on": lambda: Layer(lambda f, x: F.dropout(f(x)), nn.Linear(16, 16)),
    "gumbel": lambda: Layer(lambda f, x: F.gumbel_softmax(f(x)), nn.Linear(16, 16)),
    "layer drop": lambda: Layer(
        lambda f, x: x if f.training and random.random() < 0.5 else f(x), nn.Linear(16, 16)
    ),
    "casts itself": lambda: Layer(lambda f, x: f(x.bfloat16().to(x.dtype)), nn.Linear(16, 16)),
    "own autocast": lambda: Layer(
        lambda f, x: torch.autocast("cpu", torch.bfloat16)(f)(x).to(x.dtype), nn.Linear(16, 16)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_false_alarm_from_any_kind_of_noise_or_cast(dtype):
    torch.set_default_dtype(torch.float32)
    layers = nn.Sequential(*(make() for make in NOISY.values())).to(dtype)
    x = torch.randn(10, 4, 16, dtype=dtype)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        assert 0.5 < pipeline.backward(x, x).loss < 2
        assert 0.5 < pipeline.evaluate(x, x).loss < 2
        assert pipeline.predict(x).shape == x.shape


def cut_to(out, lengths):
    return torch.cat([row[:length] for row, length in zip(out, lengths.tolist())]).square().mean()


def over_a_list(out, lengths):
    return sum(row[:length].sum() for row, length in zip(out, lengths)) / sum(lengths)


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [cut_to, over_a_list])
def test_lengths_that_only_python_counts_are_followed_when_they_turn_uneven(loss_fn):
    layers, x = mlp(2), torch.randn(8, 4, 5)
    form, dims = (torch.tensor, 0) if loss_fn is cut_to else (list, "items")
    with bl.Pipeline(layers, loss_fn, SCHEDULE, target_dims=dims) as pipeline:
        for lengths in map(form, ([4] * 8, [4, 1, 1, 1, 2, 4, 3, 4])):
            expected = loss_fn(nn.Sequential(*layers)(x), lengths).item()
            assert pipeline.backward(x, lengths).loss == pytest.approx(expected, abs=1e-10)


@pytest.mark.slow
def test_a_teacher_that_gets_no_gradient_is_no_stray():
    teacher, x = nn.Linear(5, 5), torch.randn(8, 5)
    assert_same(mlp(2), x, x, lambda out, y: F.mse_loss(out, teacher(y).detach()), SCHEDULE)


@pytest.mark.slow
def test_a_layer_that_takes_the_sequence_first_is_blamed_and_not_the_loss():
    x = torch.randn(8, 3, 6)
    stops("a layer mixes samples", [nn.TransformerEncoderLayer(6, 1, 8) for _ in "ab"], x, x, F.mse_loss)


@pytest.mark.slow
def test_a_wrong_gradient_in_one_row_of_a_large_weight_is_found():
    class Nudged(nn.Linear):
        def forward(self, x):
            nudge = self.weight[700].sum() / 1000
            return super().forward(x) + (nudge - nudge.detach()) * len(x)

    layers = [nn.Linear(4, 800), Nudged(800, 800)]
    with pytest.raises(bl.MismatchError, match=r"the gradient of 1\.weight"):
        bl.run_step(layers, torch.randn(4, 4), torch.ones(4, 800), nn.MSELoss(), bl.schedule("1f1b", 2, 2))


@pytest.mark.slow
def test_a_first_batch_that_settles_nothing_leaves_the_trial_to_the_next():
    layers, (x, y) = [nn.Linear(5, 5), nn.Linear(5, 5)], torch.randn(2, 16, 5)
    with bl.Pipeline(layers, lambda out, y: F.mse_loss(out, y).sqrt(), SCHEDULE) as p:
        p.backward(x * math.nan, y)
        with pytest.raises(bl.MismatchError, match="root of a mean"):
            p.backward(x, y)
    with bl.Pipeline(layers, lambda out, y: (out * y).sum(), SCHEDULE) as pipeline:
        assert pipeline.backward(x, 0 * y).loss == 0
        assert pipeline.backward(x, y).loss == pytest.approx((nn.Sequential(*layers)(x) * y).sum().item())


@pytest.mark.slow
def test_what_the_check_cannot_run_stops_and_the_remedy_works():
    def locked():
        layer = nn.Linear(5, 5)
        layer.lock = threading.Lock()
        return layer

    x = torch.randn(16, 5)
    fixed_size = Layer(lambda f, x: f(x).view(4, 5))
    for words, layers in [("could not make them", [locked] * 2), ("could not run", [fixed_size, *mlp(1)])]:
        stops(words, layers, x, x, F.mse_loss)
        assert bl.run_step(layers, x, x, F.mse_loss, SCHEDULE, reduction="mean", check=False).loss > 0


@pytest.mark.slow
def test_batch_norm_stops_though_a_gate_of_zero_hides_it_from_the_first_trial():
    hidden = Layer(lambda f, x: x + 0 * f(x), nn.BatchNorm1d(5, track_running_stats=False))
    stops("BatchNorm", [hidden, *mlp(1)], *torch.randn(2, 16, 5), F.mse_loss)


def test_what_a_sequential_does_beside_its_layers_stops():
    model, x = nn.Sequential(*mlp(2)), torch.randn(16, 5)
    with bl.Pipeline(model, F.mse_loss, SCHEDULE) as pipeline:
        with model.register_forward_hook(print), pytest.raises(bl.MismatchError, match="its own hooks"):
            pipeline.backward(x, x)
        model[1] = nn.Linear(5, 5)
        with pytest.raises(bl.MismatchError, match="other layers"):
            pipeline.backward(x, x)
