"""Give each micro-batch its share of the loss, by a rule that a trial has borne out.

Every process has a Checker, and all make the same calls at the same time.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain

from ..batches.microbatches import Microbatch, together, uneven_lengths
from ..processes.failures import Failed
from . import divisor
from .counts import BRANCH, KINKS, Counts, Name
from .divisor import ONE, SAMPLES, STATED, Pair, Rule, Share, Table
from .mismatch import OTHER_MEANING, known_to_differ
from .probe import Probe, probe
from .runs import Runner
from .tables import LossCounter
from .trial import Trial
from .watch import Watch
from .writes import LateWrites

# Of activations on one rank. Beyond that, a trial takes only the micro-batches whose counts differ most.
TRIAL_BYTES = 4 * 2**20
MOST_SINGLES = 16  # samples that are tried alone
GROUPS = range(2, 257)  # of neighbouring samples that a loss may compare, as with pairs of answers

Batch = Sequence[Microbatch]


class Checker:
    """For training, or for evaluating. A change to the layers or the loss calls for a new one."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.options = runner.options
        self.compares = self.options.compares
        self.stated = divisor.stated_rule(self.options)
        self.counter = LossCounter(runner)
        self.probed: Probe | None = None
        self.has_predicted = False
        self.in_order = 0  # the most micro-batches that have been held against running them in turn
        self.verified: dict[tuple[Rule, frozenset], set] = defaultdict(set)  # the patterns, by kind of batch
        self.reviewed: dict[Pair, float] = defaultdict(float)  # and the late counts, each with its widest gap
        self.lengths_tried: set[tuple] = set()  # the ways in which longest samples have differed in a trial
        self.depends_on_lengths: bool | None = None  # of other samples. Then every batch has a trial.
        self.last: tuple[object, list[Share]] | None = None  # most batches are weighed just as the one before
        self.table: Table = ()  # of the call under way,
        self.rule = self.stated or Rule(SAMPLES)  # and its rule

    def weigh(self, batches: Sequence[Batch]) -> Watch:
        """It has a term for each micro-batch of these batches, which make one update together."""
        microbatches = [microbatch for batch in batches for microbatch in batch]
        if self.options.check and not self.probed:
            self._probe(microbatches)
        is_cut = len(microbatches) > 1
        shares = self._shares(batches, microbatches) if is_cut else [Share(1.0)]
        only_order_matters = self.options.per_microbatch if is_cut else self.options.recompute
        if self.options.check and only_order_matters and len(microbatches) > self.in_order:
            self._try_order(microbatches)
        watch = Watch(microbatches, self._late_writes)
        watch.counts_layers = is_cut and self.compares and bool(self.probed and self.probed.has_scalars)
        learns_late = self.counter.is_late or self.counter.may_branch_late
        watch.counts_loss = watch.counts_layers or (is_cut and learns_late)
        loss_fn = self.runner.model.loss_fn
        for number, share in enumerate(shares):
            counting = partial(watch.counting_loss, loss_fn, number)
            watch.terms.append(share.term(counting if watch.counts_loss else loss_fn))
        return watch

    def before_predicting(self, microbatches: Batch) -> Watch:
        if self.options.check and not self.has_predicted:
            probe(self.runner, microbatches[0], with_loss=False)
            self.has_predicted = True
        return Watch(microbatches, self._late_writes)

    def review(self, watch: Watch, failed: bool) -> None:
        """After the step: probe each micro-batch that made a new write on some rank, and judge the counts."""
        if not (watch.late_writes or watch.counts_loss):
            return
        own = list(watch.writes.values()), watch.counts, failed
        writers, counts, failures = zip(*self.runner.part.channel.all_gather(own))
        for m in sorted(set(chain(*writers))):
            probe(self.runner, watch.microbatches[m], with_loss=bool(watch.terms and watch.terms[m].weight))
        if watch.late_writes:
            watch.late_writes.harmless.update(watch.writes)
        if watch.counts_loss and not any(failures):
            self._review_counts(watch, counts)

    def _review_counts(self, watch: Watch, processes: Sequence[dict[int, Counts]]) -> None:
        """Where a late count is uneven in a new way, try the rule that was used.

        One pixel in a million passes for rounding, so it is tried again each time that the gap has doubled.
        """
        table = [dict(row) for row in self.table]
        for rows in processes:
            for number, row in rows.items():
                table[number] |= row
        for family in _families(watch.microbatches):
            counted = [m for m in family if watch.terms[m].weight]
            gaps = divisor.late_pattern([table[m] for m in counted])
            while new := [pair for pair, gap in gaps.items() if gap > 2 * self.reviewed[pair]]:
                chosen = self._choose(table, counted, [min(new)])
                is_late = self.counter.is_late or min(new)[0].function == BRANCH
                self._try(watch.microbatches, self.table, chosen, [self.rule], is_late)
                two = [watch.microbatches[m] for m in (chosen[0], chosen[-1])]
                self._require_no_kink_in_a_mean(two, [table[m] for m in counted])
                for pair in {*divisor.late_pattern([table[m] for m in chosen]), min(new)} & gaps.keys():
                    self.reviewed[pair] = max(self.reviewed[pair], gaps[pair])

    def _require_no_kink_in_a_mean(self, two: Batch, table: Table) -> None:
        """A trial has no dropout, so its micro-batches may all lie on one side, where the real ones do not.

        A kink in each sample's own sum is harmless, and it takes more numbers when there are more samples.
        """
        kinks = [name for name in divisor.names_in(table) if name.late_in and name.function in KINKS]
        uneven = {Name(name.function) for name in kinks if not divisor.in_step(table, name, ONE)}
        if uneven and self.probed and self.probed.met_noise and not self.options.premade:
            *apart, both = self.counter.table([*two, together(two)], calls_loss=True, with_sizes=True)
            for name in sorted(uneven & both.keys()):
                if set(divisor.column(apart, name)) == {both[name]}:
                    cause = f"the loss applies {name.function} to a mean over samples"
                    raise known_to_differ(f"{cause}, and micro-batches lie on both sides", OTHER_MEANING)

    def _probe(self, microbatches: Batch) -> None:
        stated = divisor.column(self.counter.table(microbatches, calls_loss=False), STATED)
        fullest = microbatches[stated.index(max(stated))]  # the loss is never called on one of weight 0
        self.probed, outputs = probe(self.runner, fullest, with_loss=True)
        if outputs and self.compares:
            self.counter.take(fullest, outputs[0])

    @cached_property
    def _late_writes(self) -> LateWrites | None:
        if not self.options.check:
            return None
        own = LateWrites(self.runner.model, self.runner.part.last_stage)
        return own if any(self.runner.gather(bool(own.places))) else None

    def _try_order(self, microbatches: Batch) -> None:
        numbers = list(range(len(microbatches)))
        table, rule = (self.table, self.rule) if len(numbers) > 1 else ([{}], Rule(None))
        if self._try(microbatches, table, self._choose(table, numbers, []), [rule]):
            self.in_order = len(numbers)

    def _shares(self, batches: Sequence[Batch], microbatches: Batch) -> list[Share]:
        self.table = self.counter.table(microbatches, self.compares, len(_families(microbatches)) > 1)
        question = self.table, [[microbatch.form for microbatch in batch] for batch in batches]
        if self.last and self.last[0] == question and not self.depends_on_lengths:
            return self.last[1]
        self.last = None
        if self.compares:
            kind, pattern = _kind_of(microbatches), self._pattern(batches)
            trials = self.verified.items()
            found = next((rule for (rule, of), covered in trials if kind <= of and pattern <= covered), None)
            if not found:
                rules = self._rules_to_try()
                found = self._find_rule(microbatches, rules)
                if not found:  # the next batch will be tried
                    self.rule = rules[0]
                    return self.rule.shares(self.table)
                self.verified[found, kind] |= pattern
            self.rule = found
        shares = self.rule.shares(self.table)
        if self.compares:
            self._try_lengths(microbatches, shares)
        self.last = question, shares
        return shares

    def _try_lengths(self, microbatches: Batch, shares: list[Share]) -> None:
        for family in _families(microbatches):
            counted = [m for m in family if shares[m].weight]
            for chosen in self._due_for_lengths(microbatches, counted) if len(counted) > 1 else ():
                rules = [self.rule, *self._rules_to_try()]
                self._try(microbatches, self.table, chosen, rules, self.counter.is_late)

    def _due_for_lengths(self, microbatches: Batch, among: list[int]) -> list[list[int]]:
        """Padding to the longest sample does harm only in some batches, so one trial may not settle it."""
        assert self.probed
        uneven = uneven_lengths([microbatches[m] for m in among])
        new = sorted({among[other] for way, other in uneven.items() if way not in self.lengths_tried})
        is_open = self.depends_on_lengths is None or (new and not self.depends_on_lengths)
        if is_open and self.probed.reads_lengths:
            self.depends_on_lengths = self._differs_alone(microbatches[among[0]], microbatches[among[-1]])
        others = among[1:] if self.depends_on_lengths else new
        if others and self._all_fit(among):
            return [among]
        return [[among[0], other] for other in others]

    def _differs_alone(self, *microbatches: Microbatch) -> bool:
        """Do samples that run alone get another result? That stops nothing, since no step runs them so."""
        assert self.probed
        singles = [single for each in microbatches for single in each.singles()][:MOST_SINGLES]
        with suppress(Failed):
            table = LossCounter(self.runner).table(singles, calls_loss=True, with_sizes=True)
            rules = [self.rule, *divisor.likely_rules(table)]
            return Trial(self.runner, self.probed, singles, table, rules, is_late=False).differs()
        return False

    def _rules_to_try(self) -> list[Rule]:
        likely = divisor.likely_rules(self.table)
        if not self.stated:
            return likely
        at_least_one = Rule(STATED, at_least_one=True)
        return [self.stated, at_least_one] if at_least_one in likely else [self.stated]

    def _pattern(self, batches: Sequence[Batch]) -> set:
        """A trial is due if the counts vary in a way that none has covered for this kind of batch."""
        pattern: set = divisor.pattern_of(self.table)
        start = 0
        for batch in batches:
            own = pattern if len(batches) == 1 else divisor.pattern_of(self.table[start : start + len(batch)])
            pattern |= {("in one batch", each) for each in own}
            start += len(batch)
        return pattern

    def _find_rule(self, microbatches: Batch, rules: list[Rule]) -> Rule | None:
        families = _families(microbatches)
        family = max(families, key=lambda each: len(divisor.pattern_of([self.table[m] for m in each])))
        if len(family) > 1:
            chosen = self._choose(self.table, family, [(name, ONE) for name in divisor.names_in(self.table)])
            return self._try(microbatches, self.table, chosen, rules, self.counter.is_late)
        only = microbatches[family[0]]  # no two can be joined, so one is cut again
        if self.options.premade and None in only.form.dims:  # a graph's edges would not follow its nodes
            return self._try(microbatches, self.table, list(range(len(microbatches))), rules)
        halves = only.halves() if len(only.samples) > 1 else [only, only]
        table = self.counter.table(halves, calls_loss=True, with_sizes=True)
        return self._try(halves, table, [0, 1], rules, self.counter.is_late)

    def _choose(self, table: Table, among: list[int], pairs: list[Pair]) -> list[int]:
        return among if self._all_fit(among) else divisor.extremes(table, among, pairs)

    def _all_fit(self, among: list[int]) -> bool:
        assert self.probed
        return len(among) * self.probed.activation_bytes <= TRIAL_BYTES

    def _try(
        self, microbatches: Batch, table: Table, chosen: list[int], rules: list[Rule], is_late: bool = False
    ) -> Rule | None:
        assert self.probed
        tried, rows = [microbatches[m] for m in chosen], [table[m] for m in chosen]
        if rule := Trial(self.runner, self.probed, tried, rows, rules, is_late).right_rule():
            self.lengths_tried.update(uneven_lengths(tried))
        return rule


def _kind_of(microbatches: Batch) -> frozenset:
    """A trial is due for anything in it that is new: cuts, sizes, or a larger coefficient."""
    whole = math.gcd(*(len(microbatch.samples) for microbatch in microbatches))
    kind: set[tuple] = {("splits groups of", size) for size in GROUPS if whole % size}
    for form in {microbatch.form for microbatch in microbatches}:
        kind |= {("cut", form.dims), *(("size", n) for n in range(form.sample_size.bit_length()))}
        kind |= {("switched on", n) for n in range(form.switched_on)}
    return frozenset(kind)


def _families(microbatches: Batch) -> list[list[int]]:
    """The micro-batches' numbers, in groups that can each be joined."""
    families = defaultdict(list)
    for number, microbatch in enumerate(microbatches):
        families[microbatch.form.family].append(number)
    return list(families.values())
