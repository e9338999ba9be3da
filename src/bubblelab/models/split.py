"""A model as layers that run one after another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .names import LayerNames, Names


class OwnLoss(NamedTuple):
    """The loss that a model computes itself, from a batch's labels."""

    fn: Callable[[Any, Tensor], Tensor]
    weight: Callable[[Tensor], Tensor]  # the labels that it divides by
    mixes_samples: bool  # it includes a router's balance loss


class SplitModel:
    """This is a list of layers as a user gives it. A Transformers model is a subclass."""

    names = Names()
    tied: Sequence[Sequence[str]] = ()  # among layers that are yet to be built
    own_loss: OwnLoss | None = None
    pretrained: Any = None  # the Transformers model

    def __init__(self, layers: Any) -> None:
        self.layers = layers
        if isinstance(layers, nn.Sequential):
            modules = layers.named_modules(remove_duplicate=False)
            own = [name for name, _ in modules if name and "." not in name]
            # A slice such as model[2:] is numbered afresh, or "2.weight" in a saved state could mean either.
            if all(name == str(number) or not name.isdigit() for number, name in enumerate(own)):
                self.names = LayerNames(own)

    def require_usable(self, inputs: Any, to_train: bool) -> None:
        """Raise ValueError here, in the caller, for what would fail or do nothing in a worker."""

    def follow_changes(self) -> str:
        """Bring the layers up to date with the model that they came from, or say why that cannot be done."""
        return ""
