"""Sizes that are refused before any work starts."""

from .actions import ScheduleError

MAX_ACTIONS = 2_000_000  # S=64, M=512, v=4 needs 262,144


def require_size(actions: int) -> None:
    if actions > MAX_ACTIONS:
        raise ScheduleError(
            f"This schedule would have {actions:,} actions and the limit is {MAX_ACTIONS:,}; "
            "use fewer stages, micro-batches or chunks."
        )
