"""One step of bubblelab's runtime against PyTorch's, and against one process.

Each rival has two workers of its own. A step is timed from here, until both have answered.
PyTorch's workers already hold the batch; ours are sent it, and send back a trace.
Our runtime changes the scheduling policy of gloo's threads; a control gives PyTorch's the same help.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch
import torch.distributed as dist
from timing import alternate, report
from torch import Tensor, nn
from torch.distributed import pipelining

import bubblelab as bl
from bubblelab.runtime.comm.network_threads import let_network_threads_wait
from bubblelab.runtime.processes.pool import Pool

STAGES, MICROBATCHES = 2, 8
# Width, length, sequences in a micro-batch, and repeats.
SIZES = {"tiny": (32, 16, 2, 201), "compute-bound": (320, 128, 2, 31)}
SCHEDULES = {
    "gpipe": (1, pipelining.ScheduleGPipe),
    "1f1b": (1, pipelining.Schedule1F1B),
    "interleaved": (2, pipelining.ScheduleInterleaved1F1B),
}


class Rival:
    """What each of PyTorch's workers keeps."""

    def __init__(
        self, name: str, layers: list[nn.Module], cuts: list[int], batch: tuple[Tensor, Tensor]
    ) -> None:
        chunks, schedule_class = SCHEDULES[name]
        count = len(cuts) - 1
        stages = [
            pipelining.PipelineStage(
                nn.Sequential(*layers[cuts[i] : cuts[i + 1]]), i, count, torch.device("cpu")
            )
            for i in range(dist.get_rank(), count, STAGES)
        ]
        self.schedule = schedule_class(stages if chunks > 1 else stages[0], MICROBATCHES, loss_fn=bl.gpt_loss)
        self.whole = nn.Sequential(*layers)
        self.inputs, self.targets = batch

    def step(self) -> None:
        if dist.get_rank() == 0:
            self.schedule.step(self.inputs)
        else:
            self.schedule.step(target=self.targets, losses=[], return_outputs=False)

    def alone(self, ranks: int) -> None:
        """The whole model, with the same micro-batches, in each of the first `ranks` processes."""
        if dist.get_rank() < ranks:
            for x, y in zip(self.inputs.chunk(MICROBATCHES), self.targets.chunk(MICROBATCHES)):
                (bl.gpt_loss(self.whole(x), y) / MICROBATCHES).backward()


def contest(size: str, name: str) -> dict[str, list[float]]:
    (width, length, rows, repeats), chunks = SIZES[size], SCHEDULES[name][0]
    layers, (inputs, targets) = bl.gpt(4, width, context=length), bl.text_batch(rows * MICROBATCHES, length)
    cuts = [0, 3, 6] if chunks == 1 else [0, 2, 3, 4, 6]
    schedule = bl.schedule(name, STAGES, MICROBATCHES, chunks)
    with (
        bl.Pipeline(layers, bl.gpt_loss, schedule, cuts=cuts, device="cpu") as ours,
        closing(Pool[Rival](STAGES, "cpu")) as theirs,
        closing(Pool[Rival](STAGES, "cpu")) as helped,
    ):

        def on(pool: Pool[Rival], job: Callable[[Rival], None]) -> Callable[[], object]:
            return partial(pool.run, [job] * STAGES, timeout=600)

        for pool in (theirs, helped):
            pool.build([partial(Rival, name, layers, cuts, (inputs, targets))] * STAGES, 600, "The rival")
        on(helped, lambda rival: let_network_threads_wait())()
        steps = {
            "ours": partial(ours.backward, inputs, targets),
            "theirs": on(theirs, lambda rival: rival.step()),
            "helped": on(helped, lambda rival: rival.step()),
        }
        if (size, name) == ("compute-bound", "1f1b"):
            for key, ranks in (("alone", 1), ("side by side", 2)):
                steps[key] = on(theirs, lambda rival, ranks=ranks: rival.alone(ranks))
        return alternate(steps, repeats, warmups=2)


def main() -> None:
    for size in SIZES:
        for name in SCHEDULES:
            times = contest(size, name)
            report(f"{size} GPT, {name}: ours / PyTorch's", times["ours"], times["theirs"])
            report("control: PyTorch's with our thread policy", times["ours"], times["helped"])
            if "alone" in times:
                ideal = [t * (MICROBATCHES + STAGES - 1) / (MICROBATCHES * STAGES) for t in times["alone"]]
                report("the same step / the ideal from one process", times["ours"], ideal)
                report("control: two processes side by side / one", times["side by side"], times["alone"])


if __name__ == "__main__":
    main()
