"""Accumulation, 16-bit sums, random state, changes between calls, and the caller's settings."""

import copy
import gc
import importlib
import pickle
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, mlp, one_process, sized
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bubblelab as bl
from bubblelab.runtime.client.changes import Originals
from bubblelab.runtime.client.recipes import is_data_or_model
from bubblelab.runtime.shipping.parcels import Copy
from bubblelab.runtime.shipping.pickling import pickled

pytestmark = pytest.mark.usefixtures("float64")
SCHEDULE = sized("1f1b")
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
COEFFICIENT = 1.0


def by_hand(logits, targets):
    each = -logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return (each * (targets >= 0)).sum() / (targets >= 0).sum()


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("loss_fn", [bl.gpt_loss, by_hand])
def test_accumulated_batches_of_different_lengths_count_by_their_real_tokens(loss_fn, microbatches):
    layers, batches = bl.gpt(1, width=8), [bl.text_batch(4, length, length) for length in (3, 9, 6)]
    batches[1][1][0, 2:] = -100
    model = copy.deepcopy(nn.Sequential(*layers))
    logits = torch.cat([model(x).flatten(0, 1) for x, _ in batches])
    loss = F.cross_entropy(logits, torch.cat([y.flatten() for _, y in batches]))
    loss.backward()
    SGD(model.parameters()).step()
    with bl.Pipeline(layers, loss_fn, sized("1f1b", 2, microbatches), SGD) as pipeline:
        assert pipeline.fit(batches, accumulate=3, progress=False) == pytest.approx([loss.item()])
        assert_close(pipeline.state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1f1b", "zb_h1"])
def test_a_bfloat16_model_with_512_microbatches_is_as_near_as_one_process(name):
    layers, x = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)).bfloat16(), torch.rand(512, 5).bfloat16()
    true = one_process(copy.deepcopy(layers).double(), x.double(), x.double(), F.mse_loss)[1]
    with bl.Pipeline(
        layers, F.mse_loss, sized(name, 2, 512), partial(torch.optim.AdamW, lr=0.01)
    ) as pipeline:
        loss = pipeline.backward(x, x).loss
        for key, grad in pipeline.grads().items():
            assert grad.dtype == torch.bfloat16 and (grad - true[key]).norm() < 0.006 * true[key].norm()
        pipeline.update()
        assert pipeline.step(x, x).loss < loss


def test_a_resumed_run_draws_the_masks_of_the_unbroken_one():
    layers, x = [nn.Sequential(nn.Linear(5, 5), nn.Dropout()) for _ in range(2)], torch.randn(8, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD) as pipeline:
        pipeline.fit([(x, x)] * 3, progress=False)
        weights, state = pipeline.state_dict(), dict(pipeline.optimizer_state())
        pipeline.evaluate(x, x)
        unbroken = pipeline.fit([(x, x)] * 3, progress=False)
    torch.manual_seed(7)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE, SGD) as pipeline:
        pipeline.load_optimizer_state(state)
        nn.Sequential(*layers).load_state_dict(weights)  # after the workers have started
        assert pipeline.fit([(x, x)] * 3, progress=False) == unbroken


@pytest.mark.slow
def test_run_step_in_a_loop_draws_new_masks_that_follow_the_seed():
    layers, x, runs = [nn.Dropout(), nn.Linear(5, 5)], torch.randn(8, 5), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([bl.run_step(layers, x, x, F.mse_loss, SCHEDULE).loss for _ in range(2)])
    assert runs[0] == runs[1] and len(set(runs[0])) == 2


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.scale = 1.0
        self.register_buffer("shift", torch.zeros(5))

    def forward(self, x):
        return super().forward(x) * self.scale * COEFFICIENT + self.shift


