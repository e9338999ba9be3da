"""Lab 8: who talks to whom on a mesh, how much they say, and two computations cut across ranks."""

from math import prod
from random import Random
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...analysis.planner import plan
from ...analysis.planner.cluster import Cluster
from ...schedules.catalog import schedule
from ..checking import exchange, slips
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick, table, unseen
from ..checking.strict_link import Call
from ..checking.tap import Tap
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, toy

NUMBERS_A_ROW = 4  # that a rank may give to all-reduces, in the loss
RATE = 0.5
DECAY = 0.9
FASTEST = 100  # GB/s
PATIENCE = 18  # times the usual limit: a plan simulates its layouts, and the guard watches each of its calls
TOGETHER = "Every rank must call the same collectives, in the same order."


def check_traffic(attempt: Attempt, tensor: int, stages: int, chunks: int, data: int, **job: int) -> None:
    found = expect.numbers(attempt.call(), "tensor traffic", "pipeline traffic", "data traffic")
    actions = len(schedule("interleaved", stages, job["microbatches"], chunks).rows[1])
    layers = job["layers"] / stages
    activation = job["activation_mb"] / 1000

    def all_reduce(size: float, members: int) -> float:
        return sum(size / members for _ in ("scatter", "gather") for _ in range(1, members))

    sent = actions * layers / chunks * 2 * all_reduce(activation, tensor)
    mistakes = {
        "A layer makes two all-reduces each way, and an all-reduce goes round the ring twice.": sent / 2,
        "A rank runs only its own stage's layers.": sent * stages,
        "Interleaving does not change how many layers a rank holds.": sent * chunks,
    }
    expect.near(found[0], sent, "Tensor traffic", mistakes, "Count the all-reduces, then the cost of one.")
    sent = actions * activation / tensor
    mistakes = {
        "Each of a rank's chunks sends its own messages.": sent / chunks,
        "Each tensor rank sends only its own share of a message.": sent * tensor,
    }
    expect.near(found[1], sent, "Pipeline traffic", mistakes, "On rank 1, every action ends in a message.")
    sent = all_reduce(layers * job["layer_mb"] / 1000 / tensor, data)
    mistakes = {
        "The replicas meet once a step, and not once a micro-batch.": sent * job["microbatches"],
        "A rank holds only its own part of each matrix.": sent * tensor,
    }
    expect.near(found[2], sent, "Data traffic", mistakes, "Start from the weights that one rank holds.")


def check_line(attempt: Attempt, sizes: dict[str, int], axis: str) -> None:
    shape = tuple(sizes.values())
    dim = list(sizes).index(axis)
    everyone = range(prod(shape))
    lines = attempt.run(lambda answer: [answer(dict(sizes), axis, rank) for rank in everyone])
    for rank, line in enumerate(map(expect.plain, lines)):
        said = f"For rank {rank} it returned {line!r:.60}"
        if not isinstance(line, list | tuple) or len(line) != sizes[axis]:
            raise Wrong(f"{said}; expected a list of {sizes[axis]} ranks, the rank itself among them.")
        if rank not in line or any(member not in everyone for member in line):
            raise Wrong(f"{said}. A rank lies on its own line, and a line stays inside the mesh.")
        here = [int(each) for each in np.unravel_index(rank, shape)]
        for index, member in enumerate(line):
            there = [int(each) for each in np.unravel_index(int(member), shape)]
            if there != [*here[:dim], index, *here[dim + 1 :]]:
                raise Wrong(
                    f"{said}. Rank {rank} is at {here} and rank {member} at {there}. Along a line, only the "
                    f"{axis} coordinate changes, from 0 upwards. Neighbouring ranks differ in the last axis."
                )


def draw_mesh(rng: Random) -> Case:
    names = rng.sample(["data", "pipeline", "context", "tensor"], rng.randint(3, 4))
    return {"sizes": {name: rng.randint(2, 4) for name in names}, "axis": rng.choice(names)}


