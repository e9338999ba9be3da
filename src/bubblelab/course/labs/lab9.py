"""Lab 9: a small project. Count a design's memory, choose one, predict its step, and run it on PyTorch."""

from bisect import bisect_left
from itertools import pairwise
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...analysis.costs import Costs
from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...schedules.catalog import schedule
from ...schedules.schedule import Schedule
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, table, unseen
from ..checking.guard import guarded
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, toy

MENU = {"gpipe": 1, "1f1b": 1, "zb_h1": 1, "interleaved": 2}  # each with its v
CHUNKS = MENU | {"zb_v": 2}
PROJECT = {
    "work": [1, 4, 4, 4, 4, 4, 4, 9],
    "weights": [20, 6, 6, 6, 6, 6, 6, 20],
    "kept": [1, 4, 4, 4, 4, 4, 4, 6],
    "stages": 3,
    "microbatches": 6,
}
SMALL = {"work": [2, 1, 3, 1, 2, 4], "weights": [5, 2, 2, 2, 2, 5], "kept": [1, 3, 3, 3, 3, 2]}
RIVALS = 30  # designs picked at random, which set a drawn case's deadline


def _totals(values: list[int], cuts: list[int]) -> list[int]:
    return [sum(values[start:stop]) for start, stop in pairwise(cuts)]


def _overflows(
    made: Schedule, cuts: list[int], weights: list[int], kept: list[int], room: float, frees: str = "BW"
) -> list[bool]:
    """For each rank, whether the activations alive at some moment of the timeline do not fit in `room`."""
    fixed = _totals(weights, cuts)
    sizes = _totals(kept, cuts)
    verdicts = []
    for row in simulate(made).rows:
        born = {(e.action.stage, e.action.microbatch): e.start for e in row if e.action.kind == "F"}
        gone = {(e.action.stage, e.action.microbatch): e.end for e in row if e.action.kind in frees}
        alive = [
            [stage for stage, m in born if born[stage, m] <= now < gone[stage, m]] for now in born.values()
        ]
        free = room - sum(fixed[stage] for stage in {stage for stage, _ in born})
        verdicts.append(any(sum(sizes[stage] for stage in stages) > free for stages in alive))
    return verdicts


def check_memory(attempt: Attempt, name: str, stages: int, microbatches: int, cuts: list[int]) -> None:
    made = schedule(name, stages, microbatches, CHUNKS[name])
    rng = Random(cuts[-1])
    weights = rng.choices(range(10, 30), k=cuts[-1])
    kept = rng.choices(range(1, 10), k=cuts[-1])
    found = expect.numbers(
        attempt.call(made, cuts, weights, kept), *(f"rank {rank}'s peak" for rank in range(stages))
    )

    def fault(weights: list[int], frees: str) -> str | None:
        """A peak is the room in which a rank fits, while it would not in any less."""
        for rank, peak in enumerate(found):
            if _overflows(made, cuts, weights, kept, peak, frees)[rank]:
                return f"rank {rank} needs more than {peak:g}"
            if not _overflows(made, cuts, weights, kept, peak - 1e-6, frees)[rank]:
                return f"rank {rank} never needs as much as {peak:g}"
        return None

    problem = fault(weights, "BW")
    if problem is None:
        return
    if not fault([0] * len(weights), "BW"):
        advice = "The weights take memory too."
    elif not fault(weights, "BI"):
        advice = "An I frees nothing: the activations stay until the W."
    elif name.startswith("zb"):
        advice = "Each W frees what its own forward kept, and a rank stores the weights of all its chunks."
    else:
        advice = "A rank stores the weights of all its chunks, and a forward adds what its own chunk keeps."
    got = ", ".join(f"{peak:g}" for peak in found)
    raise Wrong(f"With weights={weights} and kept={kept} it gave [{got}], but {problem}.\n{advice}")


def _timeline(made: Schedule, cuts: list[int], work: list[int], transfer: float) -> Trace:
    return simulate(made, Costs(_totals(work, cuts), message_bytes=transfer, bandwidth=1))


def _design(answer: object, layers: int, stages: int, microbatches: int) -> tuple[Schedule, list[int]]:
    if not isinstance(answer, list | tuple) or len(answer) != 2 or answer[0] not in list(MENU):
        raise Wrong(f"Expected (name, cuts), with a name from {', '.join(MENU)}; got {answer!r:.60}.")
    name, cuts = answer
    count = stages * MENU[name]
    listed = isinstance(cuts, list | tuple) and all(isinstance(cut, int) for cut in cuts)
    if not listed or len(cuts) != count + 1:
        raise Wrong(
            f"{name} has {count} virtual stages, so it needs {count + 1} boundaries; got {cuts!r:.60}."
        )
    expect.rising_cuts(cuts, layers, "virtual stage")
    return schedule(name, stages, microbatches, MENU[name]), list(cuts)


