"""Many steps on workers that stay alive."""

import copy
import inspect
import random
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import NAMES, ROOT, assert_close, mlp, one_process, sized
from torch import nn

import bubblelab as bl
from bubblelab.runtime.processes.pool import Pool

pytestmark = pytest.mark.usefixtures("float64")
every_schedule = pytest.mark.parametrize("name", NAMES)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def alone(layers, batches, make_optimizer, clip=None, accumulate=1, loss_fn=bl.gpt_loss):
    model = copy.deepcopy(nn.Sequential(*layers))
    optimizer, losses, norms = make_optimizer(model.parameters()), [], []
    for start in range(0, len(batches), accumulate):
        group = batches[start : start + accumulate]
        inputs, targets = map(torch.cat, zip(*group))
        loss = loss_fn(model(inputs), targets)
        loss.backward()
        norms.append(clip and nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms, model.state_dict()


@pytest.mark.slow
@every_schedule
def test_50_steps_with_tied_weights_clipping_and_changing_lengths_follow_one_process(name):
    layers, adamw = bl.gpt(2, width=8, tied=True), partial(torch.optim.AdamW, lr=0.01)
    batches = [bl.text_batch(5, (8, 9, 5)[step % 3], step) for step in range(50)]
    losses, norms, weights = alone(layers, batches, adamw, clip=0.5)
    with bl.Pipeline(layers, bl.gpt_loss, sized(name), adamw, clip=0.5) as pipeline:
        results = [pipeline.step(x, y) for x, y in batches]
        trained = pipeline.state_dict()
    assert [result.loss for result in results] == pytest.approx(losses, abs=1e-9)
    assert [result.grad_norm for result in results] == pytest.approx(norms, abs=1e-8)
    assert max(norms) > 0.5 and losses[-1] < losses[0] - 1
    assert_close(trained, weights, 1e-8)
    assert torch.equal(trained["0.tokens.weight"], trained["3.logits.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SGD", "RMSprop", "Adafactor", "NAdam"])
def test_fit_with_accumulation_under_any_optimizer(kind):
    layers, make = [*mlp(2), nn.Identity()], partial(getattr(torch.optim, kind), lr=0.01)
    batches = [tuple(torch.randn(2, 6, 5)) for _ in range(5)]
    losses, _, weights = alone(layers, batches, make, accumulate=2, loss_fn=F.mse_loss)
    with bl.Pipeline(layers, F.mse_loss, sized("1f1b", 3), make) as pipeline:
        assert pipeline.fit(iter(batches), accumulate=2) == pytest.approx(losses, abs=1e-10)
        assert_close(pipeline.state_dict(), weights)


@pytest.mark.slow
@every_schedule
def test_gradients_of_two_steps_add_up(name):
    layers, batches = bl.gpt(2, width=8, tied=True), [bl.text_batch(4, 6, step) for step in range(2)]
    first, second = (one_process(layers, x, y, bl.gpt_loss)[1] for x, y in batches)
    with bl.Pipeline(layers, bl.gpt_loss, sized(name)) as pipeline:
        for x, y in batches:
            pipeline.backward(x, y)
        assert_close(pipeline.grads(), {key: first[key] + second[key] for key in first})


@pytest.mark.slow
@every_schedule
def test_evaluate_train_evaluate(name):
    layers, x = [*mlp(3), nn.Dropout(0.5)], torch.randn(40, 5)
    model = nn.Sequential(*copy.deepcopy(layers)).eval()
    with bl.Pipeline(layers, F.mse_loss, sized(name, 2, 20), SGD) as pipeline:
        before = pipeline.evaluate(x, x)
        assert before.loss == pytest.approx(F.mse_loss(model(x), x).item())
        assert set(pipeline.grads().values()) == {None}
        assert pipeline.step(x, x).loss != pytest.approx(before.loss)  # dropout is on again
        model.load_state_dict(pipeline.state_dict())
        assert pipeline.evaluate(x, x).loss == pytest.approx(F.mse_loss(model(x), x).item())


@pytest.mark.slow
@every_schedule
def test_evaluation_holds_message_buffers_and_no_activations(name):
    def peak(method, depth):
        layers, x = [nn.Sequential(*mlp(depth)) for _ in range(4)], torch.randn(8, 5)
        with bl.Pipeline(layers, F.mse_loss, sized(name), memory=True) as pipeline:
            return max(method(pipeline, x, x).trace.peak_bytes)

    # Deeper stages have more activations, and the same messages.
    assert peak(bl.Pipeline.evaluate, 8) == peak(bl.Pipeline.evaluate, 1) < peak(bl.Pipeline.backward, 8) / 2


def test_a_step_is_one_round_trip(monkeypatch):
    x, trips, run = torch.randn(4, 5), [], Pool.run
    with bl.Pipeline(mlp(2), F.mse_loss, sized("1f1b"), SGD, clip=1.0) as pipeline:
        pipeline.step(x, x)
        monkeypatch.setattr(Pool, "run", lambda *args, **options: trips.append(args) or run(*args, **options))
        pipeline.step(x, x)
        assert len(trips) == 1
        pipeline.fit([(x, x)] * 4, accumulate=2, progress=False)
        assert len(trips) == 1 + 2


def test_help_explains_every_option():
    for option in inspect.signature(bl.Pipeline).parameters:
        assert re.search(rf"^ +{option}: \w|^ +{option}: \"", bl.Pipeline.__doc__, re.MULTILINE), option


@pytest.mark.slow
@every_schedule
def test_recomputation_repeats_dropout_and_updates_batch_norm_once(name):
    layers = [nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.5), nn.BatchNorm1d(5)) for _ in range(4)]
    x, outcomes = torch.randn(16, 5), []
    for recompute in (False, True):
        with bl.Pipeline(
            layers, F.mse_loss, sized(name), recompute=recompute, per_microbatch=True
        ) as pipeline:
            pipeline.backward(x, x)
            outcomes.append(
                {**pipeline.state_dict(), **{f"grad {k}": g for k, g in pipeline.grads().items()}}
            )
    assert_close(*outcomes)
    assert outcomes[1]["3.2.num_batches_tracked"] == 4


