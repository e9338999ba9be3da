"""Real text as batches of bytes."""

from functools import lru_cache

import torch
from torch import Tensor

from ..arguments import require_count


def text_batch(batch: int, length: int, step: int = 0, text: str | None = None) -> tuple[Tensor, Tensor]:
    """`batch` passages of `length` bytes and, as targets, the same one byte later.

    `step` alone decides which passages, so a resumed run sees what an unbroken one would have.
    The default text is the Python language reference that comes with Python.
    """
    batch = require_count("batch", batch)
    length = require_count("length", length)
    tokens = _tokens(text)
    if len(tokens) <= length:
        raise ValueError(
            f"The text has {len(tokens)} bytes; passages of {length} need at least {length + 1}."
        )
    generator = torch.Generator().manual_seed(require_count("step", step, least=0))
    starts = torch.randint(len(tokens) - length, (batch, 1), generator=generator)
    passages = tokens[starts + torch.arange(length + 1)].long()
    return passages[:, :-1].contiguous(), passages[:, 1:].contiguous()


@lru_cache(maxsize=2)
def _tokens(text: str | None) -> Tensor:
    if text is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics[name] for name in sorted(topics))
    if not text or not isinstance(text, str):
        raise ValueError(f"The text is empty, or is not a string; got {text!r:.60}.")
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
