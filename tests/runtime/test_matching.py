"""The result is one process's, or the pipeline stops."""

import copy
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_same, mlp, one_process, sized
from one_launch import check_each
from torch import nn

import bubblelab as bl

pytestmark = pytest.mark.usefixtures("float64")
SCHEDULE = sized("1f1b")
SGD = partial(torch.optim.SGD, lr=0.01)


class Layer(nn.Module):
    def __init__(self, fn, inner=None):
        super().__init__()
        self.fn, self.inner = fn, inner or nn.Linear(5, 5)

    def forward(self, x):
        return self.fn(self.inner, x)


def inject(f, x):
    """Adds the gradient of an auxiliary mean that the loss never sees, as some expert layers do."""

    class Inject(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, extra):
            return y.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad, grad.new_ones(())

    y = f(x)
    return Inject.apply(y, 0.1 * y.square().mean())


def flat_ce(out, y, **options):
    return F.cross_entropy(out.flatten(0, 1), y.flatten(), **options)


def divided_in_place(out, y):
    loss = F.mse_loss(out, y[..., None].double().expand_as(out) / 100, reduction="sum")
    loss /= len(y)
    return loss


def second_head_where_labelled(out, y):
    loss = flat_ce(out, y.clamp(min=0))
    if (y[:, 2] != -100).any():
        loss = F.cross_entropy(out[:, 2] * 2, y[:, 2]) + loss
    return loss


def each_head_where_labelled(out, y):
    loss = out.square().mean()
    for head in (2, 1, 0):
        if (y[:, head] != -100).any():
            loss = loss + (1 + head) * F.cross_entropy(out[:, head], y[:, head])
    return loss


def nll(out, y):
    return -out.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0]


# Of outputs [B, 3, 5] and targets [B, 3]. The first target of each sample is never padding.
EXACT = {
    "divided in place": divided_in_place,
    "half a sum": lambda out, y: 0.5 * flat_ce(out, y, reduction="sum"),
    "two sums": lambda out, y: flat_ce(out, y, reduction="sum") + out.square().sum(),
    "sum over a constant": lambda out, y: nll(out, y).sum() / 7,
    "mean of sequences": lambda out, y: torch.stack([F.cross_entropy(*pair) for pair in zip(out, y)]).mean(),
    "masked by hand": lambda out, y: (nll(out, y) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1),
    "masked, with noise": lambda out, y: (
        (nll(out + 0 * torch.randn_like(out), y) * (y >= 0)).sum() / (y >= 0).sum()
    ),
    "selected by a mask": lambda out, y: nll(out, y)[y > 0].mean(),
    "sum over real tokens": lambda out, y: flat_ce(out, y, reduction="sum") / (y != -100).sum().item(),
    "over its own nonzeros": lambda out, y: (
        (each := flat_ce(out, y, reduction="none")).sum() / (each > 0).sum()
    ),
    "cross-entropy and a mean": lambda out, y: flat_ce(out, y) + out.logsumexp(-1).square().mean(),
    "a skipped head": second_head_where_labelled,
    "heads that are each skipped": each_head_where_labelled,
    "logs its accuracy": lambda out, y: flat_ce(out, y) + 0 * (out.argmax(-1) == y).sum().item(),
}
INEXACT = {
    "in-batch negatives": lambda out, y: F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(y))),
    "root of a mean": lambda out, y: nll(out, y).mean().sqrt(),
    "maximum": lambda out, y: nll(out, y).max(),
    "variance of the batch": lambda out, y: nll(out, y).mean() + out.var(0, correction=0).mean(),
    "a sum and a mean": lambda out, y: nll(out, y).sum() + 9 * out.square().mean(),
    "two counts": lambda out, y: nll(out, y)[y >= 0].mean() + out[y <= 1].square().mean(),
}
LAYERS = {
    "plain": lambda: mlp(1)[0],
    "across tokens": lambda: Layer(lambda f, x: f(x).cumsum(1).tanh()),
    "across samples": lambda: Layer(lambda f, x: f(x - x.mean(0) / 2)),
    "injects a gradient": lambda: Layer(inject),
    "sequence first": lambda: nn.TransformerEncoderLayer(5, 1, 8, dropout=0),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)),
}


