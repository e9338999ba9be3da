"""`bubblelab train`: checkpoints, being killed, and torchrun."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT
from torch import nn

import bubblelab as bl
from bubblelab.apps import checkpoint
from bubblelab.cli import main

pytestmark = pytest.mark.xdist_group("train")
STORED = ROOT / "tests" / "stored"
STEPS = 30
RECIPE = ["--text", str(STORED / "text.txt"), "--blocks=2", "--width=8", "--length=8", "--batch=8"]


def train(path, *more, steps=STEPS):
    return ["train", *RECIPE, "--checkpoint", str(path), "--steps", str(steps), *more]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("train") / "run.pt"
    assert main(train(path, "-S", "2")) == 0
    return checkpoint.load(path).losses


@pytest.mark.slow
def test_a_run_resumes_under_other_splits(unbroken, tmp_path):
    path = tmp_path / "run.pt"
    (tmp_path / "mine.csv").write_text(bl.schedule("gpipe", 3, 2).to_csv())
    assert main(train(path, "-S", "4", steps=4)) == 0
    assert main(train(path, "-S", "2", "-M", "2", "--replicas", "2", steps=7)) == 0
    assert main(train(path, "--schedule", str(tmp_path / "mine.csv"), steps=15)) == 0
    reports = ["--plot", str(tmp_path / "loss.png"), "--trace", str(tmp_path / "step.json")]
    assert main(train(path, *["--schedule", "interleaved", "-S", "2", "-v", "2", "-M", "3"], *reports)) == 0
    assert checkpoint.load(path).losses == pytest.approx(unbroken, abs=1e-4)
    nn.Sequential(*bl.gpt(2, 8, context=8)).load_state_dict(torch.load(path)["model"])
    assert json.loads((tmp_path / "step.json").read_text())["otherData"]["kind"] == "measured"
    assert (tmp_path / "loss.png").stat().st_size > 5000


def test_a_second_run_may_not_save_over_one_that_is_under_way(tmp_path, capsys):
    path = tmp_path / "run.pt"
    with checkpoint.reserved(path):
        assert main(train(path, "-S", "1", steps=1)) != 0
    assert "Another run is using" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_losses(unbroken, tmp_path):
    path, rng = tmp_path / "run.pt", random.Random(0)

    def saved_at():
        return path.exists() and path.stat().st_mtime_ns

    for _ in range(2):
        before, command = (
            saved_at(),
            [sys.executable, "-m", "bubblelab", *train(path, "-S", "2", "--every", "1")],
        )
        with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as run:
            while saved_at() == before and run.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            run.kill()
        assert checkpoint.load(path).losses
    assert main(train(path, "-S", "2")) == 0
    assert checkpoint.load(path).losses == unbroken


def test_a_save_that_fails_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full_disk(contents, file):
        file.write(b"half")
        raise OSError("No space left on device")

    path = Path(shutil.copy(STORED / "checkpoint-1.pt", tmp_path))
    monkeypatch.setattr(torch, "save", full_disk)
    assert main(train(path, "-S", "1", steps=6)) == 2
    assert path.read_bytes() == (STORED / "checkpoint-1.pt").read_bytes()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    path = Path(shutil.copy(STORED / "checkpoint-1.pt", tmp_path))
    before = checkpoint.load(path).losses
    assert main(train(path, "-S", "2")) == 0
    after = checkpoint.load(path).losses
    assert after[:5] == before and after[-1] < before[-1]


def test_bad_checkpoints_are_refused_untouched_and_run_no_code(tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    good, path = (STORED / "checkpoint-1.pt").read_bytes(), tmp_path / "run.pt"
    flipped = bytearray(good)
    flipped[
        good.index(torch.load(STORED / "checkpoint-1.pt")["model"]["0.tokens.weight"].numpy().tobytes())
    ] ^= 1
    for write, more, words in [
        (
            lambda: torch.save({"kind": checkpoint.KIND, "version": 1, "model": Trap()}, path),
            [],
            "not a bubblelab",
        ),
        (lambda: path.write_bytes(good[:-100]), [], "damaged"),
        (lambda: path.write_bytes(flipped), [], "damaged"),
        (lambda: torch.save({"kind": checkpoint.KIND, "version": 2}, path), [], "has format 2"),
        (lambda: path.write_bytes(good), ["--width", "16"], "--width 8"),
        (lambda: path.write_bytes(good), ["--text", __file__], "another --text"),
    ]:
        write()
        before = path.read_bytes()
        assert main(train(path, *more)) == 2
        assert words in capsys.readouterr().err
        assert path.read_bytes() == before
    assert not (tmp_path / "ran").exists()


def test_an_absurd_model_is_refused(tmp_path, capsys):
    assert main(train(tmp_path / "run.pt", "--width", "1000000")) == 2
    assert "GiB" in capsys.readouterr().err


@pytest.mark.slow
def test_two_torchrun_nodes_with_no_shared_disk_resume_a_run(unbroken, tmp_path):
    for node in "01":
        (tmp_path / node).mkdir()
    assert main(train(tmp_path / "0" / "run.pt", "-S", "1", steps=10)) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    job = ["-m", "bubblelab", *train("run.pt", "--schedule", "interleaved", "--chunks", "2")]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={n}", *job], cwd=tmp_path / n, env=environment)
        for n in "01"
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert checkpoint.load(tmp_path / "0" / "run.pt").losses == pytest.approx(unbroken, abs=1e-4)
    assert not list((tmp_path / "1").iterdir())
