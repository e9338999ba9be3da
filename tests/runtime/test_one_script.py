"""Processes that somebody else started, as torchrun does, and that do not all do the same."""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TORCHRUN, mlp, sized
from one_launch import check_each
from torch import nn

import bubblelab as bl

SGD = partial(torch.optim.SGD, lr=0.1)


def pipeline_of(model, loss_fn=F.mse_loss):
    return bl.Pipeline(model, loss_fn, sized("1f1b", 2, 2), SGD)


def loading_on_one_process_stops(rank, model, x):
    if rank == 0:
        model.load_state_dict({name: each + 1 for name, each in model.state_dict().items()})
    with (
        pytest.raises(bl.MismatchError, match="Process 0 has changed .*, and process 1 has not"),
        pipeline_of(model) as pipeline,
    ):
        pipeline.step(x, x)


def a_sweep_may_collect_on_one_process_and_start_again_on_all(rank, model, x):
    first = {name: each.clone() for name, each in model.state_dict().items()}
    losses = []
    for _ in range(2):
        model.load_state_dict(first)
        with pipeline_of(model) as pipeline:
            losses.append([pipeline.step(x, x).loss for _ in range(2)])
        if rank == 0:
            model.load_state_dict(pipeline.state_dict())
    assert losses[0] == losses[1]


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


def constants_that_differ_stop_and_weights_that_differ_do_not(rank, model, x):
    torch.manual_seed(rank)
    model = nn.Sequential(*mlp(2))
    model[0].register_buffer("saved", torch.randn(5))
    model[0].cache = x if rank == 0 else None
    weights = np.ones(5)
    with pipeline_of(model, lambda out, y: F.mse_loss(out * torch.tensor(weights), y)) as pipeline:
        pipeline.step(x, x)
        weights[0] = rank
        weights[1] = 2
        for _ in range(2):
            with pytest.raises(bl.MismatchError, match=r"shape \[5\], whose numbers differ"):
                pipeline.step(x, x)
    model[1].projection = torch.randn(5, 3)
    with pytest.raises(bl.MismatchError, match=r"shape \[5, 3\], whose numbers differ"):
        pipeline_of(model).step(x, x)


def a_rate_or_an_optimizers_constant_that_differs_stops(rank, model, x):
    message = "0 has come to step with lr=0.0, and process 1 to step with lr=1.0"
    with pipeline_of(model) as pipeline, pytest.raises(RuntimeError, match=message):
        pipeline.step(x, x, lr=rank)
    rates = np.full(2, rank + 1.0)
    with pytest.raises(bl.MismatchError, match="optimizer or the scheduler holds a tensor or an array"):
        bl.Pipeline(model, F.mse_loss, sized("1f1b", 2, 2), lambda p: SGD(p, lr=rates[0])).step(x, x)


def looking_for_gradients_on_one_process_stops_all(rank, model, x):
    with pipeline_of(model) as pipeline:
        pipeline.backward(x, x)
        assert rank or model[0][0].weight.grad is None
        with pytest.raises(RuntimeError, match="0 has come to an update after reading .grad"):
            pipeline.update()


def saving_on_one_process_stops_and_keeps_both_parts(rank, model, x):
    message = "0 has come to state_dict, and process 1 to the end"
    with pytest.raises(RuntimeError, match=message), pipeline_of(model) as pipeline:
        pipeline.step(x, x)
        trained = pipeline.state_dict()
        if rank == 0:
            pipeline.state_dict()
    assert list(Path(tempfile.gettempdir()).glob(f"bubblelab-weights-*/weights-{rank}.pt"))
    torch.testing.assert_close(pipeline.state_dict(), trained)


def after_the_block_one_process_may_take_the_whole_state(rank, model, x):
    with pipeline_of(model) as pipeline:
        pipeline.step(x, x)
        trained = pipeline.state_dict(), pipeline.optimizer_state()
    if rank == 0:
        torch.testing.assert_close((pipeline.state_dict(), pipeline.optimizer_state()), trained)


def on_two_disks_all_take_the_state_together(rank, model, x):
    with on_another_disk(rank == 1), pipeline_of(model) as pipeline:
        pipeline.step(x, x)
        trained = pipeline.state_dict()
    torch.testing.assert_close(pipeline.state_dict(), trained)


def on_another_disk(it_is):
    return patch.object(Path, "hardlink_to", side_effect=FileNotFoundError) if it_is else nullcontext()


def freezing_on_one_process_before_the_first_step_stops(rank, model, x):
    model[1].requires_grad_(rank != 0)
    with (
        pytest.raises(bl.MismatchError, match="0 has changed a weight"),
        pipeline_of(model) as pipeline,
    ):
        pipeline.step(x, x)


def an_error_between_steps_on_one_process_loses_nothing(rank, model, x):
    with pytest.raises(RuntimeError if rank else OSError), pipeline_of(model) as pipeline:
        pipeline.step(x, x)
        trained = pipeline.state_dict()
        if rank == 0:
            raise OSError("the log is full")
        pipeline.step(x, x)
    torch.testing.assert_close(pipeline.state_dict(), trained)


