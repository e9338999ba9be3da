"""The path by which an instructor's own exercise imports the type of its check's first argument."""

from .checking.attempt import Attempt

__all__ = ["Attempt"]