def check_design(
    attempt: Attempt,
    cap: int,
    transfer: float,
    deadline: float,
    work: list[int],
    weights: list[int],
    kept: list[int],
    stages: int,
    microbatches: int,
) -> None:
    def fits(schedule: Schedule, cuts: list[int]) -> bool:
        return not any(_overflows(schedule, cuts, weights, kept, cap))

    answer = attempt.call(work, stages, microbatches, transfer, fits)
    answer = expect.plain(answer)
    made, cuts = _design(answer, len(work), stages, microbatches)
    trace = _timeline(made, cuts, work, transfer)
    overflows = _overflows(made, cuts, weights, kept, cap)
    if any(overflows):
        problem = f"{answer} does not fit: rank {overflows.index(True)} needs more than the cap of {cap}."
        raise expect.fault(problem, trace)
    if trace.makespan > deadline + 1e-9:
        unqueued = simulate(made, Costs(_totals(work, cuts), comm=transfer))
        if unqueued.makespan <= deadline:
            advice = (
                "It would be fast enough if messages never queued, as with `comm=`. A link carries one at "
                "a time: give Costs `message_bytes` and `bandwidth`, as the first try does."
            )
        elif _timeline(made, cuts, work, 0).makespan <= deadline:
            advice = "Did you count the link? And the most even cut is not always the fastest one that fits."
        else:
            advice = "Try every schedule with every cut: the most even is not always the fastest that fits."
        problem = f"{answer} fits, but takes {trace.makespan:g}, and another design takes {deadline:g}."
        raise expect.fault(f"{problem}\n{advice}", trace)


def _draw_design(rng: Random, layers: int, stages: int, microbatches: int) -> tuple[Schedule, list[int]]:
    name = rng.choice(list(MENU))
    made = schedule(name, stages, microbatches, MENU[name])
    return made, [0, *sorted(rng.sample(range(1, layers), made.virtual_stages - 1)), layers]


def _draw_project(rng: Random) -> Case:
    """One random design just fits in the cap, and the deadline is that of the fastest rival within it."""
    layers = rng.randint(6, 8)
    stages = rng.randint(2, 3)
    microbatches = 6
    work, weights, kept = (rng.choices(range(1, 10), k=layers) for _ in range(3))
    transfer = rng.randint(0, 12)
    rivals = [_draw_design(rng, layers, stages, microbatches) for _ in range(RIVALS)]
    rooms = range(sum(weights) + microbatches * sum(kept) + 1)
    cap = bisect_left(rooms, True, key=lambda room: not any(_overflows(*rivals[0], weights, kept, room)))
    fitting = [rival for rival in rivals if not any(_overflows(*rival, weights, kept, cap))]
    return dict(zip(PROJECT, (work, weights, kept, stages, microbatches))) | {
        "cap": cap,
        "transfer": transfer,
        "deadline": min(_timeline(*rival, work, transfer).makespan for rival in fitting),
    }


def check_forecast(
    attempt: Attempt, stages: int, microbatches: int, forward_ms: int, megabytes: int, gigabits: int
) -> None:
    def step(costs: Costs) -> float:
        return simulate(schedule("gpipe", stages, microbatches), costs).makespan

    transfer, fast, slow = expect.numbers(attempt.call(), "a transfer", "the step", "the slow link's step")
    time = 8 * megabytes / gigabits
    mistakes = {"The link's speed is in bits, and the message's size in bytes.": time / 8}
    expect.near(
        transfer, time, "A transfer", mistakes, "Divide bits by bits a second, and give milliseconds."
    )
    for found, each, what in [(fast, time, "The step"), (slow, 4 * time, "The slow link's step")]:
        mistakes = {
            "That is the step with a free link.": step(Costs(forward_ms)),
            "Transfers queue: a link slower than a stage sets the pace.": step(Costs(forward_ms, comm=each)),
        }
        advice = "Time the forwards and then the backwards, each as a line of stages and links."
        expected = step(Costs(forward_ms, message_bytes=each, bandwidth=1))
        expect.near(found, expected, what, mistakes, advice)


