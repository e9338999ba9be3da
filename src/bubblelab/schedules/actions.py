"""One piece of work on one rank, and the error for a schedule that cannot run.

>>> print(Action(stage=2, kind="F", microbatch=5))
2F5
"""

from typing import NamedTuple

KINDS = ("F", "B", "I", "W")
KIND_NAMES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}


class Action(NamedTuple):
    """A forward (F), a whole backward (B), or a backward's input (I) or weight (W) half."""

    stage: int  # the virtual stage, counted along the model
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


class ScheduleError(ValueError):
    """A schedule cannot be built, read or run. `faults` lists the (rank, action) pairs to blame."""

    def __init__(self, message: str, *faults: tuple[int, Action]) -> None:
        super().__init__(message)
        self.faults = faults
