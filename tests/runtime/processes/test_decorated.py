"""Decorated helpers at the top of a script or a cell reach the workers."""

import functools
import pickle
import sys
import types

import pytest
import torch

import bubblelab as bl
from bubblelab.runtime.shipping.pickling import pickled

SCRIPT = """
import contextlib, dataclasses, functools, typing
import numpy as np
import torch

@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

@functools.lru_cache(maxsize=3, typed=True)
@torch.no_grad()
def stacked(x):
    return torch.is_grad_enabled()

@functools.singledispatch
def size(value):
    return 1

@size.register
def _(value: list):
    return sum(map(size, value))

@contextlib.contextmanager
def seven():
    yield 7

@np.vectorize(otypes=[int])
def double(x):
    return 2 * x

class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)
    def __call__(self, x):
        return self.__wrapped__(x)

@Counted
@functools.cache
def square(x):
    return x * x

Number = typing.NewType("Number", int)

@dataclasses.dataclass(frozen=True)
class Shape:
    side: Number

    @functools.cached_property
    def area(self):
        return square(self.side)

    @functools.cache
    def scaled(self, by):
        return self.area * by

    @staticmethod
    @functools.cache
    def corners():
        return 4

    @functools.singledispatchmethod
    def kind(self, value):
        return "other"

    @kind.register
    def _(self, value: int):
        return "int"

def work(rank, ranks):
    shape = Shape(Number(3))
    with seven() as number:
        return [
            fib(80), stacked(0), stacked.cache_parameters(), size([1, [2, 3]]), number, double([1]).tolist(),
            shape.scaled(2), Shape.corners(), shape.kind(1), shape.kind(""),
        ]
"""


def test_decorated_helpers_of_a_script_work_in_a_worker(monkeypatch):
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec(SCRIPT, vars(script))
    expected = script.work(0, 1)  # this also fills the caches
    assert expected[0] == 23416728348467685
    assert bl.launch(script.work, 1) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("decorator", [torch.compile(backend="eager"), torch.compiler.disable])
def test_a_compiled_function_is_sent_and_so_are_changes_to_its_variables(decorator):
    factor = 2

    @decorator
    def loss_fn(out, y):
        return factor * (out - y).square().mean()

    layers, (x, y) = [torch.nn.Identity(), torch.nn.Linear(3, 3)], torch.randn(2, 4, 3)
    with bl.Pipeline(layers, loss_fn, bl.schedule("1f1b", 2, 2)) as pipeline:
        for _ in range(2):
            assert pipeline.backward(x, y).loss == pytest.approx(loss_fn(layers[1](x), y).item())
            factor += 1


def test_a_cache_inside_a_function_is_sent_and_a_librarys_is_named():
    from urllib.parse import urlsplit

    local = functools.cache(lambda x: x + 1)
    assert pickle.loads(pickled(local, "It"))(1) == 2
    assert pickle.loads(pickled(urlsplit, "It")) is urlsplit
