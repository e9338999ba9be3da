"""Sweeps, backups and best checkpoints: no load into the caller's model loses training unasked."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
import weakref
from contextlib import closing, suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, sized
from torch import nn
from tqdm import tqdm

import bubblelab as bl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]
SCHEDULE = sized("1f1b")
BATCH = torch.linspace(-1, 1, 32).view(8, 4).double(), torch.ones(8, 4).double()


def new_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def pipeline_of(model, lr):
    return bl.Pipeline(model, F.mse_loss, SCHEDULE, partial(torch.optim.SGD, lr=lr))


def trained(model, lr, steps=1):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(BATCH[0]), BATCH[1]).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("close_first", [False, True])
def test_collecting_a_sweep_through_its_model_keeps_every_run(close_first):
    model = new_model()
    expected = trained(model, 0.5), trained(model, 0.5, steps=2)
    with pipeline_of(model, 0.1) as first, pipeline_of(model, 0.5) as second:
        first.step(*BATCH)
        if close_first:
            first.close()
        second.step(*BATCH)
        model.load_state_dict(first.state_dict())
        with pytest.warns(UserWarning, match="Another pipeline"):
            assert_close(second.state_dict(), expected[0])
        with pytest.raises(bl.MismatchError, match="Another pipeline.*deepcopy"):
            second.step(*BATCH)
        model.load_state_dict(second.state_dict())
        second.step(*BATCH)
        assert_close(second.state_dict(), expected[1])


def test_starting_the_next_run_from_the_first_weights_keeps_the_last_run():
    model = new_model()
    start, expected = copy.deepcopy(model.state_dict()), trained(model, 0.1)
    first = pipeline_of(model, 0.1)
    first.step(*BATCH)
    model.load_state_dict(start)
    with closing(pipeline_of(model, 0.5)), pytest.warns(UserWarning, match="Another pipeline"):
        first.close()
    assert_close(first.state_dict(), expected)


def test_a_pipeline_that_only_evaluates_follows_each_load_and_hinders_no_rollback():
    model = new_model()
    start = copy.deepcopy(model.state_dict())
    with pipeline_of(model, 0.1) as training, bl.Pipeline(model, F.mse_loss, SCHEDULE) as evaluating:
        for _ in range(2):
            training.step(*BATCH)
            model.load_state_dict(training.state_dict())
            loss = F.mse_loss(model(BATCH[0]), BATCH[1]).item()
            assert evaluating.evaluate(*BATCH).loss == pytest.approx(loss)
        model.load_state_dict(start)
        assert_close(training.state_dict(), start)


def test_each_run_of_a_sweep_that_is_built_first_has_its_own_rate_and_model():
    settings, runs = {}, []
    for lr, factor in (0.1, 1), (0.2, 2):
        model, settings["factor"] = new_model(), factor

        def optimizer(_):
            return torch.optim.SGD(model.parameters(), lr=lr * settings["factor"])  # noqa: B023

        runs.append((bl.Pipeline(model, F.mse_loss, SCHEDULE, optimizer), trained(model, lr * factor, 2)))
    for pipeline, expected in runs:
        with pipeline:
            pipeline.fit([BATCH] * 2, progress=False)
            assert_close(pipeline.state_dict(), expected)


def test_a_scheduler_still_reads_a_variable_that_changed_before_the_first_call():
    model, factor = new_model(), 1.0
    expected = trained(model, 0.1)

    def scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: factor)

    with bl.Pipeline(
        model, F.mse_loss, SCHEDULE, partial(torch.optim.SGD, lr=0.1), scheduler=scheduler
    ) as run:
        factor = 0.0
        run.fit([BATCH] * 3, progress=False)
        assert_close(run.state_dict(), expected)


@pytest.mark.parametrize("whole", [False, True])
def test_a_backup_of_the_untrained_model_is_not_restored_over_the_training(whole):
    model = new_model()
    expected = trained(model, 0.1, steps=2)
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
        with pytest.warns(UserWarning, match="without the training") as caught:
            backup = copy.deepcopy(model).state_dict() if whole else copy.deepcopy(model.state_dict())
        assert caught[0].filename == __file__
        pipeline.step(*BATCH)
        model.load_state_dict(backup)
        with pytest.raises(bl.MismatchError, match=f"line {caught[0].lineno}.*without the training"):
            pipeline.evaluate(*BATCH)
        model.load_state_dict(pipeline.state_dict())
        assert_close(pipeline.state_dict(), expected)
        with warnings.catch_warnings(action="error"):
            best = copy.deepcopy(model.state_dict())
            pipeline.step(*BATCH)
            model.load_state_dict(best)
            assert_close(pipeline.state_dict(), expected)


def test_a_frozen_weight_is_not_changed_from_outdated_ones_and_a_single_number_is_a_setting():
    model = new_model()
    model[0].requires_grad_(False)
    model[0].rate = nn.Parameter(torch.ones(()), requires_grad=False)
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
        model[0].rate.fill_(2)
        assert pipeline.state_dict()["0.rate"] == 2
        model[0].weight += model[1].weight.detach()
        with pytest.raises(bl.MismatchError, match="before training"):
            pipeline.step(*BATCH)
        model.load_state_dict(pipeline.state_dict())
        model[0].weight += model[1].weight.detach()
        assert_close(pipeline.state_dict(), model.state_dict())


def test_a_layer_that_is_frozen_only_for_the_first_steps_passes_the_optimizers_filter():
    model = new_model()
    alone = copy.deepcopy(model)

    def make(parameters):
        return torch.optim.SGD([each for each in parameters if each.requires_grad], lr=0.1)

    optimizer = make(alone.parameters())
    with bl.Pipeline(model, F.mse_loss, SCHEDULE, make) as pipeline:
        for is_trained in (False, True):
            model[0].requires_grad_(is_trained)
            alone[0].requires_grad_(is_trained)
            pipeline.step(*BATCH)
            pipeline.load_optimizer_state(pipeline.optimizer_state())
            optimizer.zero_grad()
            F.mse_loss(alone(BATCH[0]), BATCH[1]).backward()
            optimizer.step()
            assert_close(pipeline.state_dict(), alone.state_dict())


def test_a_trainer_may_hold_its_pipeline():
    class Holder:
        def __init__(self):
            self.model, self.lr, self.factor = new_model(), 0.1, 2.0
            self.pipeline = bl.Pipeline(
                self.model, self.loss, SCHEDULE, lambda p: torch.optim.SGD(p, self.lr)
            )

        def loss(self, output, targets):
            return self.factor * F.mse_loss(output, targets)

    trainer = Holder()
    expected = trained(trainer.model, 0.2, steps=2)
    with trainer.pipeline as pipeline:
        pipeline.fit([BATCH] * 2, progress=False)
        trainer.factor = 0.0
        pipeline.step(*BATCH)
        assert_close(pipeline.state_dict(), expected)


def test_a_trainers_progress_bar_stays_with_it():
    class Holder:
        def __init__(self):
            self.bar, self.reports = tqdm(range(2), file=io.StringIO()), False

        def loss(self, output, targets):
            if self.reports:
                self.bar.set_postfix(samples=len(output))
            return F.mse_loss(output, targets)

    trainer, model = Holder(), new_model()
    with bl.Pipeline(model, trainer.loss, SCHEDULE, partial(torch.optim.SGD, lr=0.1)) as pipeline:
        for _ in trainer.bar:
            trainer.bar.set_postfix(loss=pipeline.step(*BATCH).loss)
        trainer.reports = True
        with pytest.raises(bl.WorkerError, match="progress bar stays in your own process"):
            pipeline.step(*BATCH)
    assert_close(pipeline.state_dict(), trained(model, 0.1, steps=2))


def test_a_model_that_is_saved_while_its_pipeline_is_open_needs_no_bubblelab():
    model = new_model()
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
        model.load_state_dict(pipeline.state_dict())
        saved = pickle.dumps(model)
    assert b"bubblelab" not in saved
    loaded = pickle.loads(saved)
    loaded.load_state_dict(loaded.state_dict())
    assert_close(loaded.state_dict(), pipeline.state_dict())


SAVES_ITS_OWN_MODEL = """
import sys, torch, bubblelab as bl
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
with bl.Pipeline(model, torch.nn.functional.mse_loss, bl.schedule("1f1b", 2, 2), torch.optim.Adam) as run:
    run.step(torch.ones(4, 4), torch.ones(4, 4))
