"""Lab 7: which version of the weights a micro-batch meets, how to keep it, and what its age costs."""

from copy import deepcopy
from math import log
from random import Random
from typing import Self

import torch
from torch import Tensor

from ...analysis.simulation import simulate
from ...schedules.catalog import schedule
from ..checking import exchange, slips
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, with_twin
from ..checking.guard import guarded
from ..checking.tap import Tap
from ..digests import digest
from ..exercise import Answer, Case, Exercise, Wrong
from . import delayed_training as training
from . import expect, toy

# A rate's notch is 1000 times its logarithm, so one notch is 0.1%. The limit for each delay from 0 to 15 is
# stored as a digest of the delay and its notch, because a plain table would be the answer.
LIMITS = {
    *("990d1749ac22", "8fad34bbb0c1", "d35fe6ccc94c", "ab1ebf636c15"),
    *("1b663a333062", "ae220649c4db", "ec81241bfcd7", "6e7c3dfc8bf5"),
    *("56b598969513", "404720c2f2ce", "d9530ae05c92", "2e1bb8f75d5b"),
    *("3827abbedabe", "9919ac828d10", "a1e8cb58f8b0", "487f093ee762"),
}
LOWEST_NOTCH = -3000  # a rate of 0.05, which is below every limit
LEEWAY = 25  # notches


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
        "That is one too stale. A rank's forwards lead its backwards by its warm-up.": updates - 1,
        "That is rank 0's version. Later ranks are less stale.": m - stages + 1,
    }
    expect.near(version, updates, "The version", mistakes, "Count the backwards before that forward.")
    held = sum(unflushed.peak_activations)
    mistakes = {
        "That leaves out each rank's newest version.": (held - stages) * size,
        "Only rank 0 keeps S versions.": stages * stages * size,
    }
    expect.near(
        memory,
        held * size,
        "The memory",
        mistakes,
        "Each micro-batch under way keeps one version, and the newest is among those.",
    )
    mistakes = {
        "That is the limit of an endless run. This one still fills and drains once.": 1 / (1 - flushed.bubble)
    }
    expected = steps * flushed.makespan / unflushed.makespan
    expect.near(gain, expected, "The gain", mistakes, "Count both runs in units of F + B.")


class Row(str):
    """A row's letters, with what is known of them. The answer is given the letters alone."""

    least: int  # delay
    tight: int  # a forward that needs all of that delay

    def needing(self, least: int, tight: int) -> Self:
        self.least = least
        self.tight = tight
        return self


