"""One rank's layers, with their parameters, gradients and buffers."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ...models.modules import put, saved_buffers
from ...models.names import Names
from ..comm.channel import all_gather
from ..comm.grid import Grid
from ..host.devices import device
from ..options import Layer
from .gradients import gradient_norm, sum_grads, widen_grads
from .optimizer_state import Progress
from .placement import Tie, build_layer
from .replicas import Replicas


class Weights:
    """Parameters go by their names in the whole model; a tied one by its first name."""

    def __init__(
        self, layers: dict[int, Layer], names: Names, ties: list[Tie], seed: int, grid: Grid
    ) -> None:
        self.grid = grid
        self.names = names
        built = OrderedDict(
            (str(number), build_layer(number, layers[number], seed)) for number in sorted(layers)
        )
        self.model = nn.Sequential(built).to(device())
        self.replicas = Replicas(grid) if grid.replicas > 1 else None
        self.shared: list[tuple[nn.Parameter, dist.ProcessGroup]] = []
        self.copies: set[str] = set()  # tied weights that an earlier rank answers for
        first_names = self._tie(ties)
        self.parameters = {
            names.own(first_names.get(name, name)): p for name, p in self.model.named_parameters()
        }
        self.progress = Progress(seed)  # at the last update
        self.batches = 0  # trained on since then
        self.old_buffers: dict[str, Tensor] = {}  # as they were before those batches

    def tensors(self) -> Iterator[Tensor]:
        """The parameters and buffers, which are no activations."""
        yield from self.model.parameters()
        yield from self.model.buffers()

    def begin_batch(self) -> int:
        """Returns the batch's number in the whole run, from 1."""
        if self.batches == 0:
            self.old_buffers = self.copy_buffers()
            widen_grads(self.parameters.values())
        self.batches += 1
        return self.progress.batches + self.batches

    def copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in saved_buffers(self.model).items()}

    def end_update(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
        self.batches = 0
        self.old_buffers = {}

    def discard(self) -> None:
        """Forget the batches since the last update. A NaN in one has reached a BatchNorm's statistics too."""
        for name, old in self.old_buffers.items():
            put(self.model, name, old)
        self.end_update()

    def sum_shared_grads(self) -> None:
        """Replicas come first, so that all holders of a tied weight add the same numbers and never drift."""
        if self.replicas:
            sum_grads(list(self.parameters.values()), self.replicas.group)
        for parameter, group in self.shared:
            if parameter.grad is not None:  # so that any optimizer can take it
                parameter.grad = parameter.grad.to_dense()
            sum_grads([parameter], group)

    def squared_norm(self) -> float:
        """This rank's part of the gradient's. Each weight counts once, however many processes hold it."""
        if self.grid.replica > 0:
            return 0.0
        grads = [parameter.grad for name, parameter in self.parameters.items() if name not in self.copies]
        return float(gradient_norm(grad for grad in grads if grad is not None).double().square())

    def state_dict(self, at_last_update: bool = False) -> dict[str, Any]:
        state = self.model.state_dict() | (self.old_buffers if at_last_update else {})
        return {self.names.own(name): value for name, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict({name: state[self.names.own(name)] for name in self.model.state_dict()})

    def _tie(self, ties: list[Tie]) -> dict[str, str]:
        """Make each tie one parameter on this rank, with the first holder's values on every rank."""
        groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        first_names = {}
        for tie in ties:
            holders = tuple(sorted(set(tie.ranks)))
            if len(holders) > 1 and holders not in groups:
                groups[holders] = self.grid.group_within(holders)
            mine = [name for name, rank in zip(tie.names, tie.ranks) if rank == self.grid.rank]
            if not mine:
                continue
            parameter = self.model.get_parameter(mine[0])
            for name in mine:
                put(self.model, name, parameter)
                first_names[name] = tie.names[0]
            if len(holders) > 1:
                _share_values(parameter, tie, groups[holders], self.grid.process(tie.ranks[0]))
                self.shared.append((parameter, groups[holders]))
                if self.grid.rank != tie.ranks[0]:
                    self.copies.add(self.names.own(tie.names[0]))
        return first_names


def _share_values(parameter: nn.Parameter, tie: Tie, group: dist.ProcessGroup, source: int) -> None:
    shapes = all_gather((tuple(parameter.shape), parameter.dtype), group)
    if len(set(shapes)) > 1:
        raise ValueError(
            f"{' and '.join(tie.names)} cannot be tied: they are {' and '.join(map(str, shapes))}"
        )
    values = parameter.detach().contiguous()
    dist.broadcast(values, source, group=group)
    parameter.detach().copy_(values)
