"""Stop a layer's own random generator from giving the same noise twice, or other noise when recomputed.

The global generators are seeded for each process, and restored for a recomputation. These are only copied.
"""

from collections import Counter
from itertools import chain

from ..shipping.containers import checksum
from .mismatch import known_to_differ
from .runs import Runner

REMEDY = "draw from torch's global generator, by leaving out generator=, and seed it with torch.manual_seed"


class OwnGenerators:
    """Make it before a step on a scratch copy of the model, whose `generators` these are."""

    def __init__(self, runner: Runner, generators: list[object]) -> None:
        self.runner = runner
        self.first = [(generator, checksum(generator)) for generator in generators]

    def require_sound(self) -> None:
        """After the step. All processes call it."""
        drawn_from = {state for generator, state in self.first if checksum(generator) != state}
        processes = Counter(chain(*self.runner.part.channel.all_gather(drawn_from)))
        if any(count > 1 for count in processes.values()):
            cause = "several processes have a copy of one random generator, and would draw the same noise"
            raise known_to_differ(cause, REMEDY)
        if processes and self.runner.training and self.runner.options.recompute:
            cause = "a recomputation would draw other noise than its forward did, from a generator of its own"
            raise known_to_differ(cause, REMEDY)
