"""Which layouts a job allows, and the best among those that share some given choices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from ...arguments import plain_numbers, require_count
from ...schedules.catalog import lookup
from ...schedules.limits import require_size
from .job import Job
from .layers import Kernels, Recompute, Split
from .layout import Layout, estimate, fits
from .memory import fullest, sample_size
from .stages import Parallelism, Stages
from .step import closing_seconds, least_pipeline_seconds

MOST_CHUNKS = 8
MOST_TOKENS = 2**15  # in a micro-batch of several sequences, on one GPU; more would gain next to nothing
RECOMPUTE: dict[object, tuple[Recompute, ...]] = {
    False: ("none",),
    "none": ("none",),
    "selective": ("selective", "mlp"),
    "full": ("full",),
    True: ("full",),
}
ANY_RECOMPUTE: tuple[Recompute, ...] = ("none", "selective", "mlp", "full")


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def microbatch_sizes(job: Job, tensor: int, context: int) -> list[int]:
    """The job's own, or else the powers of two that are worth trying."""
    if job.batch.microbatch:
        return [job.batch.microbatch]
    most = max(1, MOST_TOKENS * tensor * context // (8 * job.batch.length), 2**13 // job.batch.length)
    return [2**power for power in range(most.bit_length())]


def chunk_counts(job: Job, stages: int, microbatches: int) -> list[int]:
    """For each number of layers in a chunk, the fewest chunks that give it. Rounds must be whole."""
    if stages == 1 or microbatches % stages:
        return [1]
    layers = job.model.layers
    counts = range(1, min(MOST_CHUNKS, (layers + 2) // stages) + 1)
    sizes = {math.ceil(layers / (stages * count)): count for count in reversed(counts)}
    return sorted(sizes.values())


def usual_schedule(chunks: int, overlapped: bool) -> str:
    return "interleaved_overlap" if overlapped else "interleaved" if chunks > 1 else "1f1b"


def best_of(job: Job, options: Iterable[Parallelism]) -> Layout:
    """The quickest that fits, or else the leanest."""
    every = [Stages(job, option) for option in options]
    fitting = [each for each in every if fits(each, fullest(each))]
    if not fitting:
        return estimate(min(every, key=lambda each: sum(fullest(each))))
    first, *others = sorted(fitting, key=least_seconds)
    best = estimate(first)
    for other in others:
        if least_seconds(other) < best.step_seconds:
            best = min(best, estimate(other), key=lambda layout: layout.step_seconds)
    return best


def least_seconds(stages: Stages) -> float:
    return least_pipeline_seconds(stages) + closing_seconds(stages)


def options(
    job: Job,
    split: Split,
    stages: int,
    zero: int,
    recompute: Sequence[Recompute],
    chunks: int | None,
    schedule: str | None = None,
    layers: Sequence[int] | None = None,
) -> Iterator[Parallelism]:
    """Each way to fill in the micro-batch size, the recomputation and, if it is None, the chunks.

    Raises ValueError for choices that do not add up.
    """
    data = _replicas(job, split, stages)
    if zero not in (0, 1, 2, 3):
        raise ValueError(f"zero must be 0, 1, 2 or 3; got {zero!r}.")
    kernels: Kernels = "megatron" if zero < 2 else "pytorch" if stages == 1 else "meta"
    sizes = microbatch_sizes(job, split.tensor, split.context)
    if job.batch.sequences % (data * sizes[0]):
        raise ValueError(
            f"{data} replicas cannot share {job.batch.sequences:,} sequences in micro-batches of {sizes[0]}."
        )
    for size, how in product(sizes, recompute):
        microbatches, left_over = divmod(job.batch.sequences, data * size)
        for count in [] if left_over else [chunks] if chunks else chunk_counts(job, stages, microbatches):
            name = schedule or usual_schedule(count, overlapped=False)
            count = lookup(name).chunks_for(count)
            require_size(2 * stages * count * sample_size(microbatches, stages, name))
            chosen = split._replace(microbatch=size, recompute=how, kernels=kernels)
            yield Parallelism(chosen, stages, count, name, zero, _layers(job, layers, stages * count))


def _replicas(job: Job, split: Split, stages: int) -> int:
    for name in ("tensor", "context", "experts", "expert_tensor"):
        require_count(name, getattr(split, name))
    gpus = job.cluster.gpus
    data, left_over = divmod(gpus, split.tensor * split.context * require_count("stages", stages))
    if left_over:
        sizes = [split.tensor, *([split.context] if split.context > 1 else []), stages]
        raise ValueError(f"Replicas of {' x '.join(map(str, sizes))} GPUs do not divide {gpus:,}.")
    model = job.model
    if (model.experts or 1) % split.experts or (split.expert_tensor > 1 and not model.experts):
        raise ValueError(
            f"{model.name} has {model.experts or 'no'} experts, which cannot be shared out with "
            f"experts={split.experts} and expert_tensor={split.expert_tensor}."
        )
    if gpus // stages % (split.experts * split.expert_tensor):
        raise ValueError(
            f"Expert groups of {split.experts * split.expert_tensor} GPUs do not divide "
            f"the {gpus // stages:,} of a stage."
        )
    return data


def _layers(job: Job, layers: Sequence[int] | None, virtual_stages: int) -> tuple[int, ...] | None:
    depth = job.model.layers
    if virtual_stages > depth + 2:
        raise ValueError(
            f"{depth} layers, the embedding and the head cannot fill {virtual_stages} virtual stages."
        )
    if layers is None:
        return None
    counts = plain_numbers("layers", layers)
    are_counts = isinstance(counts, tuple) and all(isinstance(count, int) and count >= 0 for count in counts)
    if not are_counts or len(counts) != virtual_stages or sum(counts) != depth:
        raise ValueError(
            f"layers must list {virtual_stages} counts, one for each virtual stage, that add up to {depth}; "
            f"got {layers!r:.60}."
        )
    return counts
