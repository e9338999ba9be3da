"""Stop a loss that learns in state of its own, which `state_dict` would lack and a resume would lose."""

from itertools import chain

from torch import nn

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
        self.before = self._checksums()

    def require_unchanged(self) -> None:
        """After the step. All processes call it."""
        own = [name for _, name, _ in sorted(self._checksums() - self.before)]
        for name in chain(*self.runner.gather(own)):
            raise MismatchError(
                f"The loss changes its own {name}, which no state_dict() would hold, so a resumed run would "
                "differ. Remedy: give the last layer that module too, as in layers[-1].loss = loss_fn. If it "
                "is only a log, remove it: it would never reach you."
            )

    def _checksums(self) -> set[tuple[int, str, int]]:
        return {
            (id(module), name, checksum(value))
            for module in self.modules
            for name, value in module.state_dict(keep_vars=True).items()
            if "." not in name and not nn.parameter.is_lazy(value)
            if not isinstance(value, nn.Parameter) or is_small(value)  # a teacher would take long to read
        }
