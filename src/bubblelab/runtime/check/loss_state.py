"""Stop a loss that learns in state of its own, which `state_dict` would lack and a resume would lose."""

from typing import Any

from torch import Tensor, nn

from ...models.modules import has_changed
from ..shipping.containers import checksum
from ..shipping.search import find_places
from .copies import is_small
from .mismatch import ONLY_A_LOG, MismatchError

Notes = dict[tuple[nn.Module, str], Tensor | int]


class LossState:
    def __init__(self, loss_fn: object, layers: nn.Module) -> None:
        objects = find_places(loss_fn).objects.values()
        self.modules = {each for each in objects if isinstance(each, nn.Module)} - {*layers.modules()}

    def notes(self) -> Notes:
        return {key: _note_of(value) for key, value in self._state().items()}

    def mismatch(self, before: Notes) -> MismatchError | None:
        now = self._state()
        for _, name in (key for key, note in before.items() if _differs(note, now.get(key))):
            return MismatchError(
                f"The loss changes its own {name}, which no state_dict() would hold, so a resumed run would "
                "differ. Remedy: give the last layer that module too, as in layers[-1].loss = loss_fn. "
                f"{ONLY_A_LOG}."
            )
        return None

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
