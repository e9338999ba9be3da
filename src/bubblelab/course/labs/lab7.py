"""Lab 7: which version of the weights a micro-batch meets, how to keep it, and what its age costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from ...analysis.simulation import simulate
from ...schedules.catalog import schedule
from ..checking import exchange, expect, toy, wiretap
from ..checking.attempt import Attempt
from ..checking.draws import with_twin
from ..exercise import Answer, Case, Exercise, Wrong

RATE = 0.3
ROWS = 3
# How PyTorch's errors read when a tensor never required a gradient, by autograd.grad and by a send of x.grad.
NO_GRAD_SYMPTOMS = {
    "differentiated Tensors does not require grad": "Call `requires_grad_()` on x and on the weights before "
    "the forward.",
    "but got <class 'NoneType'>": f"A message is None. {wiretap.NO_GRAD}",
}


def given_run(rng: Random) -> Case:
    stages = rng.randint(6, 10)
    return {
        "stages": stages,
        "microbatches": rng.randint(stages, 2 * stages),
        "steps": rng.randint(3, 6),
        "stage_mb": rng.randrange(400, 1000, 50),
        "rank": rng.randint(1, stages // 2 - 1),
        "microbatch": rng.randint(stages + 2, 3 * stages - 1),
    }


def check_forecast(attempt: Attempt, stages: int, microbatches: int, steps: int, **run: int) -> None:
    version, memory, gain = expect.numbers(attempt.call(), "the version", "the memory", "the gain")
    flushed, unflushed = (simulate(schedule("1f1b", stages, m)) for m in (microbatches, steps * microbatches))
    rank = run["rank"]
    m = run["microbatch"]
    size = run["stage_mb"]
    order = [action[1:] for action in unflushed.schedule.rows[rank]]
    updates = [kind for kind, _ in order[: order.index(("F", m))]].count("B")
    mistakes: dict[str, float] = {
        "That is what its backward finds. The forward ran earlier.": m,
        "That is rank 0's version. Later ranks are less stale.": m - stages + 1,
    }
    expect.near(version, updates, "The version", mistakes, "Count the backwards before that forward.")
    held = sum(unflushed.peak_activations)
    mistakes = {
        "That leaves out each rank's newest version.": (held - stages) * size,
        "Only rank 0 keeps S versions.": stages * stages * size,
    }
    expect.near(memory, held * size, "The memory", mistakes, "A micro-batch under way keeps one version.")
    mistakes = {
        "That is the limit of an endless run. This one still fills and drains once.": 1 / (1 - flushed.bubble)
    }
    expected = steps * flushed.makespan / unflushed.makespan
    expect.near(gain, expected, "The gain", mistakes, "Count both runs in units of F + B.")


def first_shortfall(letters: str, every: int, delay: int) -> str | None:
    """What goes wrong with this delay, in words; None if every forward finds its version."""
    done = {"F": 0, "B": 0}
    for kind in letters:
        wanted = done["F"] // every - delay
        newest = done["B"] // every
        if kind == "F" and wanted > newest:
            return f"forward {done['F']} asks for version {wanted} when the newest is {newest}"
        done[kind] += 1
    return None


def check_delay(attempt: Attempt, letters: str, every: int) -> None:
    delay = expect.number(attempt.call(letters, every), "The delay")
    if delay < 0 or not delay.is_integer():
        raise Wrong(f"The delay is a whole number of updates, 0 or more; got {delay:g}.")
    if shortfall := first_shortfall(letters, every, int(delay)):
        raise Wrong(f"A delay of {delay:g} is too short: {shortfall}.")
    if delay > 0 and not first_shortfall(letters, every, int(delay) - 1):
        raise Wrong(
            f"A delay of {delay:g} is longer than it need be: every forward finds its version with one less. "
            "What counts is the updates that a forward is ahead by, and not the micro-batches held."
        )


def draw_row(rng: Random) -> str:
    count = rng.randint(8, 16)
    letters = ""
    while letters.count("B") < count:
        forwards = letters.count("F")
        choices = []
        if forwards < count:
            choices += ["F", "F"]  # twice as likely, so that micro-batches pile up
        if forwards > letters.count("B"):
            choices += ["B"]
        letters += rng.choice(choices)
    return letters


def draw_delay(rng: Random) -> Case:
    """The twin runs one more step ahead, so its delay is one more."""
    letters = draw_row(rng)
    every = rng.randint(1, 4)
    return {"letters": letters, "every": every, "twin": {"letters": "F" * every + letters + "B" * every}}


@contextmanager
def naming_missing_gradients() -> Iterator[None]:
    try:
        yield
    except Wrong as wrong:
        for symptom, cause in NO_GRAD_SYMPTOMS.items():
            if symptom in str(wrong):
                raise Wrong(f"{wrong}\n{cause}") from None
        raise


def check_stash(attempt: Attempt, layers: int, letters: str) -> None:
    def script(answer: Answer) -> list[tuple]:
        module = toy.blocks(layers)
        optimizer = torch.optim.SGD(module.parameters(), lr=RATE, momentum=0.5)
        under_way = []
        records = []
        for position, kind in enumerate(letters):
            tensor = toy.randn(ROWS, toy.WIDTH, seed=position)
            now = deepcopy(module)
            if kind == "F":
                result = answer(module, tensor.clone())
                if not (isinstance(result, tuple | list) and len(result) == 2 and callable(result[1])):
                    raise Wrong(f"Expected the output and a function; got {result!r:.60}.")
                if not expect.close(result[0], now(tensor)):
                    raise Wrong("The first result must be the module's output for x, at its newest weights.")
                under_way.append((result[1], tensor, now))
            else:
                backward, x, then = under_way.pop(0)
                found = backward(tensor.clone())
                found = found.detach() if isinstance(found, Tensor) else found
                records.append((found, toy.gradient(module), deepcopy(module), then, now, x, tensor))
                optimizer.step()
                optimizer.zero_grad()
        return records

    with naming_missing_gradients():
        records = attempt.run(script)
    for record in records:
        judge_backward(*record)


def judge_backward(
    found: object,
    grads: Tensor | None,
    after: nn.Module,
    then: nn.Module,
    now: nn.Module,
    x: Tensor,
    received: Tensor,
) -> None:
    """`then`, `now` and `after` are the module before the forward, before the backward and after it."""
    if not all(expect.close(p, q) for p, q in zip(after.parameters(), now.parameters())):
        raise Wrong("The backward left other weights in the module, which undoes the updates in between.")
    old, new = ((copy(x.requires_grad_()) * received).sum() for copy in (then, now))
    late = "That is the gradient at the newest weights, and not at those which the forward used."
    advice = "The update reached the weights that the forward used. Does your copy share their memory?"
    if grads is None:
        raise Wrong("The module's parameters have no .grad, so the optimizer would not move them.")
    expected = toy.gradient_of(old, then)
    mistaken = toy.gradient_of(new, now)
    expect.same(grads, expected, "The parameters' gradient", {late: mistaken}, advice)
    if found is None:
        advice = f"`backward` must return the gradient of x. {wiretap.NO_GRAD}"
    expected, mistaken = (torch.autograd.grad(loss, x)[0] for loss in (old, new))
    expect.same(found, expected, "The input's gradient", {late: mistaken}, advice)


def first_weights(rank: int) -> Tensor:
    return toy.randn(toy.WIDTH, toy.WIDTH, seed=100 + rank) / 2


def delayed_sgd(delays: list[int], count: int) -> list[Tensor]:
    """Each layer's last weights, when its gradients are taken that many updates late."""
    history = [[first_weights(rank) for rank in range(len(delays))]]
    for m in range(count):
        used = [history[max(0, m - late)][r].clone().requires_grad_() for r, late in enumerate(delays)]
        x, target = toy.batch(ROWS, seed=m)
        for weights in used:
            x = torch.tanh(x @ weights)
        grads = torch.autograd.grad(mse_loss(x, target), used)
        history.append([weights - RATE * grad for weights, grad in zip(history[-1], grads)])
    return history[-1]


