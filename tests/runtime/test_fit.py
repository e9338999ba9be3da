"""Loaders, bad data and errors in `fit`: none may cost the weights trained so far."""

import copy
import tempfile
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_gone, mlp, sized
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import bubblelab as bl

pytestmark = pytest.mark.usefixtures("float64")
ADAM = partial(torch.optim.AdamW, lr=0.01)


def trained(layers, groups):
    model = copy.deepcopy(nn.Sequential(*layers))
    optimizer = ADAM(model.parameters())
    for group in groups:
        (sum(F.mse_loss(model(x), y) for x, y in group) / len(group)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.slow
def test_loaders_run_to_their_last_batch():
    layers, samples = mlp(2), TensorDataset(*torch.randn(2, 12, 5))
    loaders = [DataLoader(Stream(samples), 4), DataLoader(samples, 4, num_workers=1)]
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b"), ADAM) as pipeline:
        for loader in loaders:
            assert len(pipeline.fit(loader, accumulate=2, progress=False)) == 2
        first, second, third = loaders[0]
        assert_close(pipeline.state_dict(), trained(layers, [[first, second], [third]] * 2))


def test_a_batch_that_is_no_pair_is_refused():
    x = torch.ones(4, 5)
    pipeline = bl.Pipeline(mlp(2), F.mse_loss, sized("1f1b"), ADAM)
    for batches in (
        [{"x": x, "y": x}],
        [(x, x, x)],
        (x, x),
        [3],
        DataLoader(x, 2),
        DataLoader(TensorDataset(x)),
    ):
        with pytest.raises(ValueError, match=r"\(inputs, targets\) pairs, but batch 0 is a"):
            pipeline.fit(batches, progress=False)


def test_a_gradient_that_is_not_finite_changes_nothing_on_any_rank():
    layers, x = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)), nn.Linear(5, 5)], torch.randn(16, 5)
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b"), ADAM, per_microbatch=True) as pipeline:
        pipeline.step(x, x)
        before = pipeline.state_dict()
        for batch in ((x * torch.nan, x), (x, x * torch.inf)):
            with pytest.warns(UserWarning, match="Update . was skipped"):
                assert pipeline.step(*batch).grad_norm is None
            assert_close(pipeline.state_dict(), before)
        pipeline.step(x, x)
        assert {state["step"].item() for state in pipeline.optimizer_state().values()} == {2}


def test_a_failed_group_is_dropped_and_the_weights_outlast_the_block(tmp_path, monkeypatch):
    layers, good = mlp(2), tuple(torch.randn(2, 4, 5))
    bad = (torch.randn(4, 5), torch.randn(0, 5))
    with (
        pytest.raises(ValueError, match="pairs") as caught,
        bl.Pipeline(layers, F.mse_loss, sized("1f1b"), ADAM) as pipeline,
    ):
        with pytest.raises((ValueError, bl.WorkerError)):
            pipeline.fit([good, good, good, bad], accumulate=2, progress=False)
        assert set(pipeline.grads().values()) == {None}
        workers = [worker.process.pid for worker in pipeline._workers.pool.workers]
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        pipeline.fit([good, None], progress=False)
    assert_gone(workers)
    expected = trained(layers, [[good], [good]])
    assert_close(pipeline.state_dict(), expected)
    assert {state["step"].item() for state in pipeline.optimizer_state().values()} == {2}

    (folder,) = tmp_path.glob("bubblelab-*")  # PyTorch may put its cache there too
    assert str(folder) in caught.value.__notes__[0]
    model = nn.Sequential(*layers)
    for file in folder.glob("weights-*.pt"):
        model.load_state_dict(torch.load(file), strict=False)
    assert_close(model.state_dict(), expected)


@pytest.mark.parametrize(("name", "replicas"), [("1f1b", 1), pytest.param("zb_v", 2, marks=pytest.mark.slow)])
def test_a_loop_of_steps_runs_to_an_epochs_short_last_batch(name, replicas):
    layers = mlp(4)
    full, short, lone = (tuple(torch.randn(2, size, 5)) for size in (8, 3, 1))
    with bl.Pipeline(layers, F.mse_loss, sized(name), ADAM, replicas=replicas) as pipeline:
        with pytest.raises(ValueError, match="batch of 3 cannot make"):
            pipeline.step(*short)
        pipeline.step(*full)
        pipeline.step(*short)
        for batch in (full, lone):
            pipeline.backward(*batch, scale=0.5)
        pipeline.update()
        assert_close(pipeline.state_dict(), trained(layers, [[full], [short], [full, lone]]))


def test_a_resume_may_begin_with_an_epochs_short_last_batch():
    layers = mlp(2)
    full, short = (tuple(torch.randn(2, size, 5)) for size in (8, 3))
    expected = trained(layers, [[full], [short]])
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b"), ADAM) as first:
        first.step(*full)
        nn.Sequential(*layers).load_state_dict(first.state_dict())
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b"), ADAM) as second:
        second.load_optimizer_state(first.optimizer_state())
        second.step(*short)
        assert_close(second.state_dict(), expected)


def test_an_error_in_a_short_last_batch_points_to_its_lone_sample():
    def squeezed(out, y):
        return F.binary_cross_entropy_with_logits(out.squeeze(), y)

    batches = [(torch.randn(size, 5), torch.rand(size)) for size in (16, 6)]
    with bl.Pipeline([nn.Linear(5, 5), nn.Linear(5, 1)], squeezed, sized("1f1b"), ADAM) as pipeline:
        with pytest.raises(bl.WorkerError, match=r"has one sample, whose dimension a squeeze\(\)"):
            pipeline.fit(batches, progress=False)
        assert pipeline.step(*batches[0]).loss > 0
