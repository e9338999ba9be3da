"""Files that keep a pipeline's weights when an error ends its `with` block.

Each rank writes its own part, since no one process may have room for the whole model.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .optimizer_state import OptimizerState
from .rank import Rank


def save(rank: Rank, folder: Path) -> None:
    """Runs in a worker."""
    torch.save(rank.weights.state_dict(), folder / f"weights-{dist.get_rank()}.pt")
    torch.save(rank.weights.optimizer.state().to_dict(), folder / f"optimizer-{dist.get_rank()}.pt")


def weights(folder: Path) -> list[dict[str, Any]]:
    return _load(folder, "weights")


def optimizer_states(folder: Path) -> list[OptimizerState]:
    return [OptimizerState.from_dict(state) for state in _load(folder, "optimizer")]


def advice(folder: Path) -> str:
    return (
        "The weights trained so far are kept: the pipeline's state_dict() and optimizer_state() still work. "
        f"They are also in {folder}, until you delete it. From another program, load each rank's "
        "weights-*.pt there with model.load_state_dict(torch.load(file), strict=False)."
    )


def _load(folder: Path, kind: str) -> list[Any]:
    files = sorted(folder.glob(f"{kind}-*.pt"))
    if not files:
        raise RuntimeError(f"This pipeline is closed, and the files that it left in {folder} are gone.")
    # This run wrote them, in a folder that only its user can open. A layer's extra state may be any object.
    return [torch.load(file, weights_only=False) for file in files]
