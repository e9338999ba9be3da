"""Lab 13: forecast a run, extend a planner's memory and step, cut a sequence, and design a job."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from random import Random

import torch
from torch import Tensor

from ...analysis.costs import Costs
from ...analysis.planner import Plan, as_model, plan
from ...analysis.planner.cluster import Cluster
from ...analysis.planner.layout import Layout
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.catalog import schedule
from ...schedules.schedule import Schedule
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, toy

PEAK = 989e12  # FLOP/s
DAY = 86_400  # seconds
HEAD_SIZE = 4
TRIALS = 6
TOKENS = 10**12  # that a designed job trains on
SPARE_HOURS = 1.06  # the budget, over the GPU-hours of the planner's best layout
SPARE_DAYS = 1.4  # the deadline, over that layout's days. Half of its GPUs cannot meet it.
SIZES = ("gpus", "T", "C", "S", "v")


def check_forecast(attempt: Attempt, **run: int) -> None:
    names = ("The parameters", "The work for a token", "The MFU", "The time in days")
    billions, gigaflops, percent, days = expect.numbers(attempt.call(), *(name.lower() for name in names))

    def weights(experts: int) -> float:
        return run["layers"] * run["width"] * (4 * run["width"] + experts * 3 * run["expert_width"]) / 1e9

    stored = weights(run["experts"])
    used = weights(run["active"])
    mistakes = {"Those are the ones that one token uses. Every expert must be stored.": used}
    expect.near(billions, stored, names[0], mistakes, "Count one layer's matrices, and answer in billions.")

    attention = 12 * run["layers"] * run["length"] * run["width"] / 1e9
    work = 6 * used + attention
    mistakes = {
        "A token meets only the experts that it is sent to.": 6 * stored + attention,
        "Attention's scores are work too, though they have no weights.": 6 * used,
        "MFU counts all of attention, with the half that the mask hides.": 6 * used + attention / 2,
        "That is the forward alone.": work / 3,
    }
    expect.near(gigaflops, work, names[1], mistakes, "Count the forward and the backward, in GFLOPs.")

    rate = run["batch"] * run["length"] / run["step_seconds"]
    share = 1e9 * work * rate / (run["gpus"] * PEAK)
    mistakes = {"Answer in per cent.": share}
    expect.near(percent, 100 * share, names[2], mistakes, "What could all the GPUs have done in one step?")

    needed = 1e12 * run["trillions"] / rate / DAY
    mistakes = {"That is with every GPU at its peak.": needed * share}
    expect.near(days, needed, names[3], mistakes, "How many steps are there? The batch counts sequences.")


def _fullest(
    kinds: str, forward: list[int], whole: int, layers: int, pile_up: bool = False, rebuilds: bool = True
) -> int:
    """Follow one rank's actions. `forward` has what each layer keeps, and after them any logits."""
    held: list[int] = []
    peak = 0
    for kind in sorted(kinds, reverse=True) if pile_up else kinds:
        if kind == "F":
            held += forward
            peak = max(peak, sum(held))
            continue
        for place in reversed(range(len(forward))):
            if rebuilds and place < layers:
                held[-1] = whole
            peak = max(peak, sum(held))
            held.pop()
    return peak