def check_vertical(attempt: Attempt, stages: int, count: int) -> None:
    rows = schedule("1f1b", stages, count).rows

    def script(answer: Answer, rank: int, ranks: int) -> object:
        inputs, targets = map(torch.stack, zip(*(toy.batch(ROWS, seed=m) for m in range(count))))
        data = toy.own_data(rank, ranks, inputs, targets)
        result = answer(first_weights(rank), *data, [action[1:] for action in rows[rank]], rank, ranks, RATE)
        return result.detach() if isinstance(result, Tensor) else result

    deadlock = "Send each result in the same `exchange` as the next receive, and remember the last one."
    with naming_missing_gradients():
        found = exchange.launch(attempt, script, stages, deadlock, line=True)
    others = {
        "That is plain stashing: each rank took its own newest version.": list(reversed(range(stages))),
        "Every rank is one version too stale.": [stages] * stages,
    }
    wrong = {text: delayed_sgd(delays, count) for text, delays in others.items()}
    wrong["Those are the first weights; return the newest."] = [first_weights(r) for r in range(stages)]
    advice = "The gradient is taken at the old version, but it is subtracted from the newest."
    for rank, expected in enumerate(delayed_sgd([stages - 1] * stages, count)):
        mistakes = {text: weights[rank] for text, weights in wrong.items()}
        expect.same(found[rank], expected, f"Rank {rank}'s last weights", mistakes, advice)


