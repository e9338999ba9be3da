"""Answers to lab 9."""

import sys
from functools import partial
from itertools import accumulate, combinations

import cloudpickle
import numpy as np
import torch
from torch.distributed.pipelining import PipelineStage
from torch.nn.functional import cross_entropy, mse_loss

import bubblelab as bl

from . import derived

cloudpickle.register_pickle_by_value(sys.modules[__name__])
S, M, FORWARD, MEGABYTES, GIGABITS = bl.Lab(9).given("forecast_link").values()
T = 8 * MEGABYTES / GIGABITS
FREE = 3 * FORWARD * (M + S - 1)
FAST, UNQUEUED = FREE + 2 * (S - 1) * T, FREE + 8 * (S - 1) * T


def running(schedule, cuts, weights, kept, frees="BW"):
    def peak(rank, row):
        own = [k for k, holder in schedule.placement.items() if holder == rank]
        steps = (sum(kept[cuts[k] : cuts[k + 1]]) * ((kind == "F") - (kind in frees)) for k, kind, _ in row)
        return max(accumulate(steps)) + sum(sum(weights[cuts[k] : cuts[k + 1]]) for k in own)

    return tuple(peak(rank, row) for rank, row in enumerate(schedule.rows))


def fastest_first(work, stages, microbatches, transfer, fits, queued=True):
    link = {"bandwidth": 1, "message_bytes": transfer} if queued else {"comm": transfer}

    def time(design):
        schedule, cuts = design
        forward = [sum(work[a:b]) for a, b in zip(cuts, cuts[1:])]
        return bl.simulate(schedule, bl.Costs(forward, **link)).makespan

    names = ["interleaved", "zb_h1", "1f1b", "gpipe"]
    schedules = {bl.schedule(name, stages, microbatches, 1 + (name == "interleaved")): name for name in names}
    inner = partial(combinations, range(1, len(work)))
    designs = [(s, (0, *cuts, len(work))) for s in schedules for cuts in inner(s.virtual_stages - 1)]
    schedule, cuts = next(design for design in sorted(designs, key=time) if fits(*design))
    return [schedules[schedule], cuts]


def in_numpy(*args):
    name, cuts = fastest_first(*args)
    return name, np.array(cuts, dtype=float)


def by_tokens(all_targets, microbatches, skip_empty=True):
    def loss_fn(logits, targets):
        share = (targets >= 0).sum() / (all_targets >= 0).sum()
        if skip_empty and not share:
            return 0 * logits.sum()
        return microbatches * share * cross_entropy(logits.transpose(1, 2), targets)

    return loss_fn


def skipping(all_targets, microbatches, zero=0.0):
    loss_fn = by_tokens(all_targets, microbatches)
    return lambda logits, targets: loss_fn(logits, targets) if (targets >= 0).any() else zero


def as_a_number(all_targets, microbatches):
    loss_fn = by_tokens(all_targets, microbatches)
    return lambda logits, targets: loss_fn(logits, targets).item()


def stepping(before_each):
    def answer(pieces, schedule, batches):
        stages = [PipelineStage(pieces[k], k, schedule.virtual_stages, bl.device()) for k in pieces]
        runtime = bl.to_pytorch(schedule, stages, mse_loss)
        for inputs, targets in batches:
            for weight in (p for piece in pieces.values() for p in piece.parameters() if p.grad is not None):
                before_each(weight.grad, schedule.microbatches)
            runtime.step(*[inputs][: 0 in pieces], target=targets)

    return answer


def undivided(pieces, schedule, batches):
    count = schedule.microbatches
    stages = [PipelineStage(pieces[k], k, schedule.virtual_stages, bl.device()) for k in pieces]
    runtime = bl.to_pytorch(schedule, stages, lambda out, y: mse_loss(out, y) / count, scale_grads=False)
    for inputs, targets in batches:
        runtime.step(*[inputs][: 0 in pieces], target=targets)


@derived
def ignores_the_cap(names):
    choose = names["choose_design"]
    return lambda *args: choose(*args[:4], lambda schedule, cuts: True)


def in_float32(all_targets, count):
    """Training code often casts the logits so, before the loss."""
    loss_fn = by_tokens(all_targets, count)
    return lambda logits, targets: loss_fn(logits.float(), targets)


WRONG = {
    "design_memory": [
        (partial(running, frees="BI"), "An I frees nothing"),
        (lambda s, cuts, weights, kept: running(s, cuts, [0] * len(kept), kept), "weights take memory"),
    ],
    "choose_design": [
        (ignores_the_cap, "does not fit"),
        (lambda work, s, m, transfer, fits: fastest_first(work, s, m, 0, fits), "count the link"),
        (partial(fastest_first, queued=False), "if messages never queued"),
        (lambda work, s, m, transfer, fits: fastest_first(work, 3, 6, transfer, fits), "stages=2"),
        (lambda *args: ("interleaved", [0, 3, 6, 8]), "needs 7 boundaries"),
    ],
    "forecast_link": [
        (lambda: (T / 8, FAST, FAST), "in bits"),
        (lambda: (T, FREE, FREE), "free link"),
        (lambda: (T, FAST, UNQUEUED), "Transfers queue"),
    ],
    "loss_for_padding": [
        (lambda targets, count: bl.gpt_loss, "mean of means"),
        (lambda targets, count: by_tokens(targets, 1), "divided by M twice"),
        (partial(by_tokens, skip_empty=False), "all padding"),
        (skipping, "cannot be skipped"),
        (partial(skipping, zero=torch.tensor(0.0)), "(?s)Micro-batch 0's loss.*cannot be skipped"),
        (as_a_number, "has no graph"),
    ],
    "accumulate_on_pytorch": [
        (stepping(lambda grad, count: None), "what earlier steps left"),
        (stepping(lambda grad, count: grad.zero_()), "Only the last batch"),
    ],
}


RIGHT = {
    "design_memory": [running, lambda *args: np.array(running(*args))],
    "choose_design": [fastest_first, in_numpy],
    "forecast_link": [lambda: [T, FAST, UNQUEUED + (M - 1) * (4 * T - FORWARD)]],
    "loss_for_padding": [by_tokens, in_float32],
    "accumulate_on_pytorch": [stepping(lambda grad, count: grad.mul_(count)), undivided],
}
