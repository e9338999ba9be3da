"""Lab 6: splitting a backward, putting off its W, and scheduling under a memory cap."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import bubblelab as bl

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.catalog import schedule
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, unseen
from ..checking.guard import guarded
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, orders, rewards, toy

Shape = Sequence[int]
BAR = 0.97  # of the frontier's speed, with one cap for all the ranks
UNEVEN_BAR = 0.98  # with a cap for each
TIMES = [(2, 2, 2), (3, 4, 3), (4, 3, 3), (2, 3, 2)]  # F, I and W
LONG_W = [(2, 2, 2), (2, 3, 3), (3, 2, 3)]  # leave room to beat 1F1B with less than its memory
SHOWN: Case = {"stages": 4, "microbatches": 12, "times": (2, 3, 3), "cap": 3}
# The longest span of `bl.search`'s schedule, by S and times and then by cap, with M = 3S.
# The spans are stored because the schedules would be the answer. A test holds them equal to the search's.
FRONTIER = {
    (4, (2, 2, 2)): {4: 78, 5: 76, 6: 74, 7: 72, 8: 72},
    (4, (2, 3, 2)): {4: 93, 5: 91, 6: 89, 7: 87, 8: 85},
    (4, (2, 3, 3)): {3: 115, 4: 105, 5: 103, 6: 101, 7: 99, 8: 97},
    (4, (3, 4, 3)): {4: 132, 5: 129, 6: 126, 7: 123, 8: 121},
    (4, (4, 3, 3)): {4: 132, 5: 129, 6: 126, 7: 123, 8: 121},
    (5, (2, 2, 2)): {5: 98, 6: 96, 7: 94, 8: 92, 9: 90},
    (5, (2, 3, 2)): {5: 117, 6: 115, 7: 113, 8: 111, 9: 109},
    (5, (3, 4, 3)): {5: 166, 6: 163, 7: 160, 8: 157, 9: 154},
    (5, (4, 3, 3)): {5: 166, 6: 163, 7: 160, 8: 157, 9: 154},
    (6, (3, 4, 3)): {8: 194},
}
# The shortest longest span that is known, by times and each rank's cap. A test holds them to the solution's.
UNEVEN_FRONTIER = {
    ((2, 3, 3), (4, 4, 3, 2)): 108,
    ((3, 4, 3), (9, 9, 9, 8, 8)): 157,
    ((3, 2, 3), (5, 5, 5, 5, 4, 3)): 177,
    ((3, 4, 3), (6, 6, 6, 5, 5, 4)): 206,
    ((2, 3, 3), (5, 5, 4, 3)): 105,
    ((2, 3, 3), (6, 6, 5, 4)): 102,
    ((2, 3, 3), (7, 7, 6, 5)): 100,
    ((2, 3, 3), (8, 8, 7, 6)): 98,
    ((2, 2, 2), (9, 9, 8, 8, 7)): 94,
    ((2, 3, 2), (6, 6, 5, 5, 4)): 119,
    ((3, 4, 3), (5, 5, 4, 4, 3)): 172,
    ((4, 3, 3), (7, 7, 6, 5, 4)): 169,
    ((2, 2, 2), (8, 7, 6, 5, 4, 3)): 124,
    ((2, 3, 2), (7, 7, 6, 6, 5, 5)): 143,
    ((3, 4, 3), (9, 9, 8, 8, 7, 7)): 197,
}


def given_job(rng: Random) -> Case:
    stages = rng.randint(5, 9)
    forward = rng.randrange(30, 60, 5)
    return {
        "stages": stages,
        "microbatches": rng.randint(3 * stages, 4 * stages),
        "f_ms": forward,
        "i_ms": forward + rng.choice([3, 6, 9]),
        "w_ms": forward - rng.choice([8, 11, 14]),
        "held_mb": rng.randrange(300, 900, 50),
        "kept": rng.choice([0.3, 0.4, 0.6]),
    }


def check_forecast(
    attempt: Attempt,
    stages: int,
    microbatches: int,
    f_ms: int,
    i_ms: int,
    w_ms: int,
    held_mb: int,
    kept: float,
) -> None:
    costs = _costs((f_ms, i_ms, w_ms))
    plain, h1, h2 = (
        simulate(schedule(name, stages, microbatches), costs) for name in ("1f1b", "zb_h1", "zb_h2")
    )
    names = ("ZB-H1's step", "ZB-H2's longest span", "The last rank's peak")
    step, span, peak = expect.numbers(attempt.call(), *names)

    mistakes = {
        "That is 1F1B's step, in which a gradient waits for each W.": plain.makespan,
        "That is in seconds. Give milliseconds.": h1.makespan / 1000,
    }
    expect.near(step, h1.makespan, names[0], mistakes, "Add a rank's idle time to its work.")
    mistakes = {"That is the work alone. With so short a W, gaps remain.": h2.busy[0]}
    expect.near(span, _span(h2), names[1], mistakes, "Twice the lag puts twice the Ws into the gaps.")
    mistakes = {
        "That counts every activation whole. An I frees all but `kept` of one.": stages * held_mb,
        "That is 1F1B's last rank, which owes no W.": held_mb,
    }
    held = max(level for _, level in h1.held(stages - 1, kept))
    expect.near(peak, held * held_mb, names[2], mistakes, "Walk along the last rank's row until its first W.")


def _flop_counter() -> Any:
    """PyTorch's own would miss a matrix product that is made from vectors or in place.

    A broadcast stays free, since einsum makes one of a right answer's elementwise work.
    """
    from torch.utils.flop_counter import FlopCounterMode  # slow to load, and only one check needs it

    def by_vector(left: Shape, right: Shape, **options: object) -> int:
        return 2 * prod(left)

    def in_place(total: Shape, left: Shape, right: Shape, **options: object) -> int:
        return 2 * prod(left) * right[-1]

    aten = torch.ops.aten
    formulas = {aten.mv: by_vector, aten.dot: by_vector, aten.addmm_: in_place}
    return FlopCounterMode(display=False, custom_mapping=formulas)


def check_gated(attempt: Attempt, rows: int, width: int, hidden: int) -> None:
    shapes = [(rows, width), (width, hidden), (width, hidden), (hidden, width), (rows, width)]
    x, a, b, c, grad = (toy.randn(*shape, seed=seed) for seed, shape in enumerate(shapes))
    given = [x, a, b, c, x @ a, x @ b, grad]

    def run_w(weight_half: Answer) -> Any:
        found = guarded(weight_half, may_use=())()
        return guarded(list, may_use=())(found) if isinstance(found, Iterator) else found

    def script(answer: Answer) -> tuple:
        copies = [each.clone() for each in given]
        with _flop_counter() as counter:
            halves = answer(*copies)
            expect.with_function(halves, "x's gradient and a function that runs W")
            in_i = counter.get_total_flops()
            found = run_w(halves[1])
        is_intact = all(map(torch.equal, given, copies))
        return halves[0], found, in_i, counter.get_total_flops() - in_i, is_intact

    def after_another_i(answer: Answer) -> Any:
        _, weight_half = answer(*(each.clone() for each in given))
        answer(2 * x, a.clone(), b.clone(), c.clone(), 2 * x @ a, 2 * x @ b, 3 * grad)
        return run_w(weight_half)

    to_send, found, in_i, in_w, is_intact = attempt.run(script)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, a, b, c)]
    y = leaves[0] + ((leaves[0] @ leaves[1]) * (leaves[0] @ leaves[2])) @ leaves[3]
    of_x, *of_weights = torch.autograd.grad(y, leaves, grad)
    mistakes = {"The residual connection carries a gradient too.": of_x - grad}
    advice = "x reaches y by three routes. In p * q, each factor's gradient is scaled by the other factor."
    expect.same(to_send, of_x, "The gradient of x", mistakes, advice)
    if not isinstance(found, tuple | list) or len(found) != 3:
        raise Wrong(f"W must return the gradients of a, b and c; got {found!r:.60}.")
    advice = "Pair its input with its output's gradient."
    if not is_intact:
        advice = "An argument was changed in place, as by `+=`. Does W still need it?"
    for name, got, right in zip("abc", found, of_weights):
        expect.same(got, right, f"The gradient of {name}", advice=advice)
    product = 2 * rows * width * hidden
    for half, flops, advice in (
        ("I", in_i, "The previous stage is waiting: leave the weights' products to W, and reuse p and q."),
        ("W", in_w, "W repeats work that I or the forward has done. Let it keep their results."),
    ):
        if flops > 3 * product:
            raise Wrong(f"{half} does the work of {flops / product:g} matrix products; 3 will do.\n{advice}")
    if not attempt.for_show and not all(map(expect.close, attempt.run(after_another_i), of_weights)):
        raise Wrong(
            "W is right straight after its I, but not once another micro-batch's I has run, as in a "
            "pipeline.\nDoes it read a global variable? Each W must keep its own I's tensors."
        )


class CountedActions(list):
    """As a loop goes through these, they note the kinds of action that do matrix products."""

    def __init__(self, actions: list[tuple[str, int]]) -> None:
        super().__init__(actions)
        self.counter = _flop_counter()
        self.working: set[str] = set()

    def __iter__(self) -> Iterator[tuple[str, int]]:
        for kind, m in super().__iter__():
            before = self.counter.get_total_flops()
            yield kind, m
            if self.counter.get_total_flops() > before:
                self.working.add(kind)


def check_late(
    attempt: Attempt, stages: int, microbatches: int, lag: int, seed: int = 0, count_flops: bool = False
) -> None:
    weights = [toy.randn(toy.WIDTH, toy.WIDTH, seed=seed + 9 + rank) / 2 for rank in range(stages)]
    inputs, targets = toy.batch(2 * microbatches, seed)
    actions = [("F", m) for m in range(microbatches)]
    for m in range(microbatches + lag):
        actions += [(kind, n) for kind, n in (("I", m), ("W", m - lag)) if 0 <= n < microbatches]

    def script(answer: Answer, rank: int, ranks: int) -> tuple[Any, set[str]]:
        own = toy.own_data(rank, ranks, inputs, targets)
        data = [None if each is None else each.split(2) for each in own]
        if not count_flops:
            return answer(weights[rank], actions, rank, ranks, *data), set()
        counted = CountedActions(actions)
        with counted.counter:
            return answer(weights[rank], counted, rank, ranks, *data), counted.working

    deadlock = "F and I each receive once and send once; W does neither."
    found, working = zip(*exchange.launch(attempt, script, stages, deadlock, line=True))
    xs = [inputs]
    zs = []
    for weight in weights:
        zs.append(xs[-1] @ weight.clone().requires_grad_())
        xs.append(zs[-1].tanh())
    gs = torch.autograd.grad(mse_loss(xs[-1], targets), zs)

    def paired(x_shift: int, g_shift: int) -> list[Tensor]:
        """Each rank's gradient if every W took the x and g of a micro-batch this much later than its own."""

        def later(tensor: Tensor, shift: int) -> Tensor:
            parts = tensor.detach().split(2)
            return torch.cat([parts[min(m + shift, microbatches - 1)] for m in range(microbatches)])

        return [later(x, x_shift).T @ later(g, g_shift) for x, g in zip(xs, gs)]

    mistakes = {
        "Every W used the x that arrived last. What does the next receive overwrite?": paired(
            microbatches, 0
        ),
        "Each W used the g of the latest I, which belongs to another micro-batch.": paired(0, lag),
        "Neither the x nor the g that a W uses is its own micro-batch's.": paired(microbatches, lag),
    }
    toy.same_gradients(found, paired(0, 0), mistakes, "Each W adds its own micro-batch's x.T @ g, once.")
    if working[0] == {"F", "I"}:  # rank 0 sends no gradient back, so its I has no product of its own
        raise Wrong(
            "The gradient is right, but I computes it and W does no product.\n"
            "Then a late W fills no gap. Keep x and g until the W, and multiply them there."
        )