def check_loss(
    attempt: Attempt, columns: list[int], rows: int, scale: int, seed: int = 0, mean: int = 0
) -> None:
    logits = mean + scale * toy.randn(rows, sum(columns), seed=seed + rows)
    targets = torch.linspace(0, sum(columns) - 1, rows).long()
    targets[1] = columns[0]  # the first word of rank 1, where an inclusive bound goes wrong
    parts = [part.clone() for part in logits.split(columns, dim=1)]

    def script(answer: Answer, rank: int, tap: Tap) -> tuple[object, int]:
        sizes: list[int] = []

        def count_numbers(call: Call, arguments: Any) -> None:
            if call.verb == "allreduce":
                sizes.extend(tensor.numel() for tensor in arguments[0])

        tap.before_post.append(count_numbers)
        others = {*slips.SHORTCUTS, "send", "isend"} - {"all_reduce"}
        with slips.refusing(others, "It gathers or sends; here the ranks talk only through dist.all_reduce."):
            return answer(parts[rank], targets, sum(columns[:rank])), sum(sizes)

    results = exchange.launch_tapped(attempt, script, len(columns), TOGETHER)
    loss = cross_entropy(logits.requires_grad_(), targets)
    wanted = torch.autograd.grad(loss, logits)[0].split(columns, dim=1)
    chances = (logits.detach().softmax(1) / rows).split(columns, dim=1)
    for rank, (result, sent) in enumerate(results):
        expect.items(result, 2, "the loss and a gradient")
        if sent > NUMBERS_A_ROW * rows:
            raise Wrong(
                f"Rank {rank} gave {sent} numbers to all-reduces, and the budget is {NUMBERS_A_ROW * rows}. "
                "Reduce along the vocabulary first, and then across the ranks."
            )
        found = torch.as_tensor(result[0], dtype=torch.float64)
        if not found.isfinite().all():
            raise Wrong(
                "The loss is not finite: exp overflowed or vanished. Shift each row by its maximum over all "
                "the ranks: an all-reduce adds, unless it is given another `op`. And use the target's logit, "
                "not the logarithm of its probability, which may be 0."
            )
        advice = "A row's shift, its sum of exponentials and its target's logit each involve all the ranks."
        mistakes = {
            "That is the sum over the rows, and not their mean.": loss.detach() * rows,
            "The target's logit needs the same shift as the others.": (loss - logits.amax(1).mean()).detach(),
        }
        expect.same(found, loss.detach(), f"Rank {rank}'s loss", mistakes, advice)
        mistakes = {
            "The loss is a mean, so its gradient is divided by the rows too.": wanted[rank] * rows,
            "The target's own logit has a second term in its gradient.": chances[rank],
        }
        advice = "Only the rank that holds a row's target treats that column differently."
        expect.same(result[1], wanted[rank], f"Rank {rank}'s gradient", mistakes, advice)


def check_update(attempt: Attempt, ranks: int, shard: int, limit: float, seed: int = 0) -> None:
    start, momentum = (toy.randn(ranks * shard, seed=seed + offset) for offset in (0, 1))
    grads = toy.randn(ranks, ranks * shard, seed=seed + 2)

    def script(answer: Answer, rank: int, ranks: int) -> object:
        return answer(start.clone(), grads[rank].clone(), momentum.chunk(ranks)[rank].clone(), limit)

    def stepped(grad: Tensor, shards: int = 1) -> tuple[Tensor, Tensor]:
        """PyTorch's own step, with the gradient clipped in this many shards."""
        weights = [part.clone().requires_grad_() for part in start.chunk(shards)]
        optimizer = torch.optim.SGD(weights, lr=RATE, momentum=DECAY)
        for part, its_grad, its_momentum in zip(weights, grad.chunk(shards), momentum.chunk(shards)):
            part.grad = its_grad / max(1, its_grad.norm().item() / limit)
            optimizer.state[part]["momentum_buffer"] = its_momentum.clone()
        optimizer.step()
        momenta = [optimizer.state[part]["momentum_buffer"] for part in weights]
        return torch.cat(weights).detach(), torch.cat(momenta)

    mean = grads.mean(0)
    weights, kept = stepped(mean)
    mistakes = {
        "That is a step with the sum of the replicas' gradients.": stepped(grads.sum(0))[0],
        "Each shard was clipped by its own norm, which turns the gradient.": stepped(mean, ranks)[0],
        "A gradient within the limit was scaled up.": stepped(mean * limit / mean.norm())[0],
    }
    for rank, result in enumerate(exchange.launch(attempt, script, ranks, TOGETHER)):
        expect.items(result, 2, "the weights and the momentum")
        advice = "Average, then clip by the norm of the whole. Norms do not add up, but their squares do."
        expect.same(result[0], weights, f"Rank {rank}'s weights", mistakes, advice)
        advice = "Return this rank's shard of the new momentum."
        expect.same(result[1], kept.chunk(ranks)[rank], f"Rank {rank}'s momentum", advice=advice)