@pytest.mark.slow
def test_what_the_caller_changes_between_calls_takes_effect(monkeypatch):
    model, (x, y) = nn.Sequential(Scaled(), nn.Dropout(0), Scaled()), torch.randn(2, 8, 5)
    model[0].requires_grad_(False)
    weights, tensor, number = {"penalty": 0.0}, torch.ones(()), 1.0

    def loss_fn(out, y):
        return number * tensor * F.mse_loss(out, y) + weights["penalty"] * out.abs().mean()

    def rebind():
        nonlocal number
        number = 0.5

    changes = [
        lambda: None,
        lambda: model.load_state_dict({name: each + 0.1 for name, each in model.state_dict().items()}),
        lambda: model[0].requires_grad_(True),
        lambda: model[2].weight.data.mul_(2),
        lambda: setattr(model[2].bias, "data", torch.ones(5)),
        lambda: weights.update(penalty=0.3),
        lambda: tensor.fill_(3),
        rebind,
        lambda: setattr(model[0], "scale", 2.0),
        lambda: setattr(model[0], "shift", torch.ones(5)),
        lambda: model[0].shift.mul_(2),
        lambda: monkeypatch.setattr(sys.modules[__name__], "COEFFICIENT", 0.7),
        lambda: setattr(model[1], "p", 1.0),
        lambda: model.eval(),
        lambda: model[0].register_forward_hook(lambda module, inputs, output: -output),
    ]
    losses = []
    with bl.Pipeline(model, loss_fn, SCHEDULE, partial(torch.optim.SGD, lr=0)) as pipeline:
        for change in changes:
            change()
            loss, grads = one_process(model, x, y, loss_fn)
            losses.append(pipeline.backward(x, y).loss)
            assert losses[-1] == pytest.approx(loss, abs=1e-10)
            assert_close(pipeline.grads(), grads)
            with pytest.raises(bl.WorkerError):  # which drops the gradients
                pipeline.backward(x[:, :4], y)
    assert len(set(losses)) == len(changes) - 2  # unfreezing changes no loss, and eval undoes p=1


@pytest.mark.slow
def test_a_changed_loss_is_checked_again():
    x, power = torch.randn(8, 5), [1.0]
    with bl.Pipeline(mlp(2), lambda out, y: F.mse_loss(out, y) ** power[0], SCHEDULE) as pipeline:
        pipeline.backward(x, x)
        power[0] = 0.5
        with pytest.raises(bl.MismatchError, match="root of a mean"):
            pipeline.backward(x, x)


def test_a_change_that_would_undo_training_stops_and_loading_weights_does_not():
    model, x = nn.Sequential(*mlp(2)), torch.randn(8, 5)
    first = copy.deepcopy(model.state_dict())
    with bl.Pipeline(model, F.mse_loss, SCHEDULE, partial(torch.optim.SGD, lr=0.1)) as pipeline:
        loss = pipeline.step(x, x).loss
        trained = pipeline.state_dict()
        model[0][0].weight.data.clamp_(-0.1, 0.1)
        with pytest.raises(bl.MismatchError, match="load_state_dict"):
            pipeline.step(x, x)
        assert_close(pipeline.state_dict(), trained)
        model.load_state_dict(pipeline.state_dict())
        model[0][0].weight.data.clamp_(-0.1, 0.1)
        assert_close(pipeline.state_dict(), model.state_dict())
        pipeline.step(x, x)
        model.load_state_dict(first)
        assert pipeline.step(x, x).loss == loss
        model[1][0] = nn.Linear(5, 5)
        with pytest.raises(bl.MismatchError, match="new Pipeline"):
            pipeline.step(x, x)
    model.load_state_dict(pipeline.state_dict())  # until then, hooks notice a save of the outdated model
    del pipeline
    gc.collect()
    assert not any(module._load_state_dict_post_hooks for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_number_written_behind_pytorchs_back_is_noticed(dtype):
    layer, array = nn.Linear(300, 200, dtype=dtype), np.zeros((300, 200))[:, ::2]
    layer.register_buffer("turned", torch.zeros(200, 300, dtype=dtype).T)
    originals = Originals([({0: layer}, array)])
    for number, target in enumerate([layer.weight.data, layer.turned.data, array] * 5):
        originals.remember(on_gpus=False)
        assert not originals.have_changed()
        target[7 * number + 1, number + 3] += 1
        assert originals.have_changed() and len(originals.changes()[0]) == 1
    originals.remember(on_gpus=True)
    layer.turned.data[123] = 7
    assert originals.have_changed()


@pytest.mark.parametrize("on_gpus", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.clamp_(-9, 9),
        lambda weight: weight.data.mul_(weight != 0),
        lambda weight: weight.data[3].copy_(weight[3].detach().clone()),
        lambda weight: setattr(weight, "data", weight.data.clone()),
    ],
)
def test_a_write_through_data_that_changes_no_number_is_noticed_and_reading_is_not(write, on_gpus):
    layer = nn.Linear(300, 200)
    originals, beside = Originals([({0: layer}, None)]), Originals([({0: layer}, None)])
    for each in (originals, beside, originals):
        each.remember(on_gpus)
    copy.deepcopy(layer.to("cpu")).weight.data.zero_()
    assert layer.weight.data.norm() == layer.weight.norm() and layer.weight.data.numpy().any()
    assert not originals.have_changed()
    write(layer.weight)
    assert len(originals.edited()) == len(beside.edited()) == 1


