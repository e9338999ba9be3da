"""Whatever ends a run, its last update can be had."""

import copy
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import TORCHRUN, assert_close, assert_gone, sized
from torch import nn

import bubblelab as bl
from bubblelab.runtime.client import snapshots
from bubblelab.runtime.processes import pool

pytestmark = pytest.mark.usefixtures("float64")
ADAM = partial(torch.optim.AdamW, lr=0.01)
FATAL = 1e3  # an input that sets the trap off


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(pool, "DEADLOCK_BEATS", 2)


class Trap(nn.Linear):
    def __init__(self, spring):
        super().__init__(5, 5)
        self.spring = spring

    def forward(self, x):
        if x.abs().max() > FATAL / 100:
            self.spring()
        return super().forward(x)


def trapped(spring, optimizer=ADAM, **options):
    layers = [nn.Sequential(nn.BatchNorm1d(5), nn.Identity()).eval(), nn.Linear(5, 5), Trap(spring)]
    return bl.Pipeline(layers, F.mse_loss, sized("1f1b"), optimizer, **options)


def trained(pipeline, updates):
    x = torch.randn(8, 5)
    pipeline.fit([(x, x)] * updates, progress=False)
    return x, pipeline.state_dict(), pipeline.optimizer_state()


def assert_has(pipeline, weights, state):
    assert_close(pipeline.state_dict(), weights, tolerance=0)
    torch.testing.assert_close(pipeline.optimizer_state(), state, rtol=0, atol=0)


def kept(folder):
    return list(folder.glob("bubblelab-weights-*"))


@pytest.mark.parametrize(
    ("kind", "spring"),
    [
        pytest.param("timeout", lambda: time.sleep(600), marks=pytest.mark.slow),
        ("deadlock", lambda: dist.recv(torch.zeros(1), 0, tag=9)),
    ],
)
def test_a_timeout_or_a_deadlock_keeps_the_last_update(kind, spring, tmp_path):
    pipeline = trapped(spring, timeout=5 if kind == "timeout" else 60)
    x, weights, state = trained(pipeline, 3)
    workers = [worker.process.pid for worker in pipeline._workers.pool.workers]
    with pytest.raises(bl.WorkerError) as caught:
        pipeline.step(x * FATAL, x)
    assert caught.value.kind == kind
    assert_gone(workers)
    assert_has(pipeline, weights, state)
    pipeline.close()
    assert [str(folder) in caught.value.__notes__[0] for folder in kept(tmp_path)] == [True]
    with pytest.raises(RuntimeError, match="load them into a new pipeline"):
        pipeline.step(x, x)


def failing(how):
    class Failing(torch.optim.AdamW):
        def step(self):
            parameters = self.param_groups[0]["params"]
            is_due = parameters[0].shape == (5, 5) and self.state[parameters[0]].get("step") == 3
            super().step()
            if is_due and dist.get_rank() == 1:
                how()

    return Failing


def test_an_error_in_one_ranks_optimizer_undoes_the_update_on_all_and_they_live_on():
    with trapped(None, failing(lambda: 1 / 0)) as pipeline:
        x, weights, state = trained(pipeline, 3)
        with pytest.raises(bl.WorkerError, match="On rank 1, ZeroDivisionError"):
            pipeline.step(x, x)
        assert_has(pipeline, weights, state)
        assert set(pipeline.grads().values()) == {None}


@pytest.mark.slow
def test_an_optimizer_that_hangs_keeps_the_update_before():
    pipeline = trapped(None, failing(lambda: time.sleep(600)), timeout=5)
    x, weights, state = trained(pipeline, 3)
    with pytest.raises(bl.WorkerError, match="timeout"):
        pipeline.step(x, x)
    assert_has(pipeline, weights, state)


def test_one_of_pytorchs_optimizers_that_refuses_a_gradient_moves_nothing():
    model, ids = nn.Sequential(nn.Embedding(4, 5, sparse=True), nn.Linear(5, 5)), torch.arange(4)
    with bl.Pipeline(model, F.mse_loss, sized("1f1b"), ADAM) as pipeline:
        with pytest.raises(bl.WorkerError, match="sparse"):
            pipeline.step(ids, torch.ones(4, 5))
        assert_close(pipeline.state_dict(), model.state_dict(), tolerance=0)


