"""Run alone, under torchrun or inside `launch`: each way must give one process's losses."""

import argparse
import dataclasses
import enum
import functools
import logging
import os
import threading
import time
from typing import NamedTuple

import pytest
import shared_code_layers as imported
import torch
import torch.nn.functional as F
from torch import nn

import bubblelab as bl

FACTOR = 1.0
LOSSES = []
LOG = logging.getLogger("script")
LOG.setLevel(logging.ERROR if os.environ.get("RANK") == "1" else logging.INFO)
SETTINGS = argparse.Namespace(seconds=0.02, count=0)


class Mode(enum.Enum):
    DOUBLE = 1


class Tag(NamedTuple):
    text: str


@dataclasses.dataclass(slots=True)
class Box:
    x: torch.Tensor
    mode: Mode = Mode.DOUBLE
    tag: Tag = Tag("plain")


@functools.singledispatch
def scaled(x):
    return FACTOR * x


class Scaling(nn.Linear):
    def forward(self, x):
        return scaled(super().forward(x))


class Boxing(nn.Linear):
    def forward(self, x):
        return Box(FACTOR * super().forward(x))


class Unboxing(nn.Linear):
    def forward(self, box):
        is_own = isinstance(box, Box) and box.mode is Mode.DOUBLE
        return super().forward(box.x) * (2 if is_own and box.mode is imported.MODE else 1)


class Appending(nn.Linear):
    def forward(self, x):
        LOSSES.append(x.square().mean())
        return super().forward(x)


class Slow(nn.Linear):
    def forward(self, x):
        LOG.debug("a forward")
        time.sleep(SETTINGS.seconds)
        return super().forward(x)


def compare(kinds, wrap=lambda x: x, loss_fn=F.mse_loss):
    global FACTOR
    torch.manual_seed(0)
    model, x = nn.Sequential(*(kind(5, 5) for kind in kinds)).double(), torch.randn(8, 5).double()
    with bl.Pipeline(model, loss_fn, bl.schedule("1f1b", 2, 2)) as pipeline:
        for FACTOR in (1.0, 2.0, 3.0, 4.0):  # noqa: B007
            if FACTOR == 4:
                scaled.register(torch.Tensor, lambda x: x / 4)
            losses = [pipeline.backward(wrap(x), x).loss for _ in range(2)]
            assert losses == pytest.approx(2 * [loss_fn(model(wrap(x)), x).item()], abs=1e-9), (kinds, FACTOR)


def refuse_on_every_process():
    layers = [nn.Linear(5, 5), Scaling(5, 5)]
    layers[1].weight.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent"):
        bl.run_step(layers, torch.ones(8, 5), torch.ones(8, 5), F.mse_loss, bl.schedule("1f1b", 2, 2))


def stop_on_a_list_that_ranks_share():
    def loss_fn(output, y):
        return F.mse_loss(output, y) + (LOSSES.pop() if LOSSES else 0)

    x = torch.ones(8, 5)
    for kind, own_loss in [(Appending, loss_fn), (imported.Keeping, imported.loss_with_aux)]:
        with pytest.raises(bl.MismatchError, match="a copy of its own"):
            bl.run_step([kind(5, 5), nn.Linear(5, 5)], x, x, own_loss, bl.schedule("1f1b", 2, 2))


def keep_what_another_thread_writes():
    def count():
        while not done.wait(0.001):
            SETTINGS.count += 1
            counted.append(None)

    counted, done = [], threading.Event()
    layers, x = [Slow(5, 5), Slow(5, 5)], torch.ones(8, 5)
    thread = threading.Thread(target=count)
    with bl.Pipeline(layers, F.mse_loss, bl.schedule("1f1b", 2, 2)) as pipeline:
        thread.start()
        try:
            for _ in range(3):
                pipeline.backward(x, x)
        finally:
            done.set()
            thread.join()
    assert SETTINGS.count == len(counted) > 3


def main(rank=0, size=1):
    class Local(nn.Linear):
        def forward(self, x):
            return FACTOR * super().forward(x)

    imported.MODE = Mode.DOUBLE
    refuse_on_every_process()
    stop_on_a_list_that_ranks_share()
    keep_what_another_thread_writes()
    compare([Local, Local])
    compare([nn.Linear, Scaling])
    compare([Unboxing, Scaling], Box)
    compare([Boxing, Unboxing])
    compare([Scaling, imported.Keeping], loss_fn=imported.loss_with_aux)


if __name__ == "__main__":
    bl.launch(main, ranks=2, timeout=150) if "INSIDE_LAUNCH" in os.environ else main()
