"""One step of bubblelab's runtime against PyTorch's, and against one process.

Each rival has two workers of its own. A step is timed from here, until both have answered.
PyTorch's workers already hold the batch; ours are sent it, and send back a trace.
"""

from contextlib import closing
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from timing import alternate, report
from torch import Tensor, nn
from torch.distributed import pipelining

import bubblelab as bl
from bubblelab.runtime.processes.pickling import ship
from bubblelab.runtime.processes.pool import Workers

STAGES, MICROBATCHES = 2, 8
# Width, length, sequences in a micro-batch, and repeats.
SIZES = {"tiny": (32, 16, 2, 101), "compute-bound": (320, 128, 2, 15)}
SCHEDULES = {
    "gpipe": (1, pipelining.ScheduleGPipe),
    "1f1b": (1, pipelining.Schedule1F1B),
    "interleaved": (2, pipelining.ScheduleInterleaved1F1B),
}
State = dict[str, Any]


def build(
    name: str, layers: list[nn.Module], cuts: list[int], batch: tuple[Tensor, Tensor], state: State
) -> None:
    (chunks, rival), count = SCHEDULES[name], len(cuts) - 1
    stages = [
        pipelining.PipelineStage(nn.Sequential(*layers[cuts[i] : cuts[i + 1]]), i, count, torch.device("cpu"))
        for i in range(dist.get_rank(), count, STAGES)
    ]
    state["schedule"] = rival(stages if chunks > 1 else stages[0], MICROBATCHES, loss_fn=bl.gpt_loss)
    state["whole"], (state["inputs"], state["targets"]) = nn.Sequential(*layers), batch


def pytorch_step(state: State) -> None:
    if dist.get_rank() == 0:
        state["schedule"].step(state["inputs"])
    else:
        state["schedule"].step(target=state["targets"], losses=[], return_outputs=False)


def alone(ranks: int, state: State) -> None:
    """The whole model, with the same micro-batches, in each of the first `ranks` processes."""
    if dist.get_rank() < ranks:
        for x, y in zip(state["inputs"].chunk(MICROBATCHES), state["targets"].chunk(MICROBATCHES)):
            (bl.gpt_loss(state["whole"](x), y) / MICROBATCHES).backward()


def contest(size: str, name: str) -> dict[str, list[float]]:
    (width, length, rows, repeats), chunks = SIZES[size], SCHEDULES[name][0]
    layers, (inputs, targets) = bl.gpt(4, width, context=length), bl.text_batch(rows * MICROBATCHES, length)
    cuts = [0, 3, 6] if chunks == 1 else [0, 2, 3, 4, 6]
    schedule = bl.schedule(name, STAGES, MICROBATCHES, chunks)
    with (
        bl.Pipeline(layers, bl.gpt_loss, schedule, cuts=cuts, device="cpu") as ours,
        closing(Workers(STAGES, "cpu")) as theirs,
    ):

        def prepared(job: Any) -> Any:
            return partial(theirs.run, [ship(job, "The job")] * STAGES, timeout=600)

        prepared(partial(build, name, layers, cuts, (inputs, targets)))()
        steps = {
            "ours": partial(ours.backward, inputs, targets),
            "theirs": prepared(pytorch_step),
        }
        if (size, name) == ("compute-bound", "1f1b"):
            for key, ranks in (("alone", 1), ("side by side", 2)):
                steps[key] = prepared(partial(alone, ranks))
        return alternate(steps, repeats, warmups=2)


def main() -> None:
    for size in SIZES:
        for name in SCHEDULES:
            times = contest(size, name)
            report(f"{size} GPT, {name}: ours / PyTorch's", times["ours"], times["theirs"])
            if "alone" in times:
                ideal = [t * (MICROBATCHES + STAGES - 1) / (MICROBATCHES * STAGES) for t in times["alone"]]
                report("the same step / the ideal from one process", times["ours"], ideal)
                report("control: two processes side by side / one", times["side by side"], times["alone"])


if __name__ == "__main__":
    main()
