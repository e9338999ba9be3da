"""Stop a second pipeline that goes on from the first one's optimizer state, and from untrained weights.

In one process the model would hold the training, so people load only the optimizer's state.
"""

from weakref import WeakKeyDictionary

from torch import nn

from ..check.mismatch import MismatchError
from ..training.optimizer_state import Progress
from .fingerprints import Fingerprint, WatchedTensor

Fingerprints = dict[nn.Module, list[Fingerprint]]

# For each point of a run whose optimizer state was taken, the outdated weights that the module had then.
_outdated: WeakKeyDictionary[nn.Module, dict[Progress | None, list[Fingerprint]]] = WeakKeyDictionary()


def fingerprints_of(model: nn.Module) -> Fingerprints:
    """Of each module's own trainable parameters."""
    found: Fingerprints = {}
    for module in model.modules():
        if trained := [each for each in module.parameters(recurse=False) if each.requires_grad]:
            found[module] = [WatchedTensor(each, sampled=True).first for each in trained]
    return found


def note_taken(progress: Progress | None, outdated: Fingerprints) -> None:
    """A later run with the same seed may come to the same point, and the first one's state is still good."""
    for module, own in outdated.items():
        _outdated.setdefault(module, {}).setdefault(progress, own)


def require_weights_of(progress: Progress, model: nn.Module) -> None:
    now = fingerprints_of(model)
    if now and all(_outdated.get(module, {}).get(progress) == own for module, own in now.items()):
        raise MismatchError(
            f"This optimizer state is from update {progress.updates} of another pipeline, and your model "
            "lacks that training, which was in that pipeline's workers. Remedy: first call "
            "model.load_state_dict with that pipeline's state_dict()."
        )
