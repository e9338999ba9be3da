"""Whatever nn.Sequential runs in one process gives the same loss and gradients, under every schedule."""

import dataclasses
from collections import namedtuple
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, mlp, sized
from one_launch import check_each
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import bubblelab as bl

pytestmark = pytest.mark.usefixtures("float64")
CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


def layer(forward, inner=None):
    """A layer that computes forward(linear, x). The class is local, as one defined in a cell is."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner or nn.Linear(5, 5)

        def forward(self, x):
            return forward(self.inner, x)

    return Layer()


def regression(layers, shape=(10, 5)):
    return layers, torch.randn(shape), torch.randn(shape), F.mse_loss


def between(make, use, shape=(10, 5)):
    """Four layers, with make(y) crossing every boundary and use(that) turning it back into a tensor."""
    middle = [layer(lambda f, x: make(f(use(x)))) for _ in range(2)]
    return regression([layer(lambda f, x: make(f(x))), *middle, layer(lambda f, x: f(use(x)))], shape)


def padded(loss_fn):
    targets = torch.randint(5, (10, 3))
    targets[2, 1:] = targets[3:5] = targets[5, 1:] = targets[6:8] = -100  # 7, 1, 0 and 6 real tokens
    return mlp(4), torch.randn(10, 3, 5), targets, loss_fn


@case
def batch_of_10():
    return regression(mlp(4))


@case
def padding():
    return padded(bl.gpt_loss)


@case
def class_weights_and_smoothing():
    criterion = nn.CrossEntropyLoss(torch.rand(5), label_smoothing=0.1)
    return padded(lambda out, y: criterion(out.transpose(1, 2), y))


@case
def two_losses_with_their_own_divisors():
    def loss_fn(out, y):
        shifted = F.nll_loss(out.log_softmax(-1)[:, :-1].reshape(-1, 5), y[:, 1:].reshape(-1))
        return bl.gpt_loss(out, y) + 0.5 * shifted + out.square().mean()

    return padded(loss_fn)


@case
def loss_on_selected_tokens():
    return padded(lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]))


@case
def summed_loss():
    return mlp(4), torch.randn(10, 5), torch.randn(10, 5), nn.MSELoss(reduction="sum")


@case
def large_messages():
    return regression(mlp(4), (10, 500, 5))


@case
def widths_that_differ():
    return regression([nn.Linear(5, 7), nn.Linear(7, 2), nn.Linear(2, 9), nn.Linear(9, 5)])


@case
def transposed():
    return between(
        lambda y: y.transpose(0, 2), lambda x: x.transpose(0, 2).view(-1, 15).view(-1, 3, 5), (10, 3, 5)
    )


@case
def mask_and_positions():
    return between(lambda y: (y, y > 0, y.argsort(-1)), lambda x: (x[0] * x[1]).gather(-1, x[2]))


@case
def containers_and_plain_values():
    Pair = namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class State:
        parts: dict
        note: str

    def make(y):
        return State({"pair": Pair(y, None), "more": [y.sin(), 2, y[:, :0], y.new_tensor(3)]}, "long " * 8000)

    return between(
        make, lambda s: s.parts["pair"].left * s.parts["more"][1] + s.parts["more"][0] / s.parts["more"][3]
    )


@case
def aliases_changed_in_place():
    def use(x):
        x[1].mul_(2)
        return x[0] + x[2]

    return between(lambda y: (z := y + 1, z[:, 1:3], z), use)


@case
def complex_sparse_and_expanded():
    def make(y):
        return torch.complex(y, y.cos()).conj(), y.to_sparse(), y[:, :1].expand(-1, 5)

    return between(make, lambda x: x[0].imag + x[1].to_dense() + x[2])


@case
def unused_output():
    return regression(
        [
            layer(lambda f, x: (x * 2, f(x))),
            *(layer(lambda f, x: (f(x[0]), x[1])) for _ in range(2)),
            layer(lambda f, x: x[0]),
        ]
    )


@case
def relu_in_place_first():
    return regression([nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 5)) for _ in range(4)])


@case
def frozen_first_stage():
    layers = mlp(4)
    nn.Sequential(*layers[:2]).requires_grad_(False)
    return regression(layers)


@case
def detached_and_bare_stages():
    return regression([nn.Linear(5, 5), layer(lambda f, x: f(x.detach())), nn.Identity(), nn.Tanh()])


@case
def tied_embedding():
    return bl.gpt(2, width=8, tied=True), *bl.text_batch(10, 6), bl.gpt_loss


@case
def one_module_used_throughout():
    return regression(mlp(1) * 4)


@case
def dict_inputs_and_sparse_gradients():
    first = layer(lambda f, x: f(x["ids"]) * x["scale"], nn.Embedding(9, 5, sparse=True))
    return (
        [first, *mlp(3)],
        {"ids": torch.randint(9, (10,)), "scale": torch.rand(5)},
        torch.randn(10, 5),
        F.mse_loss,
    )


@case
def torchs_own_layers():
    layers = [
        nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 3, padding=1)),
        layer(lambda f, x: f(x)[0], nn.LSTM(5, 5, batch_first=True)),
        nn.TransformerEncoderLayer(5, 1, 8, dropout=0, batch_first=True),
        nn.GroupNorm(1, 3),
    ]
    return regression(layers, (10, 3, 5))


@case
def hooks_checkpoints_and_custom_functions():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.T, x.T @ grad

    def hooked(f, x):
        y = f(x)
        y.register_hook(lambda grad: -2 * grad)
        return Product.apply(y, f[0].weight)

    both = [layer(lambda f, x, r=r: checkpoint(f, x, use_reentrant=r)) for r in (False, True)]
    return regression([*mlp(1), layer(hooked, nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))), *both])


@pytest.mark.parametrize(  # whole and split backwards, each with one chunk a rank and with two
    "name", ["zb_v", *(pytest.param(n, marks=pytest.mark.slow) for n in ("1f1b", "zb_h1", "interleaved"))]
)
def test_same_as_one_process(name):
    check_each(lambda case: assert_same(*CASES[case](), sized(name)), list(CASES))


@pytest.mark.slow
def test_same_with_recomputation():
    check_each(lambda case: assert_same(*CASES[case](), sized("interleaved"), recompute=True), list(CASES))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["tied_embedding", "containers_and_plain_values", "hooks_checkpoints_and_custom_functions"]
)
def test_same_on_workers_that_are_sent_the_layers(case):
    assert_same(*CASES[case](), sized("interleaved"))


@pytest.mark.slow
def test_another_divisor_is_given_as_loss_weight():
    def loss_fn(out, y):
        return (out.square().sum(-1) * (y >= 0)).sum() / (y >= 0).sum()

    assert_same(*padded(loss_fn), sized("1f1b"), loss_weight=lambda y: (y >= 0).sum())


@pytest.mark.slow
def test_a_divisor_that_cannot_be_known_in_advance_is_refused_not_guessed():
    def loss_fn(out, y):
        return bl.gpt_loss(out, y.clamp(0).masked_fill(out[..., 0] > out[..., 0].mean(), -100))

    with pytest.raises(bl.MismatchError, match="known too late"):
        bl.run_step(*padded(loss_fn), sized("gpipe"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last", "loss_fn", "words"),
    [
        (nn.Linear(4, 5), F.mse_loss, "On rank 1, RuntimeError: mat1 and mat2"),
        (nn.Identity(), nn.MSELoss(reduction="none"), "one number"),
        (nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True)), F.mse_loss, "modified by an inplace operation"),
    ],
)
def test_what_fails_in_one_process_fails_here_with_its_cause(last, loss_fn, words):
    with pytest.raises(bl.WorkerError, match=words):
        bl.run_step([*mlp(1), last], torch.ones(4, 5), torch.ones(4, 5), loss_fn, sized("1f1b"))


class OnGraph(nn.Linear):
    def forward(self, graph):
        sources, ends = graph["edges"]
        return super().forward(graph["nodes"].index_add(0, ends, graph["nodes"][sources]))


def ring(nodes):
    return {
        "nodes": torch.randn(nodes, 5),
        "edges": torch.stack([torch.arange(nodes).roll(n) for n in (0, 1)]),
    }


def test_premade_graphs_are_weighed_as_stated_and_a_mean_over_unclear_samples_is_refused():
    model, graphs = nn.Sequential(OnGraph(5, 5), nn.Linear(5, 5)), [ring(4), ring(7)]
    targets, schedule = [torch.randn(4, 5), torch.randn(7, 5)], bl.schedule("1f1b", 2, 2)
    expected = F.mse_loss(torch.cat([model(each) for each in graphs]), torch.cat(targets)).item()
    run = partial(bl.run_step, model, targets=targets, loss_fn=F.mse_loss, schedule=schedule, premade=True)
    assert run(graphs, reduction="mean").loss == pytest.approx(expected)
    edges_first = [dict(reversed(each.items())) for each in graphs]
    assert run(edges_first, loss_weight=len).loss == pytest.approx(expected)
    with pytest.raises(ValueError, match="loss_weight=len"):
        run(edges_first, reduction="mean")


def test_a_kernels_name_and_a_lazy_layers_dtype_reach_the_workers():
    class Attending(nn.Module):
        def forward(self, x):
            with sdpa_kernel(SDPBackend.MATH):
                return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(4, 3, 5, dtype=torch.float16)
    layers = [nn.LazyLinear(5).half(), Attending()]
    assert bl.run_step(layers, x, x, F.mse_loss, bl.schedule("1f1b", 2, 2)).grads["0.weight"].dtype == x.dtype
