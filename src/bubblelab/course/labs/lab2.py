"""Lab 2: GPipe."""

import math
import traceback
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ...analysis.simulation import simulate
from ...schedules.catalog import schedule
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, table, with_twin
from ..checking.guard import guarded
from ..checking.slips import NO_GRAD
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, orders
from .rewards import draw_and_train
from .toy import WIDTH, batch, blocks, gradient, gradient_of, one_process, own_data, randn, same_gradients

PAD = -100


def check_least(attempt: Attempt, stages: int, percent: int) -> None:
    count = expect.number(attempt.call(stages, percent), "M")
    if count != int(count) or not 1 <= count <= 2000:
        raise Wrong(
            f"Expected a whole number of micro-batches, at least 1 and here below 2000; got {count:g}."
        )
    m = int(count)

    def bubble(microbatches: int) -> float:
        return round(100 * simulate(schedule("gpipe", stages, microbatches)).bubble, 9)

    if bubble(m) > percent:
        raise Wrong(
            f"With M={m} the simulated bubble is {bubble(m):.2f}%, above the target. Did you round down?"
        )
    if m > 1 and bubble(m - 1) <= percent:
        if bubble(m - 1) == percent:
            advice = "The bubble may equal the target. Did you add 1, or let floats round a whole number up?"
        elif m == math.ceil(100 * (stages - 1) / percent):
            advice = "The bubble is idle over total time, not idle over busy."
        else:
            advice = "Start from lesson 2's formula for the bubble, and try a single stage by hand."
        raise Wrong(f"M={m} is not the least: M={m - 1} gives {bubble(m - 1):.2f}%. {advice}")


def draw_target(rng: Random) -> Case:
    """Never an exact tie. Which ties trip a formula in floats is luck, so only visible cases have them."""
    while True:
        stages = rng.randint(2, 12)
        deeper = stages + rng.randint(2, 4)
        percent = rng.randint(5, 60)
        if all(100 * (each - 1) % percent for each in (stages, deeper)):
            return {"stages": stages, "percent": percent, "twin": {"stages": deeper}}


def on_forward(layers: nn.Module, note: Callable[[Tensor], None]) -> None:
    """Give `note` each output. The last layer has the hook, as `layers.forward(x)` skips its own."""
    *_, last = layers.modules()
    last.register_forward_hook(lambda _, args, output: note(output))


def rows_seen(layers: nn.Module) -> list[int]:
    """A list that gains the number of rows in each forward, and 0 for each backward."""
    seen: list[int] = []
    on_forward(layers, lambda output: seen.append(len(output)))
    next(layers.parameters()).register_hook(lambda _: seen.append(0))
    return seen


def check_uneven(attempt: Attempt, ranks: int, rows: int, microbatches: int, seed: int = 0) -> None:
    model = blocks(ranks)
    inputs, targets = batch(rows, seed)
    split_batch = list(zip(inputs.tensor_split(microbatches), targets.tensor_split(microbatches)))
    sizes = [len(x) for x, _ in split_batch]

    def script(answer: Answer, rank: int, ranks: int) -> Tensor | None:
        seen = rows_seen(model[rank])
        answer(model[rank], rank, ranks, (rows, WIDTH), microbatches, *own_data(rank, ranks, inputs, targets))
        if (forwards := [size for size in seen if size]) != sizes:
            raise Wrong(f"Expected micro-batches of {sizes} rows; rank {rank} ran {forwards}.")
        if seen[:microbatches] != sizes or seen.count(0) != microbatches:
            raise Wrong(f"Rank {rank} must run all its forwards, and then one backward for each.")
        return gradient(model[rank])

    cause = "Each rank must pass on every activation before it sends or receives its first gradient."
    found = exchange.launch(attempt, script, ranks, cause, line=True)
    piled = sum(mse_loss(model(x), target) for x, target in split_batch)
    unweighted = [gradient_of(torch.as_tensor(piled), block) for block in model]
    mistakes = {
        "The micro-batches' mean losses were added with no weights.": unweighted,
        "A weight of 1/M is right only for equal micro-batches.": [g / microbatches for g in unweighted],
    }
    advice = "Weight each micro-batch's mean loss by its rows, and pair each gradient with its own forward."
    same_gradients(found, one_process(model, inputs, targets), mistakes, advice)


