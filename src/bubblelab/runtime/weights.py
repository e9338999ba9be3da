"""One rank's layers and parameters, and what must be agreed with other ranks to update them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .devices import device
from .placement import Layer, Tie

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class Weights:
    """Parameters go by their names in the whole nn.Sequential; a tied one by its first name."""

    def __init__(
        self, layers: dict[int, Layer], ties: list[Tie], seed: int, make: MakeOptimizer | None
    ) -> None:
        self.model = nn.Sequential(OrderedDict((str(n), _build(n, layers[n], seed)) for n in sorted(layers)))
        self.model.to(device())
        self.shared: list[tuple[nn.Parameter, dist.ProcessGroup]] = []
        self.copies: set[str] = set()  # tied weights that an earlier rank answers for
        first_names = self._tie(ties)
        self.parameters = {first_names.get(name, name): p for name, p in self.model.named_parameters()}
        self.optimizer: torch.optim.Optimizer | None = None
        if make and self.parameters:
            self.optimizer = _checked_optimizer(make(list(self.parameters.values())))

    def tensors(self) -> Iterator[Tensor]:
        """The parameters and buffers, which are no activations."""
        yield from self.model.parameters()
        yield from self.model.buffers()

    def grads(self) -> dict[str, Tensor | None]:
        return _on_cpu({name: parameter.grad for name, parameter in self.parameters.items()})

    def update(self, clip: float | None, lr: float | None) -> float | None:
        """Sum the tied gradients, clip, step and forget the gradients. Returns the norm, if it was needed."""
        for parameter, group in self.shared:
            _sum_grad(parameter, group)
        norm = None if clip is None else self._clip(clip)
        if self.optimizer:
            if lr is not None:
                for settings in self.optimizer.param_groups:
                    settings["lr"] = lr
            self.optimizer.step()
        self.model.zero_grad()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return _on_cpu(self.model.state_dict())

    def optimizer_state(self) -> dict[str, dict]:
        """By parameter name, so that it can be loaded under any other cut."""
        saved = self.optimizer.state_dict()["state"] if self.optimizer else {}
        return {name: _on_cpu(saved[n]) for n, name in enumerate(self._optimized_names()) if n in saved}

    def load_optimizer_state(self, states: dict[str, dict]) -> None:
        if self.optimizer:
            mine = {n: states[name] for n, name in enumerate(self._optimized_names()) if name in states}
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": mine})

    def _optimized_names(self) -> list[str]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        groups = self.optimizer.param_groups if self.optimizer else []
        return [names[id(parameter)] for group in groups for parameter in group["params"]]

    def _tie(self, ties: list[Tie]) -> dict[str, str]:
        """Make each tie one parameter on this rank, with the first holder's values on every rank."""
        groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        first_names = {}
        for tie in ties:
            holders = tuple(sorted(set(tie.ranks)))
            if len(holders) > 1 and holders not in groups:
                groups[holders] = dist.new_group(list(holders))  # every rank must take part in this
            mine = [name for name, rank in zip(tie.names, tie.ranks) if rank == dist.get_rank()]
            if not mine:
                continue
            parameter = self.model.get_parameter(mine[0])
            for name in mine:
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, parameter)
                first_names[name] = tie.names[0]
            if len(holders) > 1:
                _share_values(parameter, tie, groups[holders])
                self.shared.append((parameter, groups[holders]))
                if dist.get_rank() != tie.ranks[0]:
                    self.copies.add(tie.names[0])
        return first_names

    def _clip(self, limit: float) -> float:
        own = [
            p.grad for name, p in self.parameters.items() if p.grad is not None and name not in self.copies
        ]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in own]
        squared = nn.utils.get_total_norm(dense).double().square().to(device())
        dist.all_reduce(squared)
        nn.utils.clip_grads_with_norm_(self.parameters.values(), limit, squared.sqrt())
        return float(squared.sqrt())


def _on_cpu(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.cpu() if isinstance(value, Tensor) else value for name, value in values.items()}


def _checked_optimizer(optimizer: object) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ValueError(f"optimizer must return a torch optimizer; it returned {optimizer!r:.60}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS searches over all weights at once, and no stage has them all; use another")
    return optimizer


def _build(number: int, layer: Layer, seed: int) -> nn.Module:
    if isinstance(layer, nn.Module):
        return layer
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed + number)  # the same weights wherever the layer lands
        module = layer()
    if not isinstance(module, nn.Module):
        raise ValueError(f"the function for layer {number} must return an nn.Module; got {module!r:.60}")
    return module


def _share_values(parameter: nn.Parameter, tie: Tie, group: dist.ProcessGroup) -> None:
    shapes: list[Any] = [None] * group.size()
    dist.all_gather_object(shapes, (tuple(parameter.shape), parameter.dtype), group=group)
    if len(set(shapes)) > 1:
        raise ValueError(
            f"{' and '.join(tie.names)} cannot be tied: they are {' and '.join(map(str, shapes))}"
        )
    values = parameter.detach().contiguous()
    dist.broadcast(values, tie.ranks[0], group=group)
    parameter.detach().copy_(values)


def _sum_grad(parameter: nn.Parameter, group: dist.ProcessGroup) -> None:
    """A gradient that no holder has stays None, so that weight decay leaves the weight alone."""
    anyone = torch.tensor(int(parameter.grad is not None), device=parameter.device)
    dist.all_reduce(anyone, group=group)
    if anyone:
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        parameter.grad = grad.contiguous()
        dist.all_reduce(parameter.grad, group=group)