def test_a_watched_parameters_data_is_still_hidden_from_autograd():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    originals = Originals([({0: layer}, None)])
    originals.remember(on_gpus=False)
    loss = layer(x).sum()
    layer.weight.data.fill_(3)
    loss.backward()
    assert x.grad.tolist() == [6, 6] and not layer.weight.data.requires_grad


@pytest.mark.slow
def test_masking_the_weights_again_stops_until_the_trained_ones_are_loaded():
    model, x, mask = nn.Sequential(*mlp(2)), torch.randn(8, 5), torch.eye(5)
    model[0][0].weight.data.mul_(mask)
    plain = copy.deepcopy(model)
    optimizer = SGD(plain.parameters())
    with bl.Pipeline(model, F.mse_loss, SCHEDULE, SGD) as pipeline:
        for _ in range(2):
            pipeline.step(x, x)
            model[0][0].weight.data.mul_(mask)
            with pytest.raises(bl.MismatchError, match="load_state_dict"):
                pipeline.step(x, x)
            model.load_state_dict(pipeline.state_dict())
            optimizer.zero_grad()
            F.mse_loss(plain(x), x).backward()
            optimizer.step()
            for each in (model, plain):
                each[0][0].weight.data.mul_(mask)
        assert_close(pipeline.state_dict(), plain.state_dict())


def test_an_attribute_that_is_set_and_an_entry_that_is_renamed_are_noticed():
    layer, table = Scaled(), {"a": 1.0}
    originals = Originals([({0: layer}, table)])
    for change in (lambda: setattr(layer, "scale", 2.0), lambda: table.update(b=table.pop("a"))):
        originals.remember(on_gpus=False)
        change()
        assert originals.have_changed() and len(originals.changes()[0]) == 1


def test_weights_in_one_memory_are_refused_unless_they_lie_apart():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    flat = torch.zeros(4, 8)
    first.weight, second.weight = nn.Parameter(flat[:, :4]), nn.Parameter(flat[:, 4:])
    with bl.Pipeline([first, second], F.mse_loss, SCHEDULE, SGD) as pipeline:
        pipeline.step(flat[:, :4], flat[:, :4])
    second.weight = nn.Parameter(first.weight.T)
    with pytest.raises(bl.MismatchError, match="1.weight lies in the memory of another"):
        bl.Pipeline([first, second], F.mse_loss, SCHEDULE, SGD).step(flat[:, :4], flat[:, :4])


