"""What the check against one process adds to 100 steps: its trial, once, and its survey of each batch."""

import statistics
import time
from functools import partial

import torch
from timing import alternate, report

import bubblelab as bl

STEPS = 100
SIZES = {"default": (64, 64), "compute-bound": (320, 128)}  # width and length


def measure(name: str, width: int, length: int) -> None:
    layers = bl.gpt(4, width, context=length)
    inputs, targets = bl.text_batch(16, length)
    make = partial(
        bl.Pipeline, layers, bl.gpt_loss, bl.schedule("1f1b", 2, 8), torch.optim.AdamW, device="cpu"
    )
    with make() as checked, make(reduction="tokens", check=False) as unchecked:
        first = []
        for pipeline in (checked, unchecked):
            pipeline.grads()  # starts its workers
            start = time.perf_counter()
            pipeline.step(inputs, targets)
            first.append(time.perf_counter() - start)
        steps = {
            "on": partial(checked.step, inputs, targets),
            "off": partial(unchecked.step, inputs, targets),
        }
        times = alternate(steps, STEPS if width < 100 else 30)
    trial = (first[0] - first[1]) / (STEPS * statistics.median(times["off"]))
    print(f"| {name} GPT: the trial, as a share of {STEPS} steps | | {trial:.1%} |")
    report(f"{name} GPT: a later step, checked / unchecked", times["on"], times["off"], digits=3)


if __name__ == "__main__":
    for name, size in SIZES.items():
        measure(name, *size)
