"""Memory, traffic and step time of one layout. Ranks are numbered tensor first, then pipeline, then data.

>>> from .model import PRESETS
>>> batch = BatchShape(sequences=512, length=8192)
>>> layout = estimate(PRESETS["llama3-70b"], Cluster(64), batch, Parallelism(tensor=8, stages=4, data=2))
>>> layout.microbatches, layout.bubble == 3 / (256 + 3)
(256, True)
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..formulas import bubble_formula
from .cluster import Cluster
from .model import Model

# Bytes a parameter, with mixed-precision Adam.
WEIGHT = 2
GRADIENT = 2
OPTIMIZER = 12
# Bytes a number.
ACTIVATION = 2
LOGIT = 4

FORWARD_AND_BACKWARD = 3  # in forwards' worth of work: a backward costs two
RINGS_IN_ALL_REDUCE = 2  # a reduce-scatter and an all-gather
RINGS_IN_ZERO3 = 3  # for each micro-batch, the weights are gathered twice and their gradients scattered


class BatchShape(NamedTuple):
    sequences: int  # in one step, over all replicas
    length: int
    microbatch: int = 1  # sequences in one

    @property
    def microbatch_tokens(self) -> int:
        return self.microbatch * self.length


class Parallelism(NamedTuple):
    """The choices that make a layout."""

    tensor: int
    stages: int
    data: int
    chunks: int = 1
    zero: int = 1  # 0: nothing is sharded over the replicas; 1: the optimizer's state; 3: everything
    recompute: bool = False


@dataclass(frozen=True)
class Layout:
    """Memory is the fullest GPU's. Traffic is what one GPU sends in one step."""

    tensor: int
    stages: int
    data: int
    chunks: int
    zero: int
    recompute: bool
    microbatches: int
    light_ends: bool  # the first and last virtual stage hold one layer fewer
    memory_gb: float
    activations_gb: float  # the part of it that is activations
    bubble: float
    tensor_gb: float
    pipeline_gb: float
    data_gb: float
    step_seconds: float
    tflops: float  # of one GPU, counting recomputation as work


def chunk_layers(layers: int, virtual_stages: int) -> int | None:
    """Layers in a virtual stage: an even share, or one with the embedding and the head counted as layers.

    >>> chunk_layers(80, 16), chunk_layers(126, 16), chunk_layers(80, 32)
    (5, 8, None)
    """
    if layers % virtual_stages == 0:
        return layers // virtual_stages
    with_ends = layers + 2
    if with_ends % virtual_stages == 0 and virtual_stages < layers:
        return with_ends // virtual_stages
    return None


def estimate(model: Model, cluster: Cluster, batch: BatchShape, parallelism: Parallelism) -> Layout:
    job = _Job(model, cluster, batch, parallelism)
    seconds = job.step_seconds()
    gpus = parallelism.tensor * parallelism.stages * parallelism.data
    return Layout(
        *parallelism,
        microbatches=job.microbatches,
        light_ends=job.light_ends,
        memory_gb=(job.state_bytes() + job.activation_bytes()) / 1e9,
        activations_gb=job.activation_bytes() / 1e9,
        bubble=job.bubble,
        tensor_gb=job.tensor_traffic() / 1e9,
        pipeline_gb=job.microbatches * job.pipeline_bytes() / 1e9,
        data_gb=job.data_traffic() / 1e9,
        step_seconds=seconds,
        tflops=job.step_flops() / (seconds * gpus) / 1e12,
    )


