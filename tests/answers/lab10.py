"""Answers to lab 10."""

import sys
from itertools import combinations, pairwise

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

import bubblelab as bl
from bubblelab.course.labs import every_exercise

from . import derived, one_number_changed

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def reading(run_has=lambda busy: max(busy) > 1.25 * busy[-1], later=0, power=1, scale=1.05):
    """A rough reading of the three runs of seed 0."""
    runs = every_exercise(10)["read_three_runs"].given_case(0)["runs"]
    number, trace = next((number, run) for number, run in enumerate(runs) if run_has(run.busy))
    busy, S, M = trace.busy, trace.schedule.stages, trace.schedule.microbatches
    slowdown, step = round(max(busy) / busy[-1], 1), (M + S - 1) * busy[-1] / M
    return lambda: np.array([number, np.argmax(busy) + later, slowdown**power, scale * step])


def recording(label=True, early=0, goes_on=True, waits=True, opens=True):
    """With the profiler's own schedule."""

    def answer(stage, train_step, steps, wanted, folder):
        if label:
            bl.label(stage)
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=wanted - early, active=1, repeat=1),
            on_trace_ready=lambda done: done.export_chrome_trace(f"{folder}/{dist.get_rank()}.json"),
        ) as profiler:
            for _ in range(steps if goes_on else wanted + 1):
                train_step()
                profiler.step()
        if waits:
            dist.barrier()
        return bl.Trace.load(folder.iterdir()) if opens and stage.is_first else None

    return answer


@derived
def recut_onto_one_stage(names):
    """Typed in, as a learner would: stage 14 takes every layer of the last."""
    layers = names["lab"].given("recut_real_step")["layers"]
    return lambda: [15, 0.1, np.array([layers] * 14 + [2 * layers, 0]), 0.072]


def by_table(sees_chunks=True, sees_links=True, stage_as_rank=False, pick=np.min):
    """It reads the backwards, and picks one gap for each link."""

    def answer(trace):
        S, stages, M = len(trace.rows), trace.schedule.virtual_stages, trace.schedule.microbatches
        starts, ends = np.zeros((2, 2, stages, M))
        for _, (stage, kind, m), start, end in trace.events:
            starts["FB".index(kind), stage, m] = start
            ends["FB".index(kind), stage, m] = end
        slow = (ends - starts)[1] / (ends - starts)[1].min()
        if slow[0].max() > 1.3 * slow[0].min():
            return "uneven sequences", slow[0].argmax()
        if slow[-1, 0] > 1.3 and (stages == S or not sees_chunks or slow[S - 1, 0] < 1.3):
            return "heavy last stage", S - 1 if stage_as_rank else stages - 1
        if slow.max() > 1.3:
            return "slow worker", np.argmax(trace.busy)
        gaps = pick(starts[0, 1:S] - ends[0, : S - 1], axis=1)
        if sees_links and gaps.max() > 0.25 * ends[0, 0, 0]:
            return "slow link", gaps.argmax()
        return ["healthy", None]

    return answer


def gathered(combine=lambda down, up: (down - up) / 2, pick=min, total=sum):
    def answer(row, rank, stages):
        rows = [None] * stages
        dist.all_gather_object(rows, {(e.action.kind, e.action.microbatch): (e.start, e.end) for e in row})
        steps = [0]
        for before, after in pairwise(rows[: rank + 1]):
            down = pick([after[key][0] - before[key][1] for key in after if key[0] == "F"])
            up = pick([before[key][0] - after[key][1] for key in after if key[0] == "B"])
            steps.append(combine(down, up))
        return total(steps)

    return answer


