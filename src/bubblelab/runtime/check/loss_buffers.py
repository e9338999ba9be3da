"""Stop a loss that learns in a buffer of its own, which `state_dict` would lack and a resume would lose."""

from itertools import chain

import torch

from ...models.modules import has_changed, saved_buffers
from ..shipping.search import find_places
from .mismatch import MismatchError
from .runs import Model, Runner


class LossBuffers:
    """Make it before a step on a scratch copy of the model."""

    def __init__(self, runner: Runner, model: Model) -> None:
        self.runner = runner
        trains = runner.training and runner.options.optimizer
        objects = find_places(model.loss_fn if trains else None).objects.values()
        modules = {each for each in objects if isinstance(each, torch.nn.Module)} - {*model.layers.modules()}
        self.before = [
            (each, name, old.clone()) for each in modules for name, old in saved_buffers(each).items()
        ]

    def require_unchanged(self) -> None:
        """After the step. All processes call it."""
        own = [name for module, name, old in self.before if has_changed(old, module.get_buffer(name))]
        for name in chain(*self.runner.gather(own)):
            raise MismatchError(
                f"The loss changes its buffer {name}, which no state_dict() would hold, so a resumed run "
                "would differ. Remedy: give the last layer that module too, as in layers[-1].loss = loss_fn."
            )
