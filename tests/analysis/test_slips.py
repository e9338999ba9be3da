"""What people type in place of the documented argument gives the right result, or a ValueError."""

import json

import numpy as np
import pytest
import torch

import bubblelab as bl

SCHEDULE = bl.schedule("1f1b", 4, 8)
TRACE = bl.simulate(SCHEDULE)


def test_costs_given_as_f_i_and_w_are_the_same_work_under_every_schedule():
    costs = bl.Costs(forward=1, input=1.5, weight=1.5)
    for name in ("1f1b", "zb_h1"):
        assert bl.simulate(bl.schedule(name, 4, 8), costs).busy == [32] * 4
    assert bl.simulate(SCHEDULE, bl.Costs(1, 2.5, input=1.5, weight=1.5)).busy == [28] * 4


def test_arrays_and_tensors_count_as_their_numbers():
    assert bl.Costs(torch.tensor([1.0, 2.0]), torch.tensor(3.0)) == bl.Costs([1, 2], 3)
    plan = bl.plan("llama3-8b", bl.Cluster(8))
    assert plan.estimate(stages=2, layers=np.array([17, 15])) == plan.estimate(stages=2, layers=[17, 15])
    assert plan.megatron_flags(np.int64(1)) == plan.megatron_flags(1)


def test_a_plan_reads_a_config_from_its_file_or_folder(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    forms = [config, tmp_path, tmp_path / "config.json", str(tmp_path / "config.json")]
    assert [bl.plan(form, bl.Cluster(8)).model.layers for form in forms] == [3] * 4


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: bl.partition({0: 10, 1: 1, 2: 1}, 2), "in a list"),
        (lambda: bl.explore_cuts({0: 10, 1: 1, 2: 1}, 2), "in a list"),
        (lambda: bl.to_chrome_json(SCHEDULE), "Expected a trace"),
        (lambda: bl.Trace.join([None, None]), "Expected a trace"),
        (lambda: TRACE.held(4), "ranks 0 to 3"),
        (lambda: bl.Schedule(SCHEDULE), "a list of actions for each rank"),
        (lambda: bl.text_batch(2, 8, text=b"bytes, not a string"), "not a string"),
        (lambda: bl.plan("{" + 300 * " " + "}", bl.Cluster(8)), "no preset"),
    ],
)
def test_a_slip_is_named(slip, message):
    with pytest.raises(ValueError, match=message):
        slip()


def test_held_counts_ranks_from_the_end_as_a_list_does():
    assert TRACE.held(-1) == TRACE.held(3) != TRACE.held(0) == TRACE.held(-4)
    with pytest.raises(ValueError, match="rank"):
        TRACE.held(-5)
