import random
from itertools import pairwise

import pytest
from helpers import random_schedule

import bubblelab as bl
from bubblelab.analysis.events import Event

ONE_F_ONE_B = bl.simulate(bl.schedule("1f1b", 4, 8))


def measured(*events):
    """From "rank action start end" for each event."""
    fields = [event.split() for event in events]
    actions = bl.Schedule([[action for _, action, _, _ in fields]]).rows[0]
    made = [Event(int(r), a, float(start), float(end)) for (r, _, start, end), a in zip(fields, actions)]
    return bl.Trace("measured", "custom", tuple(made))


def test_a_wait_names_the_next_action_what_it_needs_and_from_whom():
    wait = ONE_F_ONE_B.why(2, 5)
    assert (str(wait.action), str(wait.needs), wait.source) == ("2B0", "3B0", 3)
    assert str(wait) == "Rank 2 waits for 3B0 from rank 3: 2B0 needs the gradient of micro-batch 0."
    assert ONE_F_ONE_B.why(2, 4) == wait and ONE_F_ONE_B.why(2, 6) is None  # a gap includes its start only
    assert str(ONE_F_ONE_B.why(3, 0).needs) == "2F0"
    assert ONE_F_ONE_B.why(3, 32) is None  # finished


@pytest.mark.parametrize(("rank", "time"), [(4, 0), (-1, 0), (0.5, 0), (0, -1), (0, float("nan")), (0, "1")])
def test_a_rank_or_time_outside_the_trace_is_refused(rank, time):
    with pytest.raises(ValueError, match="rank|time"):
        ONE_F_ONE_B.why(rank, time)


def test_waits_and_the_critical_path_of_random_schedules():
    rng = random.Random(0)
    for _ in range(100):
        schedule, comm = random_schedule(rng), rng.choice((0, 2))
        forwards = [rng.choice((0, 2, 4)) for _ in range(schedule.virtual_stages)]
        trace = bl.simulate(schedule, bl.Costs(forwards, comm=comm))
        by_action = {event.action: event for event in trace.events}
        for rank, row in enumerate(trace.rows):
            for time in range(int(trace.makespan) + 1):
                wait = trace.why(rank, time)
                busy = any(event.start <= time < event.end for event in row)
                assert (wait is None) == (busy or time >= row[-1].end)
                if wait:
                    needed = by_action[wait.needs]
                    assert needed.rank == wait.source != rank
                    assert needed.end + comm == by_action[wait.action].start > time
        path = trace.critical_path
        assert path[0].start == 0 and path[-1].end == trace.makespan
        assert all(b.start == a.end + (comm if a.rank != b.rank else 0) for a, b in pairwise(path))


def test_on_a_busy_link_the_path_goes_to_the_head_of_the_queue():
    trace = bl.simulate(bl.schedule("gpipe", 2, 3), bl.Costs(bandwidth=0.1))
    # 0F1 and 0F2 could take longer and cost nothing: their results queue behind 0F0's.
    assert [str(event.action) for event in trace.critical_path] == ["0F0", "1F2", "1B0", "0B2"]
    assert "still on the link" in str(trace.why(1, 15))


def test_a_real_runs_gaps_are_not_all_blamed_on_a_neighbour():
    trace = measured(
        *("0 0F0 0 1", "0 0F1 1.2 2.2", "0 0B0 5.1 7", "0 0B1 8.2 10"),
        *("1 1F0 1.1 2.9", "1 1B0 3 5", "1 1F1 5.1 6", "1 1B1 6.1 8"),
    )
    assert trace.why(0, 1.1).needs is None and "nothing from another rank" in str(trace.why(0, 1.1))
    assert "ready before this gap" in str(trace.why(1, 5.05))
    assert [str(event.action) for event in trace.critical_path] == ["0F0", "1F0", "1B0", "1F1", "1B1", "0B1"]


def test_partial_and_impossible_traces_give_an_answer():
    assert "not in this trace" in str(measured("1 1F0 1 2").why(1, 0))
    assert measured("1 1F0 1 2").why(0, 0) is None
    assert bl.Trace("measured", "empty", ()).critical_path == ()
    circle = measured("0 0B0 0 1", "0 0F0 1 2", "1 1F0 0 1", "1 1B0 1 2")
    assert len(circle.critical_path) == 4
