"""Lab 4: where chunks go, the order in which they run, their messages, and how many to have."""

from functools import partial
from math import isclose
from random import Random

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.actions import ScheduleError
from ...schedules.catalog import schedule
from ..checking.attempt import Attempt
from ..checking.draws import pick, table, unseen, with_twin
from ..exercise import Answer, Case, Exercise, Wrong
from . import blocking, expect, orders
from .chunk_jobs import FASTEST, TWINS, VISIBLE, Job
from .rewards import draw_and_train


def check_placement(
    attempt: Attempt, layers: int, stages: int, chunks: int, light_first: bool = False
) -> None:
    placed = attempt.call(layers, stages, chunks)
    try:
        held = [[list(chunk) for chunk in row] for row in placed]
    except TypeError:
        held = []
    if [len(row) for row in held] != [chunks] * stages:
        raise Wrong(f"Expected {stages} lists, each of {chunks} chunks of layer numbers; got {placed!r:.80}.")
    met = [layer for lap in zip(*held) for chunk in lap for layer in chunk]
    visited = orders.counts(met, len(met), "layer numbers")
    if sorted(visited) != list(range(layers)):
        raise Wrong(
            f"Expected each of the layers 0 to {layers - 1} once; got {sorted(visited)}.\n"
            "Count from 0, and find a home for the layers that the division leaves over."
        )
    if visited != sorted(visited):
        raise Wrong(
            f"Going round the ring, a micro-batch would meet the layers in the order {visited}.\n"
            "A rank's chunks are not neighbours in the model: the next chunk belongs to the next rank."
        )
    sizes = [[len(chunk) for chunk in row] for row in held]
    if max(map(max, sizes)) - min(map(min, sizes)) > 1:
        raise Wrong(f"The chunks have sizes {sizes}. Spread the spare layers, one to a chunk.")
    loads = list(map(sum, sizes))
    if max(loads) - min(loads) > 1:
        raise Wrong(f"The ranks hold {loads} layers. The larger chunks have piled up on the same ranks.")
    if loads[-1] > min(loads):
        raise Wrong(
            f"The ranks hold {loads} layers. The last also computes the loss, so it must hold fewest."
        )
    if light_first and loads[0] > min(loads[:-1]):
        raise Wrong(
            f"The ranks hold {loads} layers. Rank 0 also has the embedding, so the ranks between the two "
            "ends must take the spare layers first."
        )


def ideal_step(stages: int, microbatches: int, chunks: int) -> int:
    """The lesson's step time, where a chunk's forward takes 1 and its backward 2."""
    return 3 * (chunks * microbatches + stages - 1)


def check_lean(attempt: Attempt, stages: int, chunks: int) -> None:
    microbatches = 3 * stages
    usual = schedule("interleaved", stages, microbatches, chunks)
    deadline = ideal_step(stages, microbatches, chunks)
    warmups = orders.counts(attempt.call(stages, chunks), stages, "warm-ups")
    advice = "A warm-up is too short: micro-batch 0 must pass every chunk before any backward can run."
    made = expect.schedule(orders.with_warmups(usual, warmups), stages, microbatches, stages * chunks, advice)
    trace = simulate(made)
    orders.in_time(
        trace, deadline, "A rank sits idle until its first gradient comes, and could run forwards."
    )
    for rank, warmup in enumerate(warmups):
        shorter = [*warmups[:rank], min(warmup, chunks * microbatches - 1) - 1, *warmups[rank + 1 :]]
        try:
            spare = warmup > 0 and simulate(orders.with_warmups(usual, shorter)).makespan <= deadline
        except ScheduleError:
            spare = False
        if spare:
            raise expect.fault(f"Rank {rank} has slack: with fewer than {warmup} the step is as fast.", trace)


def check_rounds(attempt: Attempt, stages: int, microbatches: int, chunks: int, **link: int) -> None:
    """`link` has the latency, which the earlier exercise lacks."""
    latency = link.get("latency", 0)
    rows = attempt.call(stages, microbatches, chunks, *link.values())
    advice = "Look at the size of each round, and at whether the warm-up suits the largest."
    made = expect.schedule(rows, stages, microbatches, stages * chunks, advice)
    for stage, rank in made.placement.items():
        if rank != stage % stages:
            raise Wrong(f"Virtual stage {stage} belongs on rank {stage % stages}; it is on rank {rank}.")
    caps = [2 * stages * chunks * (1 + latency)] * stages
    trace = orders.within(made, caps, "Rounds must not grow with the batch.", Costs(comm=latency))
    advice = (
        "A rank waits for a message. Does each round last as long as a lap of the ring, and does the warm-up "
        "last until the first gradient is back?"
        if latency
        else "A round of fewer than S micro-batches leaves a rank idle while the first goes round the ring."
    )
    orders.in_time(trace, ideal_step(stages, microbatches, chunks) + 2 * (stages - 1) * latency, advice)