def _costs(times: tuple[int, int, int]) -> Costs:
    f, i, w = times
    return Costs(f, i + w, w)


def _span(trace: Trace) -> float:
    return max(row[-1].end - row[0].start for row in trace.rows)


def _caps(case: Case) -> list[int]:
    """A case has `caps`, one for each rank, or in an earlier exercise one `cap` for all."""
    return list(case["caps"]) if "caps" in case else [case["cap"]] * case["stages"]


def _frontier(case: Case) -> int:
    if "caps" in case:
        return UNEVEN_FRONTIER[case["times"], tuple(case["caps"])]
    return FRONTIER[case["stages"], case["times"]][case["cap"]]


def _entry(attempt: Attempt, case: Case) -> Trace:
    """The answer's simulated step, if it is valid and within the caps."""
    made = expect.schedule(attempt.call(*case.values()), case["stages"], case["microbatches"])
    advice = "An activation is held until its W."
    return orders.within(made, _caps(case), advice, _costs(case["times"]), may_split=True)


def _too_slow(problem: str, trace: Trace, case: Case) -> Wrong:
    if not any(event.action.kind == "W" for event in trace.events):
        advice = "No backward is split, so every gradient waits for a weight gradient."
    elif trace.peak_activations[0] < min(_caps(case)[0], case["stages"]):
        advice = "Rank 0 never uses all the memory that it is allowed."
    else:
        advice = (
            "Look for a gap that a later box of the row could fill, or a W that keeps a neighbour waiting."
        )
    return expect.fault(f"{problem}\n{advice}", trace)


