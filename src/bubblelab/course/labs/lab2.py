"""Lab 2: GPipe."""

import math
import traceback
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ...analysis.simulation import simulate
from ...schedules.catalog import schedule
from ...schedules.schedule import Schedule
from ..checking import expect
from ..checking.attempt import Attempt
from ..checking.reward import draw_and_train
from ..checking.toy import (
    WIDTH,
    batch,
    blocks,
    gradient,
    gradient_of,
    one_process,
    own_data,
    randn,
    same_gradients,
)
from ..exercise import Answer, Exercise, Wrong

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
        raise Wrong(
            f"M={m} is not the least: M={m - 1} gives {bubble(m - 1):.2f}%. The bubble is idle over total "
            "time, not idle over busy; it may equal the target; and floats can round a whole number upwards."
        )


def rows_seen(layers: nn.Module) -> list[int]:
    """A list that gains the number of rows in each forward, and 0 for each backward."""
    seen: list[int] = []
    layers.register_forward_hook(lambda _, args, output: seen.append(len(output)))
    next(layers.parameters()).register_hook(lambda _: seen.append(0))
    return seen


def check_uneven(attempt: Attempt, ranks: int, rows: int, microbatches: int) -> None:
    model = blocks(ranks)
    inputs, targets = batch(rows)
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

    found = attempt.launch(script, ranks, "All ranks must take the micro-batches in the same order.")
    piled = sum(mse_loss(model(x), target) for x, target in split_batch)
    unweighted = [gradient_of(torch.as_tensor(piled), block) for block in model]
    mistakes = {
        "The micro-batches' mean losses were added with no weights.": unweighted,
        "A weight of 1/M is right only for equal micro-batches.": [g / microbatches for g in unweighted],
    }
    advice = "Pair each gradient with its own forward, and give each message a new buffer of the right size."
    same_gradients(found, one_process(model, inputs, targets), mistakes, advice)