def what_one_process_cannot_send_is_refused_on_all(rank, model, x):
    with pipeline_of(model) as pipeline:
        pipeline.step(x, x)
        if rank == 0:
            model[0].lock = threading.Lock()
        with pytest.raises(ValueError, match="cannot be sent"):
            pipeline.step(x, x)


def an_error_on_all_leaves_room_for_another_pipeline(rank, model, x):
    with pytest.raises(ValueError, match="LBFGS"):
        bl.Pipeline(model, F.mse_loss, sized("1f1b", 2, 2), torch.optim.LBFGS).step(x, x)
    with pipeline_of(model) as pipeline:
        assert pipeline.step(x, x).loss > 0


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
        a_sweep_may_collect_on_one_process_and_start_again_on_all,
        each_may_load_its_own_layers,
        changing_the_loss_on_one_process_stops,
        a_log_a_cache_and_a_note_on_one_process_are_no_fault,
        constants_that_differ_stop_and_weights_that_differ_do_not,
        a_rate_or_an_optimizers_constant_that_differs_stops,
        looking_for_gradients_on_one_process_stops_all,
        saving_on_one_process_stops_and_keeps_both_parts,
        after_the_block_one_process_may_take_the_whole_state,
        on_two_disks_all_take_the_state_together,
        freezing_on_one_process_before_the_first_step_stops,
        an_error_between_steps_on_one_process_loses_nothing,
        what_one_process_cannot_send_is_refused_on_all,
        an_error_on_all_leaves_room_for_another_pipeline,
        inference_mode_leaves_no_mark,
    ]
    check_each(check, cases)


SAVING_ALONE = """
import os, signal, threading, torch, bubblelab as bl
from bubblelab.runtime.processes import torchrun

torchrun.WAKING_SECONDS, torchrun.PATIENT_WAITS = 0.1, 2
x, layers = torch.ones(8, 5), [torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)]
with bl.Pipeline(layers, torch.nn.MSELoss(), bl.schedule("1f1b", 2, 2), torch.optim.SGD) as pipeline:
    pipeline.step(x, x)
    if torch.distributed.get_rank() == 0:
        threading.Timer(3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        pipeline.state_dict()
    torch.distributed.barrier()
"""


@pytest.mark.slow
def test_a_process_that_waits_alone_says_so_and_saves_its_part_when_told_to_stop(tmp_path):
    (tmp_path / "script.py").write_text(SAVING_ALONE)
    command, environment = [sys.executable, *TORCHRUN, "script.py"], os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert "Process 0 has come to state_dict, and is still waiting for the others" in done.stderr
    assert sorted(file.name for file in tmp_path.glob("*/weights-*")) == ["weights-0.pt", "weights-1.pt"]


SAVES_ITS_OWN_MODEL = """
import pathlib, sys, torch, bubblelab as bl

x, model = torch.ones(8, 5), torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Linear(5, 5))
pipeline = bl.Pipeline(model, torch.nn.MSELoss(), bl.schedule("1f1b", 2, 2), torch.optim.SGD)
pipeline.step(x, x)
is_lead = torch.distributed.get_rank() == 0
if sys.argv[1] == "closed":
    pipeline.close()
    torch.distributed.destroy_process_group()
elif sys.argv[1] == "dropped":
    del pipeline
elif sys.argv[1] == "open with no group":
    torch.distributed.destroy_process_group()
elif sys.argv[1] == "on two disks":
    pathlib.Path.hardlink_to = lambda *_: open("missing")
if is_lead:
    torch.save(model.state_dict(), "untrained.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pipeline", "folders"),
    [("open", 1), ("closed", 1), ("on two disks", 2), ("dropped", 2), ("open with no group", 2)],
)
def test_every_part_is_kept_when_the_first_process_saves_its_untrained_model(pipeline, folders, tmp_path):
    (tmp_path / "script.py").write_text(SAVES_ITS_OWN_MODEL)
    command = [sys.executable, *TORCHRUN, "script.py", pipeline]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert sorted(file.name for file in tmp_path.glob("*/weights-*")) == ["weights-0.pt", "weights-1.pt"]
    assert [done.stderr.count(str(each)) for each in tmp_path.glob("bubblelab-weights-*")] == [1] * folders
    assert ("this process's part" in done.stderr) == (folders == 2)


RETRYING = """
import torch, bubblelab as bl
from bubblelab.runtime.processes import torchrun

torchrun.MEETING_SECONDS = 3
for last in (lambda: open("missing"), lambda: torch.nn.Linear(5, 5)):
    try:
        x, schedule = torch.ones(8, 5), bl.schedule("1f1b", 2, 2)
        bl.run_step([torch.nn.Linear(5, 5), last], x, x, torch.nn.MSELoss(), schedule)
    except FileNotFoundError:
        pass
"""


@pytest.mark.slow
def test_a_process_that_failed_alone_and_tries_again_does_not_wait_for_ever(tmp_path):
    (tmp_path / "script.py").write_text(RETRYING)
    done = subprocess.run(
        [sys.executable, *TORCHRUN, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode and "the others are still inside that call" in done.stderr