def check_memory(
    attempt: Attempt, layers: list[int], recomputed: list[int], microbatches: int, sizes: dict[str, int]
) -> None:
    stages = len(layers)
    names = [f"rank {rank}'s peak" for rank in range(stages)]
    peaks = expect.numbers(attempt.call(layers, recomputed, microbatches, sizes), *names)
    for rank, row in enumerate(schedule("1f1b", stages, microbatches).rows):
        is_last = rank == stages - 1
        tables = sizes["table"] * ((rank == 0) + is_last)
        state = layers[rank] * sizes["state"] + tables
        kept = [sizes["input"]] * recomputed[rank] + [sizes["kept"]] * (layers[rank] - recomputed[rank])
        forward = kept + [sizes["logits"]] * is_last
        follow = partial(_fullest, whole=sizes["kept"], layers=layers[rank])
        kinds = "".join(action.kind for action in row)
        peak = state + follow(kinds, forward)
        at_rest = state + follow(kinds, forward, rebuilds=False)
        mistakes = {
            "The first rank holds the embedding, and the last the head.": peak - tables,
            "A single rank holds both the embedding and the head.": peak - tables / 2,
            "The last rank also keeps the logits.": state + follow(kinds, kept),
            "A recomputed layer is whole again while its backward runs.": at_rest,
            "By the time that a layer is recomputed, what came after it has been freed.": (
                at_rest + sizes["kept"] - sizes["input"]
            ),
            "That is GPipe's. Under 1F1B a rank frees a micro-batch before it takes another.": (
                state + follow(kinds, forward, pile_up=True)
            ),
            "A rank cannot hold more micro-batches than there are.": (
                state + follow("F" * (stages - rank) + "B", forward)
            ),
        }
        advice = "Take the moment when the rank holds most micro-batches, then follow the next backward."
        expect.near(peaks[rank], peak, f"Rank {rank}'s peak", mistakes, advice)


def _draw_memory(rng: Random) -> Case:
    layers = rng.choices(range(1, 6), k=rng.randint(3, 6))
    return {
        "layers": layers,
        "recomputed": [rng.choice([count, rng.randint(0, count)]) for count in layers],
        "microbatches": rng.randint(2, 8),
        "sizes": MEGABYTES | {"kept": rng.randrange(400, 900, 50), "logits": rng.randrange(100, 900, 50)},
    }


def _link_is_done(trace: Trace, seconds: list[int], rank: int, kinds: str, queues: bool = True) -> float:
    """A link cannot finish before any one transfer is ready, and it and all the later ones have been sent."""
    ready = {event.action.stage: event.end for event in trace.rows[rank] if event.action.kind in kinds}
    return max(
        time + sum(seconds[other] for other in ready if other == stage or (queues and ready[other] > time))
        for stage, time in ready.items()
    )


