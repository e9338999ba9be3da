"""Stop a loss that learns in state of its own, which `state_dict` would lack and a resume would lose."""

from itertools import chain
from typing import Any

from torch import Tensor, nn

from ...models.modules import has_changed
from ..shipping.containers import checksum
from ..shipping.search import find_places
from .copies import is_small
from .mismatch import MismatchError
from .runs import Model, Runner


class LossState:
    """Make it before a step on a scratch copy of the model."""

    def __init__(self, runner: Runner, model: Model) -> None:
        self.runner = runner
        trains = runner.training and runner.options.optimizer
        objects = find_places(model.loss_fn if trains else None).objects.values()
        self.modules = {each for each in objects if isinstance(each, nn.Module)} - {*model.layers.modules()}
        self.before = {key: _note_of(value) for key, value in self._state().items()}

    def require_unchanged(self) -> None:
        """After the step. All processes call it."""
        now = self._state()
        own = [key[1] for key, note in self.before.items() if _differs(note, now.get(key))]
        for name in chain(*self.runner.gather(own)):
            raise MismatchError(
                f"The loss changes its own {name}, which no state_dict() would hold, so a resumed run would "
                "differ. Remedy: give the last layer that module too, as in layers[-1].loss = loss_fn. If it "
                "is only a log, remove it: it would never reach you."
            )

    def _state(self) -> dict[tuple[nn.Module, str], Any]:
        return {
            (module, name): value
            for module in self.modules
            for name, value in module.state_dict(keep_vars=True).items()
            if "." not in name and not nn.parameter.is_lazy(value)
            if not isinstance(value, nn.Parameter) or is_small(value)  # a teacher would take long to read
        }


def _note_of(value: object) -> Tensor | int:
    return value.detach().clone() if isinstance(value, Tensor) else checksum(value)


def _differs(note: Tensor | int, value: Any) -> bool:
    return has_changed(note, value) if isinstance(note, Tensor) else checksum(value) != note
