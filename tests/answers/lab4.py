"""Answers to lab 4."""

import sys

import cloudpickle
import numpy as np
import torch

import bubblelab as bl

from . import derived

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def dealt(cut):
    def answer(layers, S, v):
        pieces = [range(cut(k, layers, S * v), cut(k + 1, layers, S * v)) for k in range(S * v)]
        return [pieces[rank::S] for rank in range(S)]

    return answer


def one_at_a_time(layers, S, v):
    left, held = iter(range(layers)), [[] for _ in range(S)]
    for k in range(S * v):
        held[k % S].append([next(left) for _ in range(k, layers, S * v)])
    return held


def to_the_lightest(layers, S, v):
    """Each layer goes to the lightest rank, and there to the last of its smallest chunks."""
    sizes = [[0] * v for _ in range(S)]
    for _ in range(layers):
        row = min([*reversed(sizes[:-1]), sizes[-1]], key=sum)
        row[min(reversed(range(v)), key=row.__getitem__)] += 1
    left = iter(range(layers))
    pieces = [[next(left) for _ in range(sizes[k % S][k // S])] for k in range(S * v)]
    return [pieces[rank::S] for rank in range(S)]


def leftovers_first(least, M):
    return [least + M % least] + [least] * (M // least - 1)


def in_rounds(sizes, ahead=lambda latency: 2):
    def answer(S, M, v, latency=0):
        left = iter(range(M))
        rounds = [[next(left) for _ in range(size)] for size in sizes(S * (1 + latency), M)]
        rows = []
        for r in range(S):
            row = [f"{r + S * c}F{m}" for batch in rounds for c in range(v) for m in batch]
            backwards = [f"{r + S * c}B{m}" for batch in rounds for c in reversed(range(v)) for m in batch]
            for i, action in enumerate(backwards):
                row.insert((v - 1) * len(rounds[0]) + ahead(latency) * (S - 1 - r) + 2 * i + 1, action)
            rows.append(row)
        return rows

    return answer


def oldest_first(pieces, timeline, rank, stages, link):
    """Activations and gradients share one queue, so the step finishes with tensors crossed."""
    queue, model = [], range(stages * len(pieces))
    for owner, (k, kind, m) in timeline:
        hop = 1 if kind == "F" else -1
        if owner == rank:
            run = pieces[k].forward if kind == "F" else pieces[k].backward
            result = run(m, queue.pop(0) if k - hop in model else None)
            if k + hop in model:
                link.send(result, (rank + hop) % stages)
        elif k + hop in pieces:
            queue.append(link.recv(owner))


def keeps_its_last_gradient(pieces, timeline, rank, stages, link):
    send_when_needed(pieces, timeline if rank == 0 else timeline[:-1], rank, stages, link)


def sends_the_loss(pieces, timeline, rank, stages, link):
    inbox = {}
    for owner, (k, kind, m) in timeline:
        if owner == rank:
            link.send(pieces[k].forward(m, inbox.get((k, m))), (rank + 1) % stages)
        elif kind == "F":
            inbox[k + 1, m] = link.recv(owner)


def send_when_needed(pieces, timeline, rank, stages, link):
    results = {}
    for owner, (k, kind, m) in timeline:
        maker = k - 1 if kind == "F" else k + 1
        if maker in pieces:
            link.send(results.pop((maker, kind, m)), owner)
        if owner == rank:
            received = link.recv(maker % stages) if 0 <= maker < stages * len(pieces) else None
            results[k, kind, m] = (pieces[k].forward if kind == "F" else pieces[k].backward)(m, received)


def chooser(link=1, held=lambda peak, v: peak / v, whole_model=False, queues=True):
    def answer(S, M, layers, t, budget):
        def score(v):
            wire = {"message_bytes": t * link, "bandwidth": 1} if queues else {"comm": t}
            costs = bl.Costs(1 / v, 2 / v, **wire)
            trace = bl.simulate(bl.schedule("interleaved", S, M, v), costs)
            return held(trace.peak_activations[0], v) > budget, trace.makespan

        return min(
            (
                v
                for v in range(layers, 0, -1)
                if layers % (v if whole_model else S * v) == 0 and S * v <= layers
            ),
            key=score,
        )

    return answer


def by_the_memory_formula(S, M, layers, t, budget):
    return chooser(held=lambda peak, v: S + (S - 1) / v * (v > 1))(S, M, layers, t, budget)


WRONG = {
    "deal_layers": [
        (dealt(lambda k, layers, parts: k * (layers // parts)), "division leaves over"),
        (dealt(lambda k, layers, parts: k * layers // parts), "computes the loss"),
        (lambda layers, S, v: [[[r * v + c] for c in range(v)] for r in range(S)], "not neighbours"),
    ],
    "lean_warmups": [
        (lambda S, v: [(v - 1) * S + 2 * (S - 1 - r) for r in range(S)], "has slack"),
        (lambda S, v: [S - 1 - r for r in range(S)], "too short"),
        (lambda S, v: [(v - 1) * S] * S, "sits idle"),
    ],
    "ragged_interleaved": [
        (derived(lambda names: names["rounds_of_s"]), "fewer than S"),
        (in_rounds(lambda S, M: [M]), "must not grow"),
    ],
    "deal_light_ends": [
        (one_at_a_time, "also has the embedding"),
        (dealt(lambda k, layers, parts: k * layers // parts), "computes the loss"),
        (dealt(lambda k, layers, parts: k * (layers // parts)), "division leaves over"),
    ],
    "interleave_with_latency": [
        (derived(lambda names: lambda S, M, v, _: names["rounds_of_s"](S, M, v)), "fewer than S"),
        (lambda S, M, v, _: in_rounds(leftovers_first)(S, M, v), "(?s)latency=1.*lap of the ring"),
        (in_rounds(leftovers_first), "(?s)latency=2.*first gradient is back"),
        (in_rounds(lambda least, M: [M]), "must not grow"),
    ],
    "ring_step": [
        (oldest_first, "the tensor meant for"),
        (sends_the_loss, "nothing to send"),
        (keeps_its_last_gradient, "Rank 1 finished without sending"),
    ],
    "best_chunks": [
        (chooser(whole_model=True), "into equal chunks"),
        (chooser(held=lambda peak, v: peak / v + 1e-9 * (v > 1)), "may use the whole budget"),
        (chooser(link=2), "More chunks are faster"),
        (chooser(link=0), "Fewer chunks are faster"),
        (chooser(queues=False), "occupy the link"),
        (chooser(held=lambda peak, v: 0), "over the budget"),
        (by_the_memory_formula, "over the budget"),
        (chooser(held=lambda peak, v: peak), "More chunks are faster"),
    ],
}
RIGHT = {
    "deal_layers": [
        one_at_a_time,
        lambda layers, S, v: [torch.arange(layers).tensor_split(S * v)[r::S] for r in range(S)],
    ],
    "lean_warmups": [lambda S, v: tuple(reversed(range(S * v)))[:S], lambda S, v: S * v - 1 - np.arange(S)],
    "ragged_interleaved": [in_rounds(leftovers_first)],
    "deal_light_ends": [to_the_lightest],
    "interleave_with_latency": [in_rounds(leftovers_first, ahead=lambda latency: 1 + latency)],
    "ring_step": [send_when_needed],
    "best_chunks": [chooser()],
}