def check_overlap(
    attempt: Attempt, name: str, stages: int, microbatches: int, seconds: list[int], late_w: bool = False
) -> None:
    """With `late_w`, the last virtual stage's last W is put off to the end of its row."""
    order = schedule(name, stages, microbatches, len(seconds) // stages)
    if late_w:
        last = len(seconds) - 1, "W", microbatches - 1
        order = Schedule([sorted(row, key=lambda action: action == last) for row in order.rows], name)
    trace = simulate(order, Costs(1, 2))
    step = expect.number(attempt.call(trace, seconds), "The step")
    links = [_link_is_done(trace, seconds, rank, "BW") for rank in range(stages)]
    longest = max(sum(seconds[stage] for stage in {e.action.stage for e in row}) for row in trace.rows)
    mistakes = {
        "That has no overlap, or sends the chunks in a wrong order, such as the order of their "
        "numbers. The first to be complete can leave while the rank is still working.": trace.makespan
        + longest,
        "A rank has one link, so its chunks' transfers wait for each other.": max(
            _link_is_done(trace, seconds, rank, "BW", queues=False) for rank in range(stages)
        ),
        "An I makes no gradients of the weights. Wait for the last W.": max(
            _link_is_done(trace, seconds, rank, "BI") for rank in range(stages)
        ),
        "Rank 0 need not be the last to finish sending.": links[0],
    }
    advice = "When is each chunk's gradient complete, and in which order does that happen?"
    try:
        expect.near(step, max(links), "The step", mistakes, advice)
    except Wrong as wrong:
        raise expect.fault(str(wrong), trace) from None


def _draw_overlap(rng: Random) -> Case:
    stages = rng.randint(2, 4)
    name, chunks = rng.choice([("interleaved", 2), ("interleaved", 3), ("zb_v", 2)])
    seconds = rng.choices(range(1, 15), k=stages * chunks)
    return {"name": name, "stages": stages, "microbatches": 2 * stages, "seconds": seconds}


def _loss(q: Tensor, grad: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    scores = (q @ keys.T / HEAD_SIZE**0.5).masked_fill(~mask, -torch.inf)
    return (scores.softmax(1) @ values * grad).sum()


def check_context(attempt: Attempt, ranks: int, lengths: list[int], seed: int) -> None:
    documents = torch.repeat_interleave(torch.tensor(lengths))
    tokens = len(documents)
    q, k, v, grad = toy.randn(4, tokens, HEAD_SIZE, seed=seed)
    run_of = torch.arange(tokens) * 2 * ranks // tokens
    owner = torch.minimum(run_of, 2 * ranks - 1 - run_of)

    def script(answer: Answer, rank: int, ranks: int) -> object:
        mine = owner == rank

        def loss_of(keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
            shape = (int(mine.sum()), len(keys))
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != shape:
                raise Wrong(f"The mask must be a tensor of booleans of shape {shape}; got {mask!r:.60}.")
            return _loss(q[mine], grad[mine], keys, values, mask)

        return answer(loss_of, k[mine], v[mine], documents.clone(), rank, ranks)

    def gradients(mask: Tensor, queries: Tensor | slice = slice(None)) -> tuple[Tensor, ...]:
        leaves = k.clone().requires_grad_(), v.clone().requires_grad_()
        return torch.autograd.grad(_loss(q[queries], grad[queries], *leaves, mask[queries]), leaves)

    causal = torch.ones(tokens, tokens, dtype=torch.bool).tril()
    allowed = torch.block_diag(*(causal[:length, :length] for length in lengths))
    deadlock = "Every rank must make the same collectives, in the same order."
    for rank, result in enumerate(exchange.launch(attempt, script, ranks, deadlock)):
        expect.items(result, 2, f"the gradients of k and of v from rank {rank}")
        mine = owner == rank
        slips = {
            "That is from this rank's queries alone. Other ranks' queries look at its keys too.": gradients(
                allowed, mine
            ),
            "A token sees the documents before its own.": gradients(causal),
            "A token sees the later tokens of its document.": gradients(allowed | allowed.T),
            "A token does not see itself.": gradients(allowed.tril(-1)),
            "The mask is inverted: True must mean that a token may look.": gradients(~allowed),
            "That is a mean over the ranks, and the loss is their sum.": [
                each / ranks for each in gradients(allowed)
            ],
        }
        advice = "Gathered keys stand in the order of the ranks, not of the sequence. Where does each belong?"
        for i, (name, expected) in enumerate(zip("kv", gradients(allowed))):
            mistakes = {text: both[i][mine] for text, both in slips.items()}
            expect.same(result[i], expected[mine], f"Rank {rank}'s gradient of {name}", mistakes, advice)


def _draw_context(rng: Random) -> Case:
    first, second = sorted(rng.sample(range(1, 24), 2))
    lengths = [first, second - first, 24 - second]
    return {"ranks": rng.randint(2, 3), "lengths": lengths, "seed": rng.choice(SEEDS)}


def _plan(model: str, length: int, batch: int, gpus: int) -> Plan:
    return plan(model, Cluster(gpus, gpu="h100"), batch, length, microbatch=1)


@cache
def _job(model: str, length: int, batch: int, scale: int) -> dict[str, float]:
    """The limits are set from the planner's best layout on `scale` GPUs, so they can always be met."""
    layouts = _plan(model, length, batch, scale).layouts
    days = next(each for each in layouts if each.zero == 1 and not each.recompute).days(TOKENS)
    shape = as_model(model)
    return {
        "layers": shape.layers,
        "width": shape.hidden,
        "kv_width": shape.key_value_width // 2,
        "mlp_width": shape.mlp,
        "vocabulary": shape.vocab,
        "length": length,
        "batch": batch,
        "tokens": TOKENS,
        "days": round(SPARE_DAYS * days, 1),
        "gpu_hours": round(SPARE_HOURS * days * 24 * scale),
    }


def _estimate(plan_on: Callable[[int], Plan], design: object) -> tuple[int, Layout]:
    """The design's GPUs, and the planner's estimate of it."""
    sizes = expect.numbers(design, *SIZES)
    if not all(size.is_integer() for size in sizes):
        raise Wrong(f"The sizes must be whole numbers; got {sizes}.")
    gpus, tensor, context, stages, chunks = map(int, sizes)
    try:
        return gpus, plan_on(gpus).estimate(tensor, stages, chunks, context=context)
    except ValueError as error:
        raise Wrong(f"{_described(design)} cannot be launched. {error}") from None


def _described(design: object) -> str:
    return ", ".join(f"{name}={size:.0f}" for name, size in zip(SIZES, expect.numbers(design, *SIZES)))


def _designed(attempt: Attempt, job: Mapping[str, float], plan_on: Callable[[int], Plan]) -> object:
    def script(answer: Answer) -> object:
        tried = []

        def trial(gpus: int, T: int, C: int, S: int, v: int) -> tuple[float, float]:
            tried.append((gpus, T, C, S, v))
            if len(tried) > TRIALS:
                raise Wrong(
                    f"It asks for more than {TRIALS} trials, after {tried[:TRIALS]}.\n"
                    "Rank the layouts with an estimate of your own, and try only the best."
                )
            _, layout = _estimate(plan_on, tried[-1])
            return layout.memory_gb, layout.days(TOKENS)

        return answer(dict(job), trial)

    return attempt.run(script)


def check_design(attempt: Attempt, model: str, length: int, batch: int, scale: int) -> None:
    job = _job(model, length, batch, scale)
    plan_on = partial(_plan, model, length, batch)
    design = _designed(attempt, job, plan_on)
    gpus, layout = _estimate(plan_on, design)
    days = layout.days(TOKENS)
    if not layout.fits:
        if layout.activations_gb > layout.memory_gb / 2:
            advice = "Most of it is activations. Which axes divide those?"
        else:
            advice = "Most of it is weights, gradients and Adam. Which axes divide those?"
        raise Wrong(f"{_described(design)} needs {layout.memory_gb:.1f} GB, and a GPU has 80.\n{advice}")
    if (hours := days * 24 * gpus) > job["gpu_hours"]:
        if layout.bubble > SPARE_HOURS - 1:
            advice = f"Its bubble is {layout.bubble:.0%}, with M={layout.microbatches}. What would shrink it?"
        else:
            advice = "Its bubble is small. Are its chunks uneven, or is it cut finer than it needs to be?"
        raise Wrong(
            f"{_described(design)} takes {hours:,.0f} GPU-hours, and the budget is {job['gpu_hours']:,}.\n"
            f"{advice}"
        )
    if days > job["days"]:
        raise Wrong(
            f"{_described(design)} takes {days:.1f} days, and the deadline is {job['days']}.\n"
            "It is efficient enough, but has too few GPUs."
        )


def reward_design(attempt: Attempt) -> None:
    model, length, batch, scale = DESIGN_CASES[-1].values()
    job = _job(model, length, batch, scale)
    plan_on = partial(_plan, model, length, batch)
    design = _designed(attempt, job, plan_on)
    gpus, layout = _estimate(plan_on, design)
    days = layout.days(TOKENS)
    print(f"Your design for {as_model(model).name}: {_described(design)}.")
    print(f"Estimated: {layout.memory_gb:.0f} GB a GPU, an MFU of {layout.mfu:.0%}, and {days:.0f} days.")
    print(f"It spends {days * 24 * gpus / job['gpu_hours']:.0%} of the budget.")


MEGABYTES = {"state": 900, "table": 700, "kept": 500, "input": 40, "logits": 300}
DESIGN_CASES: list[Case] = [
    {"model": "llama3-8b", "length": 8192, "batch": 256, "scale": 32},
    {"model": "llama3-70b", "length": 8192, "batch": 512, "scale": 512},
    {"model": "llama3-70b", "length": 65536, "batch": 64, "scale": 256},
    {"model": "llama3-405b", "length": 8192, "batch": 1024, "scale": 2048},
]
HIDDEN_DESIGNS: list[Case] = [
    {"model": model, "length": length, "batch": tokens // length, "scale": scale}
    for model, scale in [("llama3-8b", 64), ("llama3-70b", 1024), ("llama3-405b", 4096)]
    for length in (8192, 16384, 32768)
    for tokens in (2**23, 2**24)
]

EXERCISES = [
    Exercise(
        "forecast_run",
        3,
        check_forecast,
        given=pick(
            layers=range(40, 65, 4),
            width=[4096, 5120],
            experts=[64, 96, 128],
            active=[6, 8],
            expert_width=[1536, 2048],
            length=8192,
            batch=2048,
            gpus=1024,
            step_seconds=range(8, 12),
            trillions=range(5, 16),
        ),
        hints=[
            "Count one layer twice: the weights that it stores, and the weights that one token meets.",
            "The lesson's FLOPs have two terms. Only one of them changes for a mixture of experts.",
            "Find the tokens a second of the whole job. Both the MFU and the days follow from that.",
        ],
    ),
    Exercise(
        "memory_by_rank",
        4,
        check_memory,
        cases=[
            {"layers": layers, "recomputed": recomputed, "microbatches": microbatches, "sizes": MEGABYTES}
            for layers, recomputed, microbatches in [
                ([2, 1], [0, 0], 4),
                ([2, 3, 2], [2, 1, 2], 6),
                ([3, 4, 4, 2], [1, 4, 0, 1], 2),
                ([3], [3], 2),
            ]
        ],
        draw=_draw_memory,
        hints=[
            "Start with no recomputation. How many micro-batches does rank r hold under 1F1B, if M is small?",
            "Work out what one micro-batch leaves on the rank, once its forward is over.",
            "A backward starts at the rank's end. How much has it freed when it reaches a recomputed layer?",
        ],
    ),
    Exercise(
        "step_with_overlap",
        3,
        check_overlap,
        cases=[
            {"name": "interleaved", "stages": 2, "microbatches": 2, "seconds": [2, 2, 3, 3]},
            {"name": "interleaved", "stages": 2, "microbatches": 4, "seconds": [7, 7, 7, 7, 7, 7]},
            {"name": "1f1b", "stages": 3, "microbatches": 4, "seconds": [2, 2, 9]},
            {"name": "zb_v", "stages": 3, "microbatches": 6, "seconds": [5, 1, 2, 8, 3, 4]},
            {"name": "zb_v", "stages": 2, "microbatches": 4, "seconds": [5, 1, 1, 5], "late_w": True},
        ],
        draw=_draw_overlap,
        hints=[
            "Take one rank at a time. For each of its virtual stages, when does its last action end?",
            "Keep the time at which the rank's link is next free. A transfer waits for it and its data.",
            "The transfers do not go in the order of the stages' numbers. Which chunk is finished first?",
        ],
    ),
    Exercise(
        "context_gradients",
        5,
        check_context,
        cases=[
            {"ranks": 2, "lengths": [8], "seed": 0},
            {"ranks": 3, "lengths": [5, 11, 2], "seed": 1},
        ],
        draw=_draw_context,
        hints=[
            "Write a helper that lists any rank's places in the sequence. The mask compares such places.",
            "Autograd does not follow a collective. Make the gathered keys and values leaves of their own.",
            "Each rank then has one term of the gradient of every key. What is the mirror of an all-gather?",
        ],
    ),
    Exercise(
        "design_job",
        5,
        check_design,
        cases=DESIGN_CASES,
        draw=lambda rng: rng.choice(HIDDEN_DESIGNS),
        hints=[
            "A design that spent the whole budget and ended on the deadline would have how many GPUs?",
            "List the layouts, drop those that your estimate of memory rules out, and sort the rest by time.",
            "The context axis is not free here. Try it last, and leave each GPU some thousands of tokens.",
            "Your estimate need only get the order about right. Let the trials say which layouts fit.",
        ],
        may_use=["schedule", "simulate"],
        reward=reward_design,
    ),
]
