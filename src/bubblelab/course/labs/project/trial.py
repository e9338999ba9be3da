"""Run the learner's step or training loop on real processes, and judge it on the strict link."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ....analysis.costs import Costs
from ....analysis.trace import Trace
from ....models.gpt import gpt, gpt_loss
from ....models.text import text_batch
from ....runtime.recording.recorder import Recorder
from ...checking import exchange
from ...checking.attempt import Attempt
from ...checking.guard import guarded
from ...checking.slips import only_sends
from ...checking.strict_link import TRANSFERS, Call
from ...checking.tap import Tap
from ...exercise import Answer, Wrong
from ..toy import gradient
from .stand_ins import Job, share

WIDTH = 8
LENGTH = 6
LEARNING_RATE = 0.01
MISFIT = (
    "A buffer has the shape (rows of that micro-batch, length, width), and the activations' dtype, which is "
    "the default one and not the tokens'. Both ranks must take their messages in the same order."
)

StandIns = Mapping[str, object]  # by the names that they replace in the notebook


class Size(NamedTuple):
    ranks: int
    microbatches: int
    chunks: int
    rows: int


class Step(NamedTuple):
    """What one rank has after a step."""

    loss: object
    gradients: dict[int, Tensor | None]  # of each of its stages
    trace: Trace
    numbers_sent: int


def model(stages: int) -> list[nn.Module]:
    """A GPT for this many stages, the same in every process."""
    before = torch.get_default_dtype()  # the random weights depend on it, and a worker has another
    torch.set_default_dtype(torch.float32)
    try:
        return [layer.double() for layer in gpt(stages + 1, width=WIDTH, heads=2, context=LENGTH)]
    finally:
        torch.set_default_dtype(before)


def one_process_losses(stages: int, rows: int, steps: int) -> list[float]:
    layers = nn.Sequential(*model(stages))
    optimizer = torch.optim.AdamW(layers.parameters(), lr=LEARNING_RATE)
    losses = []
    for step in range(steps):
        inputs, targets = text_batch(rows, LENGTH, step)
        optimizer.zero_grad()
        loss = gpt_loss(layers(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class _TappedRecorder(Recorder):
    """Tells the tap which action is the latest, and counts the messages' tensors as memory."""

    def __init__(self, tap: Tap, pace: Costs | None, ignore: list[Tensor]) -> None:
        super().__init__(pace, memory=True, ignore=ignore)
        self.tap = tap
        self.numbers_sent = 0
        tap.before_post.append(self._note)

    def _note(self, call: Call, tensors: list[Tensor]) -> None:
        if call.verb in TRANSFERS:
            self.hold(tensors[0])
        if call.verb == "send":
            self.numbers_sent += tensors[0].numel()

    @contextmanager
    def action(self, stage: int, kind: str, microbatch: int) -> Iterator[None]:
        with super().action(stage, kind, microbatch):
            yield
        self.tap.latest_action = f"{stage}{kind}{microbatch}"


def run_step(
    attempt: Attempt, stand_ins: StandIns, size: Size, advice: str, pace: Costs | None = None
) -> list[Step]:
    """Each rank's Step. `advice` is the likely cause of a deadlock."""
    count = size.ranks * size.chunks

    def script(step: Answer, tap: Tap, rank: int) -> Step:
        layers = model(count)
        inputs, targets = text_batch(size.rows, LENGTH)
        recorder = _TappedRecorder(tap, pace, ignore=[inputs, targets])
        try:
            loss = step(Job(layers, inputs, targets, size.microbatches, size.chunks, recorder))
        except IndexError as error:
            if (pieces := len(inputs.chunk(size.microbatches))) < size.microbatches:
                likely = f"`chunk` cuts these {size.rows} rows into only {pieces}. Do you use `tensor_split`?"
                error.args = (f"{error}\n{likely}",)
            raise
        gradients = {k: gradient(share(layers, k, count)) for k in range(rank, count, size.ranks)}
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        return Step(loss, gradients, recorder.trace(), recorder.numbers_sent)

    return _launch(attempt, stand_ins, script, size, advice)


def run_training(
    attempt: Attempt, stand_ins: StandIns, size: Size, steps: int, step: Answer | None
) -> object:
    """What `train` returns on the last rank. With no `step` it uses its default."""

    def script(train: Answer, tap: Tap, rank: int) -> object:
        batches = [text_batch(size.rows, LENGTH, number) for number in range(steps)]
        layers = model(size.ranks * size.chunks)
        arguments = layers, batches, size.microbatches, size.chunks, LEARNING_RATE
        if step is None:
            return train(*arguments)
        jobs: list[Job] = []

        def watched_step(job: Job) -> object:
            _require_sizes(job, size)
            jobs.append(job)
            return step(job)

        losses = train(*arguments, step=watched_step)
        if not jobs:
            raise Wrong("`train` was given a `step`, and never called it.")
        return losses

    advice = "Every rank must call the step once for each batch."
    return _launch(attempt, stand_ins, script, size, advice)[-1]


def _require_sizes(job: Job, size: Size) -> None:
    if (job.microbatches, job.chunks) != (size.microbatches, size.chunks):
        raise Wrong(
            f"The step got a Job with microbatches={job.microbatches!r:.20} and chunks={job.chunks!r:.20}. "
            f"Pass on those that `train` was given, which are {size.microbatches} and {size.chunks}."
        )


def _launch(
    attempt: Attempt,
    stand_ins: StandIns,
    script: Callable[[Answer, Tap, int], Any],
    size: Size,
    advice: str,
) -> list[Any]:
    answer_bytes = attempt.answer

    def refuse_tags(call: Call, tensors: object) -> None:
        if call.tag:
            raise Wrong("It gives a message a tag. NCCL ignores tags: only their order matches messages.")

    def refuse_groups(*args: object, **options: object) -> None:
        raise Wrong("It makes a process group. In the project all messages share the default one.")

    def on_rank(_: Answer, rank: int, tap: Tap) -> object:
        tap.before_post.append(refuse_tags)
        with only_sends(), patch.object(dist, "new_group", refuse_groups):
            answer = pickle.loads(answer_bytes)  # a copy of its own, whose global names can be replaced
            getattr(answer, "__globals__", {}).update(stand_ins)
            return script(guarded(answer, (), stand_ins.values()), tap, rank)

    return exchange.launch_tapped(attempt, on_rank, size.ranks, advice, line=size.chunks == 1, misfit=MISFIT)