def settles(rate: float, delay: int) -> bool:
    history = [1.0] * (delay + 1)
    # Near the limit the swings change slowly, and more slowly the longer the delay.
    for _ in range(2000 * (delay + 1)):
        history.append(history[-1] - rate * history[-1 - delay])
        if abs(history[-1]) > 100:
            return False
    return True


def check_rate(attempt: Attempt, delay: int) -> None:
    rate = expect.number(attempt.call(delay), "The rate")
    if rate <= 0:
        raise Wrong(f"The rate must be positive; got {rate:g}.")
    if not settles(0.98 * rate, delay):
        raise Wrong(
            f"{rate:g} is too high: w blows up even at 2% less. If you simulated, run for longer, "
            "since the swings grow slowly near the limit."
        )
    if settles(1.02 * rate, delay):
        raise Wrong(
            f"{rate:g} is too low: w still settles at 2% more. It may overshoot, if the swings die away. "
            "See too that a delay of 0 means the newest w."
        )


EXERCISES = [
    Exercise(
        "forecast_pipedream",
        3,
        check_forecast,
        given=given_run,
        hints=[
            "A rank's forwards run ahead of its backwards by the length of its warm-up.",
            "Each micro-batch that a rank holds has a version of its own. Add up over the ranks.",
            "A run with no flush is one long 1F1B step. How many micro-batches does it have?",
        ],
    ),
    Exercise(
        "least_delay",
        4,
        with_twin(check_delay),
        cases=[
            {"letters": letters, "every": every}
            for letters, every in [
                ("FBFB", 1),
                ("FFBFBB", 1),
                ("FFBBFFBB", 2),
                ("FBFFBB", 2),
                ("FFF" + "FB" * 6 + "BBB", 3),
                ("FFF" + "FB" * 6 + "BBB", 2),
                ("FBFBFFFFBBBBFB", 1),
                ("FFFBFFFFFFBFBBBBBBBB", 2),  # as many are held at two moments, and the first needs more
                ("F" * 12 + "B" * 12, 1),
            ]
        ],
        draw=draw_delay,
        hints=[
            "Walk along the row, and keep count of the forwards and the backwards so far.",
            "At a forward, one count gives the step that it belongs to, and the other the newest version.",
            "Each forward needs some least delay of its own, and one delay has to serve them all.",
        ],
    ),
    Exercise(
        "stashed_forward",
        4,
        check_stash,
        cases=[
            {"layers": n, "letters": row}
            for n, row in [(1, "FB"), (1, "FFBB"), (3, "FFFBFBFBBB"), (2, "FBFFBBFFFFFBBFBBBB")]
        ],
        draw=lambda rng: {"layers": rng.randint(1, 4), "letters": draw_row(rng)},
        hints=[
            "Compare `p.data_ptr()` with `p.data.data_ptr()`. What has the broken version put aside?",
            "The optimizer writes into the module's own tensors, so the forward must run on others.",
            "The gradients then arrive on those other tensors, and the optimizer looks only at the module's.",
        ],
    ),
    Exercise(
        "vertical_sync",
        6,
        check_vertical,
        cases=[{"stages": stages, "count": count} for stages, count in [(2, 4), (3, 2), (3, 7)]],
        draw=lambda rng: {"stages": rng.randint(2, 3), "count": rng.choice([3, 5, 6, 8, 9])},
        hints=[
            "The messages are the lesson's. Only the choice of weights for a forward is new.",
            "A later rank needs a version that no micro-batch under way is holding. Keep them by number.",
            "The first micro-batches share version 0, so its `.grad` would add theirs up. "
            "`torch.autograd.grad` returns one backward's gradients alone.",
        ],
    ),
    Exercise(
        "stable_rate",
        3,
        check_rate,
        cases=[{"delay": delay} for delay in (0, 1, 2, 3, 7, 15)],
        draw=lambda rng: {"delay": rng.choice([4, 5, 6, *range(8, 15)])},
        hints=[
            "First write a test of whether one given rate settles. Then bisect between 0 and 2.",
            "For the test, run the rule for some thousands of updates, or try w(t) = z**t as in the lesson.",
            "That gives a polynomial in z, and w settles when all its roots lie inside the unit circle.",
        ],
    ),
]
