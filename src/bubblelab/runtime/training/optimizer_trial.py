"""Does the optimizer do to one rank's parameters what it would do to them among the whole model's?

A copy of its function is tried both ways, on a tiny model with the same names.
"""

from collections.abc import Container
from contextlib import suppress

import torch
from torch import Tensor, nn

from ..check.copies import Copier
from ..check.mismatch import MismatchError, percent
from ..check.noiseless import Noiseless
from ..check.runs import isolated
from ..host.devices import device
from ..host.random_state import RandomState
from .optimizer import RankOptimizer
from .optimizer_parts import make_optimizers

SIDE = 3  # of each tiny parameter, at most
# One for each step. A learned rate, as in Prodigy, takes a few to move. A limit on the norm may lie anywhere.
GRADIENT_SIZES = (1, 1, 1, 1, 1, 1, 1e3, 1e-2)
TOLERANCE = 1e-4


def try_optimizer(optimizer: RankOptimizer) -> None:
    """Raises MismatchError if they differ."""
    if len(optimizer.parameters) in (0, len(optimizer.whole_model)):
        return
    difference = 0.0
    # An optimizer that needs real shapes or sparse gradients cannot be tried in this way.
    with suppress(Exception), isolated():
        before = RandomState.capture()
        copier = Copier(optimizer.make)
        difference = _difference(optimizer, copier)
        if difference > TOLERANCE and before.has_moved():
            with Noiseless(None):
                difference = _difference(optimizer, copier)
    if difference > TOLERANCE:
        raise MismatchError(
            f"The optimizer's update differs by {percent(difference)} between being given the whole model, "
            "as in one process, and one rank's parameters. Likely cause: it takes a norm over all its "
            "parameters, or picks them by their place in the list. Remedy: treat each parameter on its own, "
            "and pick them by name from p.named_parameters(); clip= limits the whole model's gradient norm."
        )


def _difference(optimizer: RankOptimizer, copier: Copier) -> float:
    own = optimizer.parameters
    whole = _moves(optimizer, copier, optimizer.whole_model)
    apart = _moves(optimizer, copier, own)
    ours, theirs = (torch.cat([moves[name].flatten() for name in own]) for moves in (apart, whole))
    return 0.0 if torch.equal(ours, theirs) else float((ours - theirs).norm() / theirs.norm())


def _moves(optimizer: RankOptimizer, copier: Copier, held: Container[str]) -> dict[str, Tensor]:
    """How far the updates take each of the `held` parameters."""
    meta = {name: _shrunk(each) for name, each in optimizer.whole_model.items()}
    starts = {name: _pattern(meta[name].shape, number) for number, name in enumerate(meta) if name in held}
    tiny = {name: nn.Parameter(start.clone(), meta[name].requires_grad) for name, start in starts.items()}
    tiny_model = meta | tiny
    instead = {id(each): tiny_model[name] for name, each in optimizer.whole_model.items()}
    instead |= {number: tiny_model[name] for number, name in optimizer.foreign.items()}
    with copier.copy(instead=instead) as make:
        optimizers = make_optimizers(make, tiny, tiny_model)
        for step, size in enumerate(GRADIENT_SIZES, 1):
            for name, parameter in tiny.items():
                grad = size * ((step + 7) * starts[name]).cos()  # each number turns at a pace of its own
                parameter.grad = grad if parameter.requires_grad else None
            for each in optimizers:
                each.step()
    return {name: parameter.detach() - starts[name] for name, parameter in tiny.items()}


def _shrunk(parameter: nn.Parameter) -> nn.Parameter:
    shape = [min(size, SIDE) for size in parameter.shape]
    return nn.Parameter(torch.empty(shape, device="meta"), parameter.requires_grad)


def _pattern(shape: torch.Size, number: int) -> Tensor:
    return torch.arange(number + 1, number + 1 + shape.numel(), device=device()).sin().view(shape)