@pytest.mark.slow
def test_a_scheduler_a_module_of_settings_and_a_refilled_batch_act_as_in_one_process(tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package" / "__init__.py").write_text("from . import settings")
    (tmp_path / "my_package" / "settings.py").write_text("A = B = C = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("my_package").settings
    model, data, rate = nn.Sequential(*mlp(2)), torch.randn(3, 2, 8, 5), {"factor": 1.0}

    def loss_fn(out, y):
        import my_package
        from my_package.settings import C

        return my_package.settings.A * getattr(my_package.settings, "B", 1) * C * F.mse_loss(out, y)

    def make_scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: rate["factor"])

    def refilled(halves):
        staging = torch.empty(8, 5)
        return ((staging.copy_(half), staging) for half in halves)

    plain = copy.deepcopy(model)
    optimizer = SGD(plain.parameters())
    scheduler = make_scheduler(optimizer)
    with bl.Pipeline(model, loss_fn, SCHEDULE, SGD, scheduler=make_scheduler) as pipeline:
        for name, halves in zip("ABC", data):
            setattr(settings, name, 0.5)
            pipeline.fit(refilled(halves), accumulate=2, progress=False)
            optimizer.zero_grad()
            loss_fn(plain(halves.flatten(0, 1)), halves.flatten(0, 1)).backward()
            optimizer.step()
            scheduler.step()
            rate["factor"] /= 2
        model[0].lock = threading.Lock()  # it cannot be sent, and the weights can still be had
        assert_close(pipeline.state_dict(), plain.state_dict())


def test_the_data_that_a_scheduler_measures_is_not_watched():
    loader, texts, rate = DataLoader(TensorDataset(torch.ones(4))), ["a"] * 2000, [1.0]
    originals = Originals([({}, lambda: rate[0] / len(loader) / len(texts))], left_out=is_data_or_model)
    originals.remember(on_gpus=False)
    loader.dataset.tensors[0][0] = texts[0] = 2
    assert not originals.have_changed()
    rate[0] = 0.5
    assert originals.have_changed()


@pytest.mark.parametrize("table", [[1.0] * 2000, np.ones(2000)], ids=["list", "array"])
def test_a_long_table_of_rates_is_watched(table):
    originals = Originals([({}, lambda step: table[step])], left_out=is_data_or_model)
    originals.remember(on_gpus=False)
    table[7] = 0.0
    assert originals.have_changed()


def test_a_loss_that_uses_its_own_pipeline_is_told_so():
    owner = []
    owner.append(bl.Pipeline(mlp(2), lambda out, y: owner[0].replicas * out.sum(), SCHEDULE))
    with owner[0], pytest.raises(bl.WorkerError, match="cannot use its replicas"):
        owner[0].backward(torch.ones(8, 5), torch.ones(8, 5))
    with pytest.raises(TypeError, match="take its state_dict"):
        copy.deepcopy(owner[0])


def test_a_new_tensor_at_an_old_ones_address_is_not_taken_for_it():
    layer, first, second = nn.Identity(), torch.zeros(3), torch.ones(3)
    originals, worker = Originals([({0: layer}, None)]), Copy()
    for buffer in (first, second, first):  # the same object has the same id, as a new one may
        first += 2
        layer.register_buffer("weights", buffer)
        changes = originals.changes()[0] if worker.found.places else []
        worker.receive(pickle.loads(pickled(originals.parcel(0, changes), "The layer")))
        worker.note_values()
        originals.remember(on_gpus=False)
    layer.weights = second
    assert originals.edited() and worker.differing(originals.edited()) == []


def test_the_least_training_of_a_large_weight_is_not_undone():
    layer = nn.Linear(2000, 2000, bias=False, dtype=torch.float32)
    originals, worker = Originals([({0: layer}, None)]), Copy()
    layers, _ = worker.receive(pickle.loads(pickled(originals.parcel(0, []), "The layer")))
    worker.note_values()
    originals.remember(on_gpus=False)
    layer.weight.data[0] = 0
    assert worker.differing(originals.edited()) == []
    layers[0].weight.data[5] += 1e-6
    assert worker.differing(originals.edited()) == ["weight of a Linear"]


@pytest.mark.slow
def test_pipelines_in_the_same_processes_leave_no_more_and_more_groups():
    def work(rank, ranks):
        counts = []
        for _ in range(3):
            layers = bl.gpt(blocks=1, width=8, tied=True)
            bl.run_step(layers, *bl.text_batch(8, 8), bl.gpt_loss, SCHEDULE, replicas=2)
            counts.append(torch.distributed.get_pg_count())
        return len(set(counts))

    assert bl.launch(work, 2 * SCHEDULE.stages) == [1] * 2 * SCHEDULE.stages


class Settings(nn.Module):
    def forward(self, x):
        medium = torch.get_float32_matmul_precision() == "medium"
        flags = [medium, torch.are_deterministic_algorithms_enabled(), torch.is_autocast_enabled("cpu")]
        return torch.tensor([flags] * len(x))


@pytest.mark.slow
def test_the_callers_numeric_settings_are_inherited_at_each_call():
    x = torch.ones(2)
    with bl.Pipeline([Settings()], F.mse_loss, sized("gpipe", 1, 1)) as pipeline:
        assert not pipeline.predict(x).any()
        try:
            torch.set_float32_matmul_precision("medium")
            torch.use_deterministic_algorithms(True)
            with torch.autocast("cpu", torch.bfloat16):
                assert pipeline.predict(x).all()
            assert bl.launch(lambda *_: Settings()(x)[0].tolist(), 1) == [[True, True, False]]
        finally:
            torch.set_float32_matmul_precision("highest")
            torch.use_deterministic_algorithms(False)
        assert not pipeline.predict(x).any()


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [F.mse_loss, lambda out, y: (out - y).square().sum() / y.numel()])
def test_a_plain_mean_over_accumulated_batches_of_different_lengths_counts_every_position(loss_fn):
    layers, batches = mlp(2), [tuple(torch.randn(2, 4, length, 5)) for length in (3, 9, 2)]
    x, y = (torch.cat([each.flatten(0, 1) for each in side]) for side in zip(*batches))
    with bl.Pipeline(layers, loss_fn, SCHEDULE, SGD) as pipeline:
        (loss,) = pipeline.fit(batches, accumulate=3, progress=False)
    assert loss == pytest.approx(one_process(layers, x, y, loss_fn)[0], abs=1e-10)