def check_beats(attempt: Attempt, **case: Any) -> None:
    yours = _entry(attempt, case)
    rival = _span(simulate(schedule("1f1b", case["stages"], case["microbatches"]), _costs(case["times"])))
    if _span(yours) >= rival:
        raise _too_slow(f"1F1B's longest span is {rival:g}; yours is {_span(yours):g}.", yours, case)


def check_frontier(attempt: Attempt, **case: Any) -> None:
    yours = _entry(attempt, case)
    best = _frontier(case)
    bar = UNEVEN_BAR if "caps" in case else BAR
    if (score := best / _span(yours)) < bar:
        problem = f"The frontier's span is {best:g} and yours is {_span(yours):g}"
        raise _too_slow(f"{problem}: a score of {score:.1%}, and {bar:.0%} passes.", yours, case)


def train_entry(case: Case, attempt: Attempt) -> None:
    rewards.draw_and_train(attempt, tuple(case.values()), _costs(case["times"]))


def plot_on_frontier(cases: list[Case], attempt: Attempt) -> None:
    """The `cases` differ only in their caps."""
    caps = [_caps(case)[0] for case in cases]
    work = cases[0]["microbatches"] * sum(cases[0]["times"])
    best = [100 * (1 - work / _frontier(case)) for case in cases]
    yours = [100 * _entry(attempt, case).span_bubble for case in cases]
    fig = bl.figure("Span bubble against the cap on activations: your schedules beside the frontier.")
    ax = fig.add_subplot()
    ax.plot(caps, best, "-", label="frontier")
    ax.plot(caps, yours, "o", label="yours")
    ax.set(xlabel="rank 0's cap on activations", ylabel="span bubble (%)", xticks=caps, ylim=(0, None))
    ax.set_title(
        "S = {stages}, M = {microbatches}, (F, I, W) = {times}: simulated".format(**cases[0]), loc="left"
    )
    ax.legend(frameon=False)
    rewards.show(fig)


