import random
from dataclasses import replace

import pytest

import bubblelab as bl
from bubblelab.analysis.events import Event

COSTS = bl.Costs(0.02, comm=0.0005)


def loaded(rows, folder):
    lines = [f"{rank},{action},{start},{end}" for row in rows for rank, action, start, end in row]
    (folder / "step.csv").write_text("\n".join(["rank,action,start,end", *lines]))
    return bl.Trace.load(folder / "step.csv")


def ahead(trace, offsets):
    return [
        [e._replace(start=e.start + by, end=e.end + by) for e in row] for row, by in zip(trace.rows, offsets)
    ]


def with_waits(trace):
    """Each action opens as soon as the one before it closes."""
    frees = [[0, *(event.end for event in row)] for row in trace.rows]
    return [[event._replace(start=free) for event, free in zip(*each)] for each in zip(trace.rows, frees)]


def times(trace):
    return [time for row in trace.rows for event in row for time in (event.start, event.end)]


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zb_h1", "zb_v"])
def test_clocks_are_aligned_by_their_messages(name, tmp_path):
    true = bl.simulate(bl.schedule(name, 4, 8), COSTS)
    error = 0.00051 if name == "zb_v" else 1e-9  # at the turn of the V, one rank never waits for the other
    for seed in range(5):
        offsets = random.Random(seed).sample([0, 0, 0.003, 0.008, 0.02, 0.1], 4)
        assert times(loaded(ahead(true, offsets), tmp_path)) == pytest.approx(times(true), abs=error)


def test_a_rank_that_may_be_from_another_step_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="moved by 900 s") as caught:
        loaded(ahead(bl.simulate(bl.schedule("1f1b", 2, 2), COSTS), [0, 900]), tmp_path)
    assert caught[0].filename == __file__


def test_a_message_that_lay_waiting_does_not_count_as_latency(tmp_path):
    true = bl.simulate(bl.schedule("1f1b", 2, 8), bl.Costs([0.1, 0.01], comm=0.0005))
    assert times(loaded(ahead(true, [0.005, 0]), tmp_path)) == pytest.approx(times(true), abs=0.00051)


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zb_v"])
def test_a_wait_inside_an_action_counts_as_waiting(name, tmp_path):
    true = bl.simulate(bl.schedule(name, 4, 8), bl.Costs(0.02))
    with pytest.warns(UserWarning, match="include their waits.* share one clock"):
        assert times(loaded(with_waits(true), tmp_path)) == pytest.approx(times(true))


def test_an_action_without_kernels_takes_its_place_after_its_input(tmp_path):
    true = bl.simulate(bl.schedule("zb_h1", 2, 2), bl.Costs(0.02))
    at = next(at for at, event in enumerate(true.rows[0]) if event.action.kind == "I")
    rows = ahead(true, [0, 0.005])
    rows[0][at] = Event(0, rows[0][at].action, rows[0][at - 1].end, rows[0][at - 1].end)
    assert loaded(rows, tmp_path).rows[0][at][2:] == pytest.approx((true.rows[0][at].start,) * 2)


def test_times_that_neither_explains_are_refused(tmp_path):
    step = bl.simulate(bl.schedule("1f1b", 2, 2), COSTS)
    waited = replace(step, events=tuple(sum(with_waits(step), [])))
    with pytest.raises(ValueError, match="must come from one clock"):
        loaded(ahead(waited, [5, 0]), tmp_path)
    with pytest.raises(ValueError, match="forwards alone"):
        loaded(with_waits(bl.simulate(bl.Schedule.from_csv("0F0,0F1\n1F0,1F1"))), tmp_path)


def test_an_explanation_charges_neither_a_wait_to_work_nor_a_clock_to_overhead():
    true = bl.simulate(bl.schedule("1f1b", 4, 8), bl.Costs(0.02))
    for rows in (with_waits(true), ahead(true, [0, 0.004, 0.004, 0.009])):
        report = bl.explain(replace(true, kind="measured", events=tuple(sum(rows, []))))
        assert report.causes == pytest.approx(bl.explain(true).causes)
        assert report.work == pytest.approx(8 * 0.06)


def test_the_parts_of_a_run_on_several_machines_are_aligned():
    true = bl.simulate(bl.schedule("1f1b", 2, 4), COSTS)
    offsets = [7.0, 7.004]
    late = [
        t._replace(start=t.start + offsets[t.source], end=t.end + offsets[t.target]) for t in true.transfers
    ]
    parts = [
        replace(true, events=tuple(row), transfers=tuple(t for t in late if t.target == rank))
        for rank, row in enumerate(ahead(true, offsets))
    ]
    joined = bl.Trace.join(parts, one_clock=False)
    assert times(joined) == pytest.approx(times(true), abs=1e-9)
    assert [t.end - t.start for t in joined.transfers] == pytest.approx([0.0005] * 8)
