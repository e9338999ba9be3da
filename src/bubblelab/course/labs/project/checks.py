"""How the project's stage, steps and training loop are judged."""

import textwrap
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

import bubblelab as bl

from ....analysis.costs import Costs
from ....analysis.simulation import simulate
from ....analysis.trace import Trace
from ....models.gpt import gpt_loss
from ....models.text import text_batch
from ....schedules.catalog import schedule
from ...checking.attempt import Attempt
from ...checking.guard import guarded
from ...exercise import Answer, Unanswered, Wrong
from .. import expect, rewards, toy
from .stand_ins import RecomputingStage, execute_with_labels, share, whole_model_step, with_late_waits
from .trial import (
    LENGTH,
    WIDTH,
    Size,
    StandIns,
    Step,
    model,
    one_process_losses,
    run_step,
    run_training,
)

PACE = Costs(forward=0.04, backward=0.08)  # seconds, for all of a rank's layers
TRAINING_STAND_INS: StandIns = {"Stage": RecomputingStage, "gpipe_step": whole_model_step}

# The attempts whose earlier code has failed once, so that their other cases need not try it again.
_on_stand_ins: WeakValueDictionary[int, Attempt] = WeakValueDictionary()


def with_earlier_code(attempt: Attempt, stand_ins: StandIns, judge: Callable[[StandIns], None]) -> None:
    """Judge the answer on top of the learner's earlier code, and if that fails, on top of stand-ins."""
    if id(attempt) in _on_stand_ins:
        return judge(stand_ins)
    try:
        return judge({})
    except Wrong as wrong:
        reason = "Some of it is unanswered." if isinstance(wrong, Unanswered) else str(wrong)
    judge(stand_ins)
    _on_stand_ins[id(attempt)] = attempt
    print(
        f"This check goes on with {_described(stand_ins)}, and you lose no points here. "
        f"With your own earlier code it fails:\n{textwrap.indent(reason, '    ')}"
    )


def _described(stand_ins: StandIns) -> str:
    """A stand-in also replaces the code that its original calls, where the fault may well lie."""
    if "gpipe_step" in stand_ins:
        return "stand-ins for your Stage, execute and gpipe_step"
    if "execute" in stand_ins:
        return "stand-ins for your Stage and execute"
    return "a stand-in for your Stage"


def without_verdict(attempt: Attempt, run: Callable[[Attempt], None]) -> None:
    """For `lab.show`: run the learner's own code, and say so if it does not finish."""
    with closing(Attempt(attempt.answer, attempt.may_use, attempt.timeout)) as unwatched:
        try:
            run(unwatched)
        except Unanswered:
            print("It did not finish: it, or earlier code that it calls, is unanswered.")
        except Wrong as wrong:
            print(f"It did not finish. {wrong}")


def expected_step(count: int, rows: int) -> tuple[Tensor, list[Tensor]]:
    """One process's loss, and the gradient of each of `count` stages."""
    layers = model(count)
    inputs, targets = text_batch(rows, LENGTH)
    loss = gpt_loss(nn.Sequential(*layers)(inputs), targets)
    return loss.detach(), [toy.gradient_of(loss, share(layers, k, count)) for k in range(count)]


def check_stage(attempt: Attempt, stages: int, microbatches: int) -> None:
    rows = 2 * microbatches + 1

    def script(make_stage: Answer) -> tuple[Tensor, list[Tensor | None]]:
        layers = model(stages)
        forwards: list[None] = []
        layers[-1].register_forward_hook(lambda *_: forwards.append(None))
        chain = [make_stage(layers, k, stages) for k in range(stages)]
        if not all(hasattr(stage, "forward") and hasattr(stage, "backward") for stage in chain):
            raise Wrong(f"Expected a stage with a forward and a backward; got {chain[0]!r:.60}.")
        inputs, targets = (whole.tensor_split(microbatches) for whole in text_batch(rows, LENGTH))
        losses = [_down(chain, m, inputs[m], targets[m], len(inputs[m]) / rows) for m in range(microbatches)]
        for m in range(microbatches):
            _back(chain, m)
        if len(forwards) != microbatches:
            raise Wrong("The layers ran more than once for a micro-batch. Keep the forward's graph.")
        if any(getattr(stage, "held", None) for stage in chain):
            raise Wrong("After every backward, `held` still has entries. A backward must remove its own.")
        gradients = [toy.gradient(share(layers, k, stages)) for k in range(stages)]
        return torch.stack(losses).sum(), gradients

    loss, gradients = attempt.run(script)
    expected_loss, expected = expected_step(stages, rows)
    advice = "The last stage returns `weight` times the micro-batch's loss."
    expect.same(loss, expected_loss, "The sum of the losses", advice=advice)
    advice = "Start from the weighted loss, pair each backward with its own forward, and never zero a .grad."
    for k in reversed(range(stages)):
        if gradients[k] is None:
            raise Wrong(
                f"The parameters of stage {k} have no `.grad`. `backward` fills it, and "
                "`torch.autograd.grad` does not."
            )
        expect.same(gradients[k], expected[k], f"The gradient of stage {k}", advice=advice)
        advice = "The later stages are right. Does the next return `x.grad`, and this one start from `grad`?"