def _challenge(stages: int, cap: int, times: tuple[int, int, int]) -> Case:
    return {"stages": stages, "microbatches": 3 * stages, "times": times, "cap": cap}


TIGHT = [_challenge(6, 5, LONG_W[0]), _challenge(7, 6, LONG_W[1]), _challenge(8, 7, LONG_W[2])]
ROOMY = [
    _challenge(4, 4, TIMES[0]),
    _challenge(4, 7, TIMES[2]),
    _challenge(5, 7, TIMES[3]),  # too little room for ZB-H2, and too much for ZB-H1 to be good enough
    _challenge(6, 8, TIMES[1]),
]


def _under_caps(times: tuple[int, int, int], caps: Sequence[int]) -> Case:
    return {"stages": len(caps), "microbatches": 3 * len(caps), "times": times, "caps": list(caps)}


def _tight_caps(stages: int, times: tuple[int, int, int]) -> Case:
    return _under_caps(times, [min(stages - 1, stages + 2 - rank) for rank in range(stages)])


TIGHT_CAPS = [_tight_caps(6, LONG_W[0]), _tight_caps(7, LONG_W[1]), _tight_caps(8, LONG_W[2])]
UNEVEN_CASES = [_under_caps(times, caps) for times, caps in UNEVEN_FRONTIER]


def _draw_tight_cap(rng: Random) -> Case:
    stages = rng.randint(7, 9)
    return _challenge(stages, cap=stages - 1, times=rng.choice(LONG_W))


def _draw_roomy_cap(rng: Random) -> Case:
    stages = rng.randint(4, 5)
    return _challenge(stages, cap=stages + rng.randint(0, 4), times=rng.choice(TIMES))


GREEDY_HINTS = [
    "Cutting ZB-H1's warm-up short makes neighbours take turns. Let the times choose the order.",
    "Play the step forward. Keep the time at which each rank is free and each action has ended.",
    "Of all the actions that are allowed next, place the one that can start first. When a rank has a "
    "choice, ask which of F, I and W another rank is waiting for.",
]