def tokens(samples, padded, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(1, 5, (samples, 3), generator=generator)
    y[:, 0] = 1
    if padded:
        y[-3:, 2] = y[-1, 1] = -100
    return torch.randn(samples, 3, 5, generator=generator), y


def told(layers, inputs, targets, loss_fn, words, **options):
    with pytest.raises(bl.MismatchError, match=words) as caught:
        bl.run_step(layers, inputs, targets, loss_fn, SCHEDULE, **options)
    assert "Remedy" in str(caught.value)
    return str(caught.value)


def assert_exact(name):
    layers, loss_fn = mlp(2), EXACT[name]
    with bl.Pipeline(layers, loss_fn, SCHEDULE) as pipeline:
        total = dict.fromkeys(one_process(layers, *tokens(8, False), loss_fn)[1], 0)
        for seed, (samples, padded) in enumerate([(8, False), (10, False), (10, True), (8, True)]):
            batch = tokens(samples, padded, seed)
            loss, grads = one_process(layers, *batch, loss_fn)
            total = {key: total[key] + grads[key] for key in grads}
            assert pipeline.backward(*batch).loss == pytest.approx(loss, abs=1e-10)
            assert_close(pipeline.grads(), total)


def test_a_loss_that_can_be_cut_is_exact_also_when_padding_comes_later():
    check_each(assert_exact, list(EXACT))


def assert_told(name):
    message = told(mlp(2), *tokens(8, True), INEXACT[name], "loss compares samples")
    assert float(re.search(r"by ([\d.e+]+)%", message)[1]) > 0.1


def test_a_loss_that_cannot_be_cut_is_told_with_its_size():
    check_each(assert_told, list(INEXACT))


def test_a_later_batch_stops_every_time_and_before_its_update():
    with bl.Pipeline(mlp(2), INEXACT["two counts"], SCHEDULE, SGD) as pipeline:
        x, y = tokens(8, False)
        pipeline.step(x, torch.ones_like(y))
        before = pipeline.state_dict()
        for samples in (8, 10):
            with pytest.raises(bl.MismatchError, match="different counts"):
                pipeline.step(*tokens(samples, True))
        assert_close(pipeline.state_dict(), before, tolerance=0)
        pipeline.step(x, torch.ones_like(y))


def hard_examples(out, y):
    each = F.cross_entropy(out, y, reduction="none")
    return each[each > 0.5].mean()


def flooded(out, y):
    return (F.cross_entropy(out, y) - 1.5).abs()


def free_bits(out, y):
    return F.cross_entropy(out, y) + out.square().mean(0).clamp(min=1).sum()


def flooded_in_place(out, y):
    return (F.cross_entropy(out, y) + 0).clamp_(min=1.5)


def mean_matched(out, y):
    return F.l1_loss(out.mean(), torch.tensor(0.1))


def mean_matched_smoothly(out, y):
    return F.smooth_l1_loss(torch.tensor(1.2), out.mean())


def flooded_in_python(out, y):
    loss = F.cross_entropy(out, y)
    return loss if loss.item() > 1.5 else 3 - loss


def hard_examples_in_python(out, y):
    return torch.stack(
        [each for each in F.cross_entropy(out, y, reduction="none") if each.item() > 0.5]
    ).mean()


def weighed_in_python(out, y):
    loss = F.cross_entropy(out, y)
    return min(1.5, loss.item()) * loss


def added_in_python(out, y):
    loss, size = F.cross_entropy(out, y) + 0, out.square().mean()
    return loss + size if size.item() > 0.1 else loss


def with_easy_samples(samples, easy):
    """For layers that pass their input on. The first few get their class right, by far."""
    x, y = torch.randn(samples, 5) / 100, torch.zeros(samples, dtype=torch.long)
    x[:easy, 0] = 5
    return x, y


def passing_on():
    layers = [nn.Linear(5, 5, bias=False) for _ in range(2)]
    for layer in layers:
        nn.init.eye_(layer.weight)
    return layers


def assert_stops_once_samples_are_easy(loss_fn):
    with bl.Pipeline(passing_on(), loss_fn, SCHEDULE) as pipeline:
        pipeline.backward(*with_easy_samples(16, easy=0))
        with pytest.raises(bl.MismatchError, match="differs by"):
            pipeline.backward(*with_easy_samples(16, easy=2))


def test_a_loss_that_is_a_plain_mean_only_at_first_stops_when_that_ends():
    in_python = [flooded_in_python, hard_examples_in_python, weighed_in_python, added_in_python]
    kinks = [flooded, flooded_in_place, free_bits, mean_matched, mean_matched_smoothly]
    check_each(assert_stops_once_samples_are_easy, [hard_examples, *kinks, *in_python])


def test_a_clamped_mean_that_only_dropout_takes_past_its_limit_stops():
    def free_nats(out, y):
        """It counts the dropped numbers, which are about half."""
        return (out == 0).double().add(out).mean().clamp(min=0.5)

    x = torch.full((64, 5), 0.001)
    pipeline = bl.Pipeline([nn.Dropout(0.5), *passing_on()], free_nats, SCHEDULE, partial(SGD, lr=0))
    with pipeline, pytest.raises(bl.MismatchError, match="applies clamp to a mean"):
        pipeline.fit([(x, x)] * 10, progress=False)


def test_a_count_whose_first_gap_passed_for_rounding_is_tried_again_when_that_grows():
    layers = [layer.float() for layer in passing_on()]
    with bl.Pipeline(layers, hard_examples, SCHEDULE) as pipeline:
        x, y = with_easy_samples(40_000, easy=1)
        pipeline.backward(x.float() + 1, y)
        x, y = with_easy_samples(40_000, easy=5000)
        x[5000:10_000] *= 10
        with pytest.raises(bl.MismatchError, match="known too late"):
            pipeline.backward(x.float() + 1, y)


def test_a_kink_in_each_samples_own_sum_or_in_a_log_is_no_alarm_under_dropout():
    def hinge(out, y):
        out.mean().detach().abs().item()
        return sum((each.sum() - 0.1).clamp(min=0) for each in out).clamp(max=1e6) / len(out)

    with bl.Pipeline([nn.Dropout(0.5), *passing_on()], hinge, SCHEDULE) as pipeline:
        assert all(pipeline.backward(*torch.randn(2, 16, 5)).loss > 0 for _ in range(5))


def test_a_kink_in_each_samples_own_sum_is_no_alarm():
    def hinge(out, y):
        return (out.square().sum(1) - 1).relu().mean()

    with bl.Pipeline(passing_on(), hinge, SCHEDULE) as pipeline:
        for easy in (0, 1, 6):
            x, y = with_easy_samples(16, easy)
            assert pipeline.backward(x, y).loss == pytest.approx(hinge(x, y).item())


def update_alone(model, optimizer, loss_fn, group, pieces):
    """`pieces` is the micro-batches of each batch, for the meaning that per_microbatch=True has."""
    if pieces:
        cut = [pair for batch in group for pair in zip(*(each.tensor_split(pieces) for each in batch))]
        loss = sum(loss_fn(model(x), y) for x, y in cut) / len(cut)
    else:
        loss = loss_fn(model(torch.cat([x for x, _ in group])), torch.cat([y for _, y in group]))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def assert_same_or_stops(seed, replicas):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    per_microbatch = rng.random() < 0.25
    kinds = rng.choices(list(LAYERS), weights=[12, 12, 1, not per_microbatch, 1, 1, replicas == 1], k=4)
    name = rng.choice([*EXACT, *EXACT, *INEXACT])
    layers, loss_fn = [LAYERS[kind]() for kind in kinds], (EXACT | INEXACT)[name]
    make = rng.choice(
        [SGD, partial(torch.optim.SGD, lr=0.01, momentum=0.9), partial(torch.optim.Adam, eps=1e-3)]
    )
    model = copy.deepcopy(nn.Sequential(*layers))
    optimizer, state = make(model.parameters()), None
    for _ in range(rng.randint(1, 2)):
        schedule = sized(rng.choice(["gpipe", "1f1b", "interleaved", "zb_v"]), 2, rng.randint(1, 4))
        options = {"per_microbatch": per_microbatch, "replicas": replicas, "recompute": rng.random() < 0.2}
        with bl.Pipeline(layers, loss_fn, schedule, make, **options) as pipeline:
            if state:
                pipeline.load_optimizer_state(dict(state))
            for _ in range(rng.randint(1, 3)):
                sizes = [rng.randint(8, 13) for _ in range(rng.randint(1, 3))]
                group = [tokens(size, rng.random() < 0.5, rng.randrange(99)) for size in sizes]
                try:
                    losses = pipeline.fit(group, accumulate=len(group), progress=False)
                except bl.MismatchError:
                    can_be_cut = name in EXACT and set(kinds) <= {"plain", "across tokens"}
                    assert not can_be_cut and not per_microbatch, "a false alarm"
                    assert_close(pipeline.state_dict(), model.state_dict(), 1e-9)
                    return
                pieces = per_microbatch and schedule.microbatches * replicas
                assert losses == pytest.approx(
                    [update_alone(model, optimizer, loss_fn, group, pieces)], abs=1e-9
                )
                assert_close(pipeline.state_dict(), model.state_dict(), 1e-9)
            state = pipeline.optimizer_state()
            nn.Sequential(*layers).load_state_dict(pipeline.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 150, 25))