def _down(chain: list[Any], m: int, x: Tensor, targets: Tensor, weight: float) -> Tensor:
    for k, stage in enumerate(chain):
        try:
            x = guarded(stage.forward, ())(m, x.clone(), targets, weight)
        except RuntimeError as error:
            if k == 0 and "floating point" in str(error):
                error.args = (f"{error}\nThe first stage's input is tokens, and integers have no gradient.",)
            raise
        if not isinstance(x, Tensor):
            raise Wrong(f"The forward of stage {k} must return a tensor; got {x!r:.60}.")
        if x.requires_grad:
            raise Wrong(f"The result of stage {k} is still attached to its graph. Return it detached.")
    if x.dim():
        raise Wrong(f"The last stage must return its loss, one number; got the shape {tuple(x.shape)}.")
    return x


def _back(chain: list[Any], m: int) -> None:
    grad = None
    for k in reversed(range(len(chain))):
        grad = guarded(chain[k].backward, ())(m, grad)
        if k > 0 and not isinstance(grad, Tensor):
            raise Wrong(
                f"The backward of stage {k} returned {grad!r:.60}, not the gradient of its input. "
                "Does that input require a gradient before the layers run?"
            )


@dataclass(frozen=True)
class StepCheck:
    """The check of one schedule's step function."""

    name: str  # of the schedule
    stand_ins: StandIns
    deadlock: str  # its likely cause
    order: str  # advice on a wrong order of actions

    def __call__(
        self,
        attempt: Attempt,
        ranks: int,
        microbatches: int,
        chunks: int = 1,
        flat: bool = False,
        late_waits: bool = False,
    ) -> None:
        def judge(stand_ins: StandIns) -> None:
            if late_waits:
                stand_ins = {**stand_ins, "add_messages": with_late_waits}
            if flat:
                few = self.judged(attempt, stand_ins, Size(ranks, microbatches, chunks, microbatches))
                many = self.judged(
                    attempt, stand_ins, Size(ranks, 2 * microbatches, chunks, 2 * microbatches)
                )
                _require_flat(few, many, has_labels="execute" in stand_ins)
            else:
                self.judged(attempt, stand_ins, Size(ranks, microbatches, chunks, 2 * microbatches + 1))

        def draw(attempt: Attempt) -> None:
            size = Size(ranks, microbatches, chunks, 2 * microbatches + 1)
            steps = run_step(attempt, {}, size, self.deadlock, PACE.per_chunk(chunks))
            print(f"The last rank returned {steps[-1].loss!r:.60}.")
            if any(step.trace.events for step in steps):
                rewards.show(bl.plot(Trace.join((step.trace for step in steps), self.name)))

        if attempt.for_show:
            without_verdict(attempt, draw)
        else:
            with_earlier_code(attempt, self.stand_ins, judge)

    def judged(self, attempt: Attempt, stand_ins: StandIns, size: Size, pace: Costs | None = None) -> Trace:
        """The trace of a step whose messages, order and gradients are right."""
        steps = run_step(attempt, stand_ins, size, self.deadlock, pace)
        if not all(step.trace.events for step in steps):
            raise Wrong("A rank recorded no action. Run each inside `with job.recorder.action(k, kind, m):`.")
        trace = Trace.join((step.trace for step in steps), self.name)
        self._require_order(trace, size)
        try:
            _require_one_process_result(steps, size)
        except Wrong as wrong:
            raise expect.fault(str(wrong), trace) from None
        if "execute" not in stand_ins:
            _require_real_messages(steps, size)
        return trace

    def _require_order(self, trace: Trace, size: Size) -> None:
        rows = [[event.action for event in row] for row in trace.rows]
        theirs = simulate(expect.schedule(rows, size.ranks, size.microbatches, size.ranks * size.chunks))
        known = simulate(schedule(self.name, size.ranks, size.microbatches, size.chunks))
        for rank, (held, limit) in enumerate(zip(theirs.peak_activations, known.peak_activations)):
            if held > limit or (self.name == "gpipe" and held < limit):
                problem = (
                    f"At its peak rank {rank} holds {held:g} activations; this schedule holds {limit:g}."
                )
                raise expect.fault(f"{problem}\n{self.order}", trace)
        if theirs.makespan > known.makespan + 1e-9:
            problem = f"Simulated, this order takes {theirs.makespan:g}, and should take {known.makespan:g}."
            raise expect.fault(f"{problem}\n{self.order}", trace)

    def show(self, attempt: Attempt) -> None:
        chunks = 2 if self.name == "interleaved" else 1
        microbatches = 2 if self.name == "naive" else 6
        size = Size(3, microbatches, chunks, microbatches)
        try:
            trace = self.judged(attempt, {}, size, PACE.per_chunk(chunks))
        except Wrong:
            print(f"This step ran with {_described(self.stand_ins)}.")
            rewards.show(bl.plot(self.judged(attempt, self.stand_ins, size, PACE.per_chunk(chunks))))
            return
        rewards.show(bl.plot(trace))
        if self.name in ("gpipe", "1f1b"):
            print("Measured peak bytes of activations and messages, on ranks 0, 1 and 2:")
            print(f"  M =  6: {trace.peak_bytes}")
            print(f"  M = 12: {self.judged(attempt, {}, Size(3, 12, 1, 12)).peak_bytes}")