EXERCISES = [
    Exercise(
        "forecast_split",
        3,
        check_forecast,
        given=given_job,
        hints=[
            "A span is a rank's work, M(F + I + W), and its idle time.",
            "The last rank has no warm-up and a lag of S - 1. Write out its row as far as its first W.",
            "Just after that row's last F, how many micro-batches are whole, and how many await only a W?",
        ],
    ),
    Exercise(
        "gated_halves",
        4,
        check_gated,
        cases=[{"rows": 2, "width": 3, "hidden": 5}, {"rows": 7, "width": 4, "hidden": 4}],
        draw=lambda rng: {name: rng.randint(5, 12) for name in ("rows", "width", "hidden")},
        hints=[
            "For z = u @ m with gradient g, the gradient of u is g @ m.T and that of m is u.T @ g.",
            "Work down from y: the gradient of p * q, then those of p and of q, then that of x.",
            "A function defined inside another can use the outer one's variables after it has returned.",
        ],
    ),
    Exercise(
        "late_weights",
        5,
        check_late,
        cases=[
            {"stages": 2, "microbatches": 2, "lag": 0},
            {"stages": 2, "microbatches": 3, "lag": 1},
            {"stages": 3, "microbatches": 5, "lag": 3},
            {"stages": 2, "microbatches": 8, "lag": 8},  # every W comes after the last I
            {"stages": 2, "microbatches": 3, "lag": 2, "count_flops": True},
        ],
        later_cases=1,
        draw=pick(stages=[2, 3], microbatches=[4, 6, 7], lag=range(1, 5), seed=SEEDS),
        hints=[
            "W reads two tensors. For each, ask what has happened to it since its micro-batch set it.",
            "Rank 0 is right when no W is late, and the others are not. Where does their x come from?",
            "Putting a tensor in a dict does not copy it, and one variable cannot serve two micro-batches.",
        ],
    ),
    Exercise(
        "beat_1f1b_under_caps",
        4,
        check_beats,
        cases=TIGHT_CAPS,
        draw=unseen(lambda rng: _tight_caps(rng.randint(7, 9), rng.choice(LONG_W)), TIGHT_CAPS),
        may_use=["simulate"],
        hints=GREEDY_HINTS,
        reward=partial(train_entry, _under_caps((2, 3, 3), (3, 3, 3, 2))),
    ),
    Exercise(
        "frontier_under_caps",
        4,
        check_frontier,
        cases=UNEVEN_CASES[:4],
        draw=lambda rng: rng.choice(UNEVEN_CASES[4:]),
        may_use=["simulate"],
        hints=[
            "No one rule need win everywhere. Build a few candidates, simulate them, and return the best.",
            "A greedy rule does well if rank 0's cap is below S. From S up, it starts Ws that hold up a "
            "gradient.",
            "ZB-H1 and ZB-H2 are one pattern, in which a rank holds warm-up + lag + 1. Try the warm-ups that "
            "lie between theirs, and give each rank the lag that its own cap has room for.",
        ],
        reward=partial(plot_on_frontier, [case for case in UNEVEN_CASES if case["times"] == (2, 3, 3)]),
    ),
]
EARLIER = {
    "beat_1f1b_under_caps": Exercise(
        "beat_1f1b",
        4,
        check_beats,
        cases=TIGHT,
        draw=unseen(_draw_tight_cap, TIGHT),
        may_use=["simulate"],
        hints=GREEDY_HINTS,
        reward=partial(train_entry, SHOWN),
    ),
    "frontier_under_caps": Exercise(
        "reach_frontier",
        4,
        check_frontier,
        cases=[SHOWN, *ROOMY],
        draw=unseen(_draw_roomy_cap, ROOMY),
        may_use=["simulate"],
        hints=[
            "No one rule need win at every cap. Build a few candidates, simulate them, and return the best.",
            "A greedy rule does well below a cap of S. From S up, it starts Ws that hold up a gradient.",
            "ZB-H1 and ZB-H2 are one pattern, in which warm-up + lag + 1 is the cap. What lies between them?",
        ],
        reward=partial(plot_on_frontier, [SHOWN | {"cap": cap} for cap in FRONTIER[4, SHOWN["times"]]]),
    ),
}
