"""The path by which an instructor's own exercise imports the helpers: `from . import expect`."""

from ..checking.expect import close, fault, near, number, numbers, same, schedule

__all__ = ["close", "fault", "near", "number", "numbers", "same", "schedule"]