def test_drawn_runs_with_updates_accumulation_and_resumes_are_the_same_or_stop(first):
    replicas = 2 if first == 125 else 1
    check_each(partial(assert_same_or_stops, replicas=replicas), range(first, first + 25), 2 * replicas)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["across samples", "injects a gradient", "sequence first"])
def test_layers_that_differ_apart_are_told_through_dropout_and_noise(kind):
    layers = [LAYERS[kind](), nn.Dropout(), Layer(lambda f, x: f(x + torch.randn_like(x)))]
    told(layers, *tokens(8, False), bl.gpt_loss, "between running them together")


@pytest.mark.slow
def test_what_a_pipeline_would_drop_is_told():
    class Doubling(nn.Sequential):
        def forward(self, x):
            return 2 * super().forward(x)

    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, out, y):
            return flat_ce(out * self.scale, y)

    batch, model, hooked = tokens(8, False), nn.Sequential(*mlp(2)), mlp(2)
    hooked[1][0].weight.register_hook(torch.neg)
    told(hooked, *batch, flat_ce, "1.0.weight has a hook")
    told(Doubling(*mlp(2)), *batch, flat_ce, "Doubling's layers are run")
    told(mlp(2), *batch, Learned(), "does not train")
    told(model, *batch, lambda o, y: flat_ce(o, y) + sum(p.square().sum() for p in model.parameters()), "L2")
    told(mlp(2), model(batch[0]), batch[1], flat_ce, "outside the pipeline")


