"""Wherever a model keeps a setting, the workers get its value: before they start, and between calls."""

import functools
import importlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TORCHRUN, sized
from torch import nn

import bubblelab as bl
from bubblelab.runtime.client.changes import Originals

pytestmark = pytest.mark.usefixtures("float64")
SCHEDULE = sized("1f1b")
LAYERS = """
import dataclasses, functools, importlib
import torch, torch.nn.functional as F
from torch import nn
from . import held

IN_PROPERTY = IN_CLASS_METHOD = IN_CACHE = IN_BATCH = 1.0

@dataclasses.dataclass
class Batch:
    x: object
    def scaled(self):
        return IN_BATCH * self.x

@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0

@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    inner: Slotted

class Single(type):
    made = {}
    def __call__(cls):
        return Single.made.get(cls) or Single.made.setdefault(cls, super().__call__())

class Config(metaclass=Single):
    factor = 1.0

class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self

def function():
    return function.factor

function.factor = 1.0

@functools.lru_cache(maxsize=0)
def cached():
    return IN_CACHE

class Layer(nn.Linear):
    activation = staticmethod(F.relu)

    def __init__(self):
        super().__init__(5, 5)
        self.settings, self.frozen, self.attributes = held, Frozen(Slotted()), Attributes(factor=1.0)
        self.choice = "chosen"
        self.library = nn.Sequential(nn.SiLU(), nn.GELU())

    @property
    def of_property(self):
        return IN_PROPERTY

    @classmethod
    def of_class(cls):
        return IN_CLASS_METHOD

    def method(self):
        return 1.0

    def forward(self, x):
        from .relative import factor
        factors = [
            factor, self.settings.factor, self.frozen.inner.factor, self.attributes.factor, Config().factor,
            function(), cached(), self.of_property, self.of_class(), self.method(),
            importlib.import_module("kept.by_text").factor, getattr(held, "computed_" + str(len(x[0]))),
            getattr(held, "added", 1.0), getattr(self.weight, "factor", 1.0), getattr(held, self.choice),
        ]
        return torch.tanh(self.library(self.activation(super().forward(x)))) + sum(factors)

class Other(Layer):
    def forward(self, x):
        return 0.9 * super().forward(x)
"""


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """A package of the user's own, which each worker imports afresh."""
    (tmp_path / "kept").mkdir()
    files = dict.fromkeys(
        ["held", "relative", "by_text"], "factor = computed_5 = chosen = STEP = 1.0\nTEXTS = ['a'] * 2000"
    )
    files |= {"layers": LAYERS, "__init__": "from . import by_text, layers, relative"}
    for name, text in files.items():
        (tmp_path / "kept" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("kept")
    for name in [name for name in sys.modules if name.partition(".")[0] == "kept"]:
        del sys.modules[name]


def changes(kept, layer):
    code = kept.layers
    owners = [kept.held, kept.relative, kept.by_text, layer.frozen.inner, layer.attributes, layer.weight]
    silu = nn.SiLU.forward

    @functools.wraps(silu)
    def wrapped(self, x):
        return 3 * silu(self, x)

    return [
        *((owner, "factor", 0.5) for owner in [*owners, code.Config(), code.function]),
        *((code, name, 0.5) for name in ("IN_PROPERTY", "IN_CLASS_METHOD", "IN_CACHE")),
        *((kept.held, name, 0.5) for name in ("computed_5", "chosen", "added")),
        (code.Layer, "method", lambda self: 0.5),
        (code.Layer, "activation", staticmethod(F.elu)),
        (nn.SiLU, "forward", wrapped),
        (F, "gelu", lambda x, approximate: 2 * x),
        (layer, "__class__", code.Other),
    ]


def assert_same_loss(pipeline, layers, x):
    loss = F.mse_loss(nn.Sequential(*layers)(x), x).item()
    assert pipeline.backward(x, x).loss == pytest.approx(loss, abs=1e-9)
    return loss


@pytest.mark.slow
def test_each_change_between_calls_takes_effect(kept, monkeypatch):
    layers, x = [kept.layers.Layer(), kept.layers.Layer()], torch.randn(8, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        losses = [assert_same_loss(pipeline, layers, x)]
        for change in changes(kept, layers[0]):
            monkeypatch.setattr(*change, raising=False)
            losses.append(assert_same_loss(pipeline, layers, x))
        monkeypatch.delattr(kept.held, "added")
        losses.append(assert_same_loss(pipeline, layers, x))
    assert len(set(losses)) == len(losses)


def test_changes_from_before_the_workers_start_take_effect_and_can_be_undone(kept):
    layers, x = [kept.layers.Layer(), kept.layers.Layer()], torch.randn(8, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        with pytest.MonkeyPatch.context() as patches:
            for change in [*changes(kept, layers[0]), (kept.layers, "function", lambda: 0.1)]:
                patches.setattr(*change, raising=False)
            assert_same_loss(pipeline, layers, x)
        assert_same_loss(pipeline, layers, x)


def test_the_environment_a_read_only_view_a_format_string_and_a_late_import_are_followed(kept, monkeypatch):
    behind, held = {"factor": 1.0}, kept.held
    view = types.MappingProxyType(behind)

    class Reading(nn.Linear):
        def forward(self, x):
            from kept.late import factor

            texts = os.environ.get("FACTOR", "1"), "{0.STEP}".format(held)  # noqa: UP030, UP032
            return super().forward(x) + factor + view["factor"] + sum(map(float, texts))

    (kept.__path__[0] / Path("late.py")).write_text("factor = 1.0")
    layers, x = [Reading(5, 5), Reading(5, 5)], torch.randn(8, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        losses = [pipeline.backward(x, x).loss]
        for change in [
            lambda: monkeypatch.setattr("kept.late.factor", 2.0),
            lambda: monkeypatch.setenv("FACTOR", "3"),
            lambda: behind.update(factor=2.0),
            lambda: vars(held).update(STEP=2.0),
            lambda: monkeypatch.delenv("FACTOR"),
        ]:
            change()
            losses.append(assert_same_loss(pipeline, layers, x))
    assert all(before != after for before, after in itertools.pairwise(losses))


def test_an_array_that_is_changed_in_place_is_followed():
    scale = np.ones(5)

    class Scaling(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.from_numpy(scale)

    layers, x = [Scaling(5, 5), Scaling(5, 5)], torch.randn(8, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        first = assert_same_loss(pipeline, layers, x)
        scale[2] = 3
        assert assert_same_loss(pipeline, layers, x) != first


def test_what_no_layer_reads_is_no_change(kept):
    layer = kept.layers.Layer()
    kept.layers.Config()
    originals = Originals([({0: layer}, None)])
    originals.remember(on_gpus=False)
    kept.held.TEXTS[0] = kept.held.STEP = kept.held.unrelated = kept.layers.Layer.note = "b"
    pickle.dumps(layer.frozen)  # which gives its class an attribute
    layer(torch.ones(2, 5))
    assert not originals.have_changed()


SCRIPT = """
import dataclasses, sys, torch, torch.nn.functional as F, bubblelab as bl
from torch import nn
from kept.layers import Batch
import kept

@dataclasses.dataclass
class Output:
    value: torch.Tensor
    def scaled(self):
        return FACTOR * self.value

class First(nn.Linear):
    def forward(self, batch):
        return FACTOR * super().forward(batch.scaled())

class Last(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))

def loss_fn(output, y):
    return F.mse_loss(output.scaled(), y)

torch.manual_seed(0)
model, x = nn.Sequential(First(5, 5), Last(5, 5)).double(), torch.randn(8, 5).double()
losses = []
for factors in ([1.0, 2.0], [3.0, 4.0]):
    with bl.Pipeline(model, loss_fn, bl.schedule("1f1b", 2, 2)) as pipeline:
        for FACTOR in factors:
            kept.layers.IN_BATCH = FACTOR + 1
            losses.append(pipeline.backward(Batch(x), x).loss)
            assert abs(losses[-1] - loss_fn(model(Batch(x)), x)) < 1e-9
            pipeline.predict(Batch(x))
FACTOR = 7
assert Output(1).scaled() == 7 and len(set(losses)) == 4
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN])
def test_the_methods_of_batches_and_outputs_see_the_callers_variables(kept, tmp_path, launcher):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, *launcher, tmp_path / "script.py"], check=True, timeout=200)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["alone", "torchrun", "launch"])
def test_a_script_means_the_same_however_its_processes_are_started(way, monkeypatch):
    if way == "launch":
        monkeypatch.setenv("INSIDE_LAUNCH", "1")
    launcher = TORCHRUN * (way == "torchrun")
    script = Path(__file__).with_name("shared_code_script.py")
    subprocess.run([sys.executable, *launcher, script], check=True, timeout=200)


def test_the_code_that_runs_is_the_callers_and_not_what_its_file_now_says(kept, tmp_path):
    layers, x = [kept.layers.Layer(), kept.layers.Layer()], torch.randn(8, 5)
    (tmp_path / "kept" / "layers.py").write_text(LAYERS.replace("+ sum(factors)", "- 2 * sum(factors)"))
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        first = assert_same_loss(pipeline, layers, x)
        kept.layers.Layer.method.__code__ = (lambda self: 0.5).__code__  # as IPython's autoreload does
        assert assert_same_loss(pipeline, layers, x) != first


def test_a_patch_to_a_function_that_a_layer_calls_is_sent(kept, monkeypatch):
    monkeypatch.setattr(torch, "tanh", lambda x: x / 2)
    layers = [kept.layers.Layer(), kept.layers.Layer()]
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        assert_same_loss(pipeline, layers, torch.randn(8, 5))


def test_a_helper_that_was_added_to_pytorch_and_is_never_called_is_not_sent(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(nn.Module, "summary", lambda self: lock.locked(), raising=False)
    layers, x = [nn.Linear(5, 5), nn.Linear(5, 5)], torch.randn(8, 5)
    with bl.Pipeline(layers, F.mse_loss, SCHEDULE) as pipeline:
        assert_same_loss(pipeline, layers, x)


def test_a_hook_for_all_modules_is_refused():
    x = torch.ones(8, 5)
    hook = nn.modules.module.register_module_forward_hook(lambda module, inputs, output: -output)
    with hook, pytest.raises(bl.MismatchError, match="register it on each layer"):
        bl.run_step([nn.Linear(5, 5), nn.Linear(5, 5)], x, x, F.mse_loss, SCHEDULE)
