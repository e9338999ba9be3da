"""Lab 5: unequal stages, unequal devices, unequal memory, unequal documents, and a tied weight."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations, pairwise
from random import Random
from unittest.mock import patch

import torch
import torch.distributed as dist

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.catalog import schedule
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, table
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, orders, toy

DEEP = 20  # layers; from here on there are too many cuts to try


def _step(order: str, loads: Sequence[float | Fraction], microbatches: int) -> Trace:
    return simulate(schedule(order, len(loads), microbatches), Costs([float(load) / 3 for load in loads]))


def check_forecast(attempt: Attempt, stages: int, blocks: int, head: int, microbatches: int) -> None:
    step, bubble, moved = expect.numbers(attempt.call(), "the step", "its bubble", "the step after the move")
    loads = [blocks] * (stages - 1) + [blocks + head]
    before = _step("gpipe", loads, microbatches)
    after = _step("gpipe", [blocks + 1, *loads[1:-1], loads[-1] - 1], microbatches)
    all_slow = _step("gpipe", [loads[-1]] * stages, microbatches)
    mistakes = {
        "The line fills and empties at each stage's own pace, not the slowest's.": all_slow.makespan,
        "That is the last rank's work alone. It also waits at both ends.": before.busy[-1],
    }
    expect.near(step, before.makespan, "The step", mistakes, "Count the last rank's work and its two waits.")
    mistakes = {
        "That is the bubble of equal stages. Here the fast ranks wait more.": all_slow.bubble,
        "Give a share between 0 and 1, not a percentage.": 100 * before.bubble,
    }
    expect.near(bubble, before.bubble, "The bubble", mistakes, "Set all ranks' work against S whole steps.")
    mistakes = {"The block has not gone: rank 0 now runs it.": after.makespan - 1}
    expect.near(moved, after.makespan, "After the move", mistakes, "Which term does moving a block change?")


def check_speeds(attempt: Attempt, work: list[int], speeds: list[int]) -> None:
    def loads(cuts: list[int]) -> list[Fraction]:
        return [Fraction(sum(work[start:stop]), rate) for (start, stop), rate in zip(pairwise(cuts), speeds)]

    cuts = orders.counts(attempt.call(work, speeds), len(speeds) + 1, "boundaries (with both ends)")
    expect.rising_cuts(cuts, len(work), "device")
    bottleneck = max(loads(cuts))
    if bottleneck == Fraction(sum(work), sum(speeds)):
        return
    advice = "All the devices can be given equal loads here."  # true of the deep cases, by construction
    if len(work) < DEEP:
        rivals = [[0, *inner, len(work)] for inner in combinations(range(1, len(work)), len(speeds) - 1)]
        if all(max(loads(rival)) >= bottleneck for rival in rivals):
            return
        others = [1] * (len(speeds) - 1)
        fast_first = expect.plain(attempt.call(work, [99, *others]))
        fast_last = expect.plain(attempt.call(work, [*others, 99]))
        advice = (
            "Your cuts do not change with the speeds. A device's load is its work divided by its speed."
            if fast_first == fast_last
            else "Other cuts do better. A device may have to take less than its share, or more. "
            "Compare the loads without rounding."
        )
    message = f"The cuts {cuts} have a bottleneck of {float(bottleneck):.4g}.\n{advice}"
    raise expect.fault(message, _step("1f1b", loads(cuts), 2 * len(speeds)))


def _deep_model(speeds: list[int]) -> Case:
    """Layers that can be shared out exactly, so that the best bottleneck is known without a search."""
    rng = Random(0)
    work: list[int] = []
    for speed in speeds:
        edges = [0, *sorted(rng.sample(range(1, 20 * speed), rng.randint(4, 8))), 20 * speed]
        work += [stop - start for start, stop in pairwise(edges)]
    return {"work": work, "speeds": speeds}


def check_room(
    attempt: Attempt, stages: int, microbatches: int, budget: int, weights: int, kept: int, table: int
) -> None:
    answer = attempt.call(stages, microbatches, budget, weights, kept, table)
    held = simulate(schedule("1f1b", stages, microbatches)).peak_activations
    for rank, blocks in enumerate(orders.counts(answer, stages, "counts of blocks (one for each rank)")):
        tables = [0, stages - 1].count(rank)  # the embedding's, and the head's
        block = weights + held[rank] * kept
        need = tables * table + blocks * block
        if need > budget:
            forgot = tables > 0 and need - table <= budget < need - table + block
            advice = (
                "The embedding and the head each take a table's worth of room."
                if forgot
                else "Count the micro-batches that this rank holds at its peak, and round down."
            )
            raise Wrong(f"With {blocks} blocks rank {rank} needs {need:g}, over the budget.\n{advice}")
        if need + block <= budget:
            advice = "Later ranks hold fewer micro-batches, and only the two ends have a table."
            if microbatches < stages - rank:
                advice = "A rank cannot hold more micro-batches than the step has."
            if need + block == budget:
                advice += " A rank may be exactly full."
            raise Wrong(f"With {blocks} blocks rank {rank} has room for another.\n{advice}")


def _document_work(length: int) -> int:
    return length * (256 + length)


def _overfull(groups: list[list[int]]) -> int | None:
    """A group that would still be above the lightest without its smallest member."""
    lightest = min(map(sum, groups))
    return next((n for n, group in enumerate(groups) if sum(group) - min(group, default=0) > lightest), None)


def check_packing(attempt: Attempt, lengths: list[int], microbatches: int) -> None:
    packed = orders.packing(attempt.call(lengths, microbatches), lengths, microbatches)
    works = [list(map(_document_work, each)) for each in packed]
    if (overfull := _overfull(works)) is not None:
        totals = list(map(sum, works))
        advice = (
            "The tokens are level, but the work is not: a long document costs more for each token."
            if _overfull(packed) is None
            else "A long document that is placed late cannot be made up for. If not that, check your formula."
        )
        costs = Costs(microbatch_scale=[total / max(totals) for total in totals])
        raise expect.fault(
            f"In {packed} the work is {totals}, and micro-batch {overfull} could spare a document.\n{advice}",
            simulate(schedule("1f1b", 4, microbatches), costs),
        )


def check_tied(attempt: Attempt, stages: int, rows: int, seed: int = 0) -> None:
    ends = {rank: toy.randn(rows, 3, seed=seed + 10 + rank) for rank in (0, stages - 1)}
    others = [
        [toy.randn(2, 2, seed=seed + rank), toy.randn(rows, seed=seed + 5 + rank)] for rank in range(stages)
    ]

    def script(answer: Answer, rank: int, ranks: int) -> tuple[object, torch.Tensor | None, int]:
        shared = ends[rank].clone() if rank in ends else None
        grads = [grad.clone() for grad in others[rank]]
        with patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
            found = answer(list(grads), shared, rank, ranks)
        if not all(map(torch.equal, grads, others[rank])):
            raise Wrong("It changed the other gradients, which the optimizer still needs. Only measure them.")
        groups = sum(not call.kwargs.get("use_local_synchronization") for call in new_group.call_args_list)
        return found, shared, groups

    deadlock = (
        "Every rank must join a collective on the whole group, and every rank must call new_group, "
        "even one that is not in it. Two ends that both send first also wait for ever."
    )
    results = exchange.launch(attempt, script, stages, deadlock)
    if len({groups for *_, groups in results}) > 1:
        raise Wrong(
            "Every rank must call new_group, even one that is not in the group. PyTorch names groups by "
            "counting the calls, so these ranks would hang at the next group that they make."
        )
    total = ends[0] + ends[stages - 1]
    for rank, own in ends.items():
        mistakes = {
            "It is still this rank's share. Change the tensor in place: `a = a + b` makes a new one.": own,
            "That is the mean. The two uses of one weight add their gradients.": total / 2,
        }
        advice = "Each end must receive the other's share as it was before any adding."
        expect.same(results[rank][1], total, f"Rank {rank}'s tied gradient", mistakes, advice)

    def norm(*more: torch.Tensor) -> torch.Tensor:
        return torch.cat([grad.flatten() for grads in (*others, more) for grad in grads]).norm()

    mistakes = {
        "The tied matrix was counted twice. It is one parameter, though two ranks hold it.": norm(
            total, total
        ),
        "The tied gradient was measured before it was summed.": norm(*ends.values()),
        "The tied gradient was left out.": norm(),
        "That is the square of the norm.": norm(total) ** 2,
    }
    for rank, (found, *_) in enumerate(results):
        value = torch.tensor(expect.number(found, f"Rank {rank}'s norm"), dtype=torch.float64)
        advice = "Add the squares over all the ranks, and take one root at the end."
        expect.same(value, norm(total), f"Rank {rank}'s norm", mistakes, advice)


EXERCISES = [
    Exercise(
        "forecast_imbalance",
        3,
        check_forecast,
        given=pick(stages=range(3, 7), blocks=range(3, 7), head=range(3, 7), microbatches=range(6, 13)),
        hints=[
            "Write down each stage's load. All but the last are the same.",
            "One micro-batch passes through every stage. At what intervals do the others follow it?",
            "For the bubble: S devices are there for the whole step. How much of that time is work?",
        ],
    ),
    Exercise(
        "cuts_for_speeds",
        5,
        check_speeds,
        cases=[
            {"work": [1, 1, 1, 1], "speeds": [3, 1]},
            {"work": [1, 1, 1], "speeds": [9, 1, 1]},
            {"work": [1, 1, 8, 1, 1], "speeds": [2, 1, 4]},
            {"work": [1, 1, 9, 9, 1], "speeds": [4, 1, 4]},
            {"work": [1, 8, 9, 10, 9, 4, 8], "speeds": [4, 1, 1]},  # the most even loads are not the best
            {"work": [1, 2, 11, 4, 5, 7], "speeds": [1, 3, 4, 2]},  # loads that rounding would make equal
            {"work": [4, 9, 5, 10, 9, 10], "speeds": [4, 3, 4, 3, 3]},  # and rounding up
            {"work": [2, 7, 1, 8, 2, 8, 1, 8, 3], "speeds": [3, 1, 2, 3]},
            _deep_model([2, 1, 3, 1, 2, 2, 1, 3, 1, 2]),
        ],
        draw=lambda rng: {
            "work": rng.choices(range(1, 12), k=rng.randint(6, 12)),
            "speeds": rng.choices(range(1, 5), k=rng.randint(2, 5)),
        },
        hints=[
            "Filling each device to a limit can go wrong here: it may leave a slow device a heavy layer.",
            "Suppose that the last device starts at layer i. What smaller problem is left?",
            "Keep a table: for d devices and the first n layers, the least bottleneck and its cuts.",
        ],
    ),
    Exercise(
        "room_for_blocks",
        3,
        check_room,
        cases=table(
            "stages microbatches budget weights kept table",
            (2, 4, 24, 1, 1, 0),
            (3, 8, 40, 2, 1, 10),
            (4, 2, 80, 3, 2, 12),
            (1, 4, 40, 2, 1, 9),
            (3, 1, 64, 3, 2, 14),
        ),
        draw=pick(
            stages=range(2, 9), microbatches=range(1, 10), budget=range(60, 201), weights=3, kept=2, table=14
        ),
        hints=[
            "Take one rank at a time. What must it store even if it has no blocks?",
            "A block's weights are stored once, and its activations once for each micro-batch held.",
            "Lesson 3 counts the micro-batches held. Mind a small M, and a rank that is both first and last.",
        ],
    ),
    Exercise(
        "pack_documents",
        4,
        check_packing,
        cases=[
            {"lengths": [10, 10, 20], "microbatches": 2},
            {"lengths": [600, 100, 100, 100, 100, 100, 100, 100, 100], "microbatches": 2},
            {"lengths": [40, 900, 75, 310, 20, 512, 128, 64, 700, 256, 33, 410], "microbatches": 4},
        ],
        draw=lambda rng: {
            "lengths": [rng.randint(3, 32) ** 2 for _ in range(rng.randint(12, 40))],
            "microbatches": rng.randint(2, 8),
        },
        hints=[
            "Place the documents one at a time. Which micro-batch should get the next?",
            "The order matters. Which documents are best kept for evening things out at the end?",
        ],
    ),
    Exercise(
        "tie_and_measure",
        5,
        check_tied,
        cases=[{"stages": 2, "rows": 2}, {"stages": 3, "rows": 4}],
        draw=pick(stages=[2, 3], rows=range(5, 13), seed=SEEDS),
        hints=[
            "There are two rounds of messages: one between the ends, and then one among all the ranks.",
            "The ends can swap their shares as in lesson 0, or all-reduce in a group of their own.",
            "Squares can be added across ranks; norms cannot. Which rank answers for the tied matrix?",
        ],
    ),
]
