"""How long a step takes: its simulated pipeline, then the replicas' traffic and the update."""

import math
from functools import lru_cache

from ...schedules.catalog import CATALOG, schedule
from ...schedules.dependencies import Order, runnable_order
from ...schedules.pairs import Pairs
from ...schedules.schedule import Schedule
from ..costs import Costs
from ..simulation import as_tasks, durations_of
from ..timing import earliest_times
from .layers import Layer
from .memory import GRADIENT, OPTIMIZER, WEIGHT, keeps_weights_gathered, sample_size, state_bytes
from .stages import Stages


def pipeline_seconds(stages: Stages, costs: Costs) -> float:
    """A long step repeats itself every S micro-batches. So two short ones are simulated, and extended."""
    ranks = stages.parallelism.stages
    sample = sample_size(stages.microbatches, ranks, stages.parallelism.schedule)
    seconds = _makespan(stages, costs, sample)
    if sample < stages.microbatches:
        each = (seconds - _makespan(stages, costs, sample - ranks)) / ranks
        seconds += (stages.microbatches - sample) * max(each, *(_work(stages, rank) for rank in stages.ranks))
    return seconds


def least_pipeline_seconds(stages: Stages) -> float:
    """A bound that needs no simulation. A rank has its own work, and waits for the ranks before it twice."""
    splits_backward = CATALOG[stages.parallelism.schedule].splits_backward
    least = ramp = 0.0
    hops = [link.latency + link.wire_time(stages.message_bytes) for link in stages.links_in_a_row]
    for rank, first_stage, hop in zip(stages.ranks, stages.virtual_stages, [*hops, 0]):
        least = max(least, ramp + stages.microbatches * _work(stages, rank))
        ramp += stages.job.slowdown * first_stage.forward + hop
        if not splits_backward:  # or else its Ws can fill the second wait
            ramp += stages.job.slowdown * (first_stage.backward - stages.pair_saving(first_stage)) + hop
    if stages.parallelism.schedule == "1f1b" and stages.parallelism.chunks == 1:  # only S are under way
        least = max(least, ramp * math.ceil(stages.microbatches / stages.parallelism.stages))
    return max(least, wire_seconds(stages))


def wire_seconds(stages: Stages) -> float:
    """For which a step occupies the slowest link between neighbours, in one direction."""
    slowest = max((link.wire_time(stages.message_bytes) for link in stages.links_in_a_row), default=0)
    return stages.microbatches * stages.parallelism.chunks * slowest


def closing_seconds(stages: Stages) -> float:
    """The first rank ends last, so the traffic and the update that count are its own."""
    job = stages.job
    parallelism = stages.parallelism
    first = stages.ranks[0]
    updated = state_bytes(stages, first)[2] / OPTIMIZER
    update = job.constants.step_ms / 1e3 + job.memory_seconds(
        (WEIGHT + 2 * GRADIENT + 2 * OPTIMIZER) * updated
    )
    if parallelism.stages == 1 and parallelism.zero == 3:  # its layers have paid for their traffic
        return update
    ring = stages.replica_ring(first)
    # A chunk's gradients are whole after its last backward. Each earlier chunk then has a round left to run.
    chunks = parallelism.chunks
    beside = (1 + (chunks - 1) * min(parallelism.stages, stages.microbatches)) / chunks
    if parallelism.zero == 0:
        return update + job.exposed(2 * ring, beside * first.backward)
    gathering = job.exposed(ring, beside * first.forward)
    if parallelism.stages == 1 and parallelism.zero == 2:
        return update + gathering
    return update + gathering + scatters(stages) * job.exposed(ring, beside * first.backward)


def scatters(stages: Stages) -> int:
    """How often in a step the gradients are scattered over the replicas."""
    if keeps_weights_gathered(stages):  # after each round of a chunk, if another chunk needs the room
        rounds = math.ceil(stages.microbatches / stages.parallelism.stages)
        return rounds if stages.parallelism.chunks > 1 else 1
    return stages.microbatches if stages.parallelism.zero >= 2 else 1


def _work(stages: Stages, layer: Layer) -> float:
    """For one micro-batch, in the steady state."""
    return stages.job.slowdown * (layer.forward + layer.backward - stages.pair_saving(layer))


def _makespan(stages: Stages, costs: Costs, microbatches: int) -> float:
    """That of `simulate`, without checking the schedule or keeping its events."""
    parallelism = stages.parallelism
    size = parallelism.stages, microbatches, parallelism.chunks
    rows, order, pairs = _ordered(parallelism.schedule, size, costs.has_pairs)
    times = earliest_times(as_tasks(rows, order, costs, pairs), durations_of(rows, order, costs, pairs))
    return max(end for _, _, end, _ in times)


@lru_cache(maxsize=64)
def _ordered(name: str, size: tuple[int, int, int], has_pairs: bool) -> tuple[Schedule, Order, Pairs]:
    rows = schedule(name, *size)
    pairs = rows.pairs if has_pairs else {}
    return rows, runnable_order(rows, pairs), pairs