def _require_one_process_result(steps: list[Step], size: Size) -> None:
    count = size.ranks * size.chunks
    loss, expected = expected_step(count, size.rows)
    advice = (
        "A micro-batch's weight is its share of the rows, which is 1/M only if all are equal. If that is "
        "right, see that each action gets the input and the targets of its own micro-batch."
    )
    for k in reversed(range(count)):
        found = steps[k % size.ranks].gradients[k]
        expect.same(found, expected[k], f"The gradient of stage {k}", advice=advice)
        advice = "The later stages are right, so look at the gradient that this one is given."
    advice = "The last rank returns the sum of its micro-batches' weighted losses."
    if steps[-1].loss is None:
        raise Wrong(f"The step returned None. {advice} Does the step return what `execute` does?")
    found_loss = torch.tensor(expect.number(steps[-1].loss, "The loss"), dtype=torch.float64)
    expect.same(found_loss, loss, "The loss", advice=advice)


def _require_real_messages(steps: list[Step], size: Size) -> None:
    """Every rank has the whole model, so right gradients alone do not show that there is a pipeline."""
    cuts = size.ranks * size.chunks - 1 if size.ranks > 1 else 0
    needed = 2 * cuts * size.rows * LENGTH * WIDTH
    sent = sum(step.numbers_sent for step in steps)
    if sent < needed:
        raise Wrong(
            f"The activations and gradients that cross the cuts are {needed} numbers, and the ranks sent "
            f"{sent}. Each rank must run its own stages only, on what its neighbours send."
        )


def _require_flat(few: Trace, many: Trace, has_labels: bool) -> None:
    message_bytes = 8 * (3 if has_labels else LENGTH * WIDTH)  # a label, or an activation of one row
    unit = "bytes of a stand-in's tiny messages" if has_labels else "bytes"
    for rank, (before, after) in enumerate(zip(few.peak_bytes, many.peak_bytes)):
        if after > before + message_bytes:
            raise expect.fault(
                f"Memory grows with M: rank {rank} peaks at {before} {unit} for "
                f"M={few.schedule.microbatches} and at {after} for M={many.schedule.microbatches}.\n"
                "Something is kept after its last use: a result that has been sent, an input that has been "
                "used, or a handle, which keeps its tensor alive. Wait for each send during the step, and "
                "then drop its handle.",
                many,
            )


