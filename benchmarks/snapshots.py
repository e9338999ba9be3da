"""What share of a run goes to the snapshots that outlast a killed worker, and how far apart are they?"""

import time
from itertools import pairwise
from unittest.mock import patch

import torch

import bubblelab as bl
from bubblelab.runtime.client.snapshots import Snapshots

SIZES = {"default": (64, 30), "wide": (512, 180)}  # width, and seconds of training


def measure(name: str, width: int, seconds: float) -> None:
    take, spans = Snapshots._take, []

    def timed(*args: object) -> str:
        start = time.perf_counter()
        problem = take(*args)
        spans.append((start, time.perf_counter()))
        return problem

    schedule, batch = bl.schedule("1f1b", 2, 8), bl.text_batch(16, 64)
    pipeline = bl.Pipeline(bl.gpt(4, width), bl.gpt_loss, schedule, torch.optim.AdamW, device="cpu")
    with pipeline, patch.object(Snapshots, "_take", timed):
        pipeline.step(*batch)
        start = time.perf_counter()
        while time.perf_counter() < start + seconds:
            pipeline.step(*batch)
    pipeline.state_dict()  # or so long a run would leave its weights on disk
    share = sum(end - begin for begin, end in spans) / seconds
    apart = max(later - earlier for earlier, later in pairwise([start, *(begin for begin, _ in spans)]))
    print(
        f"| {name} GPT: {len(spans)} snapshots in {seconds} s | at most {apart:.0f} s apart | {share:.2%} |"
    )


if __name__ == "__main__":
    for name, size in SIZES.items():
        measure(name, *size)