def test_an_evaluation_whose_microbatches_each_give_one_number_is_no_false_alarm():
    layers, x, y = [*mlp(1), nn.Linear(5, 1)], torch.randn(4, 5), torch.randn(4, 1)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        assert pipeline.evaluate(x, y).loss == pytest.approx(one_process(layers, x, y, F.mse_loss)[0])


@pytest.mark.slow
def test_no_false_alarm_from_what_was_always_right():
    class Plain(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    x, y = tokens(12, True)
    assert_same(Plain(*mlp(2)), x, y, flat_ce, SCHEDULE)
    triples = Layer(lambda f, x: f(x).unflatten(0, (-1, 3)).cumsum(1).flatten(0, 1))
    assert_same([triples, nn.BatchNorm1d(3).eval()], x, y, flat_ce, SCHEDULE)
    summing = Layer(lambda f, x: f(x).square().sum())
    assert_same([*mlp(1), summing], x, None, lambda out, _: out, SCHEDULE)
    time_first = Layer(lambda f, x: f(x).transpose(0, 1))
    assert_same([*mlp(1), time_first], x[:10], y[:10], lambda o, y: flat_ce(o, y.T), SCHEDULE)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_no_false_alarm_from_dropout_or_rounding(precision):
    torch.set_default_dtype(torch.float32)
    own_dropout = Layer(lambda f, x: x + F.dropout(f(x), 0.3, f.training), nn.Linear(64, 64))
    embedding, *blocks, head = bl.gpt(4)
    layers = nn.Sequential(embedding, nn.Dropout(), *blocks, own_dropout, head)
    layers.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    x, y = bl.text_batch(10, 32)
    y[0, 5:] = -100
    result = bl.run_step(
        layers, x, y, bl.gpt_loss, SCHEDULE, autocast=torch.bfloat16 if precision == "autocast" else None
    )
    assert result.loss == pytest.approx(5.6, abs=0.5)


@pytest.mark.slow
def test_a_loss_that_draws_random_numbers_is_still_known_for_a_sum():
    x, y = tokens(8, False)
    assert_same(mlp(2), x, y, lambda o, y: flat_ce(o, y, reduction="sum") + 0 * random.random(), SCHEDULE)


@pytest.mark.slow
@pytest.mark.parametrize("per_microbatch", [False, True])
def test_the_check_leaves_random_state_statistics_and_gradients_as_they_were(per_microbatch):
    def noisy(f, x):
        if per_microbatch:
            f.bias.data += 0.1
            f.calls = getattr(f, "calls", 0) + 1
        return F.dropout(f(x)) * getattr(f, "calls", 1) + np.random.rand() + random.random()

    layers, outcomes = [Layer(noisy), nn.BatchNorm1d(3).train(per_microbatch), Layer(noisy)], []
    for check in (True, False):
        torch.manual_seed(1)
        options = {"reduction": "mean", "check": check, "per_microbatch": per_microbatch}
        with bl.Pipeline(layers, flat_ce, SCHEDULE, **options) as pipeline:
            pipeline.backward(*tokens(8, False))
            pipeline.evaluate(*tokens(8, False))  # checked while there are gradients
            pipeline.backward(*tokens(8, False))
            outcomes.append(pipeline.state_dict() | {f"grad {k}": g for k, g in pipeline.grads().items()})
    assert_close(*outcomes, tolerance=0)


@pytest.mark.slow
def test_a_stated_reduction_is_used_and_checked():
    batch = tokens(10, True)
    assert_same(mlp(2), *batch, flat_ce, SCHEDULE, reduction="tokens", check=False)
    assert_same(mlp(2), *batch, EXACT["two sums"], SCHEDULE, reduction="sum")
    told(mlp(2), *batch, flat_ce, "reduction='mean' is not what", reduction="mean")
    for options in ({"check": False}, {"premade": True}, {"reduction": "max"}):
        with pytest.raises(ValueError, match="reduction"):
            bl.Pipeline(mlp(2), flat_ce, SCHEDULE, **options)


@pytest.mark.slow
def test_a_shared_tensor_as_long_as_the_batch_is_told_and_can_be_declared():
    layers = [Layer(lambda f, b: f(b["x"] + b["positions"][:, None])), *mlp(1)]
    inputs, y = {"x": torch.randn(4, 4, 5), "positions": torch.arange(4.0)}, torch.randn(4, 4, 5)
    told(layers, inputs, y, F.mse_loss, "input_dims")
    assert_same(layers, inputs, y, F.mse_loss, SCHEDULE, input_dims={"x": 0, "positions": None})


@pytest.mark.slow
def test_other_dimensions_lists_and_arrays_are_cut_as_declared():
    def first(f, batch):
        x, positions, array, names = batch
        return f(x + positions.sum(0) + torch.tensor(array) + torch.tensor([[len(name)] for name in names]))

    layers, y = [Layer(first), *mlp(1)], torch.randn(8, 5)
    inputs = (torch.randn(8, 5), torch.randn(3, 8, 5), np.ones((8, 5)).cumsum(0), ["a" * n for n in range(8)])
    with pytest.raises(bl.WorkerError, match=r"\[3, 8, 5\] shared; lists and arrays are not cut"):
        bl.run_step(layers, inputs, y, F.mse_loss, SCHEDULE)
    assert_same(layers, inputs, y, F.mse_loss, SCHEDULE, input_dims=(0, 1, 0, "items"))
    x, encoders = torch.randn(3, 10, 5), [LAYERS["sequence first"]() for _ in range(2)]
    assert_same(encoders, x, x, F.mse_loss, SCHEDULE, input_dims=1, target_dims=1)
    for dims, words in [((0, 1), "has 2 entries"), ((0, 0, 0, 0), "cannot hold"), (5, "has the shape")]:
        with pytest.raises(ValueError, match=words):
            bl.run_step(layers, inputs, y, F.mse_loss, SCHEDULE, input_dims=dims)


@pytest.mark.slow
def test_premade_microbatches_of_differing_lengths():
    layers = bl.gpt(2, width=8)
    inputs, targets = zip(*(bl.text_batch(rows, length) for rows, length in [(1, 9), (3, 4), (2, 7), (2, 2)]))
    result = bl.run_step(layers, inputs, targets, bl.gpt_loss, SCHEDULE, premade=True, reduction="tokens")
    model = copy.deepcopy(nn.Sequential(*layers))
    logits = torch.cat([model(x).flatten(0, 1) for x in inputs])
    F.cross_entropy(logits, torch.cat([y.flatten() for y in targets])).backward()
    assert_close(result.grads, {name: parameter.grad for name, parameter in model.named_parameters()})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1f1b", "zb_v"])
def test_bad_data_and_a_short_last_batch_cost_nothing(name):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    layers, batches = bl.gpt(2, width=8), [bl.text_batch(rows, 6, rows) for rows in (8, 3, 1)]
    model = copy.deepcopy(nn.Sequential(*layers))
    optimizer = sgd(model.parameters())
    with bl.Pipeline(layers, bl.gpt_loss, sized(name), sgd) as pipeline:
        for x, y in batches:
            for bad in range(2):  # an unknown token fails on the first stage, an unknown target on the last
                spoiled = list(bl.text_batch(8, 6))
                spoiled[bad][-1] = 999
                with pytest.raises(bl.WorkerError, match="IndexError"):
                    pipeline.step(*spoiled)
            loss = bl.gpt_loss(model(x), y)
            assert pipeline.evaluate(x, y).loss == pytest.approx(loss.item())
            assert pipeline.fit([(x, y)], progress=False) == pytest.approx([loss.item()])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(pipeline.state_dict(), model.state_dict())


def test_a_mask_that_comes_through_the_layers_is_told_when_it_turns_uneven():
    def masked_mean(output, y):
        out, mask = output
        return ((out - y).square().mean(-1) * mask).sum() / mask.sum()

    layers = [Layer(lambda f, pair: (f(pair[0]), pair[1])) for _ in range(2)]
    x, mask = torch.randn(10, 3, 5), torch.ones(10, 3)
    with bl.Pipeline(layers, masked_mean, SCHEDULE) as pipeline:
        pipeline.backward((x, mask), x)
        mask[0, 1:] = 0
        with pytest.raises(bl.MismatchError, match="comes through the layers"):
            pipeline.backward((x, mask), x)


@pytest.mark.slow
def test_a_divisor_with_a_small_number_added_is_still_found():
    def loss_fn(out, y):
        return (nll(out, y) * (y >= 0)).sum() / ((y >= 0).sum() + 1e-6)

    layers, batch = mlp(2), tokens(8, True)
    result = bl.run_step(layers, *batch, loss_fn, SCHEDULE)
    assert_close(result.grads, one_process(layers, *batch, loss_fn)[1], tolerance=1e-6)


@pytest.mark.slow
def test_in_a_group_that_is_already_there_every_rank_gets_the_result_and_the_error():
    layers, batch, exact, inexact = mlp(2), tokens(8, True), EXACT["divided in place"], INEXACT["maximum"]
    expected = one_process(layers, *batch, exact)[1]

    def work(rank, ranks):
        with pytest.raises(bl.MismatchError):
            bl.run_step(layers, *batch, inexact, SCHEDULE)
        return bl.run_step(layers, *batch, exact, SCHEDULE).grads

    for grads in bl.launch(work, 2):
        assert_close(grads, expected)
