"""Watch the real steps for writes to shared state. A mask may be stored only once a batch has padding."""

from collections.abc import Sequence
from itertools import chain

from ..batches.microbatches import Microbatch
from ..step.loss import Term
from .probe import probe
from .runs import Runner
from .shared_state import checksums
from .writes import Write, Writes, shared_by_chunks


class LateWrites:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        of_chunks = shared_by_chunks(runner.model, runner.part.last_stage).values()
        self.places = {place.key: place for place in chain(runner.model.shared, *of_chunks)}
        self.writes = Writes(self.places.values())
        self.first = dict(zip(self.places, checksums(list(self.places.values()))))
        self.harmless: set[Write] = set()  # a probe has passed these
        self.new: dict[Write, int] = {}  # in the call under way, each with the first micro-batch that made it

    def after_forward(self, microbatch: int) -> None:
        """A write of what was there at first shows a probe nothing, so it waits for one that differs."""
        for key, name in set(self.writes.latest()) - self.harmless - self.new.keys():
            if checksums([self.places[key]], self.places.values()) != [self.first[key]]:
                self.new[key, name] = microbatch

    def review(self, microbatches: Sequence[Microbatch], terms: Sequence[Term]) -> None:
        """Probe each micro-batch that has made a new write on some rank. All processes call this."""
        new, self.new = self.new, {}
        for m in sorted(set(chain(*self.runner.part.channel.all_gather(list(new.values()))))):
            probe(self.runner, microbatches[m], with_loss=bool(terms and terms[m].weight))
        self.harmless.update(new)