@pytest.mark.slow
def test_bf16_autocast_follows_one_process_under_autocast():
    torch.set_default_dtype(torch.float32)
    layers, x = mlp(4, 16), torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.mse_loss(nn.Sequential(*layers)(x), x)
    result = bl.run_step(layers, x, x, F.mse_loss, sized("interleaved"), autocast=torch.bfloat16)
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-3)
    assert_close(result.grads, {n: p.grad for n, p in nn.Sequential(*layers).named_parameters()}, 2e-3)
    assert {transfer.bytes for transfer in result.trace.transfers} == {2 * 16 * 2}


@pytest.mark.slow
def test_layers_built_by_their_own_rank_do_not_depend_on_the_cut(capsys):
    def build():
        print("built on", torch.distributed.get_rank())
        layer = nn.Linear(5, 5)
        nn.init.constant_(layer.bias, random.random())
        return layer

    x, states = torch.randn(4, 5), []
    for schedule in (sized("1f1b", 1), sized("interleaved", 2)):
        with bl.Pipeline([build] * 4, F.mse_loss, schedule, SGD, tied=[("0.weight", "3.weight")]) as pipeline:
            pipeline.step(x, x, lr=0.5)
            states.append(pipeline.state_dict())
    assert capsys.readouterr().out.split()[2::3] == ["0"] * 6 + ["1"] * 2
    assert_close(*states)
    assert torch.equal(states[1]["0.weight"], states[1]["3.weight"])
    assert not torch.equal(states[1]["1.weight"], states[1]["2.weight"])


@pytest.mark.slow
def test_a_refused_batch_costs_nothing_and_a_closed_pipeline_says_so():
    x = torch.randn(4, 5)
    with bl.Pipeline(mlp(2), F.mse_loss, sized("1f1b"), SGD) as pipeline:
        first = pipeline.step(x, x).loss
        with pytest.raises(ValueError, match="batch of 0"):
            pipeline.step(x[:0], x[:0])
        assert pipeline.step(x, x).loss < first
    with pytest.raises(RuntimeError, match="workers have ended"):
        pipeline.step(x, x)


@pytest.mark.slow
def test_optimizers_that_cannot_work_are_refused():
    layers, x = mlp(2), torch.ones(4, 5)
    with pytest.raises(ValueError, match="function of the parameters"):
        bl.Pipeline(layers, F.mse_loss, sized("1f1b"), SGD(layers[0].parameters()))
    with pytest.raises(ValueError, match="no optimizer"):
        bl.Pipeline(layers, F.mse_loss, sized("1f1b")).step(x, x)
    with pytest.raises(bl.WorkerError, match="LBFGS"):
        bl.Pipeline(layers, F.mse_loss, sized("1f1b"), torch.optim.LBFGS).step(x, x)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_a_model_larger_than_any_of_its_processes_trains():
    script = ROOT / "benchmarks" / "memory.py"
    state, largest = re.findall(r"([\d,]+) MB", subprocess.check_output([sys.executable, script], text=True))
    assert int(largest.replace(",", "")) < int(state.replace(",", "")) / 2