if sys.argv[1] == "True":
    model.load_state_dict(run.state_dict())
torch.save(model.state_dict(), sys.argv[2])
"""


@pytest.mark.parametrize("takes_weights", [False, True])
def test_a_script_that_saves_its_untrained_model_is_told_and_keeps_the_run(takes_weights, tmp_path):
    command = [sys.executable, "-c", SAVES_ITS_OWN_MODEL, str(takes_weights), tmp_path / "model.pt"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    kept = list(tmp_path.glob("bubblelab-weights-*/weights-*.pt"))
    assert len(kept) == (0 if takes_weights else 2)
    assert all(str(file.parent) in said for file in kept)
    assert ("without the training" in said) != takes_weights


def test_weights_that_were_taken_halfway_do_not_excuse_saving_the_model_at_the_end(snapshots):
    model = new_model()
    expected = trained(model, 0.1, steps=2)
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
        model.load_state_dict(pipeline.state_dict())
        pipeline.step(*BATCH)
    with pytest.warns(UserWarning, match="without the training"):
        model.state_dict()
    del pipeline, model
    gc.collect()
    assert_close({name: x for file in snapshots() for name, x in torch.load(file).items()}, expected)


@pytest.mark.parametrize("ending", ["a look inside the block", "a look after it", "an interrupt"])
def test_only_a_load_excuses_saving_the_model(ending, snapshots):
    model = new_model()
    expected = trained(model, 0.1)
    with suppress(KeyboardInterrupt), pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
        if ending == "a look inside the block":
            pipeline.state_dict()
        elif ending == "an interrupt":
            raise KeyboardInterrupt
    if ending == "a look after it":
        pipeline.state_dict()
    with pytest.warns(UserWarning, match="without the training"):
        model.state_dict()
    del pipeline, model
    gc.collect()
    assert_close({name: x for file in snapshots() for name, x in torch.load(file).items()}, expected)


@pytest.mark.parametrize("pipeline_goes_first", [False, True])
def test_a_model_that_has_been_loaded_keeps_no_snapshot_and_no_hook(pipeline_goes_first, snapshots):
    model = new_model()
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
    weights = pipeline.state_dict()
    if not pipeline_goes_first:
        model.load_state_dict(weights)
    del pipeline
    gc.collect()
    if pipeline_goes_first:
        model.load_state_dict(weights)
    assert not snapshots()
    assert b"nullcontext" not in pickle.dumps(model)


def test_a_pipeline_that_is_dropped_unclosed_keeps_the_run_for_whoever_saves_the_model(snapshots):
    model = new_model()
    expected = trained(model, 0.1)
    pipeline_of(model, 0.1).step(*BATCH)
    with pytest.warns(UserWarning, match="without the training"):
        model.state_dict()
    assert_close({name: x for file in snapshots() for name, x in torch.load(file).items()}, expected)


@pytest.mark.parametrize("takes_weights", [False, True])
def test_an_exit_from_the_block_keeps_weights_that_were_not_taken_and_says_so(
    takes_weights, snapshots, capsys
):
    with pytest.raises(SystemExit), pipeline_of(new_model(), 0.1) as pipeline:
        pipeline.step(*BATCH)
        if takes_weights:
            pipeline.state_dict()
        sys.exit("the loss has diverged")
    del pipeline
    gc.collect()
    assert len(snapshots()) == (0 if takes_weights else 2)
    said = capsys.readouterr().err
    assert all(said.count(str(file.parent)) == 1 for file in snapshots())


LONG_RUNS = """
import sys, torch, bubblelab as bl
from bubblelab.runtime.client import snapshots