def check_delay(attempt: Attempt, letters: Row, every: int) -> None:
    delay = expect.number(attempt.call(str(letters), every), "The delay")
    if delay < 0 or not delay.is_integer():
        raise Wrong(f"The delay is a whole number of updates, 0 or more; got {delay:g}.")
    if delay < letters.least:
        raise Wrong(
            f"A delay of {delay:g} is too short: forward {letters.tight} asks for version "
            f"{letters.tight // every - delay:g}, which has yet to be made."
        )
    if delay > letters.least:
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
    """The delay is chosen first, and a row is grown to need it. The twin runs one more step ahead."""
    every = rng.randint(1, 4)
    least = rng.randint(0, 4)
    version = rng.randint(0, 3)  # the newest when the tight forward runs
    tight = (version + least) * every + rng.randrange(every)
    count = tight + rng.randint(4, 10)
    letters = ""
    while (backwards := letters.count("B")) < count:
        forwards = letters.count("F")
        choices = []
        if forwards < min(count, (backwards // every + least + 1) * every):
            choices += ["F"]
        too_soon = forwards <= tight and backwards + 1 == (version + 1) * every
        if backwards < forwards and not too_soon:
            choices += ["B"]
        letters += rng.choice(choices)
    twin = Row("F" * every + letters + "B" * every).needing(least + 1, tight + every)
    return {"letters": Row(letters).needing(least, tight), "every": every, "twin": {"letters": twin}}


def check_stash(attempt: Attempt, layers: int, letters: str) -> None:
    def script(answer: Answer) -> list[tuple]:
        module = toy.blocks(layers)
        optimizer = torch.optim.SGD(module.parameters(), lr=training.RATE, momentum=0.5)
        under_way = []
        records = []
        for position, kind in enumerate(letters):
            tensor = toy.randn(training.ROWS, toy.WIDTH, seed=position)
            now = deepcopy(module)
            if kind == "F":
                y, backward = expect.with_function(
                    answer(module, tensor.clone()), "the output and a function"
                )
                if not expect.close(y, now(tensor)):
                    raise Wrong("The first result must be the module's output for x, at its newest weights.")
                under_way.append((guarded(backward, may_use=()), tensor, now))
            else:
                backward, x, then = under_way.pop(0)
                found = backward(tensor.clone())
                found = found.detach() if isinstance(found, Tensor) else found
                records.append((found, toy.gradient(module), deepcopy(module), then, now, x, tensor))
                optimizer.step()
                optimizer.zero_grad()
        return records

    # `then`, `now` and `after` are the module before the forward, before the backward and after it.
    for found, grads, after, then, now, x, received in attempt.run(script):
        if not all(expect.close(p, q) for p, q in zip(after.parameters(), now.parameters())):
            raise Wrong("The backward left other weights in the module, which undoes the updates in between.")
        if grads is None:
            raise Wrong("The module's parameters have no .grad, so the optimizer would not move them.")
        old, new = ((copy(x.requires_grad_()) * received).sum() for copy in (then, now))
        late = "That is the gradient at the newest weights, and not at those which the forward used."
        advice = "The update reached the weights that the forward used. Does your copy share their memory?"
        expected = toy.gradient_of(old, then)
        mistaken = toy.gradient_of(new, now)
        expect.same(grads, expected, "The parameters' gradient", {late: mistaken}, advice)
        if found is None:
            advice = f"`backward` must return the gradient of x. {slips.NO_GRAD}"
        expected, mistaken = (torch.autograd.grad(loss, x)[0] for loss in (old, new))
        expect.same(found, expected, "The input's gradient", {late: mistaken}, advice)


def check_vertical(attempt: Attempt, stages: int, count: int, seed: int = 0) -> None:
    rows = schedule("1f1b", stages, count).rows
    problem = training.Problem(stages, count, seed)
    first = problem.first_weights()
    inputs, targets = problem.data()

    def script(answer: Answer, rank: int, tap: Tap) -> tuple[object, list[int]]:
        data = toy.own_data(rank, stages, inputs, targets)
        actions = [action[1:] for action in rows[rank]]
        result = answer(first[rank], *data, actions, rank, stages, training.RATE)
        return result.detach() if isinstance(result, Tensor) else result, tap.sent_to

    deadlock = "Send each result in the same `exchange` as the next receive, and remember the last one."
    results = exchange.launch_tapped(attempt, script, stages, deadlock, line=True)
    for rank, (weights, peers) in enumerate(results):
        if not isinstance(weights, Tensor) or weights.shape != first[rank].shape:
            raise Wrong(f"Rank {rank} must return its last weights, a 4 × 4 tensor; got {weights!r:.60}.")
        if expect.close(weights, first[rank]):
            raise Wrong(f"Rank {rank} returned its first weights; return the newest.")
        neighbours = (rank > 0) + (rank < stages - 1)
        if len(peers) < neighbours * count:
            raise Wrong(
                f"Rank {rank} sent {len(peers)} messages, and its row calls for {neighbours * count}. "
                "Each activation goes to the next rank, and each input's gradient to the one before."
            )
    mistakes = {
        "stashing": "That is plain stashing: each rank took its own newest version.",
        "too stale": "Every rank is one version too stale.",
        None: "Is each gradient taken at the old version, and subtracted from the newest? Is it one "
        "micro-batch's alone? Those that share a version would add up in its `.grad`.",
    }
    rule = problem.rule_behind([weights for weights, _ in results])
    if rule != "vertical sync":
        raise Wrong(f"The last weights are not those of vertical sync.\n{mistakes[rule]}")


def check_rate(attempt: Attempt, delay: int) -> None:
    rate = expect.number(attempt.call(delay), "The rate")
    if rate <= 0:
        raise Wrong(f"The rate must be positive; got {rate:g}.")

    def limit_among(notches: range) -> bool:
        return any(digest(f"{delay} {notch}")[:12] in LIMITS for notch in notches)

    notch = round(1000 * log(rate))
    if limit_among(range(notch - LEEWAY, notch + LEEWAY + 1)):
        return
    if limit_among(range(LOWEST_NOTCH, notch)):
        raise Wrong(
            f"{rate:g} is too high: w blows up even at 2% less. If you simulated, run for longer, "
            "since the swings grow slowly near the limit."
        )
    raise Wrong(
        f"{rate:g} is too low: w still settles at 2% more. It may overshoot, if the swings die away. "
        "If you simulated, run for longer, since they die slowly near the limit. "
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
            {"letters": Row(letters).needing(least, tight), "every": every}
            for letters, every, least, tight in [
                ("FBFB", 1, 0, 0),
                ("FFBFBB", 1, 1, 1),
                ("FFBBFFBB", 2, 0, 0),
                ("FBFFBB", 2, 1, 2),
                ("FFF" + "FB" * 6 + "BBB", 3, 1, 3),
                ("FFF" + "FB" * 6 + "BBB", 2, 2, 4),
                ("FBFBFFFFBBBBFB", 1, 3, 5),
                ("FFFBFFFFFFBFBBBBBBBB", 2, 4, 8),  # of two equal peaks, the first needs more
                ("F" * 12 + "B" * 12, 1, 11, 11),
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
        draw=pick(stages=[2, 3], count=[3, 5, 6, 8, 9], seed=SEEDS),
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
        draw=pick(delay=[4, 5, 6, *range(8, 15)]),
        hints=[
            "First write a test of whether one given rate settles. Then bisect between 0 and 2.",
            "For the test, run the rule for some thousands of updates, or try w(t) = z**t as in the lesson.",
            "That gives a polynomial in z, and w settles when all its roots lie inside the unit circle.",
        ],
    ),
]
