"""Exact or it stops, and no lost run, with CUDA's kernels and generators. Two ranks may share one card."""

import copy
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial

import peft
import pytest
import torch
import transformers
from helpers import TORCHRUN, assert_same, mlp, sized
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import bubblelab as bl

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


@pytest.fixture
def device(backend):
    return "cuda" if backend == "nccl" else "cpu"


def llama():
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=4, **sizes))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def noisy(kind):
    """Layers whose kernels on a GPU are not the CPU's, with their inputs."""
    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 64, 10)]
    if kind == "attention":
        block = partial(nn.TransformerEncoderLayer, 64, 4, 128, dropout=0.2, batch_first=True)
        return [block(), block(), *head], torch.randn(16, 32, 64)
    if kind == "convolution":
        body = [nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.Dropout2d(0.2)]
        return [*body, nn.Conv2d(32, 32, 3, padding=1), *head], torch.randn(16, 32, 8, 8)
    return [Recurrent(), Recurrent(), *head], torch.randn(16, 32, 64)


@pytest.mark.parametrize("kind", ["attention", "convolution", "recurrent"])
def test_no_false_alarm_from_dropout_tf32_or_bf16(kind, device):
    torch.manual_seed(0)
    layers, x = noisy(kind)
    batch = x, torch.randint(10, (16,))
    with bl.Pipeline(layers, cross_entropy, sized("1f1b"), torch.optim.AdamW) as pipeline:
        before = pipeline.evaluate(*batch).loss
        pipeline.fit([batch] * 3, progress=False)
        with torch.autocast(device, torch.bfloat16, enabled=kind != "recurrent" or device == "cuda"):
            pipeline.fit([batch] * 3, progress=False)
        assert pipeline.evaluate(*batch).loss < before


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_a_resume_repeats_the_noise(kind):
    torch.manual_seed(0)
    layers, x = noisy(kind)
    batch = x, torch.randint(10, (16,))
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    with bl.Pipeline(layers, cross_entropy, sized("1f1b"), sgd) as pipeline:
        pipeline.fit([batch] * 2, progress=False)
        weights, state = pipeline.state_dict(), pipeline.optimizer_state()
        losses = pipeline.fit([batch] * 3, progress=False)
    nn.Sequential(*layers).load_state_dict(weights)
    with bl.Pipeline(layers, cross_entropy, sized("1f1b"), sgd) as pipeline:
        pipeline.load_optimizer_state(state)
        assert pipeline.fit([batch] * 3, progress=False) == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_recomputation_repeats_the_noise(kind):
    """The loss is linear in each stage's last weight, so that weight's gradient tells its forward's loss."""

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.weight * x

    torch.manual_seed(0)
    layers, x = noisy(kind)
    layers = [layers[0], Scale(), Scale()]
    result = bl.run_step(
        layers, x, x, lambda out, y: (out * y).sum(), sized("gpipe"), cuts=[0, 2, 3], recompute=True
    )
    assert result.grads["1.weight"].item() == pytest.approx(result.loss, rel=1e-4)


def test_what_cannot_be_cut_stops():
    layers, x = [*mlp(1), nn.Dropout(), *mlp(1)], torch.randn(8, 5)
    y = torch.arange(40.0).view(8, 5)
    with pytest.raises(bl.MismatchError, match="per_microbatch"):
        bl.run_step(layers, x, y, lambda out, y: mse_loss(out, y).sqrt(), sized("1f1b"))


@pytest.mark.parametrize("moved", [False, True])
def test_accumulation_clipping_and_changes_are_one_processs(moved, device, float64):
    """`moved`: the caller's model and batches are on the GPU, as in a script written for one card."""
    where = device if moved else "cpu"
    model = nn.Sequential(*bl.gpt(2, width=16, tied=True)).to(where)
    alone = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(alone.parameters(), lr=0.01, eps=1e-4)
    adamw = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)
    with bl.Pipeline(model, bl.gpt_loss, sized("zb_h1"), adamw, clip=0.5) as pipeline:
        for update in range(3):
            inputs, targets = (each.to(where) for each in bl.text_batch(16, 8, update))
            targets[:3, 2:] = -100
            pipeline.fit(list(zip(inputs.chunk(2), targets.chunk(2))), accumulate=2, progress=False)
            optimizer.zero_grad()
            bl.gpt_loss(alone(inputs), targets).backward()
            nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
            optimizer.step()
            model.load_state_dict(pipeline.state_dict())
            for each in (model, alone):
                with torch.no_grad():
                    next(each[1].parameters()).mul_(0.5)
        torch.testing.assert_close(pipeline.state_dict(), alone.cpu().state_dict())
        torch.testing.assert_close(pipeline.predict(inputs), alone(inputs.cpu()))


class Packs(nn.Module):
    def forward(self, x):
        return nn.utils.rnn.pack_sequence(list(x))


class Reads(nn.GRU):
    def forward(self, packed):
        return super().forward(packed)[1][0]


def test_a_tensor_that_must_be_on_the_cpu_crosses_a_cut(float64):
    layers, x = [nn.Linear(5, 5), Packs(), Reads(5, 5)], torch.randn(8, 3, 5)
    assert_same(layers, x, x[:, 0], mse_loss, sized("1f1b"), cuts=[0, 2, 3])


