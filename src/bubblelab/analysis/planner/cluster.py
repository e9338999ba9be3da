"""The machines, and what a collective costs on them."""

import math
from dataclasses import dataclass
from numbers import Real

from ...arguments import require_count

MAX_GPUS = 2**20


@dataclass(frozen=True)
class Cluster:
    """The defaults are A100 80 GB nodes, as in Megatron-LM's paper. Link speeds are for one GPU, one way."""

    gpus: int
    memory_gb: float = 80
    node_size: int = 8
    node_link_gb_s: float = 300
    network_gb_s: float = 25
    tflops: float = 312  # the peak, in 16 bits
    efficiency: float = 0.593  # the share of that peak which its matrix products reach
    memory_gb_s: float = 2039  # what all other operations are bound by
    latency_us: float = 5  # of one hop through the network

    def __post_init__(self) -> None:
        require_count("node_size", self.node_size)
        if require_count("gpus", self.gpus) > MAX_GPUS:
            raise ValueError(f"The planner takes up to {MAX_GPUS:,} GPUs; got {self.gpus:,}.")
        for name, value in vars(self).items():
            if isinstance(value, Real) and name == "latency_us" and value == 0:
                continue
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ValueError(f"{name} must be a number above 0; got {value!r}.")
        if self.efficiency > 1:
            raise ValueError(f"efficiency is a share of the peak, at most 1; got {self.efficiency}.")

    def in_one_node(self, span: int) -> bool:
        """Does every block of `span` consecutive ranks lie inside a node?"""
        return self.gpus <= self.node_size or self.node_size % span == 0

    def ring_seconds(self, size: float, members: int, stride: int) -> float:
        """An all-gather or a reduce-scatter of `size` bytes, among ranks that are `stride` apart.

        An all-reduce is one of each. Members in one node pool their network links.
        """
        sent = size * (members - 1) / members
        if self.in_one_node(members * stride):
            return sent / (1e9 * self.node_link_gb_s)
        neighbours = max(1, min(members // 2, self.node_size // stride))
        speed = min(self.node_link_gb_s, neighbours * self.network_gb_s)
        network_hops = (members - 1) / neighbours
        return sent / (1e9 * speed) + network_hops * self.latency_us / 1e6