snapshots.DEAR_SECONDS = 0
for width in (3, 4):
    x, model = torch.ones(4, width), [torch.nn.Linear(width, width), torch.nn.Linear(width, width)]
    run = bl.Pipeline(model, torch.nn.MSELoss(), bl.schedule("1f1b", 2, 2), torch.optim.Adam)
    run.fit([(x, x)] * 2, progress=False)
eval(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("ending", "widths"),
    [
        ("run.close()", [4]),
        ("None", [4]),
        ("run.close(), run.state_dict()", []),
        ("run.state_dict(), run.fit([(x, x)] * 2), run.close()", [3]),
    ],
)
def test_the_last_long_run_of_a_script_is_kept_if_nobody_took_its_weights(ending, widths, tmp_path):
    command, environment = [sys.executable, "-c", LONG_RUNS, ending], os.environ | {"TMPDIR": str(tmp_path)}
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    folders = list(tmp_path.glob("bubblelab-*"))
    assert [len(torch.load(folder / "weights-1.pt")["1.bias"]) for folder in folders] == widths
    assert said.count("never took") == len(folders) and all(str(folder) in said for folder in folders)


def train_in_a_function(model, reads=False):
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
        if reads:
            model.state_dict()


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """Gives the weights' files that are on disk."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("bubblelab-weights-*/weights-*.pt"))


@pytest.mark.parametrize("in_a_kernel", [False, True])
@pytest.mark.parametrize("reads_early", [False, True])
def test_saving_the_untrained_model_keeps_the_run_though_its_pipeline_has_gone(
    reads_early, in_a_kernel, snapshots, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    if not in_a_kernel:
        del sys.modules["ipykernel"]
    model = new_model()
    expected = trained(model, 0.1)
    with pytest.warns(UserWarning, match="without the training"):
        train_in_a_function(model, reads_early)
        gc.collect()
        if not reads_early:
            model.state_dict()
    del model
    gc.collect()
    said = capsys.readouterr().err
    assert all(said.count(str(file.parent)) == 1 for file in snapshots())
    assert_close({name: x for file in snapshots() for name, x in torch.load(file).items()}, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("then", ["nothing", "the next run", "training in one process"])
def test_a_run_whose_weights_nobody_wants_leaves_nothing(then, snapshots, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    model = new_model()
    train_in_a_function(model)
    if then == "the next run":
        train_in_a_function(model)
    elif then == "training in one process":
        F.mse_loss(model(BATCH[0]), BATCH[1]).backward()
        torch.optim.SGD(model.parameters()).step()
        model.state_dict()
    gc.collect()
    assert len(snapshots()) == 2
    layer = weakref.ref(model[0])
    del model
    gc.collect()
    assert layer() is None
    assert not snapshots()


def test_a_copy_of_the_untrained_model_is_still_known_when_the_last_weights_have_been_taken():
    model = new_model()
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
        best = copy.deepcopy(model)
    model.load_state_dict(pipeline.state_dict())
    del pipeline
    gc.collect()
    with pytest.warns(UserWarning, match="a copy of it, was read without the training"):
        best.state_dict()


@pytest.mark.parametrize("use", ["trained in one process", "frozen", "merged"])
def test_a_copy_is_doubted_unless_it_has_gone_its_own_way(use, snapshots):
    model = nn.Sequential(*new_model(), nn.Tanh())
    model[0].requires_grad_(False)
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.step(*BATCH)
    twin = copy.deepcopy(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        if use == "trained in one process":
            assert_close(trained(twin, 0.1), pipeline.state_dict())
        elif use == "frozen":
            twin.requires_grad_(False).state_dict()
        else:
            twin[0].weight.data += twin[1].weight.data
            twin[0].state_dict()
    assert bool(caught) == (use != "trained in one process")


class Trainer:
    """Its loss brings the last rank a copy of every layer."""

    def __init__(self):
        self.model, self.pull = new_model(), 0.0

    def loss(self, output, targets):
        loss = F.mse_loss(output, targets)
        return loss + self.pull * self.model[0].weight.sum() if self.pull and self.model.training else loss

    def optimizer(self, _):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def pipeline(self):
        return bl.Pipeline(self.model, self.loss, SCHEDULE, self.optimizer)


@pytest.mark.filterwarnings("error")
def test_a_trainer_keeps_its_best_weights_in_a_copy_of_its_model():
    trainer = Trainer()
    expected = trained(trainer.model, 0.1, steps=2)
    with trainer.pipeline() as pipeline:
        for _ in range(2):
            pipeline.step(*BATCH)
            trainer.best = copy.deepcopy(trainer.model)
            trainer.best.load_state_dict(pipeline.state_dict())
        pipeline.step(*BATCH)
        trainer.model.load_state_dict(trainer.best.state_dict())
        assert_close(pipeline.state_dict(), expected)


def test_a_loss_gets_no_outdated_copy_of_a_weight_that_has_been_frozen():
    trainer = Trainer()
    with trainer.pipeline() as pipeline:
        pipeline.step(*BATCH)
        trainer.model[0].requires_grad_(False)
        pipeline.step(*BATCH)
        trainer.pull = 1.0
        with pytest.raises(bl.MismatchError, match="when you freeze it"):
            pipeline.step(*BATCH)
        trainer.model.load_state_dict(pipeline.state_dict())
        output = trainer.model(BATCH[0])
        assert pipeline.evaluate(*BATCH).loss == pytest.approx(F.mse_loss(output, BATCH[1]).item())
        assert pipeline.step(*BATCH).loss == pytest.approx(trainer.loss(output, BATCH[1]).item())


def test_a_second_pipeline_does_not_resume_from_untrained_weights():
    model = new_model()
    expected = trained(model, 0.1, steps=2)
    with pipeline_of(model, 0.1) as first:
        first.step(*BATCH)
    with pipeline_of(model, 0.1) as second:
        second.load_optimizer_state(first.optimizer_state())
        with pytest.raises(bl.MismatchError, match="update 1 of another pipeline"):
            second.step(*BATCH)
        model.load_state_dict(first.state_dict())
        second.step(*BATCH)
    assert_close(second.state_dict(), expected)


def test_a_sweep_may_resume_each_run_from_one_checkpoint():
    model = new_model()
    expected = trained(model, 0.1, steps=2)
    with pipeline_of(model, 0.1) as first:
        first.step(*BATCH)
        model.load_state_dict(first.state_dict())
        state = first.optimizer_state()
    for _ in range(2):
        with pipeline_of(model, 0.1) as run:
            run.load_optimizer_state(state)
            run.step(*BATCH)
            run.optimizer_state()
        assert_close(run.state_dict(), expected)


@pytest.mark.parametrize("then", ["evaluate", "step_scheduler"])
def test_an_average_of_the_untrained_model_does_not_replace_the_training(then):
    model = new_model()
    expected, average = trained(model, 0.1), torch.optim.swa_utils.AveragedModel(model)
    optimizer, scheduler = partial(torch.optim.SGD, lr=0.1), torch.optim.lr_scheduler.CosineAnnealingLR
    options = {"scheduler": partial(scheduler, T_max=4), "manual_scheduler": True}
    with bl.Pipeline(model, F.mse_loss, SCHEDULE, optimizer, **options) as pipeline:
        pipeline.step(*BATCH)
        average.update_parameters(model)
        model.load_state_dict(average.module.state_dict())
        with pytest.raises(bl.MismatchError, match="untrained weights"):
            pipeline.evaluate(*BATCH) if then == "evaluate" else pipeline.step_scheduler()
        assert_close(pipeline.state_dict(), expected)


def test_a_run_in_one_process_goes_on_in_a_pipeline_as_the_refusal_says():
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        F.mse_loss(model(BATCH[0]), BATCH[1]).backward()
        optimizer.step()

    step()
    with bl.Pipeline(copy.deepcopy(model), F.mse_loss, SCHEDULE, torch.optim.Adam) as pipeline:
        with pytest.raises(ValueError, match="from that optimizer, give") as refusal:
            pipeline.load_optimizer_state(optimizer.state_dict())
        remedy = str(refusal.value).split("give ")[-1].removesuffix(".")
        pipeline.load_optimizer_state(eval(remedy, {"optimizer": optimizer, "model": model}))
        pipeline.step(*BATCH)
    step()
    assert_close(pipeline.state_dict(), model.state_dict())


def test_a_lazy_layer_is_loaded_after_the_workers_have_started():
    saved, model = new_model(), nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(4))
    with pipeline_of(model, 0.1) as pipeline:
        pipeline.optimizer_state()
        model.load_state_dict(saved.state_dict())
        pipeline.step(*BATCH)
    assert_close(pipeline.state_dict(), trained(saved, 0.1))
