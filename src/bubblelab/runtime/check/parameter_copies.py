"""Find a parameter whose copy on this rank would not stay in step with the one that is trained."""

from itertools import chain

from torch import Tensor, nn

from ..shipping.parcels import checksum_of_copy
from ..shipping.places import TensorPlace, version_of
from .mismatch import MismatchError
from .runs import Model, Runner


class ParameterCopies:
    """Make it before a step on a scratch copy of the model, whose `tensors` these are."""

    def __init__(self, runner: Runner, model: Model, tensors: list[Tensor]) -> None:
        self.runner = runner
        own = set(map(id, model.layers.parameters()))
        shared = {id(place.get()) for place in model.shared if isinstance(place, TensorPlace)}
        self.untrained = [x for x in tensors if runner.training and x.requires_grad and id(x) not in own]
        self.frozen = [place for place in model.shared if _is_frozen(place.get())]
        foreign = [*self.untrained, *(place.get() for place in self.frozen if id(place.get()) not in own)]
        self.of_other_ranks = [each for each in foreign if id(each) in shared]
        self.copied = [
            (name, each, version_of(each))
            for name, each in model.layers.named_parameters()
            if (runner.options.replicas > 1 or id(each) in shared) and not nn.parameter.is_lazy(each)
        ]

    def require_in_step(self, used: set[int]) -> None:
        """After the step, which has `used` these of the other ranks' tensors. All processes call it."""
        self._require_trained(used)
        self._require_up_to_date(used)
        self._require_unchanged()

    def _require_trained(self, used: set[int]) -> None:
        own = [list(each.shape) for each in self.untrained if id(each) in used or each.grad is not None]
        if shapes := list(chain(*self.runner.gather(own))):
            raise MismatchError(
                f"The loss or a layer uses {len(shapes)} parameters that its rank does not train (the first "
                f"has the shape {shapes[0]}), so they would never change there. Likely cause: the loss has "
                "parameters of its own, or reaches other layers' through model.parameters(). Remedy: move "
                "them into the last layer, or freeze them with requires_grad_(False); for an L2 penalty, use "
                "the optimizer's weight_decay."
            )

    def _require_up_to_date(self, used: set[int]) -> None:
        """Another rank may have trained a parameter before it was frozen."""
        read = [place for place in self.frozen if id(place.get()) in used]
        own = [(checksum_of_copy(place.get()), self.runner.holders[place.key]) for place in read]
        if not (borrowed := list(chain(*self.runner.gather(own)))):
            return
        values = self.runner.gather({checksum_of_copy(place.get()) for place in self.frozen})
        if any(value not in values[rank] for value, holders in borrowed for rank in holders):
            raise MismatchError(
                "The loss or a layer uses another rank's frozen parameter, and has its values from before it "
                "was trained. Remedy: call model.load_state_dict(pipeline.state_dict()) when you freeze it."
            )

    def _require_unchanged(self) -> None:
        own = [name for name, each, old in self.copied if each.requires_grad and version_of(each) != old]
        for name in chain(*self.runner.gather(own)):
            raise MismatchError(
                f"A forward changes the parameter {name}, as an Embedding's max_norm does, and other "
                "processes hold copies of it that would not follow. Remedy: change it in a hook after the "
                "optimizer's step."
            )


def _is_frozen(value: object) -> bool:
    return type(value) is nn.Parameter and not value.requires_grad
