"""The path by which an instructor's own exercise imports `Attempt`, its check's first argument."""

from .checking.attempt import MAX_RANKS, Attempt

__all__ = ["MAX_RANKS", "Attempt"]