def _draw_link(rng: Random) -> Case:
    """A transfer is shorter than a forward; on the slow link it lies between a forward and a backward."""
    forward = rng.choice([40, 48, 56, 64])
    gigabits = rng.choice([8, 16, 24])
    return {
        "stages": rng.randint(3, 6),
        "microbatches": rng.randint(8, 16),
        "forward_ms": forward,
        "megabytes": rng.randint(forward // 3, forward // 2 - 2) * gigabits // 8,
        "gigabits": gigabits,
    }


def check_padding(attempt: Attempt, real: list[int]) -> None:
    length = max(real)
    count = len(real)
    logits = toy.randn(count, length, toy.WIDTH)
    targets = toy.randn(count, length, toy.WIDTH, seed=1).argmax(2)
    targets[torch.arange(length) >= torch.tensor(real)[:, None]] = -100
    # Two sequences in a micro-batch, so that scaling by the number of sequences cannot pass for M.
    logits = logits.repeat_interleave(2, 0)
    targets = targets.repeat_interleave(2, 0)

    def as_pytorch_does(loss_fn: Answer) -> tuple[Tensor, Tensor | None]:
        leaf = logits.clone().requires_grad_()
        losses = [loss_fn(*pair) for pair in zip(leaf.chunk(count), targets.chunk(count))]
        for m, each in enumerate(losses):
            # PyTorch's runtime takes a loss with no graph from any micro-batch but the first.
            if not (isinstance(each, Tensor) and (each.requires_grad or (m > 0 and not real[m]))):
                advice = (
                    "A number, or `.item()`, has no graph."
                    if real[m]
                    else "It is all padding, but cannot be skipped: the stage before waits for its gradient."
                )
                raise Wrong(f"Micro-batch {m}'s loss is {each!r:.60}, which has no backward.\n{advice}")
        loss = torch.stack(losses).mean()
        loss.backward()
        return loss.detach(), leaf.grad

    def mean(scores: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(scores.flatten(0, 1), wanted.flatten())

    def script(answer: Answer) -> tuple[Tensor, Tensor | None]:
        loss_fn = answer(targets.clone(), count)
        if not callable(loss_fn):
            raise Wrong(f"Expected a function of the logits and the targets; got {loss_fn!r:.60}.")
        return as_pytorch_does(guarded(loss_fn, may_use=()))

    loss, grad = attempt.run(script)
    if loss.isnan():
        raise Wrong("The loss is NaN. A micro-batch that is all padding has no mean, but it has a sum.")
    leaf = logits.clone().requires_grad_()
    expected = mean(leaf, targets)
    mistakes = {
        "That is a mean of means, in which every micro-batch counts alike.": as_pytorch_does(mean)[0],
        "PyTorch divides by M afterwards, so this has been divided by M twice.": expected.detach() / count,
    }
    advice = "Count the real targets only: those other than -100, with 0 among them."
    expect.same(loss, expected.detach(), "The mean of the losses", mistakes, advice)
    expect.same(grad, torch.autograd.grad(expected, leaf)[0], "Its gradient")


def check_accumulation(
    attempt: Attempt, name: str, stages: int, microbatches: int, steps: int, seed: int = 0
) -> None:
    made = schedule(name, stages, microbatches, CHUNKS[name])
    model = toy.blocks(made.virtual_stages)
    last = made.virtual_stages - 1
    batches = [toy.batch(2 * microbatches, seed + step) for step in range(steps)]

    def script(answer: Answer, rank: int, ranks: int) -> dict[int, Tensor | None]:
        chunks: dict[int, nn.Module] = {k: model[k] for k in range(last + 1) if made.placement[k] == rank}
        answer(
            chunks, made, [(x if 0 in chunks else None, y if last in chunks else None) for x, y in batches]
        )
        return {k: toy.gradient(chunk) for k, chunk in chunks.items()}

    parts = exchange.launch(attempt, script, stages, "Every rank must call step once for each batch.")
    found = {k: grad for part in parts for k, grad in part.items()}
    for k in reversed(range(last + 1)):
        each = torch.stack([toy.one_process(model, *batch)[k] for batch in batches])
        shrunk = torch.stack([grad / microbatches ** (steps - 1 - i) for i, grad in enumerate(each)])
        mistakes = {
            "Each step divides all of .grad by M, also what earlier steps left there.": shrunk.sum(0),
            "Only the last batch's gradient is left.": each[-1],
            "That is the mean over the batches; leave their sum.": each.mean(0),
        }
        advice = "No backward reached it." if found[k] is None else "Look at .grad after each step."
        expect.same(found[k], each.sum(0), f"Virtual stage {k}'s gradient", mistakes, advice)


def _draw_cut(rng: Random) -> Case:
    name = rng.choice(list(CHUNKS))
    stages = rng.randint(2, 4)
    cuts = [0, *sorted(rng.sample(range(1, 12), stages * CHUNKS[name] - 1)), 12]
    return {"name": name, "stages": stages, "microbatches": rng.randint(2, 8), "cuts": cuts}


RUNS = table("name stages microbatches steps", ("1f1b", 2, 3, 2), ("zb_v", 2, 4, 3), ("interleaved", 3, 2, 2))
OTHER_RUN = unseen(pick(name=list(CHUNKS), stages=[2, 3], microbatches=range(2, 6), steps=[2, 3]), RUNS)

EXERCISES = [
    Exercise(
        "design_memory",
        4,
        check_memory,
        cases=[
            {"name": "1f1b", "stages": 2, "microbatches": 3, "cuts": [0, 1, 3]},
            {"name": "gpipe", "stages": 2, "microbatches": 3, "cuts": [0, 2, 3]},
            {"name": "1f1b", "stages": 4, "microbatches": 2, "cuts": [0, 1, 2, 3, 4]},
            {"name": "zb_h1", "stages": 3, "microbatches": 4, "cuts": [0, 2, 3, 5]},
            {"name": "interleaved", "stages": 2, "microbatches": 4, "cuts": [0, 1, 4, 5, 7]},
            {"name": "zb_v", "stages": 3, "microbatches": 6, "cuts": [0, 1, 3, 4, 7, 8, 10]},
        ],
        draw=_draw_cut,
        hints=[
            "First add up the weights and the kept activations of each virtual stage.",
            "A rank's chunks differ in size, so a count of them is not enough. Keep a running total.",
            "Which kinds of action raise that total, which lower it, and which leaves it alone?",
        ],
    ),
    Exercise(
        "choose_design",
        5,
        check_design,
        cases=[
            PROJECT | {"cap": 80, "transfer": 0, "deadline": 250},
            PROJECT | {"cap": 60, "transfer": 2, "deadline": 261},
            PROJECT | {"cap": 55, "transfer": 2, "deadline": 357},
            PROJECT | {"cap": 55, "transfer": 6, "deadline": 381},
            # Links so slow that messages queue, which changes the winner.
            SMALL | {"stages": 2, "microbatches": 4, "cap": 41, "transfer": 12, "deadline": 133},
            SMALL | {"stages": 3, "microbatches": 5, "cap": 34, "transfer": 12, "deadline": 172},
            PROJECT | {"cap": 90, "transfer": 20, "deadline": 412},  # GPipe's turn to win
        ],
        draw=_draw_project,
        may_use=["schedule", "simulate"],
        hints=[
            "How many designs are there for 8 layers? Few enough to simulate them all.",
            "itertools.combinations gives every choice of inner boundaries. How many does each v need?",
            "The costs have one forward for each virtual stage, and the link as the exercise gives it.",
        ],
    ),
    Exercise(
        "forecast_link",
        3,
        check_forecast,
        given=_draw_link,
        hints=[
            "Under GPipe the backwards start when the last forward has ended. Time the two halves apart.",
            "A link is like one more stage: it takes one micro-batch at a time.",
            "Lesson 5 gives the time of a line of unequal stages. Which is the slowest in each half?",
        ],
    ),
    Exercise(
        "loss_for_padding",
        3,
        check_padding,
        cases=[{"real": [3, 1]}, {"real": [2, 5, 4]}, {"real": [7, 1, 0, 3]}, {"real": [0, 4, 2]}],
        later_cases=1,
        draw=lambda rng: {"real": [6, *rng.choices(range(6), k=rng.randint(1, 5))]},
        hints=[
            "Every real token should count the same, whichever micro-batch it is in.",
            "The outer function sees the whole batch's targets. What can it count once?",
            "Write the whole batch's loss as a sum over micro-batches. What does PyTorch do to that sum?",
        ],
    ),
    Exercise(
        "accumulate_on_pytorch",
        5,
        check_accumulation,
        cases=RUNS,
        draw=lambda rng: OTHER_RUN(rng) | {"seed": rng.choice(SEEDS)},
        may_use=["to_pytorch"],
        hints=[
            "Build the stages and the runtime once. A rank may have inputs, targets, both or neither.",
            "Run the same batch twice, and print one .grad after each step. Has it doubled?",
            "The division at the end of a step touches whatever is in .grad. Where else could a sum wait?",
        ],
    ),
]