def draw_slow_link(rng: Random) -> Case:
    stages = rng.randint(2, 4)
    latency = rng.randint(1, 2)
    return {
        "stages": stages,
        "microbatches": rng.randint(stages * (1 + latency), 36),
        "chunks": rng.randint(2, 3),
        "latency": latency,
    }


def check_ring(attempt: Attempt, stages: int, microbatches: int, chunks: int) -> None:
    made = schedule("interleaved", stages, microbatches, chunks)
    timeline = [(event.rank, event.action) for event in sorted(simulate(made).events, key=lambda e: e.end)]

    def call(answer: Answer, held: dict[int, blocking.ToyStage], link: blocking.Link, rank: int) -> None:
        answer(held, timeline, rank, stages, link)

    deadlock = (
        "A blocking send waits for its receive. A rank that receives only when it needs the tensor may be "
        "stuck in a send of its own by then. "
        "Both ends must meet each message at the same point of the timeline."
    )
    blocking.check_step(attempt, made, call, deadlock)


def chunked_step(stages: int, microbatches: int, chunks: int, t: float) -> Trace:
    costs = Costs(forward=1 / chunks, message_bytes=t, bandwidth=1)
    return simulate(schedule("interleaved", stages, microbatches, chunks), costs)


def check_best(
    attempt: Attempt, stages: int, microbatches: int, layers: int, t: float, budget: float
) -> None:
    chosen = expect.number(attempt.call(stages, microbatches, layers, t, budget), "v")
    if chosen < 1 or chosen % 1 or layers % (stages * chosen):
        raise Wrong(f"v = {chosen:g} does not cut a device's {layers // stages} layers into equal chunks.")
    trace = chunked_step(stages, microbatches, int(chosen), t)
    held = max(trace.peak_activations) / chosen
    if held > budget:
        raise Wrong(f"v = {chosen:g} holds {held:.3g} micro-batches, over the budget.")
    fastest = FASTEST[Job(stages, microbatches, layers, t, budget)]
    if not isclose(trace.makespan, fastest, abs_tol=1e-5):
        with_fewer = [chunked_step(stages, microbatches, v, t).makespan for v in range(1, int(chosen))]
        advice = (
            "Fewer chunks are faster on this link. Does each transfer occupy the link for t?"
            if any(isclose(time, fastest, abs_tol=1e-5) for time in with_fewer)
            else "More chunks are faster and fit. Did you try every v, up to one layer a chunk, and divide "
            "both a chunk's time and its memory by v? "
            "A v may use the whole budget, and one that is over it does not rule out larger ones."
        )
        raise expect.fault(f"Your choice, v = {chosen:g}, takes {trace.makespan:.4g}. {advice}", trace)


def draw_job(rng: Random) -> Case:
    job, twin = rng.choice(TWINS)
    return job._asdict() | {"twin": {"t": twin.t, "budget": twin.budget}}


DEAL_CASES = table(
    "layers stages chunks",
    (4, 2, 2),
    (5, 2, 2),
    (6, 2, 2),
    (7, 3, 2),
    (11, 3, 2),
    (26, 4, 4),
    (30, 4, 3),
    (24, 6, 4),
    (79, 5, 4),
)
LEAN_CASES = table("stages chunks", (2, 2), (3, 2), (2, 3), (4, 3), (5, 4))

