"""Recognise the cells of labs that an earlier release handed out, so that none passes for a student's work.

`released.json` holds the length and digest of each such cell, but for the set-up cells, which always run.
"""

from functools import cache
from pathlib import Path

from ...files import read_json
from ..digests import digest


def released_openings(text: str, kind: str) -> set[str]:
    """The released cells of this kind that `text` begins with, or is."""
    return {text[:length] for known, length in _cells()[kind].items() if digest(text[:length]) == known}


@cache
def _cells() -> dict[str, dict[str, int]]:
    return read_json(Path(__file__).with_name("released.json"))
