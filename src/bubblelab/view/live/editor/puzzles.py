"""The course's puzzles: a schedule to start from, and a par to reach by editing it.

No order of a puzzle's actions does better than its par. The tests prove that, and solve each one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ....analysis.costs import Costs
from ....analysis.trace import Trace
from ....arguments import require_count
from ....schedules.catalog import schedule
from ....schedules.schedule import Schedule


class Score(NamedTuple):
    """A figure of a step that a puzzle asks the learner to lower."""

    name: str
    of: Callable[[Trace], float]


STEP = Score("the step time", lambda trace: trace.makespan)
HELD = Score("the most that a rank holds", lambda trace: max(trace.peak_activations))
SPAN = Score("the longest span", lambda trace: max(row[-1].end - row[0].start for row in trace.rows))


@dataclass(frozen=True)
class Puzzle:
    title: str
    goal: str
    idea: str  # shown once the puzzle is solved
    start: Schedule
    score: Score
    par: int
    costs: Costs = Costs()
    cap: int | None = None  # on the activations that a rank holds
    deadline: int | None = None  # on the step time
    may_split: bool = False

    def broken_rule(self, trace: Trace) -> str | None:
        if self.cap is not None and HELD.of(trace) > self.cap:
            return f"a rank holds {HELD.of(trace):g} activations, and the cap is {self.cap}"
        if self.deadline is not None and trace.makespan > self.deadline:
            return f"the step takes {trace.makespan:g}, and may take {self.deadline} at most"
        return None

    def solved_by(self, trace: Trace) -> bool:
        return not self.broken_rule(trace) and self.score.of(trace) <= self.par

    def verdict(self, trace: Trace) -> str:
        if self.solved_by(trace):
            return f"Solved: {self.score.name} is {self.par}, and no order does better. {self.idea}"
        if rule := self.broken_rule(trace):
            return f"Not yet: {rule}."
        return f"Not yet: {self.score.name} is {self.score.of(trace):g}, and the goal is {self.par}."


PUZZLES = {
    1: Puzzle(
        title="Fill the naive pipeline",
        goal="Only one rank works at a time. Change the order until the step takes 15.",
        idea="A rank need not wait for one micro-batch to come back before it starts the next. "
        "The idle time that is left is the line filling and emptying.",
        start=schedule("naive", stages=3, microbatches=3),
        score=STEP,
        par=15,
    ),
    2: Puzzle(
        title="Keep in line",
        goal="Every rank runs all its forwards first, as in GPipe, and yet the step is slow. Bring it to 15.",
        idea="The micro-batches may go in any order, but a rank that wants them in another order than "
        "its neighbour sends them has to wait.",
        start=Schedule.from_csv(
            """0F0 0F1 0F2 0B0 0B1 0B2
               1F2 1F0 1F1 1B2 1B1 1B0
               2F1 2F0 2F2 2B0 2B2 2B1""",
            name="Out of line",
        ),
        score=STEP,
        par=15,
    ),
    3: Puzzle(
        title="Hold less",
        goal="Under GPipe every rank holds 5 activations. "
        "Keep the step at 21, and let no rank hold more than 3.",
        idea="A backward frees what its forward kept, so run it early. "
        "Rank 0 needs only as many micro-batches under way as there are stages.",
        start=schedule("gpipe", stages=3, microbatches=5),
        score=HELD,
        par=3,
        deadline=21,
    ),
    4: Puzzle(
        title="Untie the deadlock",
        goal="This step never ends. Make it end at 18, with no rank holding more than 3 activations.",
        idea="A rank cannot run more forwards before its first backward than the rank before it does. "
        "Warm-ups must not grow along the pipeline.",
        start=Schedule.from_csv(
            """0F0 0F1 0B0 0F2 0B1 0F3 0B2 0B3
               1F0 1F1 1F2 1B0 1F3 1B1 1B2 1B3
               2F0 2B0 2F1 2B1 2F2 2B2 2F3 2B3""",
            name="Tangled",
        ),
        score=STEP,
        par=18,
        cap=3,
    ),
    5: Puzzle(
        title="Hide a slow link",
        goal="Each message takes 1, and 1F1B keeps waiting for them. "
        "Bring the step to 20, with no rank holding more than 3 activations.",
        idea="The round trip is longer, so it takes one more micro-batch under way to cover it. "
        "A longer warm-up hides a delay, and is paid for in memory.",
        start=schedule("1f1b", stages=2, microbatches=5),
        score=STEP,
        par=20,
        costs=Costs(comm=1),
        cap=3,
    ),
    6: Puzzle(
        title="Twice round the ring",
        goal="Each rank holds two chunks, so a micro-batch visits it twice each way. Bring the step to 15.",
        idea="While one micro-batch is away on the ring, the other keeps the rank busy. "
        "A ring of S ranks takes S micro-batches to fill.",
        start=schedule("naive", stages=2, microbatches=2, chunks=2),
        score=STEP,
        par=15,
    ),
    7: Puzzle(
        title="Trim the rounds",
        goal="Here interleaving makes rank 0 hold 5 chunks. "
        "Keep the step at 27, and let no rank hold more than 4.",
        idea="The spare forward in the warm-up is slack for a slow link. "
        "When messages are free, interleaving needs no more memory on rank 0 than 1F1B does.",
        start=schedule("interleaved", stages=2, microbatches=4, chunks=2),
        score=HELD,
        par=4,
        deadline=27,
    ),
    8: Puzzle(
        title="The long micro-batch",
        goal="Micro-batch 0 is three times the work of the others. Bring the step to 21.",
        idea="One rank idles while the first micro-batch goes down and while the last comes back, "
        "so those two should be short. The long one belongs in the middle.",
        start=schedule("1f1b", stages=2, microbatches=3),
        score=STEP,
        par=21,
        costs=Costs(microbatch_scale=(3, 1, 1)),
    ),
    9: Puzzle(
        title="The gradient goes first",
        goal="No order of whole backwards beats 15. Split them into I and W, and bring the step to 11.",
        idea="Another rank waits for each I, and none waits for a W. "
        "So the Is go first, and the Ws fill the time in which the pipeline used to empty.",
        start=schedule("1f1b", stages=3, microbatches=3),
        score=STEP,
        par=11,
        may_split=True,
    ),
    10: Puzzle(
        title="No bubble under this cap",
        goal="Close every gap inside the rows, so that each rank's span is just its work, 15. "
        "No rank may hold more than 5 activations.",
        idea="Forwards fill the wait for the first gradient, and late Ws the wait for the last. "
        "Both are paid for in memory: 2S − 1 activations, where 1F1B holds S.",
        start=schedule("zb_h1", stages=3, microbatches=5),
        score=SPAN,
        par=15,
        cap=5,
        may_split=True,
    ),
}


def lookup(number: int) -> Puzzle:
    if require_count("A puzzle's number", number) not in PUZZLES:
        raise ValueError(f"There is no puzzle {number}; they are numbered from 1 to {len(PUZZLES)}.")
    return PUZZLES[number]