def check_padded(attempt: Attempt, lengths: list[int], size: int) -> None:
    model = blocks(2)
    inputs = randn(len(lengths), max(lengths), WIDTH)
    targets = randn(*inputs.shape, seed=1).argmax(-1)
    targets[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = PAD
    all_padding = [m for m, target in enumerate(targets.split(size)) if (target == PAD).all()]

    def script(answer: Answer) -> tuple[object, Tensor | None]:
        seen = rows_seen(model)
        loss = answer(model, inputs, targets, size)
        following = [after for before, after in pairwise(seen) if before > 0]
        still_held = [m for m, after in enumerate(following) if after > 0]
        if max(seen, default=0) > size:
            raise Wrong(
                f"It ran {max(seen)} sequences at once, and memory has room for {size}. "
                "`split` takes the size of a piece, and `chunk` the number of pieces."
            )
        if still_held and set(still_held) <= set(all_padding):
            raise Wrong(
                "A micro-batch of nothing but padding had a forward and no backward, which is what frees its "
                "activations. Skip it before its forward, or give it a loss of 0 and run the backward."
            )
        if still_held:
            raise Wrong("Memory has room for one micro-batch: run its backward before the next forward.")
        return expect.plain(loss), gradient(model)

    def mean(x: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(model(x).flatten(0, 1), target.flatten())

    loss, found = attempt.run(script)
    if isinstance(loss, float) and math.isnan(loss):
        raise Wrong("The loss is NaN. A micro-batch of nothing but padding has a mean of 0/0.")
    whole = mean(inputs, targets)
    split_batch = zip(inputs.split(size), targets.split(size))
    real = [(x, target) for x, target in split_batch if (target != PAD).any()]
    by_rows = torch.stack([mean(x, target) * len(x) / len(inputs) for x, target in real]).sum()
    mistakes = {
        "The micro-batches were weighted by rows, but the mean is over real tokens.": gradient_of(
            by_rows, model
        ),
        "The divisor counts the padding too.": gradient_of(whole * sum(lengths) / targets.numel(), model),
    }
    if all_padding and all_padding[0] > 0:
        stop = all_padding[0] * size
        early = mean(inputs[:stop], targets[:stop]) * sum(lengths[:stop]) / sum(lengths)
        mistakes["The micro-batches after one of nothing but padding never ran."] = gradient_of(early, model)
    advice = "Every target other than -100 is a real token, 0 too, and each must count equally."
    expect.same(found, gradient_of(whole, model), "The gradient", mistakes, advice)
    loss = torch.tensor(expect.number(loss, "The loss"), dtype=torch.float64)
    expect.same(loss, whole.detach(), "The loss", advice="Return the whole batch's mean.")


def check_dropout(attempt: Attempt, microbatches: int, rows: int) -> None:
    def step(forward: Answer) -> dict[str, Any]:
        first, second = blocks(2)
        layers = nn.Sequential(first, nn.Dropout(0.4), second)
        torch.manual_seed(1)  # this runs in a worker, not in the learner's kernel
        graphs: list[bool] = []
        on_forward(layers, lambda output: _note_graph(graphs, output))
        started = [forward(layers, randn(rows, WIDTH, seed=m)) for m in range(microbatches)]
        for each in started:
            expect.with_function(each, "the output and a function")
        kept = any(graphs)
        torch.rand(1)  # other layers draw numbers too, so replaying alone never ends in the right state
        backwards = [guarded(backward, ()) for _, backward in started]
        sent = [backward(randn(rows, WIDTH, seed=99 + m)) for m, backward in enumerate(backwards)]
        outputs = [y.detach() for y, _ in started]
        return {"kept": kept, "y": outputs, "sent": sent, "weights": gradient(layers), "next": torch.rand(3)}

    def keeping(layers: nn.Module, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor | None]]:
        y = layers(x.requires_grad_())

        def backward(grad: Tensor) -> Tensor | None:
            y.backward(grad)
            return x.grad

        return y, backward

    found, expected = attempt.run(lambda answer: (step(answer), step(keeping)))
    if found["kept"]:
        raise Wrong("The first forward built a graph, which holds every activation. Use `torch.no_grad`.")
    for m in range(microbatches):
        advice = "The first forward must draw its mask as usual: leave the seed and the layers' mode alone."
        expect.same(found["y"][m], expected["y"][m], f"Output {m}", advice=advice)
        if found["weights"] is None:
            advice = (
                "No backward reached the parameters either: call `backward` on the second forward's output."
            )
        elif found["sent"][m] is None:
            advice = f"`backward` must return the gradient of x. {NO_GRAD}"
        elif expect.close(found["weights"], expected["weights"]):
            advice = "The parameters' gradient is right, so the mask is too. Return the gradient of x itself."
        else:
            advice = "The second forward drew a different mask from the first, or `grad` was not passed on."
        expect.same(found["sent"][m], expected["sent"][m], f"The gradient of input {m}", advice=advice)
    advice = "Each backward must add to their `.grad`, which `torch.autograd.grad` does not do."
    expect.same(found["weights"], expected["weights"], "The parameters' gradient", advice=advice)
    advice = "The backward left the generator rewound, so later forwards would repeat old masks."
    expect.same(found["next"], expected["next"], "The next random numbers", advice=advice)


def _note_graph(graphs: list[bool], output: Tensor) -> None:
    if any(frame.filename.endswith("utils/checkpoint.py") for frame in traceback.extract_stack()):
        raise Wrong("It calls torch.utils.checkpoint, which is what this exercise asks you to write.")
    graphs.append(output.requires_grad)


def check_waves(attempt: Attempt, stages: int, microbatches: int, limit: int) -> None:
    made = expect.schedule(attempt.call(stages, microbatches, limit), stages, microbatches)
    trace = orders.within(made, [limit] * stages, "A backward must come first.")
    budget = 3 * (microbatches + math.ceil(microbatches / limit) * (stages - 1))
    advice = "Does the pipeline run empty more often than it must, or a rank wait for each gradient in turn?"
    orders.in_time(trace, budget, advice)


EXERCISES = [
    Exercise(
        "least_microbatches",
        3,
        with_twin(check_least),
        hints=[
            "Write 'the bubble is at most percent / 100' as an inequality, and clear its fractions.",
            "Stay in integers or Fractions, and try a single stage by hand.",
        ],
        cases=table(
            "stages percent",
            *[(1, 10), (2, 15), (2, 60), (4, 18), (8, 35)],
            # The bubble equals the target. Each usual formula in floats gets one of these wrong.
            *[(2, 10), (2, 50), (4, 20), (4, 30), (8, 7), (8, 50), (10, 18), (12, 44)],
            *[(16, 3), (22, 35), (30, 58)],
        ),
        draw=draw_target,
    ),
    Exercise(
        "uneven_step",
        5,
        check_uneven,
        hints=[
            "A rank with no data still needs each micro-batch's size. Its arguments are enough for that.",
            "Start from lesson 2's two loops, and find each place that assumed equal sizes.",
        ],
        cases=table("ranks rows microbatches", (2, 3, 2), (2, 9, 4), (3, 2, 1), (3, 7, 7), (3, 13, 5)),
        draw=pick(ranks=3, rows=range(7, 21), microbatches=range(1, 8), seed=SEEDS),
    ),
    Exercise(
        "accumulate_padded",
        4,
        check_padded,
        hints=[
            "What does cross_entropy divide by, for the whole batch and for one micro-batch?",
            "The whole batch's divisor is known before any forward. Read about cross_entropy's `reduction`.",
        ],
        cases=[
            {"lengths": [3, 1], "size": 1},
            {"lengths": [5, 4, 1, 2, 3], "size": 2},
            {"lengths": [4, 2, 0, 0, 1], "size": 2},
            {"lengths": [2, 0, 3, 0], "size": 1},
            {"lengths": [6, 0, 2, 0, 0, 5, 0, 0], "size": 3},
            {"lengths": [6, 1, 0, 4, 0, 3, 3, 5], "size": 4},
        ],
        draw=lambda rng: {"lengths": [6, *rng.choices(range(6), k=7)], "size": rng.randint(1, 4)},
    ),
    Exercise(
        "forgetful_forward",
        4,
        check_dropout,
        hints=[
            "Dropout's mask depends only on the state of the generator when the forward starts.",
            "That state is a small tensor, which you can keep beside x.",
            "Two states matter to a backward: the one its forward began with, and the one it finds itself.",
        ],
        cases=table("microbatches rows", (1, 4), (3, 5), (6, 2)),
        draw=pick(microbatches=range(2, 7), rows=range(2, 10)),
    ),
    Exercise(
        "capped_gpipe",
        4,
        check_waves,
        hints=[
            "Write GPipe's rows first, and look at where the check marks them.",
            "The budget pays for filling and draining the pipeline several times. Why that many?",
        ],
        cases=table(
            "stages microbatches limit",
            *[(2, 2, 2), (2, 4, 2), (2, 7, 6), (3, 2, 5), (3, 7, 3)],
            *[(4, 3, 1), (5, 6, 2), (5, 14, 4), (8, 24, 8)],
        ),
        draw=pick(stages=range(2, 9), microbatches=range(5, 25), limit=range(1, 9)),
        reward=partial(draw_and_train, arguments=(3, 8, 3)),
    ),
]
