"""Answers to lab 6."""

import sys

import cloudpickle
import torch
import torch.distributed as dist

from . import derived, one_number_changed

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def work(job):
    return job["microbatches"] * (job["f_ms"] + job["i_ms"] + job["w_ms"])


def gated(residual=True, eager=False, again=False, in_place=False, lazy=False):
    def answer(x, a, b, c, p, q, grad):
        def both():
            return (grad @ c.T).repeat(1, 2) * torch.cat([q, p], 1)

        noted = both()

        def weights():
            return [*(x.T @ (both() if again else noted)).chunk(2, 1), (p * q).T @ grad]

        early = weights() if eager else None
        of_x = noted @ torch.cat([a, b], 1).T + residual * grad
        if lazy:
            return of_x, lambda: (each for each in weights())
        return grad.copy_(of_x) if in_place else of_x, lambda: early or weights()

    return answer


LATEST = {}


def through_a_global(*arguments):
    of_x, LATEST["W"] = gated()(*arguments)
    return of_x, lambda: LATEST["W"]()


def spelled(product, eager=False):
    """With every matrix product made by `product`."""

    def answer(x, a, b, c, p, q, grad):
        of_gate = product(grad, c.T)
        of_p, of_q = of_gate * q, of_gate * p

        def weights():
            return product(x.T, of_p), product(x.T, of_q), product((p * q).T, grad)

        early = weights() if eager else None
        return 1.0 * grad + product(of_p, a.T) + product(of_q, b.T), lambda: early or weights()

    return answer


def by_einsums(x, a, b, c, p, q, grad):
    h = grad @ c.T
    return grad + (h * q) @ a.T + (h * p) @ b.T, lambda: (
        torch.einsum("nd,nh,nh->dh", x, h, q),
        torch.einsum("nd,nh,nh->dh", x, h, p),
        torch.einsum("nd,nh,nh->hd", grad, p, q),
    )


PRODUCTS = [
    lambda left, right: torch.stack([right.T @ row for row in left]),
    lambda left, right: torch.stack([row @ right for row in left]),
    lambda left, right: torch.tensor([[row @ column for column in right.T] for row in left]),
    lambda left, right: torch.zeros(len(left), right.shape[1]).addmm_(left, right),
    lambda left, right: torch.einsum("ij,jk->ik", left, right),
]


def late(own_g=True, waits=True, sends_gradient=True, eager=False):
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
                if eager:
                    xs[m] = xs[m].T @ gs[m]
                if rank and sends_gradient:
                    dist.send(gs[m] @ weight.T, rank - 1)
            else:
                total += xs[m] if eager else xs[m].T @ gs[m if own_g else -1]
        return total

    return answer


def unsplit(stages, microbatches, times, cap):
    return [[(r, kind, m) for m in range(microbatches) for kind in "FB"] for r in range(stages)]


def as_text(name):
    """The solution with the micro-batches numbered backwards, and its actions written as in a CSV file."""

    @derived
    def make(names):
        solve = names[name]
        return lambda S, M, *rest: [[f"{r}{k}{M - 1 - m}" for r, k, m in row] for row in solve(S, M, *rest)]

    return make


def with_caps(answer, change):
    """A derived answer that is given other caps."""

    @derived
    def make(names):
        solve = answer(names)
        return lambda S, M, times, caps: solve(S, M, times, change(S, caps))

    return make


def with_one_cap(answer):
    return with_caps(answer, lambda S, cap: [cap] * S)


@derived
def greedy(names):
    return names["beat_1f1b_under_caps"]


@derived
def trimmed(names):
    row = names["lagging"]

    def answer(S, M, times, caps):
        warmups = [min(S - 1 - r, cap - 1) for r, cap in enumerate(caps)]
        return [row(r, M, warmup, caps[r] - 1 - warmup) for r, warmup in enumerate(warmups)]

    return answer


@derived
def greedy_or_trimmed(names):
    """With no warm-up longer than ZB-H1's."""
    rules, timed = [greedy(names), trimmed(names)], names["timed"]
    return lambda S, M, times, caps: min(
        (rule(S, M, times, caps) for rule in rules), key=lambda rows: timed(rows, times).span_bubble
    )


@derived
def zb_h1(names):
    row = names["lagging"]
    return lambda S, M, *_: [row(r, M, S - 1 - r, r) for r in range(S)]


WRONG = {
    "forecast_split": [
        (
            one_number_changed(
                "forecast_split", 0, lambda job, right: right + 2 * (job["stages"] - 1) * job["w_ms"]
            ),
            "1F1B's step",
        ),
        (one_number_changed("forecast_split", 0, lambda job, right: right / 1000), "in seconds"),
        (one_number_changed("forecast_split", 1, lambda job, _: work(job)), "work alone"),
        (
            one_number_changed("forecast_split", 2, lambda job, _: job["stages"] * job["held_mb"]),
            "every activation whole",
        ),
    ],
    "gated_halves": [
        (gated(residual=False), "residual connection"),
        (gated(eager=True), "I does the work of 6"),
        *((spelled(product, eager=True), "I does the work of 6") for product in PRODUCTS),
        (through_a_global, "another micro-batch's I"),
        (gated(again=True), "W repeats work"),
        (gated(in_place=True), "changed in place"),
    ],
    "late_weights": [
        (derived(lambda names: names["broken_late_weights"]), "x that arrived last"),
        (late(own_g=False), "g of the latest I"),
        (late(eager=True), "W does no product"),
        (late(waits=False), r"never called wait\(\) on its irecv"),
        (late(sends_gradient=False), "finished without sending a gradient"),
    ],
    "beat_1f1b": [
        (zb_h1, "may hold 5, but holds 6"),
        (with_one_cap(trimmed), "Look for a gap"),
        (unsplit, "No backward is split"),
    ],
    "reach_frontier": [(zb_h1, "may hold 3, but holds 4"), (with_one_cap(greedy), r"a score of 9\d")],
    "beat_1f1b_under_caps": [
        (with_caps(greedy, lambda S, caps: [max(caps)] * S), "Rank [45] may hold"),
        (with_caps(greedy, lambda S, caps: [min(caps)] * S), "never uses all the memory"),
        (trimmed, "Look for a gap"),
        (unsplit, "No backward is split"),
    ],
    "frontier_under_caps": [
        (zb_h1, "Rank 2 may hold 3, but holds 4"),
        (trimmed, r"a score of 9\d"),
        (greedy_or_trimmed, r"(?s)caps=\[9, 9, 9, 8, 8\].*98% passes"),
    ],
}
RIGHT = {
    "forecast_split": [one_number_changed("forecast_split", 2, lambda _, right: round(right))],
    "gated_halves": [gated(), gated(lazy=True), by_einsums, *map(spelled, PRODUCTS)],
    "late_weights": [late()],
    "beat_1f1b": [with_one_cap(greedy)],
    "reach_frontier": [with_one_cap(as_text("frontier_under_caps"))],
    "beat_1f1b_under_caps": [as_text("frontier_under_caps")],
    "frontier_under_caps": [as_text("frontier_under_caps")],
}
