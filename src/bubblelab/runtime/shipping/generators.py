"""Random generators of the user's own. A copy of one draws the same numbers as its original."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .containers import checksum

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Generators:
    def __init__(self) -> None:
        self.first: dict[int, tuple[Any, int]] = {}  # each with the checksum of its state when it was added

    def add(self, objects: Mapping[int, Any]) -> None:
        for number, each in objects.items():
            if isinstance(each, GENERATORS) and number not in self.first:
                self.first[number] = each, checksum(each)

    def moved(self) -> dict[int, tuple[Any, int]]:
        """Those that have been drawn from or seeded since."""
        return {n: (each, first) for n, (each, first) in self.first.items() if checksum(each) != first}