@pytest.mark.slow
def test_running_ones_own_model_does_not_wipe_trained_statistics_and_lazy_layers_can_be_loaded():
    model, x = nn.Sequential(nn.LazyLinear(5), nn.BatchNorm1d(5)), torch.randn(8, 5)
    with bl.Pipeline(model, F.mse_loss, SCHEDULE, SGD, per_microbatch=True) as pipeline:
        pipeline.step(x, x)
        model.load_state_dict(pipeline.state_dict())
        pipeline.step(x, x)
        model(x)
        with pytest.raises(bl.MismatchError, match="by running it"):
            pipeline.step(x, x)
        assert pipeline.state_dict()["1.num_batches_tracked"] == 8


@pytest.mark.slow
def test_in_a_group_that_is_already_there_a_change_must_be_made_on_every_process():
    model, x = nn.Sequential(*mlp(1)), torch.randn(8, 5)

    def work(rank, ranks):
        weights = {name: each + rank for name, each in model.state_dict().items()}
        with bl.Pipeline(model, F.mse_loss, sized("gpipe", 1, 1), SGD, replicas=2) as pipeline:
            pipeline.step(x, x)
            if rank == 0:
                model.load_state_dict(weights)
            with pytest.raises(bl.MismatchError, match="Process 0 has changed .*, and process 1 has not"):
                pipeline.step(x, x)
            model.load_state_dict(weights)
            return pipeline.predict(x)

    torch.testing.assert_close(bl.launch(work, 2), [model(x)] * 2)