def test_objects_of_a_cells_own_classes_are_kept_too():
    @dataclass
    class Note:
        number: int

    class Noting(nn.Linear):
        def get_extra_state(self):
            return Note(1)

    class Projecting(torch.optim.SGD):
        def step(self):
            for each in self.param_groups[0]["params"]:
                self.state[each]["projector"] = Note(2)
            super().step()

    def optimizer(parameters):
        return Projecting([{"params": parameters, "decay": lambda step: 3 * step}], lr=0.1)

    pipeline = bl.Pipeline([nn.Linear(5, 5), Noting(5, 5)], F.mse_loss, sized("1f1b"), optimizer)
    with pytest.raises(KeyError), pipeline:
        _, weights, _ = trained(pipeline, 2)
        raise KeyError
    after = pipeline.state_dict()
    assert after.pop("1._extra_state") == weights.pop("1._extra_state") == Note(1)
    assert_close(after, weights, tolerance=0)
    assert pipeline.optimizer_state()["1.bias"] == {"projector": Note(2)}


WITH_NO_BLOCK = """
import os, sys, torch, bubblelab as bl

x, layers = torch.ones(8, 5), [torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)]
pipeline = bl.Pipeline(layers, torch.nn.MSELoss(), bl.schedule("1f1b", 2, 2), torch.optim.SGD)
pipeline.step(x, x)

def in_a_block():
    with pipeline:
        yield

if os.environ.get("RANK", "0") == "0":
    eval(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ending", "parts"),
    [
        ([], "1 / 0", 2),
        ([], "pipeline.close(), 1 / 0", 2),
        ([], "pipeline.close()", 0),
        ([], "None", 0),
        ([], "next(unfinished := in_a_block())", 0),
        (TORCHRUN, "pipeline.state_dict()", 2),
        (TORCHRUN, "None", 0),
    ],
)
def test_a_script_with_no_with_block_keeps_its_weights_if_it_fails(launcher, ending, parts, tmp_path):
    (tmp_path / "script.py").write_text(WITH_NO_BLOCK)
    command, environment = [sys.executable, *launcher, "script.py", ending], {"TMPDIR": str(tmp_path)}
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, timeout=200
    )
    assert len(list(tmp_path.glob("*/weights-*.pt"))) == parts
    assert bool(done.returncode) == (b"are kept" in done.stderr) == bool(parts)
    assert (b"Traceback" in done.stderr) == bool(parts)


@pytest.mark.slow
def test_on_two_disks_the_weights_of_a_closed_pipeline_are_had_by_all_together(tmp_path):
    on_all = "import pathlib\npathlib.Path.hardlink_to = lambda *_: open('missing')\n"
    on_all += "before = pipeline.state_dict()\npipeline.close()\n"
    on_all += "torch.testing.assert_close(pipeline.state_dict(), before)\nprint('had by all')\nif "
    (tmp_path / "script.py").write_text(WITH_NO_BLOCK.replace("if ", on_all))
    command = [sys.executable, *TORCHRUN, "script.py", "pipeline.state_dict()"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout.count("had by all") == 2
    assert "another has ended. Each holds a part of the model" in done.stderr


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_costs_only_the_updates_since_the_last_snapshot(monkeypatch, tmp_path):
    monkeypatch.setattr(snapshots, "RARITY", 10**6)
    with pytest.raises(bl.WorkerError, match="SIGKILL") as caught, trapped(die) as pipeline:
        monkeypatch.setattr(snapshots, "MOST_SECONDS", 0)
        x, weights, state = trained(pipeline, 3)
        assert len(kept(tmp_path)) == 1
        monkeypatch.setattr(snapshots, "MOST_SECONDS", 300)
        trained(pipeline, 2)
        pipeline.step(x * FATAL, x)
    assert "update 3 of 5" in caught.value.__notes__[0]
    with pytest.warns(UserWarning, match="after update 3. The run had made 5"):
        assert_has(pipeline, weights, state)


def test_before_the_first_snapshot_a_killed_worker_leaves_the_first_weights(monkeypatch):
    monkeypatch.setattr(snapshots, "RARITY", 10**6)
    with pytest.raises(bl.WorkerError, match="SIGKILL"), trapped(die) as pipeline:
        first = copy.deepcopy(nn.Sequential(*pipeline.layers).state_dict())
        x, *_ = trained(pipeline, 2)
        pipeline.step(x * FATAL, x)
    with pytest.warns(UserWarning, match="after update 0"):
        assert_close(pipeline.state_dict(), first)


@pytest.mark.parametrize(("seconds", "step"), [(0.05, 0.1), (2, 1), (5.5, 7), (30, 100)])
def test_snapshots_come_within_five_minutes_and_take_under_two_per_cent_if_they_can(seconds, step):
    class Clocked(snapshots.Snapshots):
        def _take(self, pool, updates):
            taken.append(updates * step)

    class Pool:
        def gather(self, own):
            return [seconds]

    taken, keeper = [], Clocked()
    for update in range(1, int(3600 / step)):
        keeper.after_update(Pool(), update, update * step)
    assert max(later - earlier for earlier, later in zip([0, *taken], taken)) <= 300
    assert seconds > 5.5 or seconds * len(taken) < 0.02 * 3600


def test_nothing_is_left_by_a_run_that_has_trained_nothing(tmp_path):
    with pytest.raises(KeyError) as caught, trapped(None) as pipeline:
        pipeline.evaluate(torch.ones(8, 5), torch.ones(8, 5))
        raise KeyError
    assert not list(tmp_path.glob("bubblelab-*")) and not hasattr(caught.value, "__notes__")
    assert_close(pipeline.state_dict(), nn.Sequential(*pipeline.layers).state_dict())


@pytest.mark.parametrize("in_a_kernel", [False, True])
def test_a_run_that_ends_well_has_its_last_update_until_the_pipeline_goes(in_a_kernel, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    if not in_a_kernel:
        del sys.modules["ipykernel"]
    monkeypatch.setattr(snapshots, "MOST_SECONDS", 0)
    with trapped(None) as pipeline:
        _, weights, state = trained(pipeline, 2)
        assert kept(tmp_path)
    files = list(pipeline._workers.snapshots._open_files.values())
    assert (len(kept(tmp_path)), len(files)) == ((0, 4) if in_a_kernel else (1, 0))
    pipeline.state_dict()["1.weight"].zero_()
    assert_has(pipeline, weights, state)
    del pipeline
    gc.collect()
    assert not list(tmp_path.glob("bubblelab-*")) and all(file.closed for file in files)


def test_a_named_folder_that_was_deleted_is_said_to_be_gone(tmp_path):
    with pytest.raises(KeyError), trapped(None) as pipeline:
        trained(pipeline, 1)
        raise KeyError
    shutil.rmtree(*kept(tmp_path))
    with pytest.raises(RuntimeError, match="are gone"):
        pipeline.state_dict()


def test_weights_that_are_restored_at_the_end_of_the_block_are_those_after_it():
    with trapped(None) as pipeline:
        _, best, _ = trained(pipeline, 1)
        trained(pipeline, 1)
        nn.Sequential(*pipeline.layers).load_state_dict(best)
    assert_close(pipeline.state_dict(), best, tolerance=0)


def test_a_change_that_the_last_snapshot_cannot_take_is_said_once():
    with pytest.warns(UserWarning, match="lacks your latest changes") as said, trapped(None) as pipeline:
        _, weights, _ = trained(pipeline, 1)
        pipeline.layers[1].half()
        pipeline.state_dict()
    assert len(said) == 1
    assert_close(pipeline.state_dict(), weights, tolerance=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_closed_pipeline_says_that_it_lacks_the_best_weights_and_an_export_is_no_fault():
    with trapped(None) as pipeline:
        model = nn.Sequential(*pipeline.layers)
        _, best, _ = trained(pipeline, 1)
        _, last, _ = trained(pipeline, 1)
        model.load_state_dict(last)
        model.half()
    model.double().load_state_dict(best)
    with pytest.warns(UserWarning, match="These are the pipeline's last weights"):
        assert_close(pipeline.state_dict(), last, tolerance=0)
    model.load_state_dict(last)
    assert_close(pipeline.state_dict(), last, tolerance=0)


def test_a_warning_at_the_end_of_the_block_points_at_the_users_line():
    with pytest.warns(UserWarning, match="lacks your latest changes") as said, trapped(None) as pipeline:
        trained(pipeline, 1)
        pipeline.layers[1].half()
    assert [each.filename for each in said] == [__file__]


def test_an_interrupt_lets_the_last_snapshot_finish(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))

    def interrupted(*arguments, take=snapshots.Snapshots._take):
        monkeypatch.setattr(snapshots.Snapshots, "_take", take)
        signal.raise_signal(signal.SIGINT)
        return take(*arguments)

    with pytest.raises(KeyboardInterrupt), trapped(None) as pipeline:
        _, weights, state = trained(pipeline, 2)
        monkeypatch.setattr(snapshots.Snapshots, "_take", interrupted)
    assert_has(pipeline, weights, state)


def test_with_no_room_for_a_snapshot_the_workers_train_on_and_stay_until_the_weights_are_taken(
    monkeypatch, tmp_path
):
    x = torch.randn(8, 5)
    with pytest.warns(UserWarning, match="No snapshot") as said, trapped(None) as pipeline:
        _, first, _ = trained(pipeline, 1)
        monkeypatch.setattr(snapshots, "MOST_SECONDS", 0)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
        pipeline.step(x, x)
    assert ["The workers stay" in str(each.message) for each in said] == [False, True]
    assert not torch.equal(pipeline.state_dict()["1.weight"], first["1.weight"])
    with pytest.warns(UserWarning, match="No snapshot"):
        pipeline.close()
    with pytest.raises(RuntimeError, match="last snapshot could not be saved"):
        pipeline.state_dict()


def test_a_state_with_other_groups_is_refused_and_costs_nothing():
    def by_kind(parameters):
        weights, biases = ([each for each in parameters if each.dim() == n] for n in (2, 1))
        return ADAM([{"params": weights}, {"params": biases, "weight_decay": 0}])

    with trapped(None, by_kind) as other:
        *_, regrouped = trained(other, 1)
    with trapped(None) as pipeline:
        x, weights, state = trained(pipeline, 3)
        with pytest.raises(bl.MismatchError, match="other settings"):
            pipeline.load_optimizer_state(regrouped)
        assert_has(pipeline, weights, state)
        pipeline.step(x, x)


def test_a_loaded_state_that_the_optimizer_fails_on_moves_no_weight():
    with trapped(None) as pipeline:
        x, weights, state = trained(pipeline, 3)
        del state["2.weight"]["exp_avg"]
        pipeline.load_optimizer_state(state)
        with pytest.raises(bl.WorkerError, match="exp_avg"):
            pipeline.step(x, x)
        assert_has(pipeline, weights, state)


def test_the_weights_can_be_had_after_the_caller_has_deleted_a_buffer():
    with trapped(None) as pipeline:
        pipeline.layers[1].register_buffer("spare", torch.ones(1))
        _, weights, _ = trained(pipeline, 1)
        del pipeline.layers[1].spare, weights["1.spare"]
        assert_close(pipeline.state_dict(), weights, tolerance=0)


def test_a_lazy_layer_that_has_not_run_is_in_the_state():
    with bl.Pipeline([nn.Linear(5, 5), nn.LazyLinear(5)], F.mse_loss, sized("1f1b")) as pipeline:
        assert nn.parameter.is_lazy(pipeline.state_dict()["1.weight"])


@pytest.mark.slow
def test_a_large_model_whose_first_update_fails_still_has_its_first_weights():
    layers = [nn.Linear(6000, 6000), nn.Linear(6000, 6000)]
    batch = torch.ones(2, 6000), torch.ones(2, 6000)

    def optimizer(parameters):  # SparseAdam fails on dense gradients, after the other rank has stepped
        named = dict(parameters.named_parameters())
        return [torch.optim.SGD([named["0.bias"]], lr=1), torch.optim.SparseAdam([named["1.bias"]])]

    with bl.Pipeline(layers, nn.MSELoss(), bl.schedule("1f1b", 2, 2), optimizer) as pipeline:
        with pytest.raises(bl.WorkerError, match="dense gradients"):
            pipeline.step(*batch)
        torch.testing.assert_close(pipeline.state_dict(), nn.Sequential(*layers).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_snapshot_that_cannot_be_written_leaves_the_earlier_one(tmp_path, monkeypatch):
    class FillsTheDisk(nn.Linear):
        def forward(self, x):
            if x.abs().max() > FATAL / 100:
                torch.save = None
            return super().forward(x)

    monkeypatch.setattr(snapshots, "MOST_SECONDS", 0)
    pipeline = bl.Pipeline([FillsTheDisk(5, 5), nn.Linear(5, 5)], F.mse_loss, sized("1f1b"), ADAM)
    with pytest.raises(KeyError), pipeline:
        x, weights, _ = trained(pipeline, 2)
        with pytest.warns(UserWarning, match="No snapshot of the weights could be saved"):
            pipeline.step(x * FATAL, x)
        (folder,) = kept(tmp_path)
        saved = torch.load(folder / "weights-0.pt") | torch.load(folder / "weights-1.pt")
        assert_close(saved, weights, tolerance=0)
        raise KeyError
    with pytest.warns(UserWarning, match="after update 2. The run had made 3"):
        assert_close(pipeline.state_dict(), weights, tolerance=0)


@pytest.mark.slow
def test_a_run_that_ends_in_its_first_step_gives_its_first_weights_with_their_ties():
    layers = [partial(nn.Linear, 5, 5), lambda: Trap(lambda: os.kill(os.getpid(), signal.SIGKILL))]
    pipeline = bl.Pipeline(layers, F.mse_loss, sized("1f1b"), ADAM, tied=[("0.weight", "1.weight")])
    weights, x = pipeline.state_dict(), torch.full((8, 5), 100 * FATAL)
    with pytest.raises(bl.WorkerError):
        pipeline.step(x, x)
    assert_close(pipeline.state_dict(), weights, tolerance=0)