def check_network(attempt: Attempt, model: str, gpus: int, slack: float) -> None:
    def seconds(speed: float) -> float:
        return plan(model, Cluster(gpus, network_gb_s=speed)).layouts[0].step_seconds

    with patch.object(attempt, "timeout", PATIENCE * attempt.timeout):  # every case shares this attempt
        speed = expect.number(attempt.call(model, gpus, slack), "The speed")
    if speed <= 0:
        raise Wrong(f"The speed is in GB/s, and above 0; got {speed:g}.")
    budget = (1 + slack) * seconds(FASTEST)
    if seconds(1.01 * speed) > budget:
        raise Wrong(
            f"{speed:g} GB/s is too slow: the best step takes {seconds(speed):.2f} s, and "
            f"{budget:.2f} are allowed."
        )
    if seconds(0.99 * speed) <= budget:
        raise Wrong(
            f"{speed:g} GB/s is more than it needs: the best step takes {seconds(speed):.2f} s, and "
            f"{budget:.2f} are allowed. Search until the two ends are within 1% of each other, and plan "
            "afresh at each speed: a slower network may call for another layout."
        )


MESHES = [
    {"data": 2, "tensor": 3},
    {"pipeline": 3, "data": 2, "tensor": 4},
    {"tensor": 2, "context": 3, "data": 1, "pipeline": 2},  # two axes of one size, and an axis of 1
]
LINES: list[Case] = [{"sizes": sizes, "axis": axis} for sizes in MESHES for axis in reversed(sizes)]

EXERCISES = [
    Exercise(
        "forecast_traffic",
        3,
        check_traffic,
        given=pick(
            tensor=[4, 8],
            stages=[4, 8],
            chunks=[2, 3],
            data=[3, 4, 6],
            microbatches=[16, 24, 32],
            layers=[48, 96],
            activation_mb=range(40, 140, 10),
            layer_mb=range(800, 2000, 100),
        ),
        hints=[
            "For each axis, count the calls in a step, and then the bytes that one call sends.",
            "Which of the three counts does v change? A rank holds as many layers as it did without chunks.",
            "Rank 1 holds neither end of the model, so each chunk sends a message forward and one back.",
        ],
    ),
    Exercise(
        "mesh_line",
        3,
        check_line,
        cases=LINES,
        draw=unseen(draw_mesh, LINES),
        hints=[
            "A rank is a number whose digits are its coordinates, and each digit has its own base.",
            "By how much does the rank change when this axis's coordinate goes up by one?",
            "Find the rank's own coordinate on the axis, and step back from it to the start of the line.",
        ],
    ),
    Exercise(
        "split_cross_entropy",
        6,
        check_loss,
        cases=[
            {"columns": [6, 6], "rows": 3, "scale": 1},
            {"columns": [9, 4, 7], "rows": 5, "scale": 2},
            {"columns": [5, 8], "rows": 4, "scale": 1000},
            {"columns": [4, 12, 4], "rows": 20, "scale": 1000},  # maxima far apart, by rank and by row
            {"columns": [5, 4], "rows": 3, "scale": 1, "mean": -2000},
        ],
        later_cases=1,
        draw=lambda rng: {
            "columns": [rng.randint(4, 12) for _ in range(rng.randint(2, 3))],
            "rows": rng.randint(6, 12),
            "scale": rng.choice([1, 3, 1000]),
            "seed": rng.choice(SEEDS),
        },
        hints=[
            "A row's loss is the log of its sum of exponentials, less its target's logit.",
            "Each of those is a sum over the ranks, if a rank without the target contributes 0. The shift "
            "that keeps exp finite must be the same on every rank: see `dist.ReduceOp.MAX`.",
            "The gradient of a row's loss is its softmax less its one-hot target.",
        ],
    ),
    Exercise(
        "zero1_update",
        4,
        check_update,
        cases=table("ranks shard limit", (2, 2, 100.0), (2, 3, 0.2), (3, 4, 0.5), (3, 1, 100.0)),
        draw=pick(ranks=[2, 3], shard=range(2, 9), limit=[0.1, 0.7, 50.0], seed=SEEDS),
        hints=[
            "Both faults vanish on one rank. One shows when nothing is clipped, and the other when it is.",
            "What does a reduce-scatter do with the gradients? Whose norm does `piece.norm()` give?",
            "One more collective, on a single number, tells every rank the norm of the whole.",
        ],
    ),
    Exercise(
        "least_network",
        4,
        check_network,
        cases=table(
            "model gpus slack",
            ("llama3-8b", 16, 0.05),
            ("llama3-70b", 64, 0.25),
            ("llama3-70b", 32, 0.3),  # a lower speed than any that is drawn
            ("llama3-8b", 64, 0.05),  # and a higher
        ),
        draw=lambda rng: {
            "model": rng.choice(["llama3-8b", "mistral-7b", "llama3-70b"]),
            "gpus": rng.choice([32, 64]),
            "slack": rng.randint(6, 24) / 100,
        },
        may_use=["plan", "Cluster"],
        hints=[
            "First write a function from a network speed to the time of the best step.",
            "Plan afresh at each speed: the layout that wins on a fast network is a poor one on a slow one.",
            "A faster network is never worse, so you can bisect. The range spans five powers of ten.",
        ],
    ),
]