def test_a_sequential_on_the_gpu_may_have_a_plain_forward_of_its_own(device, float64):
    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    model, x = Net(*mlp(2)).to(device), torch.randn(8, 5, device=device)
    loss = bl.run_step(model, x, x, mse_loss, sized("1f1b")).loss
    assert loss == pytest.approx(mse_loss(model(x), x).item())


def test_lora_on_a_model_on_the_gpu_with_a_fused_optimizer(device):
    torch.manual_seed(0)
    model = peft.get_peft_model(llama().to(device), peft.LoraConfig(task_type="CAUSAL_LM"))
    tokens = bl.text_batch(8, 32)[0].to(device)
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens).tril(20)}
    adamw = partial(torch.optim.AdamW, lr=0.01, fused=True)
    with bl.Pipeline(model, schedule=sized("interleaved"), optimizer=adamw) as pipeline:
        losses = pipeline.fit([batch] * 3, progress=False)
    optimizer = adamw(model.parameters())
    for found in losses:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        assert found == pytest.approx(loss.item(), rel=1e-4)


def test_a_killed_worker_leaves_the_last_snapshot(tmp_path, monkeypatch):
    class Dies(nn.Linear):
        def forward(self, x):
            if x.isnan().any():
                os.kill(os.getpid(), signal.SIGKILL)
            return super().forward(x)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("bubblelab.runtime.client.snapshots.MOST_SECONDS", 0)
    layers, x = [nn.Linear(4, 4), Dies(4, 4)], torch.randn(4, 4)
    with bl.Pipeline(layers, mse_loss, sized("1f1b"), SGD) as pipeline:
        pipeline.step(x, x)
        trained = pipeline.state_dict()
        with pytest.raises(bl.WorkerError, match="rank 1"):
            pipeline.step(x * torch.nan, x)
        torch.testing.assert_close(pipeline.state_dict(), trained)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_token_beyond_the_vocabulary_loses_no_training(rank, tmp_path, monkeypatch):
    """On a GPU this is a device-side assert, after which the process can read none of its tensors."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    batch = bl.text_batch(8, 8)
    with bl.Pipeline(bl.gpt(2, width=16), bl.gpt_loss, sized("1f1b"), SGD, timeout=60) as pipeline:
        pipeline.fit([batch] * 3, progress=False)
        trained = pipeline.state_dict()
        batch[rank][5, 3] = 256
        with pytest.raises(bl.WorkerError) as caught:
            pipeline.step(*batch)
        assert caught.value.rank == rank
        torch.testing.assert_close(pipeline.state_dict(), trained)


def test_running_out_of_memory_loses_no_training():
    class Greedy(nn.Linear):
        def forward(self, x):
            if x.isnan().any():
                x.new_empty(2**50)
            return super().forward(x)

    layers, x = [nn.Linear(4, 4), Greedy(4, 4)], torch.randn(4, 4)
    with bl.Pipeline(layers, mse_loss, sized("1f1b"), SGD) as pipeline:
        loss = pipeline.step(x, x).loss
        with pytest.raises(bl.WorkerError, match="memory"):
            pipeline.step(x * torch.nan, x)
        assert pipeline.step(x, x).loss < loss


def test_a_folder_is_profiled_tuned_trained_and_saved(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "old")
    tokens, _ = bl.text_batch(8, 32)
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens).tril(20)}
    profile = bl.profile(tmp_path / "old", {name: rows[:2] for name, rows in batch.items()})
    choice = bl.tune(profile, stages=2, microbatches=4)
    options = {"schedule": choice.schedule, "cuts": choice.cuts, "optimizer": torch.optim.AdamW}
    with bl.Pipeline(tmp_path / "old", **options) as pipeline:
        losses = pipeline.fit([batch] * 5, progress=False)
        last = pipeline.evaluate(batch).loss
        pipeline.save_pretrained(tmp_path / "new")
    trained = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "new")
    assert trained(**batch).loss.item() == pytest.approx(last, rel=0.01)
    assert last < losses[0]


def test_a_model_on_the_gpu_trains_on_ranks_that_have_none(device, float64):
    """As device="auto" chooses on a machine with one card."""
    model, x = nn.Sequential(*mlp(2)).to(device), torch.randn(8, 5, device=device)
    with bl.Pipeline(model, mse_loss, sized("1f1b"), SGD, device="cpu") as pipeline:
        pipeline.step(x, x)
        trained = pipeline.state_dict()
    mse_loss(model(x), x).backward()
    SGD(model.parameters()).step()
    torch.testing.assert_close(trained, model.cpu().state_dict())


def test_a_run_resumes_under_torchrun_and_ends_as_on_the_cpu(tmp_path):
    def train(checkpoint, steps, *options, launcher=()):
        command = [sys.executable, *launcher, "-m", "bubblelab", "train", "--steps", str(steps), *options]
        subprocess.run([*command, "--checkpoint", checkpoint], cwd=tmp_path, check=True, timeout=120)
        return torch.load(tmp_path / checkpoint)

    train("gpu.pt", 2, "-S", "2")
    found = train("gpu.pt", 4, "--schedule", "zb_h1", launcher=TORCHRUN)
    expected = train("cpu.pt", 4, "-S", "2", "--device", "cpu")
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-4)
