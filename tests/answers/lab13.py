"""Answers to lab 13."""

import sys
from itertools import product

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

import bubblelab as bl

from . import derived, one_number_changed

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@derived
def forecast_rounded(names):
    numbers = np.round(names["forecast_run"](), 1)
    return lambda: numbers


def attention_gigaflops(given):
    return 12 * given["layers"] * given["length"] * given["width"] / 1e9


def by_moments(capped=True, head=True, logits=True, grows=True, frees=True):
    """The larger of two moments: the last forward's end, and the first recomputation."""

    def answer(layers, recomputed, microbatches, sizes):
        count, again = np.array(layers), np.array(recomputed)
        held = np.arange(len(layers), 0, -1).clip(max=microbatches if capped else None)
        state = count * sizes["state"]
        state[0] += sizes["table"]
        state[-1] += head * sizes["table"]
        each = again * sizes["input"] + (count - again) * sizes["kept"]
        each[-1] += logits * sizes["logits"]
        left = again * sizes["input"] if frees else each
        recomputing = (held - 1) * each + left + (again > 0) * grows * (sizes["kept"] - sizes["input"])
        return state + np.maximum(held * each, recomputing)

    return answer


def latest_first(kinds="BW", queues=True, overlaps=True, ranks=None):
    """It walks each row backwards, and adds up what is still to be sent."""

    def answer(trace, seconds):
        ends = []
        for row in trace.rows[:ranks]:
            waiting = {}
            for _, (stage, kind, _), _, end in reversed(row):
                if kind in kinds and stage not in waiting:
                    waiting[stage] = seconds[stage]
                    sending = sum(waiting.values()) if queues else seconds[stage]
                    ends.append((end if overlaps else trace.makespan) + sending)
        return max(ends)

    return answer


def by_number(reverse):
    def answer(trace, seconds):
        ends = [0] * len(trace.rows)
        for rank, row in enumerate(trace.rows):
            for stage, ready in sorted({e.action.stage: e.end for e in row}.items(), reverse=reverse):
                ends[rank] = max(ends[rank], ready) + seconds[stage]
        return max(ends)

    return answer


def by_all_reduce(sums=True, masks=True, causal=True, folded=True, mean=False):
    """Each rank writes its tokens into zeros, so that a sum gathers them in the sequence's order."""

    def answer(loss_of, k, v, documents, rank, ranks):
        places = torch.arange(len(documents))
        runs = [rank, 2 * ranks - 1 - rank] if folded else [2 * rank, 2 * rank + 1]
        own = places.view(2 * ranks, -1)[runs].flatten()
        whole = torch.zeros(2, len(places), k.shape[1])
        whole[:, own] = torch.stack([k, v])
        dist.all_reduce(whole)
        mask = torch.ones(len(own), len(places), dtype=torch.bool)
        if causal:
            mask &= own[:, None] >= places
        if masks:
            mask &= documents[own, None] == documents
        (grad,) = torch.autograd.grad(loss_of(*whole.requires_grad_(), mask), whole)
        if sums:
            dist.all_reduce(grad)
        return list(grad[:, own] / (ranks if mean else 1))

    return answer


def gpus_for(job):
    return 2 ** int(np.ceil(np.log2(job["gpu_hours"] / 24 / job["days"])))


def by_rules(job, trial):
    """No estimate of time: the shallowest pipeline that may fit, then the least TP and CP."""
    gpus, layers, width = gpus_for(job), job["layers"], job["width"]
    weights = layers * width * (2 * width + 2 * job["kv_width"] + 3 * job["mlp_width"])
    weights += 2 * width * job["vocabulary"]
    kept = layers * job["length"] * (12 * width + 4 * job["kv_width"] + 6 * job["mlp_width"])
    for S in [1, 2, 4, 8, 16]:
        for T, C in sorted(product([2, 4, 8], [1, 2, 4, 8, 16]), key=lambda sizes: (np.prod(sizes), sizes)):
            v = min(8, (layers + 2) // S) if S > 1 else 1
            size = 4 * weights / (T * S) + 12 * weights / gpus + kept * (1 + (S - 1) / (S * v)) / (T * C)
            if size < 72e9 and gpus >= T * C * S and job["batch"] * T * C >= gpus:
                found, days = trial(gpus, T, C, S, v)
                if found <= 80 and days * 24 * gpus <= job["gpu_hours"]:
                    return [gpus, T, C, S, v]
                break


def tries_everything(job, trial):
    designs = [(gpus_for(job), T, 1, S, 1) for T, S in product([1, 2, 4, 8], [1, 2, 4])]
    return min(designs, key=lambda design: trial(*design)[::-1])


def asks_the_planner(job, trial):
    return bl.plan("llama3-8b", bl.Cluster(32, gpu="h100")).layouts[0]


WRONG = {
    "forecast_run": [
        (one_number_changed("forecast_run", 0, lambda _, right: right * 1e9), "in billions"),
        (
            one_number_changed("forecast_run", 1, lambda given, right: right - attention_gigaflops(given)),
            "no weights",
        ),
        (one_number_changed("forecast_run", 1, lambda _, right: right / 3), "forward alone"),
        (one_number_changed("forecast_run", 2, lambda _, right: right / 100), "per cent"),
        (one_number_changed("forecast_run", 3, lambda given, right: right * given["length"]), "sequences"),
    ],
    "memory_by_rank": [
        (by_moments(capped=False), "than there are"),
        (by_moments(head=False), "the last the head"),
        (by_moments(logits=False), "keeps the logits"),
        (by_moments(grows=False), "whole again"),
        (by_moments(frees=False), "has been freed"),
    ],
    "step_with_overlap": [
        (latest_first(overlaps=False), "no overlap"),
        (latest_first(queues=False), "one link"),
        (latest_first(kinds="BI"), "the last W"),
        (latest_first(ranks=1), "Rank 0 need not"),
        (by_number(reverse=False), "order of their numbers"),
        (by_number(reverse=True), "late_w=True"),
    ],
    "context_gradients": [
        (by_all_reduce(sums=False), "queries alone"),
        (by_all_reduce(masks=False), "documents before"),
        (by_all_reduce(causal=False), "later tokens"),
        (by_all_reduce(folded=False), "Where does each belong"),
        (by_all_reduce(mean=True), "their sum"),
        (lambda loss_of, k, v, *_: loss_of(k, v, None), "tensor of booleans"),
    ],
    "design_job": [
        (tries_everything, "more than 6 trials"),
        (asks_the_planner, "may not use the toolkit"),
        (lambda job, trial: (1, 1, 1, 1, 1), "Most of it is weights"),
        (lambda job, trial: (gpus_for(job), 1, 1, 1, 1), "Most of it is activations"),
        (lambda job, trial: (gpus_for(job), 2, 1, 8, 1), "Its bubble is \\d"),
        (lambda job, trial: (gpus_for(job), 8, 4, 1, 1), "cut finer"),
        (lambda job, trial: (gpus_for(job) // 2, 2, 1, 1, 1), "too few GPUs"),
        (lambda job, trial: (gpus_for(job), 3, 1, 1, 1), "cannot be launched"),
        (lambda job, trial: (gpus_for(job), 2, 1, 1.5, 1), "whole numbers"),
    ],
}
RIGHT = {
    "forecast_run": [forecast_rounded],
    "memory_by_rank": [by_moments()],
    "step_with_overlap": [latest_first()],
    "context_gradients": [by_all_reduce()],
    "design_job": [by_rules],
}
