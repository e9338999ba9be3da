"""One process as the judge of every pipeline."""

import copy
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import bubblelab as bl
from bubblelab.schedules.catalog import CATALOG

ROOT = Path(__file__).parents[1]
NAMES = list(CATALOG)
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]  # Python's arguments


def sized(name, stages=2, microbatches=4):
    """The named schedule, with the v that it is known by."""
    return bl.schedule(name, stages, microbatches, CATALOG[name].usual_chunks or 2)


def mlp(layers, width=5):
    return [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]


def one_process(layers, inputs, targets, loss_fn):
    model = copy.deepcopy(nn.Sequential(*layers))
    loss = loss_fn(model(copy.deepcopy(inputs)), targets)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_close(actual, expected, tolerance=1e-10):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if value is None:
            assert actual[name] is None, name
        else:
            torch.testing.assert_close(
                actual[name].to_dense(), value.to_dense(), rtol=0, atol=tolerance, msg=name
            )


def assert_same(layers, inputs, targets, loss_fn, schedule, **options):
    loss, grads = one_process(layers, inputs, targets, loss_fn)
    result = bl.run_step(layers, inputs, targets, loss_fn, schedule, **options)
    assert result.loss == pytest.approx(loss, abs=1e-10)
    assert_close(result.grads, grads)
    return result


def random_schedule(rng, most_stages=4, most_microbatches=5):
    """Any placement, whole or split backwards, in a random order that respects what each action needs."""
    stages, microbatches = rng.randint(2, most_stages), rng.randint(1, most_microbatches)
    placement = [*range(stages), *(rng.randrange(stages) for _ in range(rng.randint(0, stages)))]
    rng.shuffle(placement)
    rows = [[] for _ in range(stages)]
    ready = [(0, "F", m) for m in range(microbatches)]
    while ready:
        stage, kind, m = ready.pop(rng.randrange(len(ready)))
        rows[placement[stage]].append((stage, kind, m))
        if kind == "F":
            ready.append((stage + 1, "F", m) if stage + 1 < len(placement) else (stage, rng.choice("BI"), m))
        if kind in "BI" and stage > 0:
            ready.append((stage - 1, rng.choice("BI"), m))
        if kind == "I":
            ready.append((stage, "W", m))
    return bl.Schedule(rows)


def assert_gone(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, pids))
