import itertools
import math

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint


def least(stages, percent):
    return next(m for m in itertools.count(1) if 100 * (stages - 1) <= percent * (m + stages - 1))


def uneven(weight, split=torch.tensor_split, needs_grad=True, sends_back=True):
    def answer(layers, rank, ranks, shape, microbatches, inputs, targets):
        xs = [x.clone() for x in split(torch.empty(shape) if rank else inputs, microbatches)]
        ys = []
        for x in xs:
            if rank:
                dist.recv(x, rank - 1)
            ys.append(layers.forward(x.requires_grad_(needs_grad)))
            if targets is None:
                dist.send(ys[-1].detach(), rank + 1)
        for m in reversed(range(len(xs))):
            if targets is None:
                dist.recv(grad := torch.empty_like(ys[m]), rank + 1)
                ys[m].backward(grad)
            else:
                loss = mse_loss(ys[m], split(targets, microbatches)[m])
                (loss * weight(len(xs[m]) / shape[0], microbatches)).backward()
            if rank and sends_back:
                dist.send(xs[m].grad, rank - 1)

    return answer


def padded(count, skip_empty=True):
    def answer(model, inputs, targets, size):
        losses = []
        for x, target in zip(inputs.split(size), targets.split(size)):
            if count(target) or not skip_empty:
                losses.append(cross_entropy(model(x).mT, target) * count(target) / count(targets))
                losses[-1].backward()
        return sum(losses).item()

    return answer


def skips_after_the_forward(model, inputs, targets, size):
    total = 0
    for x, target in zip(inputs.split(size), targets.split(size)):
        loss = cross_entropy(model.forward(x).mT, target) * real(target) / real(targets)
        if not loss.isnan():
            loss.backward()
            total += loss
    return total


def stops_at_padding(model, inputs, targets, size):
    total = 0
    for x, target in zip(inputs.split(size), targets.split(size)):
        if not real(target):
            break
        loss = cross_entropy(model(x).mT, target, reduction="sum") / real(targets)
        loss.backward()
        total += loss.item()
    return total


def real(targets):
    return int((targets >= 0).sum())


@torch.no_grad()
def without_a_graph(layers, x):
    return layers.forward(x)


def forgetful(rewind=True, restore=True, first=without_a_graph, needs_grad=True):
    def answer(layers, x):
        then = torch.get_rng_state()

        def backward(grad):
            now = torch.get_rng_state()
            torch.set_rng_state(then if rewind else now)
            layers(x.requires_grad_(needs_grad)).backward(grad)
            if restore:
                torch.set_rng_state(now)
            return x.grad

        return first(layers, x), backward

    return answer


def in_floats(formula):
    return lambda stages, percent: max(1, math.ceil(formula(stages, percent / 100)))


def short_warmups(stages, microbatches, limit):
    """1F1B with its warm-ups cut to the limit, which is too slow on a deep pipeline."""
    rows = [[(rank, "F", m) for m in range(microbatches)] for rank in range(stages)]
    for rank, row in enumerate(rows):
        for m in range(microbatches):
            row.insert(min(stages - rank, limit) + 2 * m, (rank, "B", m))
    return rows


def waves(stages, microbatches, limit):
    pieces = torch.arange(microbatches).tensor_split(math.ceil(microbatches / limit))
    order = []
    for piece in pieces:
        order += [f"F{m}" for m in piece.tolist()] + [f"B{m}" for m in reversed(piece.tolist())]
    return [[f"{rank}{action}" for action in order] for rank in range(stages)]


WRONG = {
    "least_microbatches": [
        (lambda stages, percent: max(1, math.ceil(100 * (stages - 1) / percent)), "not idle over busy"),
        (lambda stages, percent: max(1, (stages - 1) * (100 - percent) // percent), "round down"),
        (lambda stages, percent: (stages - 1) * (100 - percent) // percent + 1, "add 1"),
        (lambda stages, percent: 4 * stages, "a single stage"),
        (in_floats(lambda S, p: (S - 1) * (1 - p) / p), "(?s)stages=4, percent=20.*floats round"),
        (in_floats(lambda S, p: (S - 1) / p - (S - 1)), "(?s)stages=22, percent=35.*floats round"),
    ],
    "uneven_step": [
        (uneven(lambda share, count: share, sends_back=False), "Rank 1 finished without sending a gradient"),
        (uneven(lambda share, count: share, needs_grad=False), r"tried to send None.*requires_grad_\(\)"),
        (uneven(lambda share, count: 1 / count), "only for equal micro-batches"),
        (uneven(lambda share, count: 1), "no weights"),
        (uneven(lambda share, count: share, torch.chunk), r"ran \[3, 3, 3\]"),
    ],
    "accumulate_padded": [
        (skips_after_the_forward, "nothing but padding had a forward and no backward"),
        (stops_at_padding, "after one of nothing but padding never ran"),
        (padded(len), "weighted by rows"),
        (padded(real, skip_empty=False), "nothing but padding"),
        (lambda model, inputs, targets, size: padded(real)(model, inputs, targets, 99), "sequences at once"),
    ],
    "forgetful_forward": [
        (forgetful(needs_grad=False), r"requires_grad_\(\)"),
        (forgetful(first=lambda layers, x: layers.forward(x)), "built a graph"),
        (forgetful(rewind=False), "different mask"),
        (forgetful(restore=False), "left the generator rewound"),
        (forgetful(first=lambda layers, x: checkpoint(layers, x, use_reentrant=False)), "asks you to write"),
    ],
    "capped_gpipe": [
        (lambda stages, microbatches, limit: waves(stages, microbatches, microbatches), "but holds 3"),
        (lambda stages, microbatches, limit: waves(stages, microbatches, 1), "run empty more often"),
        (short_warmups, "a step of at most"),
        (lambda stages, microbatches, limit: waves(stages, microbatches, min(limit, stages)), "limit=6"),
    ],
}
RIGHT = {
    "least_microbatches": [least, lambda stages, percent: np.float64(least(stages, percent))],
    "uneven_step": [uneven(lambda share, count: share)],
    "accumulate_padded": [padded(real)],
    "forgetful_forward": [forgetful()],
    "capped_gpipe": [waves],
}
