"""Answers to lab 6."""

import sys

import cloudpickle
import torch
import torch.distributed as dist

from . import derived, one_number_changed

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def work(job):
    return job["microbatches"] * (job["f_ms"] + job["i_ms"] + job["w_ms"])


def gated(residual=True, eager=False, again=False):
    def answer(x, a, b, c, p, q, grad):
        def both():
            return (grad @ c.T).repeat(1, 2) * torch.cat([q, p], 1)

        noted = both()

        def weights():
            return [*(x.T @ (both() if again else noted)).chunk(2, 1), (p * q).T @ grad]

        early = weights() if eager else None
        return noted @ torch.cat([a, b], 1).T + residual * grad, lambda: early or weights()

    return answer


def late(own_g=True, waits=True, sends_gradient=True):
    def answer(weight, actions, rank, stages, inputs, targets):
        buffer, xs, gs, total = torch.empty(2, 4), [], [], 0
        for kind, m in actions:
            if kind == "F":
                if rank:
                    (dist.recv if waits else dist.irecv)(buffer, rank - 1)
                xs.append(inputs[m] if inputs else buffer.clone())
                if not targets:
                    dist.send((xs[m] @ weight).tanh(), rank + 1)
            elif kind == "I":
                y = (xs[m] @ weight).tanh()
                if not targets:
                    dist.recv(buffer, rank + 1)
                gs.append((1 - y * y) * ((y - targets[m]) / (4 * len(targets)) if targets else buffer))
                if rank and sends_gradient:
                    dist.send(gs[m] @ weight.T, rank - 1)
            else:
                total += xs[m].T @ gs[m if own_g else -1]
        return total

    return answer


def pattern(warmup, lag):
    @derived
    def make(names):
        row = names["lagging"]
        return lambda S, M, _, cap: [row(r, M, warmup(S - 1 - r, cap), lag(r)) for r in range(S)]

    return make


def unsplit(stages, microbatches, times, cap):
    return [[(r, kind, m) for m in range(microbatches) for kind in "FB"] for r in range(stages)]


def as_text(name):
    """The solution with the micro-batches numbered backwards, and its actions written as in a CSV file."""

    @derived
    def make(names):
        solve = names[name]
        return lambda S, M, *rest: [[f"{r}{k}{M - 1 - m}" for r, k, m in row] for row in solve(S, M, *rest)]

    return make


@derived
def best_of_three(names):
    """The greedy rule, ZB-H1 and ZB-H2, with nothing for a cap between the last two."""
    greedy, row, timed = names["beat_1f1b"], names["lagging"], names["timed"]

    def answer(S, M, times, cap):
        fitting = [k for k in (1, 2) if k * (S - 1) < cap]
        known = [[row(r, M, k * (S - 1 - r), k * r) for r in range(S)] for k in fitting]
        return min([greedy(S, M, times, cap), *known], key=lambda rows: timed(rows, times).span_bubble)

    return answer


zb_h1 = pattern(lambda later, cap: later, lambda rank: rank)
trimmed = pattern(lambda later, cap: min(later, cap - 1), lambda rank: max(rank - 1, 0))

WRONG = {
    "forecast_split": [
        (
            one_number_changed(
                "forecast_split", 0, lambda job, right: right + 2 * (job["stages"] - 1) * job["w_ms"]
            ),
            "1F1B's step",
        ),
        (one_number_changed("forecast_split", 1, lambda job, _: work(job)), "work alone"),
        (
            one_number_changed("forecast_split", 2, lambda job, _: job["stages"] * job["held_mb"]),
            "every activation whole",
        ),
    ],
    "gated_halves": [
        (gated(residual=False), "residual connection"),
        (gated(eager=True), "I does the work of 6"),
        (gated(again=True), "W repeats work"),
    ],
    "late_weights": [
        (derived(lambda names: names["broken_late_weights"]), "x that arrived last"),
        (late(own_g=False), "g of the latest I"),
        (late(waits=False), r"never called wait\(\) on its irecv"),
        (late(sends_gradient=False), "finished without sending a gradient"),
    ],
    "beat_1f1b": [
        (zb_h1, "may hold 5, but holds 6"),
        (trimmed, "Look for a gap"),
        (unsplit, "No backward is split"),
    ],
    "reach_frontier": [
        (zb_h1, "may hold 3, but holds 4"),
        (derived(lambda names: names["beat_1f1b"]), r"a score of 9\d"),
        (best_of_three, "stages=5.*cap=7"),
    ],
}
RIGHT = {
    "forecast_split": [one_number_changed("forecast_split", 2, lambda _, right: round(right))],
    "gated_halves": [gated()],
    "late_weights": [late()],
    "beat_1f1b": [as_text("reach_frontier")],
    "reach_frontier": [as_text("reach_frontier")],
}
