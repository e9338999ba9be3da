"""Answers to lab 8."""

import math
import sys

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import bubblelab as bl

from . import derived

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def traffic_times(index, factor):
    @derived
    def make(names):
        sent, job = names["forecast_traffic"](), names["lab"].given("forecast_traffic")
        scaled = [gb * factor(job) if i == index else gb for i, gb in enumerate(sent)]
        return lambda: scaled

    return make


def by_slicing(sizes, axis, rank):
    mesh = torch.arange(math.prod(sizes.values())).reshape(*sizes.values())
    lines = mesh.movedim(list(sizes).index(axis), -1).reshape(-1, sizes[axis]).tolist()
    return next(line for line in lines if rank in line)


def by_size(sizes, axis, rank):
    """Finds the axis by its size, which another axis may share."""
    return by_slicing(sizes, next(name for name in sizes if sizes[name] == sizes[axis]), rank)


def reduced(x, op=dist.ReduceOp.SUM):
    x = x.clone()
    dist.all_reduce(x, op)
    return x


def loss_with(shift=lambda own: reduced(own, dist.ReduceOp.MAX), mean=True):
    def answer(logits, targets, first):
        logits = logits - shift(logits.max(1).values)[:, None]
        total = reduced(logits.exp().sum(1))
        grad, picked = logits.exp() / total[:, None], torch.zeros(len(targets))
        for row, column in enumerate((targets - first).tolist()):
            if 0 <= column < logits.shape[1]:
                picked[row] = logits[row, column]
                grad[row, column] -= 1
        return (total.log() - reduced(picked)).mean().item(), grad / len(targets) if mean else grad

    return answer


def gathering(logits, targets, first):
    words = slice(first, first + logits.shape[1])
    whole = torch.zeros(len(targets), reduced(torch.tensor(logits.shape[1])).item())
    whole[:, words] = logits
    whole = reduced(whole).requires_grad_()
    loss = cross_entropy(whole, targets)
    return loss.item(), torch.autograd.grad(loss, whole)[0][:, words]


def update_with(norm, replicas=None):
    def answer(weights, grad, momentum, limit):
        rank, ranks = dist.get_rank(), dist.get_world_size()
        whole, change = reduced(grad) / (replicas or ranks), torch.zeros(ranks, len(momentum))
        piece = whole.chunk(ranks)[rank]
        change[rank] = momentum.mul_(0.9).add_(piece * min(1, limit / norm(whole, piece)))
        return weights - reduced(change).flatten() / 2, momentum

    return answer


def unchanged(plan, layout):
    choices = ("tensor", "context", "stages", "chunks", "zero", "recompute", "microbatch")
    return plan.estimate(**{name: getattr(layout, name) for name in choices})


def network_with(replan=True, margin=1):
    def answer(model, gpus, slack):
        best, speed = bl.plan(model, bl.Cluster(gpus, network_gb_s=100)).layouts[0], 100
        for halvings in range(12):
            trial = speed / 256 ** (0.5**halvings)
            plan = bl.plan(model, bl.Cluster(gpus, network_gb_s=trial))
            layout = plan.layouts[0] if replan else unchanged(plan, best)
            if layout.step_seconds <= (1 + slack) * best.step_seconds:
                speed = trial
        return speed * margin

    return answer


WRONG = {
    "forecast_traffic": [
        (traffic_times(1, lambda job: 1 / job["chunks"]), "chunks sends its own"),
        (traffic_times(2, lambda job: job["microbatches"]), "once a step"),
    ],
    "mesh_line": [
        (lambda sizes, axis, rank: by_slicing(dict(reversed(sizes.items())), axis, rank), "the last axis"),
        (lambda sizes, axis, rank: list(range(sizes[axis])), "on its own line"),
        (by_size, "only the pipeline coordinate"),
    ],
    "split_cross_entropy": [
        (loss_with(shift=torch.zeros_like), "overflowed"),
        (loss_with(shift=lambda own: own), "involve all the ranks"),
        (loss_with(shift=lambda own: reduced(own) / dist.get_world_size()), "by its maximum"),
        (
            loss_with(shift=lambda own: reduced(own.max(), dist.ReduceOp.MAX).expand(len(own))),
            "by its maximum",
        ),
        (loss_with(shift=lambda own: reduced(own, dist.ReduceOp.MAX).clamp(min=0)), "mean=-2000"),
        (loss_with(mean=False), "divided by the rows"),
        (gathering, "the budget is 12"),
    ],
    "zero1_update": [
        (derived(lambda names: names["broken_update"]), "sum of the replicas"),
        (update_with(lambda whole, piece: piece.norm()), "its own norm"),
        (update_with(lambda whole, piece: reduced(piece.norm())), "their squares do"),
        (update_with(lambda whole, piece: whole.norm(), replicas=2), "ranks=3"),
    ],
    "least_network": [
        (network_with(replan=False), "another layout"),
        (network_with(margin=0.5), "too slow"),
    ],
}
RIGHT = {
    "forecast_traffic": [traffic_times(0, lambda job: 1.002)],
    "mesh_line": [by_slicing, lambda *args: np.array(by_slicing(*args), dtype=float)],
    "split_cross_entropy": [loss_with()],
    "zero1_update": [
        update_with(lambda whole, piece: whole.norm()),
        update_with(lambda whole, piece: whole.norm() + 1e-6),
    ],
    "least_network": [network_with()],
}
