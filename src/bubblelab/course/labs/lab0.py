"""Lab 0: ranks and messages."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations, pairwise

import torch
import torch.distributed as dist

from ...analysis.simulation import simulate
from ...schedules.catalog import schedule
from ..checking import exchange
from ..checking.attempt import MAX_RANKS, Attempt
from ..checking.draws import SEEDS, pick
from ..checking.dry_run import record_calls
from ..checking.slips import only_sends
from ..checking.strict_link import replay
from ..checking.tap import Tap
from ..exercise import Answer, Exercise, Wrong
from . import expect
from .toy import randn


def check_traffic(attempt: Attempt, sequences: int, tokens: int, hidden: int, stages: int, gbit: int) -> None:
    one, total, ms = expect.numbers(attempt.call(), "one message's bytes", "all bytes", "milliseconds")
    message = torch.empty(sequences, tokens, hidden, dtype=torch.bfloat16, device="meta").nbytes
    mistakes = {"That counts numbers, and each takes 2 bytes.": message / 2, "That is FP32.": message * 2.0}
    mistakes["That is in MiB; give bytes."] = message / 2**20
    expect.near(one, message, "One message", mistakes, "Write down the shape of the tensor that crosses.")
    moved = message * len(simulate(schedule("naive", stages, 1)).transfers)
    mistakes = {
        "That leaves out the gradients, which cross every cut on the way back.": moved / 2,
        "That counts stages; there are fewer cuts than stages.": moved * stages / (stages - 1),
    }
    expect.near(total, moved, "All messages", mistakes, "Draw the stages, and an arrow for each message.")
    wanted = moved / (gbit * 125_000)
    mistakes = {"The link's speed is in bits, not bytes.": wanted / 8, "That is in seconds.": wanted / 1000}
    expect.near(ms, wanted, "The time", mistakes, "The messages travel one after another.")


def check_placement(attempt: Attempt, sizes: list[int], capacity: int, copies: int = 0) -> None:
    """A device also needs room for this many `copies` of its largest layer."""

    def needed(device: Sequence[int]) -> int:
        return sum(device) + copies * max(device, default=0)

    devices = expect.plain(attempt.call(list(sizes), capacity))
    if not isinstance(devices, list | tuple) or not all(isinstance(each, list | tuple) for each in devices):
        raise Wrong(f"Expected a list of sizes for each device; got {devices!r:.60}.")
    if [size for device in devices for size in device] != sizes:
        raise Wrong(f"Read in order, {devices} is not the model: a layer is lost, repeated or out of order.")
    if (most := max(map(needed, devices))) > capacity:
        advice = "Test for room before you add a layer."
        if max(map(sum, devices)) <= capacity:
            advice = "The layers fit, but not the headroom, which is the size of the device's largest layer."
        raise Wrong(f"In {devices}, a device needs {most} GB. {advice}")
    for count in range(1, len(devices)):
        for cuts in combinations(range(1, len(sizes)), count - 1):
            if all(needed(sizes[a:b]) <= capacity for a, b in pairwise([0, *cuts, len(sizes)])):
                raise Wrong(
                    f"{devices} takes {len(devices)} devices, and {count} would do. "
                    "A device may be exactly full, and none should be empty."
                )


def check_large_ring(attempt: Attempt, ranks: int, size: int) -> None:
    rows = attempt.run(lambda answer: record_calls(lambda rank: answer(randn(size), rank, ranks), ranks))
    if rows is None:
        return
    advice = "Work out each rank's neighbours and its order of calls from `rank` and `ranks`, for any ring."
    if fault := replay(rows):
        raise Wrong(f"On a ring this large it would deadlock.\n{fault}\n{advice}")
    for rank, row in enumerate(rows):
        if not any(call.verb == "send" and (rank + 1) % ranks in call.peers for call in row):
            raise Wrong(f"Rank {rank} never sends to rank {(rank + 1) % ranks}.\n{advice}")


def check_ring(attempt: Attempt, ranks: int, size: int, seed: int = 0) -> None:
    if ranks > MAX_RANKS:
        return check_large_ring(attempt, ranks, size)
    tensors = [randn(size, seed=seed + rank) for rank in range(ranks)]

    def script(answer: Answer, rank: int, ranks: int) -> tuple[object, torch.Tensor]:
        mine = tensors[rank].clone()
        with only_sends():
            return answer(mine, rank, ranks), mine

    cause = "A send waits for its receive, so the ranks cannot all begin with the same call."
    for rank, (got, mine) in enumerate(exchange.launch(attempt, script, ranks, cause)):
        mistakes = {
            "That is its own tensor. Was it overwritten before it was sent, or never sent?": tensors[rank],
            "The ring turns the wrong way.": tensors[(rank + 1) % ranks],
        }
        advice = "Return the buffer once the message is in it, and send only this rank's own tensor."
        expect.same(got, tensors[rank - 1], f"Rank {rank}'s result", mistakes, advice)
        expect.same(mine, tensors[rank], f"Rank {rank}'s own tensor", advice="Receive into a new buffer.")


def check_hand_over(
    attempt: Attempt, shape: tuple[int, ...], dtype: str, transposed: bool = False, seed: int = 0
) -> None:
    tensor = (randn(*shape, seed=seed) * 100).to(getattr(torch, dtype))
    tensor = tensor.mT if transposed else tensor

    def script(answer: Answer, rank: int, ranks: int) -> object:
        with only_sends():
            return answer(tensor if rank == 0 else None, rank)

    got = exchange.launch(attempt, script, 2, "Each send needs one receive, in the same order.")[1]
    if isinstance(got, torch.Tensor) and got.dtype != tensor.dtype:
        raise Wrong(f"Expected {tensor.dtype}, got {got.dtype}. The receiver must be told the dtype too.")
    advice = "Rank 1 must learn the whole shape first, and each buffer needs the dtype of what is sent to it."
    expect.same(got, tensor, "Rank 1's result", advice=advice)
    if not torch.equal(got, tensor):
        raise Wrong("The values were rounded on the way. Send them in their own dtype.")


def check_middle(attempt: Attempt, rows: int, width: int) -> None:
    x = randn(rows, width)
    weight = randn(width, width, seed=1)
    grad_y = randn(rows, width, seed=2)

    def script(answer: Answer, rank: int, tap: Tap) -> object:
        if rank == 1:
            with only_sends():
                result = answer(weight.clone(), rows)
            if tap.sent_to != [2, 0]:
                raise Wrong(f"Expected a message to rank 2 and then one to rank 0; it sent to {tap.sent_to}.")
            return result
        buffer = torch.zeros(rows, width)
        if rank == 0:
            dist.send(x, 1)
        dist.recv(buffer, 1)
        if rank == 2:
            dist.send(grad_y, 1)
        return buffer

    cause = "The order is: receive from rank 0, send to rank 2, receive from rank 2, send to rank 0."
    grad_x, grad_weight, y = exchange.launch_tapped(attempt, script, 3, cause)
    x_leaf = x.clone().requires_grad_()
    weight_leaf = weight.clone().requires_grad_()
    branch = torch.relu(x_leaf @ weight_leaf)
    expect.same(y, x + branch.detach(), "The output", {"The residual x is missing.": branch.detach()})
    wanted_x, wanted_weight = torch.autograd.grad(x_leaf + branch, (x_leaf, weight_leaf), grad_y)
    advice = "Check the transposes, and that ReLU passes no gradient where its input, x @ W, was negative."
    mistakes = {"The gradient along the residual path is missing.": wanted_x - grad_y}
    expect.same(grad_x, wanted_x, "The gradient sent to rank 0", mistakes, advice)
    expect.same(grad_weight, wanted_weight, "The weight's gradient", advice=advice)


EXERCISES = [
    Exercise(
        "step_traffic",
        3,
        check_traffic,
        hints=[
            "What crosses a cut has one vector of `hidden` numbers for each token of each sequence.",
            "Draw three stages. How many cuts are there, and how many messages cross each in one step?",
        ],
        given=pick(
            sequences=[3, 4, 6, 8],
            tokens=[1024, 2048, 4096],
            hidden=[4096, 5120, 8192],
            stages=range(4, 13),
            gbit=[10, 25, 100],
        ),
    ),
    Exercise(
        "place_with_headroom",
        3,
        partial(check_placement, copies=1),
        hints=[
            "The layers keep their order, so your only choice is where each device stops.",
            "Can it ever help to stop a device while the next layer would still fit on it?",
            "One more layer adds its own size, and may also be the device's new largest.",
        ],
        cases=[
            {"sizes": [20, 20], "capacity": 80},
            {"sizes": [20, 20, 20, 20], "capacity": 80},
            {"sizes": [10, 10, 10, 30, 10], "capacity": 80},
            {"sizes": [40, 30, 10, 10, 10], "capacity": 80},
            {"sizes": [40, 10, 10, 10, 10, 10, 10, 10], "capacity": 80},
            {"sizes": [12, 3, 3, 3, 3, 3, 3, 3, 10], "capacity": 24},
            {"sizes": [12, 38, 5, 31, 31, 9, 40, 22, 17, 26], "capacity": 97},
        ],
        draw=lambda rng: {"sizes": rng.choices(range(5, 41), k=10), "capacity": rng.randint(80, 140)},
    ),
    Exercise(
        "turn_ring",
        4,
        check_ring,
        hints=[
            "In the broken ring, draw an arrow from each rank to the one that it waits for.",
            "A circle of waits needs every one of its arrows. How few ranks must behave differently?",
            "An isend returns at once, but keeps its place in the rank's queue, ahead of a later receive.",
        ],
        cases=[
            {"ranks": 2, "size": 1},
            {"ranks": 3, "size": 50_000},
            *({"ranks": n, "size": 1} for n in range(4, 9)),
        ],
        draw=pick(ranks=[2, 3], size=range(1, 50_001), seed=SEEDS),
    ),
    Exercise(
        "hand_over",
        5,
        check_hand_over,
        hints=[
            "Rank 1 can only receive a message whose size it knows. What could it know without being told?",
            "A shape is a few integers, and integers fit in a tensor. So does a position in DTYPES.",
            "The shape's own length varies too. One message can announce the size of the next.",
        ],
        cases=[
            {"shape": (2, 3), "dtype": "float64"},
            {"shape": (2, 1, 4), "dtype": "int64"},
            {"shape": (), "dtype": "float32"},
            {"shape": (3, 5), "dtype": "float32", "transposed": True},
            {"shape": (1,), "dtype": "int64"},
            {"shape": (1, 3, 2, 1, 2, 3, 1), "dtype": "float64"},
        ],
        draw=lambda rng: {
            "shape": tuple(rng.choices(range(1, 4), k=rng.randint(1, 6))),
            "dtype": rng.choice(["float32", "float64", "int64"]),
            "seed": rng.choice(SEEDS),
        },
    ),
    Exercise(
        "middle_stage",
        5,
        check_middle,
        hints=[
            "Name the product z = x @ weight, and find the gradient of z first.",
            "For a product of matrices, look at how lesson 0's two stages found theirs.",
            "x reaches y along two paths, and the gradient of x is the sum over both.",
        ],
        cases=[{"rows": 2, "width": 3}, {"rows": 5, "width": 5}, {"rows": 9, "width": 4}],
        draw=pick(rows=range(2, 10), width=range(3, 10)),
    ),
]
EARLIER = {
    "place_with_headroom": Exercise(
        "place_layers",
        3,
        check_placement,
        hints=[
            "The layers keep their order, so your only choice is where each device stops.",
            "Can it ever help to stop a device while the next layer would still fit on it?",
        ],
        cases=[
            {"sizes": [30, 30], "capacity": 80},
            {"sizes": [40, 40, 40], "capacity": 80},
            {"sizes": [50, 40, 30, 40, 10], "capacity": 80},
            {"sizes": [24, 7, 7, 7, 7, 7, 7, 7, 20], "capacity": 24},
            {"sizes": [12, 38, 5, 31, 31, 9, 40, 22, 17, 26], "capacity": 43},
        ],
        draw=lambda rng: {"sizes": rng.choices(range(5, 41), k=10), "capacity": rng.randint(40, 80)},
    ),
}