def check_padded(attempt: Attempt, lengths: list[int], size: int) -> None:
    model = blocks(2)
    inputs = randn(len(lengths), max(lengths), WIDTH)
    targets = randn(*inputs.shape, seed=1).argmax(-1)
    targets[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = PAD

    def script(answer: Answer) -> tuple[object, Tensor | None]:
        seen = rows_seen(model)
        loss = answer(model, inputs, targets, size)
        two_forwards_in_a_row = any(before > 0 and after > 0 for before, after in pairwise(seen))
        if max(seen, default=0) > size or two_forwards_in_a_row:
            raise Wrong(
                f"Memory has room for one micro-batch, of size {size}: run its backward before the next."
            )
        return loss, gradient(model)

    def mean(x: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(model(x).flatten(0, 1), target.flatten())

    loss, found = attempt.run(script)
    if isinstance(loss, float | Tensor) and math.isnan(loss):
        raise Wrong("The loss is NaN. A micro-batch of nothing but padding has a mean of 0/0.")
    whole = mean(inputs, targets)
    split_batch = zip(inputs.split(size), targets.split(size))
    by_rows = torch.stack([mean(x, target) * len(x) / len(inputs) for x, target in split_batch]).sum()
    mistakes = {
        "The micro-batches were weighted by rows, but the mean is over real tokens.": gradient_of(
            by_rows, model
        ),
        "The divisor counts the padding too.": gradient_of(whole * sum(lengths) / targets.numel(), model),
    }
    expect.same(
        found, gradient_of(whole, model), "The gradient", mistakes, "Each real token must count equally."
    )
    loss = torch.tensor(expect.number(loss, "The loss"), dtype=torch.float64)
    expect.same(loss, whole.detach(), "The loss", advice="Return the whole batch's mean.")


def check_dropout(attempt: Attempt, microbatches: int, rows: int) -> None:
    def step(forward: Answer) -> dict[str, Any]:
        first, second = blocks(2)
        layers = nn.Sequential(first, nn.Dropout(0.4), second)
        torch.manual_seed(1)  # this runs in a worker, not in the learner's kernel
        graphs: list[bool] = []
        layers.register_forward_hook(lambda _, args, output: _note_graph(graphs, output))
        started = [forward(layers, randn(rows, WIDTH, seed=m)) for m in range(microbatches)]
        if not all(isinstance(each, tuple) and len(each) == 2 and callable(each[1]) for each in started):
            raise Wrong(f"Expected the output and a function; got {started[0]!r:.60}.")
        kept = any(graphs)
        torch.rand(1)  # other layers draw numbers too, so replaying alone never ends in the right state
        sent = [backward(randn(rows, WIDTH, seed=99 + m)) for m, (_, backward) in enumerate(started)]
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
        raise Wrong("The first forward built a graph, so its activations are kept and no memory is saved.")
    for m in range(microbatches):
        advice = "The first forward must draw its mask as usual: leave the seed and the layers' mode alone."
        expect.same(found["y"][m], expected["y"][m], f"Output {m}", advice=advice)
        advice = (
            "Return the gradient of x. If you do, the second forward drew a different mask from the first."
        )
        expect.same(found["sent"][m], expected["sent"][m], f"The gradient of input {m}", advice=advice)
    expect.same(
        found["weights"], expected["weights"], "The parameters' gradient", advice="It must accumulate."
    )
    advice = "The backward left the generator rewound, so later forwards would repeat old masks."
    expect.same(found["next"], expected["next"], "The next random numbers", advice=advice)


def _note_graph(graphs: list[bool], output: Tensor) -> None:
    if any(frame.filename.endswith("utils/checkpoint.py") for frame in traceback.extract_stack()):
        raise Wrong("It calls torch.utils.checkpoint, which is what this exercise asks you to write.")
    graphs.append(output.requires_grad)


def check_waves(attempt: Attempt, stages: int, microbatches: int, limit: int) -> None:
    trace = simulate(expect.schedule(attempt.call(stages, microbatches, limit), stages, microbatches))
    if any(event.action.kind not in "FB" for event in trace.events):
        raise expect.fault("Use only forwards (F) and whole backwards (B).", trace)
    for rank, row in enumerate(trace.rows):
        for event, (_, held) in zip(row, trace.held(rank)):
            if held > limit:
                message = (
                    f"At {event.action}, rank {rank} holds {held:g} activations; a backward must come first."
                )
                raise expect.fault(message, trace, (rank, event.action))
    budget = 3 * (microbatches + math.ceil(microbatches / limit) * (stages - 1))
    if trace.makespan > budget:
        message = f"The step takes {trace.makespan:g}, and the budget is {budget}."
        raise expect.fault(f"{message} Does the pipeline run empty more often than it must?", trace)


def show_waves(attempt: Attempt) -> None:
    draw_and_train(Schedule(attempt.call(3, 8, 3), "Yours"))


EXERCISES = [
    Exercise(
        "least_microbatches",
        3,
        check_least,
        hints=[
            "Write 'the bubble is at most percent / 100' as an inequality, and clear its fractions.",
            "Stay in integers or Fractions, and try a single stage by hand.",
        ],
        cases=[
            {"stages": stages, "percent": percent}
            for stages, percent in [(1, 10), (2, 10), (4, 18), (4, 30), (8, 5), (8, 35), (16, 3)]
        ],
        draw=lambda rng: {"stages": rng.randint(2, 12), "percent": rng.randint(5, 60)},
    ),
    Exercise(
        "uneven_step",
        5,
        check_uneven,
        hints=[
            "A rank with no data still needs each micro-batch's size. Its arguments are enough for that.",
            "Start from lesson 2's two loops, and find each place that assumed equal sizes.",
        ],
        cases=[
            {"ranks": 2, "rows": 3, "microbatches": 2},
            {"ranks": 2, "rows": 9, "microbatches": 4},
            {"ranks": 3, "rows": 13, "microbatches": 5},
        ],
        draw=lambda rng: {"ranks": 3, "rows": rng.randint(7, 20), "microbatches": rng.randint(1, 7)},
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
        cases=[{"microbatches": 1, "rows": 4}, {"microbatches": 3, "rows": 5}],
        draw=lambda rng: {"microbatches": rng.randint(2, 6), "rows": rng.randint(2, 9)},
    ),
    Exercise(
        "capped_gpipe",
        4,
        check_waves,
        hints=[
            "Write GPipe's rows first, and look at where the check marks them.",
            "The budget pays for filling and draining the pipeline several times. Why that many?",
        ],
        cases=[
            {"stages": stages, "microbatches": microbatches, "limit": limit}
            for stages, microbatches, limit in [
                (2, 2, 2),
                (2, 4, 2),
                (3, 2, 5),
                (3, 7, 3),
                (4, 3, 1),
                (5, 14, 4),
            ]
        ],
        draw=lambda rng: {
            "stages": rng.randint(2, 8),
            "microbatches": rng.randint(5, 24),
            "limit": rng.randint(1, 8),
        },
        reward=show_waves,
    ),
]
