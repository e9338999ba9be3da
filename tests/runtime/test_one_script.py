"""Processes that somebody else started, as torchrun does, and that do not all do the same."""

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import mlp, sized
from one_launch import check_each
from torch import nn

import bubblelab as bl

SGD = partial(torch.optim.SGD, lr=0.1)


def pipeline_of(model, loss_fn=F.mse_loss):
    return bl.Pipeline(model, loss_fn, sized("1f1b", 2, 2), SGD)


def loading_on_one_process_stops(rank, model, x):
    if rank == 0:
        model.load_state_dict(model.state_dict())
    with (
        pytest.raises(bl.MismatchError, match="Process 0 has changed .*, and process 1 has not"),
        pipeline_of(model) as pipeline,
    ):
        pipeline.step(x, x)


def each_may_load_its_own_layers(rank, model, x):
    model[rank].load_state_dict({name: each * 0 for name, each in model[rank].state_dict().items()})
    with pipeline_of(model) as pipeline:
        assert not any(each.any() for each in pipeline.state_dict().values())


def changing_the_loss_on_one_process_stops(rank, model, x):
    factor = [1.0]
    with pipeline_of(model, lambda out, y: factor[0] * F.mse_loss(out, y)) as pipeline:
        pipeline.step(x, x)
        if rank == 0:
            factor[0] = 2.0
        with pytest.raises(bl.MismatchError, match="Process 0 has changed .*, and process 1 has not"):
            pipeline.step(x, x)


def a_log_a_cache_and_a_note_on_one_process_are_no_fault(rank, model, x):
    settings, log, cache = SimpleNamespace(factor=1.0, best=None, step=0), [], {}
    with pipeline_of(model, lambda out, y: (log, cache) and settings.factor * F.mse_loss(out, y)) as pipeline:
        loss = pipeline.backward(x, x).loss
        if rank == 0:
            settings.best, settings.step, cache[8], model[1].mask = 0.5, 1, x, x
            log.append(loss)
        assert pipeline.backward(x, x).loss == loss
        if rank == 0:
            settings.factor = 2.0
        with pytest.raises(bl.MismatchError, match="Process 0 has changed `factor` of a SimpleNamespace"):
            pipeline.backward(x, x)


def saving_on_one_process_stops_and_keeps_both_parts(rank, model, x):
    message = "0 has come to state_dict, and process 1 to the end"
    with pytest.raises(RuntimeError, match=message), pipeline_of(model) as pipeline:
        pipeline.step(x, x)
        trained = pipeline.state_dict()
        if rank == 0:
            pipeline.state_dict()
    assert list(Path(tempfile.gettempdir()).glob(f"bubblelab-weights-*/weights-{rank}.pt"))
    torch.testing.assert_close(pipeline.state_dict(), trained)


def inference_mode_leaves_no_mark(rank, model, x):
    with pipeline_of(model) as pipeline:
        with torch.inference_mode():
            loss = pipeline.evaluate(x, x).loss
        assert pipeline.step(x, x).loss == pytest.approx(loss)


@pytest.mark.slow
def test_processes_that_differ_are_stopped_and_lose_nothing(tmp_path):
    def check(case):
        tempfile.tempdir = str(tmp_path)
        case(torch.distributed.get_rank(), nn.Sequential(*mlp(2)), torch.randn(8, 5))

    cases = [
        loading_on_one_process_stops,
        each_may_load_its_own_layers,
        changing_the_loss_on_one_process_stops,
        a_log_a_cache_and_a_note_on_one_process_are_no_fault,
        saving_on_one_process_stops_and_keeps_both_parts,
        inference_mode_leaves_no_mark,
    ]
    check_each(check, cases)
