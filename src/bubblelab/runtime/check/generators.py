"""Stop a layer's own random generator from giving the same noise twice, or other noise when recomputed.

The global generators are seeded for each process, and restored for a recomputation. These are only copied.
"""

from collections import Counter
from itertools import chain

from .copies import ScratchCopy
from .mismatch import known_to_differ
from .runs import Runner

REMEDY = "draw from torch's global generator, by leaving out generator=, and seed it with torch.manual_seed"


def require_sound_generators(runner: Runner, scratch: ScratchCopy) -> None:
    """After a step on this copy of the model. All processes call it."""
    drawn_from = {first for _, first in scratch.generators.moved().values()}
    processes = Counter(chain(*runner.part.channel.all_gather(drawn_from)))
    if any(count > 1 for count in processes.values()):
        cause = "several processes have a copy of one random generator, and would draw the same noise"
        raise known_to_differ(cause, REMEDY)
    if processes and runner.training and runner.options.recompute:
        cause = "a recomputation would draw other noise than its forward did, from a generator of its own"
        raise known_to_differ(cause, REMEDY)