class _Job:
    """One model, trained in one way on one cluster. Each method is one term of the estimate."""

    def __init__(self, model: Model, cluster: Cluster, batch: BatchShape, parallelism: Parallelism) -> None:
        self.model = model
        self.cluster = cluster
        self.batch = batch
        self.tensor, self.stages, self.data, self.chunks, self.zero, self.recompute = parallelism
        self.microbatches = math.ceil(batch.sequences / (self.data * batch.microbatch))
        self.tokens = batch.microbatch_tokens
        self.boundary_bytes = ACTIVATION * self.tokens * model.hidden  # what passes between two layers
        self.forwards_worth = FORWARD_AND_BACKWARD + 1 if self.recompute else FORWARD_AND_BACKWARD
        self.bubble = float(bubble_formula("interleaved", self.stages, self.microbatches, self.chunks) or 0)

        virtual_stages = self.stages * self.chunks
        per_chunk = chunk_layers(model.layers, virtual_stages)
        if per_chunk is None:
            raise ValueError(
                f"{model.layers} layers cannot be cut evenly into {virtual_stages} virtual stages."
            )
        self.chunk_layers = per_chunk
        self.rank_layers = per_chunk * self.chunks
        self.light_ends = self.rank_layers * self.stages > model.layers

    # Where the layers and parameters are.

    def middle_layers(self) -> int:
        """On a rank between the first and the last, if there is one."""
        return self.rank_layers if self.stages > 2 else 0

    def end_layers(self) -> int:
        """On the first or the last rank, which also holds the embedding or the head."""
        if self.stages == 1:
            return self.model.layers
        return self.rank_layers - 1 if self.light_ends else self.rank_layers

    def table_parameters(self) -> int:
        """Of the embeddings or the head on an end rank. A lone rank holds both."""
        tables = self.model.vocab_tables if self.stages == 1 else 1
        return tables * self.model.embedding_parameters + self.model.positions * self.model.hidden

    def gpu_parameters(self) -> float:
        """On the fullest GPU, before ZeRO shards any."""
        middle = self.middle_layers() * self.model.layer_parameters
        end = self.end_layers() * self.model.layer_parameters + self.table_parameters()
        return max(middle, end) / self.tensor

    # Work.

    def layer_flops(self) -> int:
        """For one micro-batch, forward and back."""
        return self.forwards_worth * self.tokens * self.model.layer_flops(self.batch.length)

    def head_flops(self) -> int:
        """For one micro-batch, forward and back. The head is never recomputed."""
        return FORWARD_AND_BACKWARD * self.tokens * 2 * self.model.embedding_parameters

    def step_flops(self) -> float:
        all_microbatches = self.batch.sequences / self.batch.microbatch
        return all_microbatches * (self.model.layers * self.layer_flops() + self.head_flops())

    # Traffic.

    def tensor_rings(self) -> int:
        """For one micro-batch in one layer: attention and the perceptron each all-reduce in each pass."""
        passes = 3 if self.recompute else 2
        return passes * 2 * RINGS_IN_ALL_REDUCE

    def tensor_traffic(self) -> float:
        """Bytes that a GPU sends to its tensor group in a step."""
        rings = self.microbatches * self.rank_layers * self.tensor_rings()
        return rings * self.boundary_bytes * (1 - 1 / self.tensor)

    def pipeline_bytes(self) -> float:
        """Sent by a GPU for one micro-batch: its share of an activation and a gradient for each chunk."""
        if self.stages == 1:
            return 0
        return 2 * self.chunks * self.boundary_bytes / self.tensor

    def data_rings(self) -> int:
        """In a step."""
        return RINGS_IN_ZERO3 * self.microbatches if self.zero == 3 else RINGS_IN_ALL_REDUCE

    def data_traffic(self) -> float:
        """Bytes that the fullest GPU sends to other replicas in a step."""
        return self.data_rings() * GRADIENT * self.gpu_parameters() * (1 - 1 / self.data)

    # Time.

    def matmul_seconds(self, flops: int) -> float:
        return flops / (1e12 * self.cluster.tflops * self.cluster.efficiency * self.tensor)

    def layer_seconds(self) -> float:
        """For one micro-batch, forward and back."""
        compute = self.matmul_seconds(self.layer_flops())
        # Each activation is written and read once for each forward's worth of work.
        moved_bytes = 2 * self.forwards_worth * self.tokens * self.model.layer_activation_bytes / self.tensor
        memory = moved_bytes / (1e9 * self.cluster.memory_gb_s)
        tensor_ring = self.cluster.ring_seconds(self.boundary_bytes, self.tensor, stride=1)
        seconds = compute + memory + self.tensor_rings() * tensor_ring
        if self.zero != 3:
            return seconds
        # One layer's weights travel while another layer computes, so the slower of the two counts.
        weight_bytes = WEIGHT * self.model.layer_parameters / self.tensor
        data_ring = self.cluster.ring_seconds(weight_bytes, self.data, stride=self.tensor)
        return max(seconds, RINGS_IN_ZERO3 * data_ring)

    def transfer_seconds(self) -> float:
        """Of a rank's sends along the pipeline, for one micro-batch."""
        in_one_node = self.cluster.in_one_node(self.tensor * self.stages)
        link_gb_s = self.cluster.node_link_gb_s if in_one_node else self.cluster.network_gb_s
        return self.pipeline_bytes() / (1e9 * link_gb_s)

    def sync_seconds(self) -> float:
        """Of the traffic between replicas that no compute hides. ZeRO-3 hides all but the tables'."""
        exposed = self.table_parameters() / self.tensor if self.zero == 3 else self.gpu_parameters()
        ring = self.cluster.ring_seconds(GRADIENT * exposed, self.data, stride=self.tensor * self.stages)
        return self.data_rings() * ring

    def step_seconds(self) -> float:
        """The slowest rank sets the pace, and the average one the time to fill and drain the pipeline."""
        layer = self.layer_seconds()
        middle_rank = self.middle_layers() * layer
        last_rank = self.end_layers() * layer + self.matmul_seconds(self.head_flops())
        slowest_rank = max(middle_rank, last_rank) + self.transfer_seconds()
        average_rank = self.model.layers / self.stages * layer + self.transfer_seconds()
        idle = average_rank * self.bubble / (1 - self.bubble)  # for each micro-batch
        return self.microbatches * (slowest_rank + idle) + self.sync_seconds()

    # Memory.

    def state_bytes(self) -> float:
        """Weights, gradients and the optimizer's state, on the fullest GPU."""
        parameters = self.gpu_parameters()
        if self.zero == 0:
            return (WEIGHT + GRADIENT + OPTIMIZER) * parameters
        if self.zero == 1:
            return (WEIGHT + GRADIENT + OPTIMIZER / self.data) * parameters
        shard = (WEIGHT + GRADIENT + OPTIMIZER) * parameters / self.data
        # The layer at work and the next one are whole at the same time, or else the embedding is.
        gathered = max(2 * self.model.layer_parameters, self.model.embedding_parameters) / self.tensor
        return shard + (WEIGHT + GRADIENT) * gathered

    def peak_chunks(self, rank: int) -> int:
        """The most activations that the rank holds: those of its warm-up, and one more."""
        later_ranks = self.stages - 1 - rank
        interleaved_warmup = (self.chunks - 1) * self.stages + 2 * later_ranks
        warmup = interleaved_warmup if self.chunks > 1 else later_ranks
        return min(self.chunks * self.microbatches, warmup + 1)

    def activation_bytes(self) -> float:
        """On the fuller end: the first rank holds the most chunks, and the last also holds the logits."""
        if self.recompute:  # each layer stores only its input, and one layer at a time is whole again
            stored = ACTIVATION * self.model.hidden
            recomputed = self.model.layer_activation_bytes
        else:
            stored = self.model.layer_activation_bytes
            recomputed = 0
        chunk = self.chunk_layers * stored
        first_rank = self.peak_chunks(0) * chunk
        last_rank = self.peak_chunks(self.stages - 1) * chunk + LOGIT * self.model.vocab
        per_token = max(first_rank, last_rank) + recomputed
        return self.tokens * per_token / self.tensor