NAIVE = StepCheck(
    "naive",
    {"Stage": RecomputingStage},
    deadlock="A message goes to the rank of `feeds(action, count)`, and comes from the rank of `action`. "
    "A micro-batch goes up through a rank's stages, and comes back through them in reverse.",
    order="Finish all of one micro-batch's backwards before the next one's first forward.",
)
GPIPE = StepCheck(
    "gpipe",
    {"execute": execute_with_labels},
    deadlock="All ranks must take the micro-batches in the same order.",
    order="Run all the forwards, and then all the backwards.",
)
ONE_F_ONE_B = StepCheck(
    "1f1b",
    {"execute": execute_with_labels},
    deadlock="Where an activation and a gradient cross, both ranks must post the same one first.",
    order="Warm up with one forward for each later rank, or with all of them if M is smaller.",
)
INTERLEAVED = StepCheck(
    "interleaved",
    {"execute": execute_with_labels},
    deadlock="On a ring, both ends must post each message at its place in one order that all ranks share: "
    "the time at which its action ends, with ties broken in the same way everywhere.",
    order="Take rounds of S micro-batches through each chunk, after a warm-up of (v-1)S + 2(S-1-rank). "
    "For v = 1 the warm-up is only S-1-rank.",
)


def trained(
    attempt: Attempt, stand_ins: StandIns, size: Size, steps: int, step: Answer | None
) -> list[float]:
    """The losses of a training run that are one process's."""
    returned = run_training(attempt, stand_ins, size, steps, step)
    returned = expect.items(returned, steps, f"{steps} losses on the last rank, one for each batch")
    losses = [expect.number(loss, "Each loss") for loss in returned]
    causes = [
        "No update comes before it: pass the batch and the sizes to the step as they are.",
        "The first update is wrong. Every rank steps an AdamW with this `lr`, over all its stages' layers, "
        "before it zeroes their gradients.",
        "The first update was right. Zero the gradients for each batch, and make the optimizer only once.",
    ]
    expected = one_process_losses(size.ranks * size.chunks, size.rows, steps)
    for number, (found, wanted) in enumerate(zip(losses, expected)):
        if abs(found - wanted) > 1e-7:
            problem = f"The loss of `batches[{number}]` is {found:.8f}, and one process has {wanted:.8f}."
            raise Wrong(f"{problem}\n{causes[min(number, 2)]}")
    return losses


def check_train(attempt: Attempt, ranks: int, microbatches: int, chunks: int) -> None:
    size = Size(ranks, microbatches, chunks, 2 * microbatches + 1)
    step = whole_model_step if chunks > 1 else None  # their GPipe has one chunk

    def judge(stand_ins: StandIns) -> None:
        trained(attempt, stand_ins, size, steps=4, step=step)

    def tell(attempt: Attempt) -> None:
        print(f"The last rank returned {run_training(attempt, {}, size, steps=4, step=step)!r:.200}.")

    if attempt.for_show:
        without_verdict(attempt, tell)
    else:
        with_earlier_code(attempt, TRAINING_STAND_INS, judge)


def show_training(attempt: Attempt) -> None:
    """Train for longer than the check does, with `train`'s default step, which is the learner's GPipe."""
    size = Size(ranks=3, microbatches=4, chunks=1, rows=32)
    steps = 15
    try:
        losses = trained(attempt, {}, size, steps, step=None)
        how = "your GPipe"
    except Wrong:
        losses = trained(attempt, TRAINING_STAND_INS, size, steps, step=None)
        how = _described(TRAINING_STAND_INS)
    print(
        f"With {how}, {size.ranks} processes trained a GPT for {steps} steps: "
        f"its loss went from {losses[0]:.2f} to {losses[-1]:.2f}."
    )
    draw_losses(losses, size)


def draw_losses(losses: list[float], size: Size) -> None:
    """Over those of one process."""
    alone = one_process_losses(size.ranks * size.chunks, size.rows, len(losses))
    rewards.show(bl.plot_loss({f"your training loop, {size.ranks} processes": losses, "1 process": alone}))
