"""The search has two timers of its own, which must keep the simulator's time."""

import random

import pytest

import bubblelab as bl
from bubblelab.analysis.search.dispatch import dispatch
from bubblelab.analysis.search.greedy import Builder, Habits
from bubblelab.analysis.search.problem import Problem


def drawn(rng):
    stages, microbatches = rng.randint(1, 5), rng.randint(1, 8)
    forward, backward = ([rng.choice((0, 1, 2, 3.5)) for _ in range(stages)] for _ in "FB")
    scale = [rng.uniform(0.5, 2) for _ in range(microbatches)]
    costs = bl.Costs(forward, backward, comm=rng.choice((0, 0.3)), microbatch_scale=scale)
    return Problem.of(stages, microbatches, costs, rng.randint(1, 6), rng.choice((0, 0.4, 1))), costs


def test_a_draft_ends_each_action_when_the_simulator_does():
    rng = random.Random(0)
    for _ in range(50):
        problem, costs = drawn(rng)
        builder = Builder(problem, Habits(0, rng.random() < 0.5, rng.random(), 0))
        trace = bl.simulate(problem.as_schedule(builder.build()), costs)
        for rank, action, _, end in trace.events:
            assert builder.draft.ends[action.kind][rank][action.microbatch] == pytest.approx(end)


def test_spans_and_deadlocks_are_the_simulators():
    rng = random.Random(0)
    deadlocks = 0
    for _ in range(100):
        problem, costs = drawn(rng)
        patterns = dispatch(problem, rng.choice(("IFW", "FIW", "IWF")))
        # Running every forward first deadlocks, unless the ranks before do so too.
        patterns[rng.randrange(problem.stages)] = "".join(kind * problem.microbatches for kind in "FIW")
        schedule = problem.as_schedule(patterns)
        spans = problem.spans(patterns)
        if spans is None:
            deadlocks += 1
            with pytest.raises(bl.ScheduleError, match="deadlock"):
                bl.simulate(schedule, costs)
        else:
            rows = bl.simulate(schedule, costs).rows
            assert spans == pytest.approx([row[-1].end - row[0].start for row in rows])
    assert 10 < deadlocks < 90
