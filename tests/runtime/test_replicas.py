"""Several replicas of a pipeline give what one process gives on the whole batch."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_same, mlp, sized
from torch import nn

import bubblelab as bl
from bubblelab.runtime.processes.failures import WorkerError

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:.* ranks share"),
]
ADAMW = partial(torch.optim.AdamW, lr=0.01)
SGD = partial(torch.optim.SGD, lr=0.1)


def padded(samples, seed):
    """Nearly all the padding falls to the last replica."""
    x, y = bl.text_batch(samples, 8, seed)
    y = y.clone()
    y[samples // 2 :, 1 + seed % 3 :] = -100
    return x, y


def train_alone(model, optimizer, group, loss_fn=bl.gpt_loss, clip=1e9):
    inputs, targets = map(torch.cat, zip(*group))
    loss = loss_fn(model(inputs), targets)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
    return pytest.approx((loss.item(), norm.item()), abs=1e-9)


def test_padding_clipping_ties_accumulation_and_small_batches_follow_one_process_across_a_resume():
    torch.manual_seed(0)
    layers = bl.gpt(2, width=8, tied=True)
    model = copy.deepcopy(nn.Sequential(*layers))
    alone = partial(train_alone, model, ADAMW(model.parameters()), clip=0.5)
    with bl.Pipeline(layers, bl.gpt_loss, sized("zb_v", 2, 2), ADAMW, clip=0.5, replicas=2) as pipeline:
        for seed in range(3):
            x, y = padded(7, seed)
            if seed == 2:
                y[4:] = -100  # the second replica has no gradient at all
            result = pipeline.step(x, y)
            assert (result.loss, result.grad_norm) == alone([(x, y)])
            assert result.grad_norm > 0.5
        assert result.trace.schedule.rows == sized("zb_v", 2, 2).rows
        batches = [padded(8, 3), padded(3, 4), padded(1, 5)]
        pipeline.fit(batches, accumulate=2, progress=False)
        alone(batches[:2])
        alone(batches[2:])
        x, y = padded(5, 6)
        assert pipeline.evaluate(x, y).loss == pytest.approx(bl.gpt_loss(model(x), y).item(), abs=1e-9)
        torch.testing.assert_close(pipeline.predict(x), model(x), rtol=0, atol=1e-8)
        weights, state = pipeline.state_dict(), pipeline.optimizer_state()
    assert_close(weights, model.state_dict(), 1e-8)

    nn.Sequential(*layers).load_state_dict(weights)
    with bl.Pipeline(layers, bl.gpt_loss, sized("gpipe", 1, 1), ADAMW, clip=0.5, replicas=3) as pipeline:
        pipeline.load_optimizer_state(state)
        for seed in (7, 8):
            result = pipeline.step(*padded(7, seed))
            assert (result.loss, result.grad_norm) == alone([padded(7, seed)])


def masked_mean(output, targets):
    return (output.square().sum(-1) * targets).sum() / targets.sum()


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [masked_mean, lambda output, targets: (output.sum(-1) * targets).sum()])
def test_what_the_loss_divides_by_is_found_even_with_one_microbatch_a_replica(loss_fn):
    torch.manual_seed(0)
    mask = torch.tensor([1.0, 1, 1, 0, 1])
    assert_same(mlp(1), torch.randn(5, 5), mask, loss_fn, sized("gpipe", 1, 1), replicas=2)


class Routed(nn.Module):
    """Only large ids use the second table, and nothing uses the third."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(8, 5, sparse=True) for _ in range(3))

    def forward(self, ids):
        return torch.stack([self.tables[int(each > 5)](each) for each in ids])


