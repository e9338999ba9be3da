"""Answers to lab 11."""

import sys
from itertools import permutations, product

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from . import derived, one_number_changed

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@derived
def rounded(names):
    numbers = np.round(names["forecast_overlap"](), 1)
    return lambda: numbers


def unrolled(use_kept=True, pick=np.max, together=True):
    def answer(lives, period, kept):
        horizon = max(end for *_, end in lives) + period
        held = np.zeros((len(lives), horizon))
        for (chunk, (start, input_done, end)), shift in product(enumerate(lives), range(0, horizon, period)):
            held[chunk, start + shift : input_done + shift] += 1
            held[chunk, input_done + shift : end + shift] += kept if use_kept else 1
        steady = held[:, -period:]
        return pick(steady.sum(axis=0)) if together else steady.max(axis=1).sum()

    return answer


def by_search(hops=lambda delays: delays, avoid_collisions=True):
    """Try the waits at the three turns, shortest first."""

    def answer(delays, cap):
        S = len(delays) + 1
        hop = [1 + delay for delay in hops(delays)]
        path = [(k, "F") for k in range(2 * S)] + [(k, "I") for k in reversed(range(2 * S))]
        for a, b, c in sorted(product(range(1, 5), repeat=3), key=sum):
            block = dict(zip(path, np.cumsum([0, *hop, a, *hop[::-1], b, *hop, c, *hop[::-1]])))
            taken = [{block[k, kind] % 6 for k in (r, 2 * S - 1 - r) for kind in "FI"} for r in range(S)]
            if not avoid_collisions or all(len(slots) == 4 for slots in taken):
                break
        for k in reversed(range(2 * S)):
            slots = taken[min(k, 2 * S - 1 - k)]
            block[k, "W"] = min(block[k, "I"] + n for n in range(6) if (block[k, "I"] + n) % 6 not in slots)
            slots.add(block[k, "W"] % 6)
        return block

    return answer


def by_gathering(gated=True, only_chosen=True, overwrites=False):
    def answer(x, choices, gates, expert, ranks):
        rank = dist.get_rank()
        asked, answered = [None] * ranks, [None] * ranks
        dist.all_gather_object(asked, (x, choices))
        rows = torch.cat([each[0] for each in asked])
        wanted = torch.cat([(each[1] == rank).any(dim=1) for each in asked])
        results = torch.zeros_like(rows)
        results[wanted] = expert(rows[wanted]) if only_chosen else expert(rows)[wanted]
        dist.all_gather_object(answered, results.split([len(each[0]) for each in asked]))
        mine = torch.stack([each[rank] for each in answered])
        weights = gates if gated else torch.ones_like(gates)
        if overwrites:
            weights = weights * (choices == choices.amax(dim=1, keepdim=True))
        return sum(weights[:, [n]] * mine[choices[:, n], torch.arange(len(x))] for n in range(2))

    return answer


def gating_the_inputs(x, choices, gates, expert, ranks):
    copies = (x[:, None] * gates[:, :, None]).flatten(0, 1)
    twice = choices.view(-1, 1).expand(-1, 2)
    return by_gathering(gated=False)(copies, twice, twice, expert, ranks).view(len(x), 2, -1).sum(dim=1) / 2


def counting_only_chosen_experts(x, choices, gates, expert, ranks):
    """Without `minlength`, the counts are too few if nobody chooses the last expert."""
    leaving = choices.flatten().bincount()
    dist.all_to_all_single(torch.empty_like(leaving), leaving)
    return by_gathering()(x, choices, gates, expert, ranks)


def by_lanes(names, end=max):
    """An order for the device and one for the link, merged by running them."""
    needs, on_link = names["NEEDS"], names["ON_LINK"]

    def run(lanes, times):
        ends = {None: 0}
        free = [0, 0]
        while any(lanes):
            ready = [n for n, lane in enumerate(lanes) if lane and needs[lane[0]] in ends]
            if not ready:
                return np.inf, []
            piece = lanes[ready[0]].pop(0)
            ends[piece] = free[ready[0]] = max(free[ready[0]], ends[needs[piece]]) + times[piece]
        return end(free), list(ends)[1:]

    def answer(times):
        both = product(permutations(needs.keys() - on_link), permutations(on_link))
        return tuple(min(run([list(device), list(link)], times) for device, link in both)[1])

    return answer


@derived
def best_for_equal_times(names):
    order = names["order_pair"](dict.fromkeys(names["NEEDS"], 2))
    return lambda times: order


def without_messages(given, right):
    return right - (given["stages"] - 1) * given["messages_ms"]


WRONG = {
    "forecast_overlap": [
        (one_number_changed("forecast_overlap", 0, lambda _, right: right / 2), "two experts"),
        (one_number_changed("forecast_overlap", 1, without_messages), "runs alone"),
        (one_number_changed("forecast_overlap", 2, lambda job, right: right - job["held_mb"]), "1F1B's peak"),
    ],
    "steady_peak": [
        (unrolled(use_kept=False), "only as `kept`"),
        (unrolled(pick=np.mean), "the mean"),
        (unrolled(together=False), "the same moment"),
    ],
    "uneven_block": [
        (by_search(hops=lambda delays: [0] * len(delays)), "delays by 1"),
        (by_search(hops=lambda delays: [max(delays)] * len(delays)), "may hold"),
        (by_search(avoid_collisions=False), "collide"),
    ],
    "two_experts": [
        (by_gathering(gated=False), "gates are left out"),
        (by_gathering(only_chosen=False), "no padding"),
        (by_gathering(overwrites=True), "repeated index"),
        (gating_the_inputs, "not its input"),
        (counting_only_chosen_experts, "unpopular=2"),
    ],
    "order_pair": [
        (lambda times: list(times), "where the device waits"),
        (best_for_equal_times, "The pair can take 35"),
        (derived(lambda names: by_lanes(names, end=lambda free: free[0])), "The pair can take"),
        (lambda times: sorted(times), "comes after it"),
        (lambda times: list(times)[:8], "each of the 10 pieces"),
    ],
}
RIGHT = {
    "forecast_overlap": [rounded],
    "steady_peak": [unrolled()],
    "uneven_block": [by_search()],
    "two_experts": [by_gathering()],
    "order_pair": [derived(by_lanes)],
}
