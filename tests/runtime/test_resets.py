"""A reset takes effect, though the caller's own copy looks the same before and after it."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import TORCHRUN
from torch import nn

import bubblelab as bl
from bubblelab.runtime.client.resets import Resets
from bubblelab.runtime.training.rank import Rank

pytestmark = pytest.mark.usefixtures("float64")
SCHEDULE = bl.schedule("1f1b", 2, 1)


def remembering():
    """Each call gives a class and a functools cache of its own."""

    @functools.lru_cache
    def first_seen():
        return calls[0]

    calls = [0.0]

    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(5, 5)
            self.hidden, self.steps, self.cache, self.filled = None, 0, {}, {"own": 0.0}
            self.start = self.carried = torch.zeros(5)
            self.register_buffer("state", None, persistent=False)
            self.first_seen = first_seen

        def forward(self, x):
            y = super().forward(x).tanh()
            own = y.detach().mean(0)
            self.steps += 1
            calls[0] += 1
            self.hidden = own if self.hidden is None else self.hidden + own
            self.state = own if self.state is None else self.state + own
            self.carried = self.carried + own
            kept = self.cache.setdefault(len(x), own) + self.filled.setdefault(len(x), own)
            return y + (self.hidden + self.state + self.carried + kept + self.steps + self.first_seen()) / 10

    return Remembering


RESETS = [
    lambda layer: None,
    lambda layer: setattr(layer, "hidden", None),
    lambda layer: setattr(layer, "steps", 0),
    lambda layer: setattr(layer, "state", None),
    lambda layer: setattr(layer, "carried", layer.start),
    lambda layer: layer.cache.clear(),
    lambda layer: layer.filled.clear(),
    lambda layer: layer.first_seen.cache_clear(),
    lambda layer: (setattr(layer, "hidden", torch.ones(5)), setattr(layer, "hidden", None)),
    lambda layer: (layer.train(), setattr(layer, "weight", layer.weight), layer.to("cpu")),
]


def two_models():
    first = nn.Linear(5, 5)
    ours, theirs = (nn.Sequential(copy.deepcopy(first), remembering()()) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.mark.parametrize("check", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_reset_takes_effect_every_time(check):
    ours, theirs = two_models()
    with bl.Pipeline(ours, F.mse_loss, SCHEDULE, check=check, reduction="mean") as pipeline:
        for number, reset in enumerate(2 * RESETS):
            reset(ours[1]), reset(theirs[1])
            x = torch.randn(4, 5)
            expected = F.mse_loss(theirs(x), x).item()
            assert pipeline.backward(x, x).loss == pytest.approx(expected, abs=1e-9), number


def test_a_reset_does_not_start_the_checks_afresh_and_train_sends_nothing(monkeypatch):
    model, x = two_models()[0], torch.randn(4, 5)
    with bl.Pipeline(model, F.mse_loss, SCHEDULE) as pipeline:
        pipeline.backward(x, x)
        jobs, run = [], pipeline._workers.run
        monkeypatch.setattr(
            pipeline._workers, "run", lambda job, *a, **k: (jobs.append(job(0).func), run(job, *a, **k))[1]
        )
        model.train()
        pipeline.backward(x, x)
        model[1].hidden = None
        pipeline.backward(x, x)
        pipeline.backward(x, x)
    assert jobs == [Rank.backward, Rank.take_resets, Rank.backward, Rank.backward]


def test_two_pipelines_both_see_a_reset_and_the_last_takes_the_patch_away():
    plain, layer, cache = nn.Module.__setattr__, nn.Identity(), {}
    first, second = Resets(), Resets()
    first.watch([layer, cache])
    cache.clear()
    second.watch([layer, cache])
    assert (first.pending(), second.pending()) == ({(id(cache), "")}, set())
    first.close()
    cache.clear()
    layer.hidden = None
    assert second.pending() == {(id(cache), ""), (id(layer), "hidden")} and cache == {}
    second.close()
    assert nn.Module.__setattr__ is plain


SCRIPT = """
import sys, torch, torch.nn.functional as F, bubblelab as bl
sys.path.insert(0, sys.argv[1])
sys.path.insert(0, sys.argv[1] + "/..")
from test_resets import RESETS, SCHEDULE, two_models

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
ours, theirs = two_models()
with bl.Pipeline(ours, F.mse_loss, SCHEDULE) as pipeline:
    for reset in 2 * RESETS:
        reset(ours[1]), reset(theirs[1])
        x = torch.randn(4, 5)
        assert abs(pipeline.backward(x, x).loss - F.mse_loss(theirs(x), x)) < 1e-9
"""


@pytest.mark.slow
def test_resets_under_torchrun(tmp_path, request):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run(
        [sys.executable, *TORCHRUN, tmp_path / "script.py", request.path.parent], check=True, timeout=200
    )


@pytest.mark.slow
def test_a_layer_that_assigns_still_compiles_whole_beside_an_open_pipeline():
    class Noting(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    layer, resets, x = Noting(5, 5), Resets(), torch.ones(5)
    resets.watch([layer])
    try:
        assert torch.compile(layer, backend="eager", fullgraph=True)(x) is layer.last
    finally:
        resets.close()