def by_trial(head=True, slow=True):
    def answer(trace, blocks):
        each = np.array(trace.busy) / blocks
        healthy = each[:-1].min()
        extra = np.zeros(len(blocks))
        extra[-1] = trace.busy[-1] - healthy * blocks[-1] if head else 0
        each[-1 if slow else 0 :] = healthy
        if len(blocks) > 4:  # too many to try: take the least limit that has room, and drop what is over
            limits = np.sort((np.outer(np.arange(1, sum(blocks)), each) + extra).flatten())
            rooms = ((limit + 1e-9 - extra) // each for limit in limits)
            room = next(room for room in rooms if room.min() >= 1 and room.sum() >= sum(blocks))
            room[room.argmax()] -= room.sum() - sum(blocks)
            return room
        inner = combinations(range(1, sum(blocks)), len(blocks) - 1)
        counts = np.diff([[0, *cuts, sum(blocks)] for cuts in inner])
        return counts[(counts * each + extra).max(axis=1).argmin()]

    return answer


def from_two_points(trace, packed):
    """The a / b of a document's time, from two micro-batches of equal tokens."""
    times = [e.end - e.start for e in trace.rows[-1] if e.action.kind == "B"]
    squares = [sum(n * n for n in lengths) for lengths in packed]
    b = (max(times) - min(times)) / (max(squares) - min(squares))
    return (max(times) / b - max(squares)) / sum(packed[0])


def repacking(crossover):
    def answer(trace, packed):
        ratio = crossover(trace, packed)
        cured = [[] for _ in packed]
        for length in sorted(sum(packed, []))[::-1]:
            min(cured, key=lambda lengths: sum(n * (ratio + n) for n in lengths)).append(length)
        return [np.array(lengths) for lengths in cured]

    return answer


def heavy_last(busy):
    return busy[-1] > 1.2 * busy[0]


def level(busy):
    return max(busy) < 1.2 * min(busy)


WRONG = {
    "record_step": [
        (recording(label=False), "bl.label"),
        (recording(early=1), r"got steps \[0\]"),
        (recording(goes_on=False), "must take 3 steps"),
        (recording(waits=False), "wait at a barrier"),
        (recording(opens=False), "expected the bl.Trace"),
    ],
    "recut_real_step": [
        (one_number_changed("recut_real_step", 0, lambda *_: 3), "not a rank"),
        (one_number_changed("recut_real_step", 1, lambda *_: 0.297), "still has the waits"),  # all idle time
        (one_number_changed("recut_real_step", 2, lambda _, right: [*right[:-1], 1]), "layers in all"),
        (one_number_changed("recut_real_step", 2, lambda given, _: [given["layers"]] * 16), "gain less"),
        (one_number_changed("recut_real_step", 3, lambda *_: 0.158), "too high"),  # an even share
    ],
    "read_three_runs": [
        (reading(heavy_last), "the head and the loss"),
        (reading(level), "No one worker"),
        (reading(later=1), "not the slow one"),
        (reading(power=-1), "slowdown: .* too low"),
        (reading(scale=0.8), "fill and empty"),
    ],
    "diagnose": [
        (by_table(sees_chunks=False), "Every chunk of one rank"),
        (by_table(sees_links=False), "No box is too wide.*threshold"),
        (by_table(pick=np.max), "shortest gap"),
        (by_table(stage_as_rank=True), "not the rank"),
        (lambda trace: "healthy", "a pair"),
    ],
    "clock_offset": [
        (gathered(combine=lambda down, up: down), "cost nothing"),
        (gathered(combine=lambda down, up: (up - down) / 2), "sign is wrong"),
        (gathered(combine=lambda down, up: down - up), "twice the offset"),
        (lambda row, rank, stages: rank and gathered()(row, rank, stages), "join a collective, rank 0 too"),
        (gathered(pick=np.mean), "Only the quickest"),
        (gathered(pick=lambda gaps: gaps[0]), "uneven=True"),
        (gathered(pick=lambda gaps: min(gaps[0], gaps[-1])), "uneven=True"),
        (gathered(total=lambda steps: steps[-1]), "add up along"),
    ],
    "cure_stages": [
        (by_trial(head=False), "The head stays"),
        (by_trial(slow=False), "the slow worker"),
        (lambda trace, blocks: [count - 1 for count in blocks], "blocks in all"),
    ],
    "cure_sequences": [
        (lambda trace, packed: packed, "tokens are level"),
        (repacking(lambda *_: 10**9), "could spare"),
        (repacking(lambda *_: 0), "trace's own times"),
        (repacking(lambda *_: 256), "could spare"),  # lab 5's
        (lambda trace, packed: [lengths[1:] for lengths in packed], "every document once"),
    ],
}
RIGHT = {
    "record_step": [recording()],
    "recut_real_step": [recut_onto_one_stage],
    "read_three_runs": [reading()],
    "diagnose": [by_table()],
    "clock_offset": [gathered()],
    "cure_stages": [by_trial()],
    "cure_sequences": [repacking(from_two_points)],
}
