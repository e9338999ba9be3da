"""Lab 11: memory from lifespans, a V for uneven links, tokens sent to two experts, and a pair's order."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from random import Random

import torch
from torch import Tensor

import bubblelab as bl

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...schedules.actions import Action
from ...schedules.schedule import Schedule
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, table
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, rewards, toy

Life = tuple[int, int, int]  # of an activation: when its F starts, its I ends and its W ends
Block = dict[tuple[int, str], int]  # the slot of micro-batch 0's action, by virtual stage and kind
PERIOD = 6  # F, I and W, on each of a rank's two chunks


def _expert_job(rng: Random) -> Case:
    forward = rng.randint(20, 30)
    return {
        "stages": rng.randint(4, 9),
        "experts": rng.choice([4, 8, 16]),
        "tokens": rng.choice([2048, 4096, 8192]),
        "width": rng.choice([2048, 4096, 7168]),
        "f_ms": forward,
        "i_ms": forward,  # the formula is exact where I = F and W is no longer
        "w_ms": forward - rng.randint(1, 5),
        "messages_ms": rng.randint(8, 19),
        "held_mb": 100 * rng.randint(6, 20),
    }


def check_forecast(attempt: Attempt, **job: int) -> None:
    sent, idle, peak = expect.numbers(attempt.call(), "the MB sent", "the idle time", "the peak memory")
    routed = 2 * job["tokens"] * job["width"] * 2 / 1e6
    leaving = routed * (1 - 1 / job["experts"])
    mistakes = {
        "What a device routes to its own expert does not leave it.": routed,
        "Each token goes to two experts, and each number takes two bytes.": leaving / 2,
        "That counts the way back too.": 2 * leaving,
    }
    expect.near(sent, leaving, "The MB sent", mistakes, "Count the copies of tokens that leave one device.")

    others = job["stages"] - 1
    messages = job["messages_ms"]
    without_messages = others * (job["f_ms"] + 2 * job["i_ms"] - job["w_ms"])
    wanted = without_messages + others * messages
    mistakes = {
        "A backward that runs alone has nothing to hide its messages behind.": without_messages,
        "In a pair the messages are hidden.": wanted + 2 * others * messages,
        "B is the whole backward, with its W.": wanted - others * job["w_ms"],
    }
    expect.near(idle, wanted, "The idle time", mistakes, "Work out B and F&B first. PP is 2S.")

    chunks = 2 * job["stages"] + 1
    mistakes = {"That is 1F1B's peak. DualPipeV holds a little more.": (chunks - 1) * job["held_mb"]}
    expect.near(peak, chunks * job["held_mb"], "The peak memory", mistakes, "Count chunks: a rank has two.")


def _held_at(time: int, lives: Sequence[Life], period: int, kept: float) -> float:
    held = 0.0
    for start, input_done, end in lives:
        for moment in range(start, end):
            if (moment - time) % period == 0:
                held += 1 if moment < input_done else kept
    return held


def check_peak(attempt: Attempt, lives: list[Life], period: int, kept: float) -> None:
    peak = expect.number(attempt.call(lives, period, kept), "The peak")
    slots = range(period)
    held = [_held_at(slot, lives, period, kept) for slot in slots]
    if math.isclose(peak, max(held)):
        return
    mistakes = {
        "Between its I and its W an activation counts only as `kept`.": max(
            _held_at(slot, lives, period, 1) for slot in slots
        ),
        "That is the mean over a period. The peak is the fullest moment.": sum(held) / period,
        "The chunks need not be at their fullest at the same moment.": sum(
            max(_held_at(slot, [life], period, kept) for slot in slots) for life in lives
        ),
    }
    fitting = (text for text, value in mistakes.items() if math.isclose(peak, value))
    usual = "Try every chunk's start. Count earlier micro-batches too. What is freed at a moment is not held."
    advice = next(fitting, usual)
    raise Wrong(f"Expected a peak of {max(held):g}; got {peak:g}.\n{advice}")


def _draw_lives(rng: Random) -> Case:
    lives = []
    for _ in range(rng.randint(2, 4)):
        start = rng.randint(0, 20)
        input_done = start + rng.randint(2, 60)
        lives.append((start, input_done, input_done + rng.randint(1, 12)))
    return {"lives": lives, "period": 3 * len(lives), "kept": rng.randint(1, 7) / 8}


def _rank_of(stage: int, stages: int) -> int:
    return min(stage, 2 * stages - 1 - stage)


def _chunk_cap(delays: Sequence[int]) -> int:
    one_way = len(delays) + sum(delays)
    return math.ceil(4 * one_way / PERIOD) + 3  # a micro-batch travels the line four times


def _asked_block(attempt: Attempt, delays: list[int]) -> Block:
    block = expect.plain(attempt.call(delays, _chunk_cap(delays)))
    count = 2 * (len(delays) + 1)
    keys = [(stage, kind) for stage in range(count) for kind in "FIW"]
    if not isinstance(block, dict) or set(block) != set(keys):
        raise Wrong(
            f"Expected a dict with a key (stage, kind) for F, I and W of each of {count} virtual stages; "
            f"got {block!r:.60}."
        )
    for (stage, kind), slot in block.items():
        if not isinstance(slot, int) or not 0 <= slot < 1000:
            raise Wrong(f"The slot of {stage}{kind} must be a whole number from 0 to 999; got {slot!r:.40}.")
    return {key: block[key] for key in keys}


def _require_order(block: Block, delays: Sequence[int]) -> None:
    stages = len(delays) + 1
    path = [(stage, "F") for stage in range(2 * stages)]
    path += [(stage, "I") for stage in reversed(range(2 * stages))]
    needs = list(zip(path, path[1:]))
    needs += [((stage, "I"), (stage, "W")) for stage in range(2 * stages)]
    for before, after in needs:
        low, high = sorted(_rank_of(stage, stages) for stage, _ in (before, after))
        arrival = block[before] + 1 + sum(delays[low:high])
        if block[after] < arrival:
            crossing = f" The link from rank {low} to {high} delays by {delays[low]}." if low < high else ""
            raise Wrong(
                f"{after[0]}{after[1]} is in slot {block[after]}, but needs {before[0]}{before[1]}, "
                f"so it cannot start before slot {arrival}.{crossing}"
            )


def _require_no_collision(block: Block, stages: int) -> None:
    taken: dict[tuple[int, int], str] = {}
    for (stage, kind), slot in block.items():
        rank = _rank_of(stage, stages)
        name = f"{stage}{kind} in slot {slot}"
        other = taken.setdefault((rank, slot % PERIOD), name)
        if other != name:
            raise Wrong(
                f"On rank {rank}, {other} and {name} collide when the block repeats.\n"
                f"A rank's six slots must all differ modulo {PERIOD}."
            )


def _repeated(block: Block, stages: int, microbatches: int) -> Schedule:
    slots = {
        Action(stage, kind, m): slot + PERIOD * m
        for (stage, kind), slot in block.items()
        for m in range(microbatches)
    }
    order = sorted(slots, key=slots.__getitem__)
    return Schedule([[a for a in order if _rank_of(a.stage, stages) == r] for r in range(stages)], "Yours")


def check_block(attempt: Attempt, delays: list[int]) -> None:
    stages = len(delays) + 1
    block = _asked_block(attempt, delays)
    _require_order(block, delays)
    _require_no_collision(block, stages)
    cap = _chunk_cap(delays)
    for rank in range(stages):
        chunks = (rank, 2 * stages - 1 - rank)
        lives = [(block[k, "F"], block[k, "I"] + 1, block[k, "W"] + 1) for k in chunks]
        peak = max(_held_at(slot, lives, PERIOD, 1) for slot in range(PERIOD))
        if peak > cap:
            first, second = (end - start for start, _, end in lives)
            raise Wrong(
                f"Rank {rank} may hold {cap} chunks, but holds {peak:g}: its activations live for {first} "
                f"and {second} slots.\nWait no longer at a link than that link needs, and run each W soon."
            )


def reward_block(attempt: Attempt) -> None:
    delays = [0, 2, 0]
    stages = len(delays) + 1
    trace = simulate(_repeated(_asked_block(attempt, delays), stages, 8), Costs(1, 2, weight=1))
    print(f"Your block for delays of {delays}, repeated 8 times. Here its messages are free.")
    print(f"The ranks hold at most {list(trace.peak_activations)} chunks.")
    rewards.show(bl.plot(trace))


def check_experts(attempt: Attempt, ranks: int, tokens: int, unpopular: int | None, seed: int = 0) -> None:
    """No token chooses the expert on rank `unpopular`."""
    rng = Random(seed)
    weights = [toy.randn(toy.WIDTH, toy.WIDTH, seed=seed + 9 + rank) for rank in range(ranks)]
    xs = [toy.randn(tokens + rank, toy.WIDTH, seed=seed + 20 + rank) for rank in range(ranks)]
    gates = [toy.randn(len(x), 2, seed=seed + 30 + rank).softmax(dim=1) for rank, x in enumerate(xs)]
    popular = [expert for expert in range(ranks) if expert != unpopular]
    choices = [torch.tensor([rng.sample(popular, 2) for _ in x]) for x in xs]

    def script(answer: Answer, rank: int, ranks: int) -> object:
        calls = []

        def expert(rows: Tensor) -> Tensor:
            calls.append(len(rows))
            return torch.tanh(rows @ weights[rank])

        return answer(xs[rank].clone(), choices[rank].clone(), gates[rank].clone(), expert, ranks), calls

    deadlock = "Every rank must make every collective call, even one with no tokens for its expert."
    for rank, (result, calls) in enumerate(exchange.launch(attempt, script, ranks, deadlock)):
        by_expert = xs[rank] @ torch.stack(weights)
        products = by_expert[choices[rank], torch.arange(len(xs[rank]))[:, None]]
        chosen = products.tanh()
        gated_first = torch.tanh(products * gates[rank][:, :, None])
        weighted = chosen * gates[rank][:, :, None]
        last_sent = weighted[torch.arange(len(weighted)), choices[rank].argmax(dim=1)]
        mistakes = {
            "The gates are left out.": chosen.sum(dim=1),
            "That is a plain mean, and the gates are left out.": chosen.mean(dim=1),
            "Each token's second expert is missing, or overwritten by its first.": weighted[:, 0],
            "Each token's first expert is missing, or overwritten by its second.": weighted[:, 1],
            "Those tokens never left: this rank's own expert ran on all of them.": by_expert[rank].tanh(),
            "One result of each token is lost: `out[i] += y` adds only once for a repeated index.": last_sent,
            "A gate weighs an expert's result, and not its input.": gated_first.sum(dim=1),
        }
        advice = "Results come back in the order in which they were sent. Return each to its own token."
        expect.same(result, weighted.sum(dim=1), f"Rank {rank}'s output", mistakes, advice)
        routed = sum(int((each == rank).sum()) for each in choices)
        if len(calls) > 1 or sum(calls) != routed:
            raise Wrong(
                f"Rank {rank}'s expert should run once, on the {routed} tokens that chose it; "
                f"it ran on batches of {calls}.\nSend each token only where it is wanted, with no padding."
            )


# Each piece of a pair, with the piece that it needs.
NEEDS = {
    "F attention": None,
    "F dispatch": "F attention",
    "F expert": "F dispatch",
    "F combine": "F expert",
    "I combine": None,
    "I expert": "I combine",
    "I dispatch": "I expert",
    "I attention": "I dispatch",
    "W expert": "I expert",
    "W attention": "I attention",
}
# The pieces' times, in that order, and the shortest time of the pair.
FASTEST = {
    (2, 2, 2, 2, 2, 2, 2, 2, 2, 2): 12,
    (4, 9, 3, 6, 8, 2, 1, 8, 5, 9): 35,
    (9, 7, 1, 2, 3, 1, 5, 1, 5, 8): 27,
    (7, 7, 7, 8, 3, 6, 2, 1, 3, 8): 32,
    (5, 2, 2, 8, 8, 2, 6, 2, 7, 3): 24,
    (1, 3, 9, 1, 8, 1, 4, 9, 6, 4): 33,
    (3, 7, 2, 9, 7, 9, 6, 9, 7, 3): 37,
    (7, 9, 6, 3, 6, 7, 8, 4, 8, 8): 40,
    (6, 1, 2, 4, 7, 2, 6, 5, 2, 8): 28,
    (3, 2, 1, 2, 1, 2, 4, 5, 2, 2): 16,
    (8, 7, 4, 2, 8, 6, 7, 8, 2, 5): 35,
    (4, 6, 1, 6, 4, 7, 8, 2, 5, 4): 25,
    (5, 9, 2, 7, 2, 6, 2, 8, 1, 3): 27,  # an order in which the device ends soonest takes 33
}


def _resource(piece: str) -> str:
    return "link" if piece.endswith(("dispatch", "combine")) else "device"


def _ends(order: Sequence[str], times: Mapping[str, int]) -> dict[str, int]:
    free = {"device": 0, "link": 0}
    ends: dict[str, int] = {}
    for piece in order:
        needed = NEEDS[piece]
        if needed and needed not in ends:
            raise Wrong(f"{piece!r} needs {needed!r}, which comes after it in your order.")
        start = max(free[_resource(piece)], ends[needed] if needed else 0)
        ends[piece] = start + times[piece]
        free[_resource(piece)] = ends[piece]
    return ends


def check_pair(attempt: Attempt, job: int, scale: int = 1) -> None:
    durations, fastest = list(FASTEST.items())[job]
    times = {piece: scale * duration for piece, duration in zip(NEEDS, durations)}
    order = expect.plain(attempt.call(times))
    if not isinstance(order, list | tuple) or Counter(map(str, order)) != Counter(list(NEEDS)):
        raise Wrong(f"Expected a list with each of the {len(NEEDS)} pieces once; got {order!r:.60}.")
    ends = _ends(order, times)
    if max(ends.values()) > scale * fastest:
        lines = [f"The pair can take {scale * fastest}; yours takes {max(ends.values())}."]
        for resource in ("device", "link"):
            spans = [f"{p} {ends[p] - times[p]}-{ends[p]}" for p in order if _resource(p) == resource]
            lines.append(f"  {resource}: {', '.join(spans)}")
        raise Wrong("\n".join([*lines, "Find where the device waits, or the link. What else could run?"]))


EXERCISES = [
    Exercise(
        "forecast_overlap",
        3,
        check_forecast,
        given=_expert_job,
        hints=[
            "Of a device's copies of tokens, what share is for the expert on that same device?",
            "A lone backward is I, W and its messages, one after another. What is left of them in a pair?",
            "DeepSeek's table counts PP = 2S chunks, and its times and its memory are one chunk's.",
        ],
    ),
    Exercise(
        "steady_peak",
        4,
        check_peak,
        cases=[
            {"lives": [(0, 6, 7)], "period": 3, "kept": 0.5},
            {"lives": [(0, 5, 6)], "period": 3, "kept": 1.0},
            {"lives": [(0, 6, 7), (3, 9, 10)], "period": 6, "kept": 1.0},
            {"lives": [(1, 20, 27), (10, 13, 18)], "period": 6, "kept": 0.25},
            {"lives": [(0, 400, 404), (7, 90, 98), (33, 35, 39)], "period": 9, "kept": 0.75},
        ],
        draw=_draw_lives,
        hints=[
            "Draw one chunk's life as a bar, and the same bar again every `period`. Cut through them.",
            "Once the pipeline is full, what is held repeats. How many moments need you look at?",
            "At one moment, how many micro-batches have begun their F, ended their I, and ended their W?",
        ],
    ),
    Exercise(
        "uneven_block",
        5,
        check_block,
        cases=[
            {"delays": delays}
            for delays in ([0], [1], [0, 2, 0], [0, 0, 0, 5, 0, 0, 0], [1, 0, 3, 0, 0, 2], [0] * 15)
        ],
        draw=lambda rng: {"delays": rng.choices([0, 0, 1, 2, 4], k=rng.randint(4, 12))},
        hints=[
            "Leave the Ws for last. The Fs and Is make four passes over the ranks: down, up, down and up.",
            "Let every pass cross each link as fast as it can. Then only the three turns are left to choose.",
            "Two passes in one direction stay equally far apart. Opposite ones close in by an even number.",
        ],
        reward=reward_block,
    ),
    Exercise(
        "two_experts",
        4,
        check_experts,
        cases=table("ranks tokens unpopular", (3, 4, None), (3, 2, 0), (3, 3, 2)),
        draw=pick(ranks=3, tokens=range(5, 13), unpopular=None, seed=SEEDS),
        hints=[
            "Treat a token with two choices as two copies with one choice each. Sort the copies by expert.",
            "A rank cannot make room for what arrives until it knows how much. Exchange the counts first.",
            "The way back swaps the two lists of counts. Then undo the sort, and add up each token's copies.",
        ],
    ),
    Exercise(
        "order_pair",
        4,
        check_pair,
        cases=[{"job": job} for job in [*range(6), 12]],
        later_cases=1,
        draw=lambda rng: {"job": rng.randrange(6, 12), "scale": rng.randint(2, 9)},
        hints=[
            "First write the clock: given an order, when does each piece end?",
            "No one order suits all times, and starting whatever is ready can hold up something urgent.",
            "Few of the 10! orders put each piece after the one that it needs. Build only those.",
        ],
    ),
]
