"""Notice layers that may pad or trim to the lengths in their micro-batch."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

PADDERS = ("_pack_padded_sequence", "pad_sequence")
READERS = ("max", "min", "amax", "amin", "tolist", "unbind")  # Python's own max and min unbind a tensor


class LengthReads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        of_whole_numbers = bool(args) and isinstance(args[0], Tensor) and not args[0].is_floating_point()
        self.is_seen |= name in PADDERS or (name in READERS and of_whole_numbers)
        return func(*args, **(kwargs or {}))