@pytest.mark.slow
def test_sparse_gradients_stay_sparse_and_unused_ones_none():
    torch.manual_seed(0)
    layer, ids, y = Routed(), torch.tensor([0, 1, 1, 7]), torch.randn(4, 5)
    model = copy.deepcopy(nn.Sequential(layer))
    optimizer = torch.optim.SparseAdam(model.parameters())
    F.mse_loss(model(ids), y).backward()
    with bl.Pipeline([layer], F.mse_loss, sized("gpipe", 1, 1), torch.optim.SparseAdam, replicas=2) as run:
        run.backward(ids, y)
        grads = run.grads()
        run.update()
        optimizer.step()
        assert_close(run.state_dict(), model.state_dict())
    assert_close(grads, {name: parameter.grad for name, parameter in model.named_parameters()})
    assert grads["0.tables.0.weight"].is_sparse


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Counting(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        if not self.training:
            return self.total.expand_as(x)
        self.total += x.sum()
        return super().forward(x)


@pytest.mark.slow
def test_a_layer_that_mixes_samples_is_told_of_though_no_replica_cuts_its_share():
    torch.manual_seed(0)
    x = torch.randn(4, 5)
    with pytest.raises(bl.MismatchError, match="mixes samples"):
        bl.run_step([Centred(5, 5)], x, x, F.mse_loss, sized("gpipe", 1, 1), replicas=2)


@pytest.mark.slow
def test_a_buffer_that_each_replica_would_move_in_its_own_way_stops():
    x = torch.arange(4.0).view(4, 1)
    with bl.Pipeline([Counting(1, 1)], F.mse_loss, sized("gpipe", 1, 1), replicas=2) as pipeline:
        with pytest.raises(bl.MismatchError, match="changes `total`"):
            pipeline.backward(x, x)
        assert pipeline.predict(x).flatten().tolist() == [0, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norms_statistics_have_seen_every_replicas_microbatches_in_turn(momentum):
    model, x = nn.Sequential(nn.BatchNorm1d(5, momentum=momentum)), torch.randn(12, 5)
    with bl.Pipeline(model, F.mse_loss, sized("gpipe", 1, 2), replicas=3, per_microbatch=True) as pipeline:
        pipeline.backward(x, x)
        pipeline.backward(2 * x, x)
        found = pipeline.state_dict()
    for piece in torch.cat([x, 2 * x]).split(2):
        model(piece)
    assert_close(found, model.state_dict())


class Carrying(nn.Linear):
    def forward(self, x):
        return super().forward(x), (x[:, 0] > 0).double()


@pytest.mark.slow
def test_a_mask_that_comes_through_the_layers_and_differs_only_between_replicas_is_told_of():
    torch.manual_seed(0)
    x = torch.rand(4, 5)
    options = {"schedule": sized("gpipe", 1, 1), "replicas": 2}
    with bl.Pipeline([Carrying(5, 5)], lambda output, _: masked_mean(*output), **options) as pipeline:
        pipeline.backward(x, None)
        x[3] *= -1
        with pytest.raises(bl.MismatchError, match="known too late"):
            pipeline.backward(x, None)


@pytest.mark.slow
def test_a_failure_in_one_replica_updates_none_and_the_weights_are_rescued(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    torch.manual_seed(0)
    layers, ids, y = [nn.Embedding(4, 5), *mlp(1)], torch.arange(4), torch.randn(4, 5)
    model = copy.deepcopy(nn.Sequential(*layers))
    pipeline = bl.Pipeline(layers, F.mse_loss, sized("1f1b", 2, 2), SGD, replicas=2)
    with pytest.raises(WorkerError, match="rank 0 of replica 1"), pipeline:
        pipeline.step(ids, y)
        with pytest.raises(WorkerError, match="On rank 2, IndexError"):
            pipeline.step(ids + 1, y)
        pipeline.step(ids, y)
        pipeline.step(ids + 1, y)
    for _ in range(2):
        train_alone(model, SGD(model.parameters()), [(ids, y)], F.mse_loss)
    assert_close(pipeline.state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_lazy_layer_is_refused():
    x = torch.ones(2, 5)
    with pytest.raises(WorkerError, match=r"0\.weight is lazy"):
        bl.run_step([nn.LazyLinear(5)], x, x, F.mse_loss, sized("gpipe", 1, 1), replicas=2)


UNDER_TORCHRUN = """
import copy, os, pytest, torch
import bubblelab as bl

torch.set_default_dtype(torch.float64)
process = int(os.environ["RANK"])
sgd = lambda parameters: torch.optim.SGD(parameters, lr=0.1)
schedule = bl.schedule("1f1b", 2, 2)
x, y = bl.text_batch(7, 8)
y = y.clone()
y[4:, 2:] = -100

model = torch.nn.Sequential(*bl.gpt(2, width=8, tied=True, seed=0))
layers = bl.gpt(2, width=8, tied=True, seed=process // 2)  # the second replica starts from other weights
with bl.Pipeline(layers, bl.gpt_loss, schedule, sgd, clip=0.5, replicas=2) as pipeline:
    for _ in range(3):
        loss = bl.gpt_loss(model(x), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        sgd(model.parameters()).step()
        model.zero_grad()
        assert abs(pipeline.step(x, y).loss - loss.item()) < 1e-9
    torch.testing.assert_close(pipeline.state_dict(), model.state_dict())
    torch.testing.assert_close(pipeline.predict(x), model(x))
    with pytest.raises(ValueError, match="different batches"):
        pipeline.step(x.roll(process, 0), y)

class Noise(torch.nn.Module):
    def forward(self, x):
        return torch.rand_like(x)

torch.manual_seed(0)
options = {"replicas": 4, "check": False, "reduction": "sum"}
with bl.Pipeline([Noise()], bl.gpt_loss, bl.schedule("gpipe", 1, 1), **options) as pipeline:
    draws = torch.cat([pipeline.predict(torch.ones(4)) for _ in range(2)])
assert len(draws.unique()) == 8
"""


@pytest.mark.slow
def test_under_torchrun_replicas_start_equal_draw_apart_and_need_one_batch(tmp_path):
    (tmp_path / "job.py").write_text(UNDER_TORCHRUN)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=4", tmp_path / "job.py"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]
