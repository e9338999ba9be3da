"""bl.tune on profiles that are made up, so that the right answer is known."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

import bubblelab as bl
from bubblelab.analysis.tuning import cuts as search
from bubblelab.analysis.tuning.fitting import Fitting
from bubblelab.analysis.tuning.profile import LayerProfile, Overheads, Profile, WeightGroup

BLOCK = LayerProfile("block", forward=1, backward=2, input=1, weight=1, activation_bytes=100)
NAMED = [(name, 1) for name in ("naive", "gpipe", "1f1b", "zb_h1", "zb_h2", "zb_v", "dualpipe_v")]
LOOPED = [(name, chunks) for name in ("interleaved", "looped_bfs") for chunks in (2, 3, 4)]


def random_profile(seed, layers):
    draw = random.Random(seed).uniform
    made = []
    for _ in range(layers):
        forward = draw(0.1, 3)
        times = [forward * draw(low, high) for low, high in ((1.5, 2.5), (1, 1.6), (0.8, 1.6))]
        made.append(LayerProfile("layer", forward, *times, int(draw(10, 300)), int(draw(1, 40))))
    return Profile(tuple(made), overheads=Overheads(action=0.05, latency=0.1, bandwidth=20))


def every_trace(profile, stages, microbatches):
    layers = len(profile.layers)
    for name, chunks in NAMED + LOOPED:
        schedule = bl.schedule(name, stages, microbatches, chunks)
        for inner in combinations(range(1, layers), schedule.virtual_stages - 1):
            cuts = [0, *inner, layers]
            yield cuts, profile.simulate(schedule, cuts)


@pytest.mark.parametrize(("seed", "stages", "microbatches"), [(0, 2, 8), (1, 3, 4), (2, 4, 3), (3, 1, 2)])
def test_no_schedule_and_cuts_beat_the_choice(seed, stages, microbatches):
    profile = random_profile(seed, layers=8)
    choice = bl.tune(profile, stages, microbatches)
    shortest = min(trace.makespan for _, trace in every_trace(profile, stages, microbatches))
    assert choice.predicted.makespan == pytest.approx(shortest)
    assert choice.proven and choice.predicted.kind == "simulated"
    assert choice.predicted == bl.simulate(choice.schedule, choice.costs)


def peak(profile, cuts, trace):
    """Counted action by action, with a message into and out of each stage."""
    sent = [0, *(profile.layers[cut - 1].output_bytes for cut in cuts[1:-1]), 0]
    most = 0
    for row in trace.schedule.rows:
        level = sum(sent[stage] + sent[stage + 1] for stage in {action.stage for action in row})
        for stage, kind, _ in row:
            kept = sum(layer.activation_bytes for layer in profile.layers[cuts[stage] : cuts[stage + 1]])
            level += {"F": kept, "I": 0, "B": -kept, "W": -kept}[kind]
            most = max(most, level)
    return most


def test_under_a_limit_the_choice_is_the_fastest_that_fits():
    profile = random_profile(4, layers=7)
    options = [(peak(profile, cuts, trace), trace.makespan) for cuts, trace in every_trace(profile, 2, 6)]
    least = min(options)[0]
    steps = set()
    for limit in (least, 1.6 * least, 2.2 * least, 10 * least):
        choice = bl.tune(profile, 2, 6, memory_limit=limit)
        assert max(choice.peak_bytes) == peak(profile, choice.cuts, choice.predicted) <= limit
        assert choice.predicted.makespan == pytest.approx(min(t for held, t in options if held <= limit))
        steps.add(choice.predicted.makespan)
    assert len(steps) > 2
    with pytest.raises(ValueError, match=f"The least is {least:,} bytes"):
        bl.tune(profile, 2, 6, memory_limit=least - 1)


def test_a_backward_is_split_only_where_that_pays():
    names = ["1f1b", "zb_h1"]
    free = Profile((BLOCK,) * 4)
    dear = Profile((replace(BLOCK, input=1.5, weight=1.5),) * 4)
    assert bl.tune(free, 4, 8, schedules=names).schedule.name == "zb_h1"
    assert bl.tune(dear, 4, 8, schedules=names).schedule.name == "1f1b"
    assert "1.50 times a whole one" in str(bl.tune(dear, 4, 8))


def test_the_first_stage_pays_nothing_for_splitting():
    dear = Profile((replace(BLOCK, input=1.5, weight=1.5),) * 4)
    times = dear.costs([0, 2, 4], split=True).durations(2)
    assert (times["I"], times["W"]) == ([0, 3], [4, 3])


@pytest.mark.parametrize(("input_half", "weight_half"), [(1.5, 1.75), (0.25, 0.5), (1, 3)])
def test_whole_and_split_backwards_of_one_schedule_each_cost_what_was_measured(input_half, weight_half):
    profile = Profile((replace(BLOCK, input=input_half, weight=weight_half),) * 4)
    choice = bl.tune(profile, 2, 4, schedules=["dualpipe_v"])
    took = {(e.action.kind, e.end - e.start) for e in choice.predicted.events if e.action.stage > 0}
    assert took == {("F", 1), ("B", 2), ("I", input_half), ("W", weight_half)}
    assert ("that is noise" in str(choice)) == (input_half + weight_half < 2)
    assert choice.predicted == profile.simulate(choice.schedule, choice.cuts)
    assert choice.predicted == bl.simulate(choice.schedule, choice.costs)


def test_without_split_the_halves_are_shares_of_the_whole():
    dear = Profile((replace(BLOCK, input=1.5, weight=1.5), replace(BLOCK, input=1.5, weight=3)))
    assert dear.costs([0, 1, 2]).durations(2) == {"F": [1, 1], "B": [2, 2], "I": [0, 0], "W": [2, 2]}


def test_the_bound_counts_each_kind_of_action():
    dear = Profile((replace(BLOCK, input=1.5, weight=1.5),) * 4)
    fitting = Fitting(dear, bl.schedule("dualpipe_v", 2, 4), limit=None, copies=0)
    # Each rank has 8 Fs. Stage 0 splits for free, and each other stage splits one backward of its four.
    assert fitting.earliest_ends((0, 1, 2, 3, 4)) == [8 + 4 * 2 + (3 * 2 + 3), 1 + 8 + 2 * (3 * 2 + 3)]


@pytest.mark.parametrize("name", ["1f1b", "zb_h1", "dualpipe_v"])
def test_no_step_ends_before_the_bound(name):
    fitting = Fitting(random_profile(5, layers=7), bl.schedule(name, 2, 6), limit=None, copies=0)
    for inner in combinations(range(1, 7), fitting.schedule.virtual_stages - 1):
        cuts = (0, *inner, 7)
        assert max(fitting.earliest_ends(cuts)) <= fitting.simulate(cuts).makespan + 1e-9


def test_a_cut_moves_away_from_a_large_message():
    wide = replace(BLOCK, output_bytes=1000)
    profile = Profile((BLOCK, BLOCK, wide, BLOCK, BLOCK, BLOCK))
    assert bl.tune(profile, 2, 8, schedules=["1f1b"]).cuts == [0, 3, 6]
    assert bl.tune(replace(profile, overheads=Overheads(bandwidth=50)), 2, 8, schedules=["1f1b"]).cuts != [
        0,
        3,
        6,
    ]


def test_each_cut_sends_its_own_bytes():
    profile = Profile(tuple(replace(BLOCK, output_bytes=sent) for sent in (10, 20, 30, 0)))
    trace = profile.simulate(bl.schedule("gpipe", 3, 1), [0, 1, 3, 4])
    assert [transfer.bytes for transfer in trace.transfers] == [10, 30, 30, 10]


def test_a_tied_weight_counts_once_on_each_rank_that_holds_it():
    tied = WeightGroup(frozenset({0, 3}), bytes=1000, trained_bytes=1000)
    frozen = WeightGroup(frozenset({1}), bytes=7, trained_bytes=0)
    profile = Profile((replace(BLOCK, activation_bytes=0),) * 4, (tied, frozen))
    assert bl.tune(profile, 2, 4, schedules=["1f1b"]).peak_bytes == [4007, 4000]
    assert bl.tune(profile, 2, 4, schedules=["zb_v"], optimizer_states=0).peak_bytes == [2000, 7]


def test_of_two_equal_steps_the_one_with_less_memory_wins():
    assert bl.tune(Profile((BLOCK,) * 4), 4, 8, schedules=["gpipe", "1f1b"]).schedule.name == "1f1b"


@pytest.mark.parametrize("seed", range(3))
def test_the_local_search_comes_near_the_best_and_says_that_it_is_unproven(seed, monkeypatch):
    profile = random_profile(seed, layers=12)
    best = bl.tune(profile, 3, 6, schedules=["1f1b", "zb_v"])
    monkeypatch.setattr(search, "MOST_LISTED", 0)
    found = bl.tune(profile, 3, 6, schedules=["1f1b", "zb_v"])
    assert found.predicted.makespan <= 1.05 * best.predicted.makespan
    assert not found.proven and "too many to try" in str(found)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": 5}, "4 layers cannot fill"),
        ({"stages": 10**9}, "4 layers cannot fill"),
        ({"microbatches": 0}, "microbatches must be"),
        ({"memory_limit": "8GB"}, "memory_limit must be"),
        ({"memory_limit": float("nan")}, "memory_limit must be"),
        ({"schedules": ["2f2b"]}, "no schedule called"),
        ({"schedules": []}, "list of names"),
        ({"profile": [1, 2]}, "bl.profile"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        bl.tune(**{"profile": Profile((BLOCK,) * 4), "stages": 2, "microbatches": 4, **options})
