"""Lab 10: record a step, diagnose steps, align their clocks, and price two repairs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from statistics import mean

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.actions import Action
from ...schedules.catalog import schedule
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, table
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, orders, real_steps
from .faulty_runs import (
    FAULTS,
    HEALTHY,
    HEAVY_LAST_STAGE,
    SLOW_LINK,
    SLOW_WORKER,
    UNEVEN_SEQUENCES,
    faulty_run,
    logged,
)
from .rewards import show_speedup

BY_EYE = 0.1  # how far off a reading may be
LEAST_SLOWDOWN = 1.6  # so that the jitter cannot take it below the 1.5 that the exercise promises
BLOCKS_SLACK = 1.04  # the jitter hides the true times, so the best cuts cannot be asked for
PACKING_SLACK = 0.01  # of the mean micro-batch


def _three_runs(rng: Random) -> Case:
    stages = rng.randint(3, 5)
    microbatches = rng.randint(6, 9)
    runs = []
    for number, fault in enumerate(rng.sample([HEAVY_LAST_STAGE, SLOW_WORKER, UNEVEN_SEQUENCES], 3)):
        unit = rng.uniform(0.1, 0.13)  # much alike, for the three are drawn on one axis
        trace = faulty_run(fault, stages, microbatches, 1, rng.randrange(10**6), unit).trace
        runs.append(replace(trace, name=f"run {number}"))
    return {"runs": runs}


def check_reading(attempt: Attempt, runs: list[Trace]) -> None:
    run, rank, factor, mended = expect.numbers(
        attempt.call(), "the run", "the rank", "its slowdown", "the step once it is replaced"
    )
    if run not in range(len(runs)):
        raise Wrong(f"The runs are numbered 0 to {len(runs) - 1}; got {run:g}.")
    trace = runs[int(run)]
    busy = trace.busy
    if max(busy) < 1.2 * min(busy):
        raise expect.fault(f"In run {run:g} every rank works about as long. No one worker is slow.", trace)
    if busy[-1] == max(busy):
        raise expect.fault(f"In run {run:g} the wide boxes are where the head and the loss are.", trace)
    if rank != busy.index(max(busy)):
        advice = "A rank with long gaps is waiting for the slow one, which hardly waits at all."
        raise expect.fault(f"The run is right, but rank {rank:g} is not the slow one.\n{advice}", trace)

    *others, slowest = sorted(busy)
    _by_eye(factor, slowest / mean(others), "The slowdown", "Set one of its boxes against a healthy rank's.")
    order = trace.schedule
    healthy = simulate(order, Costs(mean(others) / order.microbatches / 3))
    advice = "The ranks are then equal, and the pipeline must still fill and empty."
    _by_eye(mended, healthy.makespan, "The step once it is replaced", advice)


def _by_eye(actual: float, expected: float, what: str, advice: str) -> None:
    if abs(actual - expected) > BY_EYE * expected:
        raise Wrong(f"{what}: {actual:g} is too {'high' if actual > expected else 'low'}.\n{advice}")


SIGNS = {
    HEALTHY: "Jitter and the gaps of warm-up and cooldown are normal.",
    HEAVY_LAST_STAGE: "Only the last stage is slow. A slow worker would slow every chunk that it holds.",
    SLOW_WORKER: "Every chunk of one rank is slow, on every micro-batch. Compare like with like.",
    UNEVEN_SEQUENCES: "The wide boxes follow a micro-batch from rank to rank.",
    SLOW_LINK: "No box is too wide. Look between an action's end and the start of the one that needs it.",
}
PLACES = {
    HEALTHY: "None",
    HEAVY_LAST_STAGE: "the stage, which with chunks is not the rank",
    SLOW_WORKER: "the rank",
    UNEVEN_SEQUENCES: "the heaviest micro-batch",
    SLOW_LINK: "the lower of the link's two ranks",
}


def check_diagnosis(
    attempt: Attempt, fault: str, stages: int, microbatches: int, chunks: int, seed: int
) -> None:
    unit = 10 ** Random(seed).uniform(-2.5, 0)  # so that no fixed number of seconds tells slow from fast
    trace, place = faulty_run(fault, stages, microbatches, chunks, seed, unit, LEAST_SLOWDOWN)
    answer = expect.plain(attempt.call(trace))
    if not isinstance(answer, list | tuple) or len(answer) != 2 or answer[0] not in FAULTS:
        names = ", ".join(map(repr, FAULTS))
        raise Wrong(f"Expected a pair of a name and a place; got {answer!r:.60}. The names are {names}.")
    if answer[0] != fault:
        advice = SIGNS[fault]
        if answer[0] == HEALTHY:
            advice += " If you test for that, scale your threshold by this job's healthy times alone."
        elif answer[0] == SLOW_LINK:
            advice += " Most messages wait for a busy rank, so only a link's shortest gap shows its latency."
        raise expect.fault(f"Expected {fault!r}; got {answer[0]!r}.\n{advice}", trace)
    if answer[1] != place:
        problem = f"The name is right. Expected the place {place}; got {answer[1]!r:.60}."
        raise expect.fault(f"{problem}\nFor {fault!r}, give {PLACES[fault]}.", trace)


def _draw_fault(rng: Random) -> Case:
    stages = rng.randint(3, 6)
    return {
        "fault": rng.choice(FAULTS[1:]),  # a healthy run has no place, so it is easy to guess
        "stages": stages,
        "microbatches": stages * rng.randint(2, 4),
        "chunks": rng.randint(1, 3),
        "seed": rng.choice(SEEDS),
    }


def check_clocks(attempt: Attempt, stages: int, microbatches: int, seed: int, uneven: bool = False) -> None:
    """In an `uneven` step, neither the first gradient nor the last finds rank 0 waiting."""
    rng = Random(seed)
    forwards = [0.1] * (stages - 1) + [rng.uniform(0.12, 0.2)]
    latencies = [rng.uniform(0.005, 0.04) for _ in range(stages)]

    def forward(rank: int, action: Action) -> float:
        return forwards[rank] * (8 if uneven and action.microbatch in (1, microbatches - 2) else 1)

    true = logged(schedule("1f1b", stages, microbatches), forward, latencies, rng)
    clocks = [rng.uniform(10, 20) for _ in range(stages)]
    rows = [
        [event._replace(start=event.start + clock, end=event.end + clock) for event in row]
        for row, clock in zip(true.rows, clocks)
    ]

    def script(answer: Answer, rank: int, ranks: int) -> object:
        return answer(rows[rank], rank, ranks)

    deadlock = (
        "Every rank must join a collective, rank 0 too. "
        "Two neighbours that both send first, or both receive first, also wait for ever."
    )
    for rank, result in enumerate(exchange.launch(attempt, script, stages, deadlock)):
        found = expect.number(result, f"Rank {rank}'s offset")
        offset = clocks[rank] - clocks[0]
        if math.isclose(found, offset, abs_tol=1e-4):
            continue
        to_neighbour = clocks[rank] - clocks[rank - 1]
        mistakes = {
            "The sign is wrong: a clock that is ahead has a positive offset.": -offset,
            "That is against its neighbour's clock. Offsets add up along the line.": to_neighbour,
            "That takes a message to cost nothing. Use both directions.": offset + sum(latencies[:rank]),
            "That leaves the gradients' latency in. Use both directions.": offset - sum(latencies[:rank]),
            "That is twice the offset, which is in the gaps of both directions.": 2 * offset,
        }
        fitting = (text for text, value in mistakes.items() if math.isclose(found, value, abs_tol=1e-4))
        advice = next(
            fitting,
            "Set an action's end against the start of the one that needs it, on the other rank. "
            "Most messages wait for a busy rank. Only the quickest each way do not.",
        )
        if rank == 0:
            advice = "Rank 0's clock is the one that the others are set against."
        raise Wrong(f"Rank {rank}'s offset: expected {offset:.4f}, got {found:.4f}.\n{advice}")


class Machines:
    """Ranks with equal blocks, of which one is slow, and the last has the head too."""

    def __init__(self, stages: int, seed: int) -> None:
        if stages < 3:
            raise ValueError(f"It takes 3 stages to have a slow, a healthy and a last one; got {stages}.")
        rng = Random(seed)
        block = rng.uniform(0.002, 0.003)
        self.block = [block] * stages  # the time of one block's forward, by rank
        self.block[rng.randrange(stages - 1)] *= rng.uniform(1.5, 2.5)
        self.head = [0.0] * (stages - 1) + [block * rng.uniform(2, 5)]

    def forwards(self, blocks: Sequence[int]) -> list[float]:
        return [count * block + head for count, block, head in zip(blocks, self.block, self.head)]

    def fit(self, blocks: int, limit: float) -> bool:
        """Is there room for so many blocks, with no forward over the limit?"""
        room = [(limit - head) // block for block, head in zip(self.block, self.head)]
        return min(room) >= 1 and sum(room) >= blocks


def _moved_blocks(attempt: Attempt, blocks: list[int], microbatches: int, seed: int) -> list[int]:
    stages = len(blocks)
    forwards = Machines(stages, seed).forwards(blocks)
    order = schedule("1f1b", stages, microbatches)
    trace = logged(order, lambda rank, _: forwards[rank], [0.0] * stages, Random(seed))
    return orders.counts(attempt.call(trace, blocks), stages, "counts of blocks (one for each rank)")


def check_blocks(attempt: Attempt, blocks: list[int], microbatches: int, seed: int) -> None:
    moved = _moved_blocks(attempt, blocks, microbatches, seed)
    if sum(moved) != sum(blocks) or min(moved) < 1:
        raise Wrong(f"Expected {sum(blocks)} blocks in all, and at least one on each rank; got {moved}.")
    machines = Machines(len(blocks), seed)
    forwards = machines.forwards(moved)
    if machines.fit(sum(blocks), max(forwards) / BLOCKS_SLACK):
        worst = forwards.index(max(forwards))
        if worst == len(blocks) - 1:
            advice = "The head stays on the last rank, and takes as long however few blocks are beside it."
        elif machines.block[worst] > min(machines.block):
            advice = "That is the slow worker. Each block costs more there than anywhere else."
        else:
            advice = "That rank is healthy, and has been given too much. Another has time to spare."
        raise expect.fault(
            f"With {moved} blocks, rank {worst} holds the others up, and other counts do better.\n{advice}",
            simulate(schedule("1f1b", len(blocks), microbatches), Costs(forwards)),
        )


def reward_blocks(attempt: Attempt) -> None:
    blocks, microbatches, seed = BLOCKS_CASES[0].values()
    moved = _moved_blocks(attempt, blocks, microbatches, seed)
    machines = Machines(len(blocks), seed)
    print(f"You moved the blocks from {blocks} to {moved}.")
    order = schedule("1f1b", len(blocks), microbatches)
    show_speedup(order, Costs(machines.forwards(blocks)), Costs(machines.forwards(moved)))


class Batch:
    """Documents packed by tokens alone. At a length of `crossover`, attention costs as much as the rest."""

    TOKENS = 4096  # in each micro-batch

    def __init__(self, microbatches: int, crossover: int, seed: int) -> None:
        rng = Random(seed)
        self.crossover = crossover
        self.packed: list[list[int]] = []
        longest = [1800, *(rng.choice([200, 400, 900]) for _ in range(microbatches - 1))]
        for most in rng.sample(longest, microbatches):
            lengths: list[int] = []
            while left := self.TOKENS - sum(lengths):
                lengths.append(min(left, rng.randint(most // 2, most)))
            self.packed.append(lengths)
        self.forward = rng.uniform(0.015, 0.025)  # of the mean micro-batch

    def work(self, lengths: Sequence[int]) -> int:
        return sum(length * (self.crossover + length) for length in lengths)

    def costs(self, packed: Sequence[Sequence[int]]) -> Costs:
        works = [self.work(lengths) for lengths in packed]
        return Costs(self.forward, microbatch_scale=[work / mean(works) for work in works])


def _repacked(attempt: Attempt, stages: int, batch: Batch) -> list[list[int]]:
    microbatches = len(batch.packed)
    trace = simulate(schedule("1f1b", stages, microbatches), batch.costs(batch.packed))
    return orders.packing(attempt.call(trace, batch.packed), sum(batch.packed, []), microbatches)


def check_sequences(attempt: Attempt, stages: int, microbatches: int, crossover: int, seed: int) -> None:
    batch = Batch(microbatches, crossover, seed)
    packed = _repacked(attempt, stages, batch)
    works = [batch.work(lengths) for lengths in packed]
    without_shortest = [batch.work(sorted(lengths)[1:]) for lengths in packed]
    if max(without_shortest) > min(works) + PACKING_SLACK * mean(works):
        tokens = [sum(each) for each in packed]
        if max(tokens) < 1.1 * min(tokens):
            advice = "The tokens are level, but the times are not. What does a long document cost here?"
        else:
            advice = "Do your a and b give back the trace's own times? If so, place long documents first."
        shares = ", ".join(f"{work / mean(works):.2f}" for work in works)
        worst = without_shortest.index(max(without_shortest))
        raise expect.fault(
            f"Against their mean the micro-batches take {shares}, "
            f"and micro-batch {worst} could spare a document.\n{advice}",
            simulate(schedule("1f1b", stages, microbatches), batch.costs(packed)),
        )


def reward_sequences(attempt: Attempt) -> None:
    stages, microbatches, crossover, seed = SEQUENCES_CASES[1].values()
    batch = Batch(microbatches, crossover, seed)
    packed = _repacked(attempt, stages, batch)
    show_speedup(schedule("1f1b", stages, microbatches), batch.costs(batch.packed), batch.costs(packed))


BLOCKS_CASES: list[Case] = [
    {"blocks": [8, 8, 8], "microbatches": 8, "seed": 5},
    {"blocks": [6, 6, 6, 6], "microbatches": 8, "seed": 1},
    {"blocks": [12, 12, 2], "microbatches": 8, "seed": 2},  # the last rank should gain blocks
    {"blocks": [14, 3, 6, 9, 16], "microbatches": 12, "seed": 3},  # the busiest rank is not the slow one
]
SEQUENCES_CASES = table("stages microbatches crossover seed", (2, 3, 500, 0), (3, 6, 100, 1), (4, 8, 3000, 2))

EXERCISES = [
    Exercise(
        "record_step",
        3,
        real_steps.check_profile,
        cases=[
            {"stages": 2, "steps": 3, "wanted": 1},
            {"stages": 3, "steps": 3, "wanted": 2},  # no later step makes rank 0 wait for the others' files
        ],
        draw=pick(stages=2, steps=range(5, 8), wanted=range(1, 5)),
        hints=[
            "The profiler records what runs inside its `with` block. Which calls belong there?",
            "Schedule1F1B gives its actions no names. What did the lesson do to the stage?",
            "The ranks share the folder. Give each file a name of its own, and let all be written first.",
        ],
        may_use=["label", "Trace"],
        reward=real_steps.reward_profile,
    ),
    Exercise(
        "diagnose",
        5,
        check_diagnosis,
        cases=table(
            "fault stages microbatches chunks seed",
            (HEALTHY, 3, 4, 1, 0),
            (SLOW_WORKER, 3, 4, 1, 0),
            (HEAVY_LAST_STAGE, 3, 4, 1, 0),
            (UNEVEN_SEQUENCES, 3, 4, 1, 0),
            (SLOW_LINK, 3, 4, 1, 0),
            (HEALTHY, 4, 8, 2, 1),
            (HEAVY_LAST_STAGE, 3, 6, 3, 1),
            (SLOW_WORKER, 3, 6, 2, 4),  # the last rank
            (SLOW_WORKER, 5, 10, 2, 2),
            (UNEVEN_SEQUENCES, 4, 8, 2, 2),
            (SLOW_LINK, 5, 10, 1, 2),
            (SLOW_LINK, 4, 8, 2, 3),
        ),
        draw=_draw_fault,
        hints=[
            "Take the forwards alone. Average their times by stage, and again by micro-batch.",
            "Which stages are slow? A worker slows all its chunks, and the head only one.",
            "Micro-batch 0 finds every rank free on its first way down. What lies between its forwards?",
        ],
    ),
    Exercise(
        "clock_offset",
        4,
        check_clocks,
        cases=[
            *table("stages microbatches seed", (2, 2, 0), (3, 5, 1)),
            {"stages": 2, "microbatches": 6, "seed": 2, "uneven": True},
        ],
        later_cases=1,
        draw=pick(stages=[2, 3], microbatches=range(3, 10), seed=SEEDS),
        hints=[
            "Take two ranks. A forward ends on one clock and the next starts on the other. What is between?",
            "The least such gap is the latency plus the offset. What is the least gap of the gradients?",
            "A rank needs the times of the rank before it, and that rank's own offset.",
        ],
    ),
    Exercise(
        "recut_real_step",
        4,
        real_steps.check_recut,
        given=real_steps.real_step,
        hints=[
            "Average the forwards and the backwards by virtual stage. Which stage is unlike the others?",
            "Simulate the step's own schedule with those means. Then add or take away a layer's time.",
            "While the slow stage runs, the other ranks are nearly idle. Which chunks do they run then?",
        ],
        may_use=["simulate"],
    ),
    Exercise(
        "cure_sequences",
        4,
        check_sequences,
        cases=SEQUENCES_CASES,
        draw=pick(stages=range(2, 5), microbatches=range(4, 11), crossover=range(100, 3001), seed=SEEDS),
        hints=[
            "Each micro-batch gives one equation in a and b: its forward's time, on any one rank.",
            "A micro-batch's time is a times the sum of its lengths, plus b times the sum of their squares.",
            "Once you can price a document, lab 5's way of packing will do.",
        ],
        reward=reward_sequences,
    ),
]

EARLIER = {
    "record_step": Exercise(
        "read_three_runs",
        3,
        check_reading,
        given=_three_runs,
        hints=[
            "In each picture, do the wide boxes lie along a row, or do they follow a micro-batch?",
            "Two runs have one slow row. Which of the two rows has a reason of its own to be slow?",
            "With the worker replaced, all stages are equal, and lesson 3's formula holds again.",
        ],
    ),
    "recut_real_step": Exercise(
        "cure_stages",
        4,
        check_blocks,
        cases=BLOCKS_CASES,
        draw=lambda rng: {
            "blocks": rng.choices(range(4, 13), k=rng.randint(4, 7)),
            "microbatches": 16,
            "seed": rng.choice(SEEDS),
        },
        hints=[
            "First get the costs from the trace: what does one block take on each rank but the last?",
            "The last worker is healthy, so you know what its blocks take. The rest of its time is the head.",
            "Hand the blocks out one by one. Which rank would be least busy after taking the next?",
        ],
        reward=reward_blocks,
    ),
}
