"""What one process would run and a pipeline never sees, because it is given only the layers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...models.modules import has_global_hooks, has_hooks
from ..batches.microbatches import Microbatch
from ..check.copies import Copier
from ..check.mismatch import MismatchError
from ..host.devices import device
from ..host.random_state import kept_random_state
from ..processes.torchrun import world_size
from ..shipping.containers import flatten
from ..training.placement import modules_of

OWN_LAYER = "Remedy: make that a layer of its own."


class OutsideLayers:
    """`model` is what the layers were given in."""

    def __init__(self, model: object, layers: Sequence[Any]) -> None:
        self.model = model if isinstance(model, nn.Module) else None
        self.layers = layers
        self.parameters = list(modules_of(layers).named_parameters())
        self.is_forward_tried = False

    def require_none(self, microbatch: Microbatch) -> None:
        for name, parameter in self.parameters:
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                raise MismatchError(
                    f"{name} has a hook, which stays in this process and would never be called. Remedy: "
                    "change the gradient in the optimizer, with register_step_pre_hook, or use clip=."
                )
        if has_global_hooks() and not world_size():  # under torchrun the layers run in this process
            raise MismatchError(
                "A hook for all modules is registered, which stays in this process and would never be "
                "called. Remedy: register it on each layer."
            )
        if (model := self.model) is None:
            return
        kind = type(model).__name__
        if has_hooks(model):
            raise MismatchError(f"Only this {kind}'s layers are run, so its own hooks are not. {OWN_LAYER}")
        if list(model) != self.layers:  # type: ignore[call-overload]
            raise MismatchError(
                f"This {kind} has been given other layers since the pipeline was made. Remedy: make a new "
                "one."
            )
        if not self.is_forward_tried and _has_own_forward(model) and not self._acts_as_its_layers(microbatch):
            raise MismatchError(
                f"Only this {kind}'s layers are run, and its own forward does more. {OWN_LAYER}"
            )
        self.is_forward_tried = True

    def require_detached(self, inputs: object, targets: object) -> None:
        """Targets may come from another model, such as a teacher, which needs no gradient."""
        if list(_parameters_behind(inputs)):
            raise MismatchError(
                "The inputs were computed from parameters outside the pipeline, and no gradient would go "
                "back to those. Remedy: make that computation the first layer, or detach the inputs."
            )
        behind = set(map(id, _parameters_behind(targets)))
        if behind and any(id(own) in behind for _, own in self.parameters):
            raise MismatchError(
                "The targets were computed from the layers' parameters, of which yours are not trained. "
                "Remedy: compute them inside the layers, and pass them on with the output."
            )

    def _acts_as_its_layers(self, microbatch: Microbatch) -> bool:
        def output(module: Any) -> list[Tensor]:
            with Copier(module).copy() as copy, kept_random_state(), torch.no_grad():
                return flatten(copy.to(device())(microbatch.load_inputs()))[1]

        with suppress(Exception):
            torch.testing.assert_close(
                output(self.model), output(nn.Sequential(*self.layers)), rtol=0, atol=0
            )
            return True
        return False


def _parameters_behind(batch: object) -> Iterator[nn.Parameter]:
    """Those that a gradient of its tensors would reach."""
    tensors = [each for each in flatten(batch)[1] if each.requires_grad]
    yield from (each for each in tensors if isinstance(each, nn.Parameter))
    waiting: list[Any] = [each.grad_fn for each in tensors]
    seen = set()
    while waiting:
        node = waiting.pop()
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            yield node.variable
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]


def require_own_memory(layers: Sequence[Any], others: Iterable[Tensor]) -> None:
    """In one process, updating a weight also moves whatever lies in its memory. Copies would drift apart."""
    model = modules_of(layers)
    by_storage = defaultdict(list)
    # The older spectral_norm leaves such a tensor as `weight`, and replaces it before every forward.
    replaced = {id(each.weight) for each in model.modules() if hasattr(each, "weight_orig")}
    unnamed = [(f"A tensor of shape {list(each.shape)}", each) for each in others if id(each) not in replaced]
    for name, tensor in [*model.named_parameters(), *model.named_buffers(), *unnamed]:
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_meta:
            by_storage[tensor.untyped_storage()].append((name, tensor))
    for storage, tensors in by_storage.items():
        if len(tensors) == 1:
            continue
        is_trained = torch.zeros(storage.nbytes(), dtype=torch.bool)
        for name, tensor in sorted(tensors, key=lambda each: not each[1].requires_grad):
            strides = [stride * tensor.itemsize for stride in tensor.stride()]
            own = is_trained.as_strided(tensor.shape, strides, tensor.storage_offset() * tensor.itemsize)
            if own.any():
                raise MismatchError(
                    f"{name} lies in the memory of another weight, and the workers' copies would not. "
                    "Remedy: clone it; or use the nn.Parameter, and transpose or detach that in the forward."
                )
            own.fill_(tensor.requires_grad)


def require_ties_stated(origins: Iterable[dict[str, int]]) -> None:
    """`origins` has, for each rank, which of the caller's parameters each of its own is a copy of."""
    first_names: dict[int, str] = {}
    for name, origin in (item for rank in origins for item in rank.items()):
        if (first := first_names.setdefault(origin, name)) != name:
            raise MismatchError(
                f"The functions that build the layers make {first} and {name} one weight, and their ranks "
                f"would each train a copy. Remedy: give tied=[({first!r}, {name!r})]."
            )


def _has_own_forward(model: nn.Module) -> bool:
    forward = getattr(model.forward, "__func__", model.forward)
    return forward not in (nn.Sequential.forward, nn.ModuleList.forward)
