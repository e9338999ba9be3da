"""Answers to lab 5."""

import sys
from functools import cache, partial
from itertools import accumulate
from math import ceil

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

import bubblelab as bl

cloudpickle.register_pickle_by_value(sys.modules[__name__])
S, BLOCKS, HEAD, M = bl.Lab(5).given("forecast_imbalance").values()
STEP = M * (BLOCKS + HEAD) + (S - 1) * BLOCKS


def recursive(work, speeds, rounded=float):
    @cache
    def rest(start, device):
        left = len(speeds) - 1 - device
        if not left:
            return rounded(sum(work[start:]) / speeds[device]), [start, len(work)]
        options = [(stop, *rest(stop, device + 1)) for stop in range(start + 1, len(work) - left + 1)]
        return min(
            (max(rounded(sum(work[start:n]) / speeds[device]), t), [start, *cuts]) for n, t, cuts in options
        )

    return rest(0, 0)[1]


def by_shares(work, speeds):
    sums, cuts = list(accumulate(work, initial=0)), [0]
    for device, share in enumerate(accumulate(speeds[:-1]), start=1):
        places = range(cuts[-1] + 1, len(work) - len(speeds) + device + 1)
        cuts.append(min(places, key=lambda n, share=share: abs(sums[n] / sums[-1] - share / sum(speeds))))
    return [*cuts, len(work)]


def room(held, tables=1):
    def answer(S, M, budget, weights, kept, table):
        ends = [tables * table * [0, S - 1].count(r) for r in range(S)]
        return [len(range(ends[r], budget + 1, weights + held(S, M, r) * kept)) - 1 for r in range(S)]

    return answer


def room_in_numpy(S, M, budget, weights, kept, table):
    ranks = np.arange(S)
    free = budget - table * (ranks == 0) - table * (ranks == S - 1)
    display(free)  # noqa: F821
    return np.floor(free / (weights + np.minimum(M, S - ranks) * kept))


def work_of(n):
    return 256 * n + n * n


def greedy(cost, order):
    def answer(lengths, M):
        packed = [[] for _ in range(M)]
        for n in order(lengths):
            packed.sort(key=lambda each: sum(map(cost, each)))
            packed[0].append(n)
        return packed

    return answer


def by_moves(lengths, M):
    packed = [sorted(lengths)[m::M] for m in range(M)]
    while True:
        packed.sort(key=lambda each: sum(map(work_of, each)))
        givers = [p for p in packed if sum(map(work_of, sorted(p)[1:])) > sum(map(work_of, packed[0]))]
        if not givers:
            return packed
        givers[0].sort()
        packed[0].append(givers[0].pop(0))


def swapping(share=0.5, combine=torch.Tensor.add_, waits=2):
    def answer(grads, shared, rank, stages):
        squares = sum((grad**2).sum() for grad in grads)
        if shared is not None:
            other, peer = torch.empty_like(shared), stages - 1 - rank
            calls = [dist.P2POp(dist.isend, shared, peer), dist.P2POp(dist.irecv, other, peer)]
            for handle in dist.batch_isend_irecv(calls)[:waits]:
                handle.wait()
            squares += share * (combine(shared, other) ** 2).sum()
        dist.all_reduce(squares)
        return squares**0.5

    return answer


def only_the_ends_make_a_group(grads, shared, rank, stages):
    if shared is not None:
        dist.all_reduce(shared, group=dist.new_group([0, stages - 1]))
    squares = sum(grad.square().sum() for grad in (grads if rank else [*grads, shared]))
    dist.all_reduce(squares)
    return squares.sqrt()


def squares_in_place(grads, shared, rank, stages):
    norm = swapping()(grads, shared, rank, stages)
    grads[0].square_()
    return norm


WRONG = {
    "forecast_imbalance": [
        (lambda: ((M + S - 1) * (BLOCKS + HEAD), 0.5, 9), "own pace"),
        (lambda: (STEP, (S - 1) / (M + S - 1), 9), "bubble of equal stages"),
    ],
    "cuts_for_speeds": [
        (lambda work, speeds: recursive(work, [1] * len(speeds)), "do not change with the speeds"),
        (partial(recursive, rounded=round), "without rounding"),
        (partial(recursive, rounded=ceil), "without rounding"),
        (by_shares, "Other cuts do better"),
        (lambda work, speeds: recursive(work, speeds)[1:-1], "both ends"),
    ],
    "room_for_blocks": [
        (room(lambda S, M, r: S - r), "than the step has"),
        (room(lambda S, M, r: min(M, S)), "Later ranks hold fewer"),
        (room(lambda S, M, r: min(M, S - r), tables=0), "table's worth"),
    ],
    "pack_documents": [
        (greedy(int, lambda lengths: sorted(lengths)[::-1]), "tokens are level"),
        (greedy(work_of, sorted), "placed late"),
    ],
    "tie_and_measure": [
        (only_the_ends_make_a_group, "Every rank must call new_group"),
        (swapping(share=1), "counted twice"),
        (squares_in_place, "changed the other gradients"),
        (swapping(waits=1), r"never called wait\(\) on its irecv"),
        (swapping(combine=torch.add), "in place"),
        (swapping(combine=lambda mine, other: mine.add_(other).div_(2)), "the mean"),
    ],
}
RIGHT = {
    "forecast_imbalance": [
        lambda: np.array([STEP, round(1 - M * (BLOCKS + HEAD / S) / STEP, 3), STEP - M + 1])
    ],
    "cuts_for_speeds": [recursive, lambda work, speeds: np.array(recursive(work, speeds), dtype=float)],
    "room_for_blocks": [room(lambda S, M, r: min(M, S - r)), room_in_numpy],
    "pack_documents": [by_moves, lambda lengths, M: [np.array(each) for each in by_moves(lengths, M)]],
    "tie_and_measure": [swapping()],
}
