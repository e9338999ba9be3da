"""How the user is told."""

import inspect
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from ...locations import PACKAGE


class MismatchWarning(UserWarning):
    """The pipeline's result is not what one process would get on the whole batch."""


class Finding(NamedTuple):
    kind: str  # each is told once
    text: str  # the size of the difference, its likely cause and the remedy
    vague: bool = False  # it gives way to another of its kind that knows the cause


class Teller:
    def __init__(self) -> None:
        self.told: set[str] = set()

    def tell(self, findings: Iterable[Finding]) -> None:
        new = []
        for kind, text, _ in sorted(findings, key=lambda finding: finding.vague):
            if kind not in self.told:
                self.told.add(kind)
                new.append(text)
        if new:
            warnings.warn("\n".join(new), MismatchWarning, stacklevel=_users_level())


def _users_level() -> int:
    level = 0
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(f"{PACKAGE}/"):
        level += 1
        frame = frame.f_back
    return level
