"""Keep one rank's weights and buffers the same in every replica. This runs only if D > 1."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...models.modules import has_changed
from ..comm.channel import all_gather
from ..comm.grid import Grid
from ..host.devices import device
from ..shipping.containers import as_bytes

STATISTICS = ("running_mean", "running_var")


class Replicas:
    """This rank of every replica. They all make the same calls, in the same order."""

    def __init__(self, grid: Grid) -> None:
        self.group = grid.group_across()

    def start_equal(self, model: nn.Module) -> None:
        """Under torchrun each process has made a model of its own. All take the first replica's values."""
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if nn.parameter.is_lazy(tensor):
                raise ValueError(
                    f"{name} is lazy, so each replica would give it other values; "
                    "run the layer once before you give it to the pipeline"
                )
            if tensor.layout == torch.strided and tensor.numel():
                values = tensor.detach().contiguous()
                dist.broadcast(as_bytes(values), group=self.group, group_src=0)
                tensor.detach().copy_(values)

    def join_buffers(self, model: nn.Module, before: dict[str, Tensor]) -> list[str]:
        """After a batch: give each BatchNorm the statistics of all the replicas' micro-batches, in turn.

        Returns the other buffers that changed. They take the first replica's values.
        """
        now = dict(model.named_buffers())
        changed = {name: now[name].cpu() for name, old in before.items() if has_changed(old, now.get(name))}
        replicas = all_gather(changed, self.group)
        names = {name for replica in replicas for name in replica}
        for path, module in model.named_modules():
            own = {f"{path}.{name}" for name in (*STATISTICS, "num_batches_tracked")}
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and f"{path}.num_batches_tracked" in names:
                _join_statistics(module, path, before, replicas)
                names -= own
        for name in names:
            now[name].detach().copy_(replicas[0].get(name, before[name]))
        return sorted(names)


def _join_statistics(
    norm: nn.modules.batchnorm._BatchNorm,
    path: str,
    before: dict[str, Tensor],
    replicas: list[dict[str, Tensor]],
) -> None:
    """A replica leaves a share of what a statistic was, plus what it added. So they can be chained."""
    tracked = f"{path}.num_batches_tracked"
    start = int(before[tracked])
    counts = [int(replica.get(tracked, start)) - start for replica in replicas]
    for statistic in STATISTICS:
        first = before[f"{path}.{statistic}"]
        value, seen = first, start
        for replica, count in zip(replicas, counts):
            own = replica.get(f"{path}.{statistic}", first).to(device())
            if norm.momentum is not None:
                value = (1 - norm.momentum) ** count * (value - first) + own
            elif count:  # a plain mean of all batches so far
                value = (seen * value + (start + count) * own - start * first) / (seen + count)
            seen += count
        norm.get_buffer(statistic).copy_(value)
    norm.get_buffer("num_batches_tracked").fill_(start + sum(counts))