EXERCISES = [
    Exercise(
        "deal_light_ends",
        3,
        partial(check_placement, light_first=True),
        cases=DEAL_CASES,
        draw=pick(layers=range(24, 81), stages=range(3, 7), chunks=range(2, 5)),
        hints=[
            "First find the size of each of the S·v virtual stages. Then cut the model, and deal it out.",
            "divmod gives the smaller size, and the number of virtual stages that need one layer more.",
            "Put the ranks in the order in which they should get a spare layer. When each has had one, the "
            "next spare layer goes to another chunk.",
        ],
    ),
    Exercise(
        "lean_warmups",
        3,
        check_lean,
        cases=LEAN_CASES,
        draw=unseen(pick(stages=range(2, 7), chunks=range(2, 5)), LEAN_CASES),
        hints=[
            "Start with the last rank. How many forwards come before the one that "
            "takes micro-batch 0 to the loss?",
            "Part of the lesson's warm-up is there only to hide messages, and here they are free.",
            "With v = 1 your rule should give plain 1F1B's warm-ups.",
        ],
    ),
    Exercise(
        "interleave_with_latency",
        5,
        check_rounds,
        cases=table(
            "stages microbatches chunks latency",
            (2, 3, 2, 0),
            (4, 9, 3, 0),
            (2, 4, 2, 1),
            (2, 9, 2, 1),
            (3, 14, 3, 1),
            (2, 6, 2, 2),
            (4, 27, 2, 2),
            (5, 14, 4, 0),
            (3, 41, 2, 1),
        ),
        draw=draw_slow_link,
        hints=[
            "A round keeps a rank busy while its first micro-batch goes round the ring. How long does that "
            "lap take, with its S forwards and S messages? So how small may a round be?",
            "Leftovers may make a round larger. The cap leaves room for that, but not for one round of "
            "everything.",
            "The S in the warm-up's (v − 1)·S is the size of a round. Which round must it allow for?",
            "The rest of the warm-up is 2 forwards for each later rank. They fill the wait for a gradient, "
            "and latency makes that wait longer.",
        ],
        reward=partial(draw_and_train, arguments=(2, 9, 2, 1), costs=Costs(comm=1)),
    ),
    Exercise(
        "ring_step",
        6,
        check_ring,
        cases=table("stages microbatches chunks", (2, 2, 2), (2, 4, 3), (2, 5, 2), (3, 4, 3), (3, 6, 2)),
        draw=pick(stages=[2, 3], microbatches=range(3, 8), chunks=[2, 3]),
        hints=[
            "Every rank has the same timeline, so all can agree on one order of "
            "the messages without talking.",
            "Walk the whole timeline, other ranks' actions too. Some of those make a result that is for you.",
            "A tensor may arrive long before it is needed. "
            "Keep it in a dict, under the action that will use it.",
        ],
    ),
    Exercise(
        "best_chunks",
        3,
        with_twin(check_best),
        cases=[job._asdict() for job in VISIBLE],
        later_cases=2,
        draw=draw_job,
        may_use=("schedule", "simulate"),
        hints=[
            "There are few candidates, so try them all: rule out those that do not fit, and time the rest.",
            "Costs are for one chunk, and peak_activations counts chunks. The model must stay the same size.",
            "The lesson's step_time shows how to give the simulator a link. "
            "A message does not shrink with v.",
        ],
    ),
]
EARLIER = {
    "deal_light_ends": Exercise(
        "deal_layers",
        3,
        check_placement,
        cases=DEAL_CASES,
        draw=pick(layers=range(24, 81), stages=range(2, 7), chunks=range(2, 5)),
        hints=[
            "First cut the model into S·v runs of layers. Then deal the runs out.",
            "divmod gives the smaller size, and the number of virtual stages that need one layer more.",
            "Neighbouring virtual stages are on different ranks. Which should get the spare layers?",
        ],
    ),
    "interleave_with_latency": Exercise(
        "ragged_interleaved",
        5,
        check_rounds,
        cases=table(
            "stages microbatches chunks",
            (2, 2, 2),
            (2, 3, 2),
            (3, 4, 3),
            (4, 9, 3),
            (3, 20, 2),
            (4, 13, 4),
            (5, 14, 4),
            (6, 11, 2),
            (2, 29, 2),
        ),
        draw=pick(stages=range(2, 7), microbatches=range(6, 31), chunks=range(2, 5)),
        hints=[
            "A round keeps a rank busy while its first micro-batch goes round the ring. How small may it be?",
            "A round may be larger than S. The cap leaves room for that, but not "
            "for one round of everything.",
            "The S in the warm-up's (v − 1)·S is the size of a round. "
            "Which round must the warm-up allow for?",
        ],
        reward=partial(draw_and_train, arguments=(2, 5, 2)),
    ),
}
