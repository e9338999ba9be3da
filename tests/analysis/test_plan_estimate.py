import pytest

import bubblelab as bl


def test_a_chosen_layout_equals_the_ranked_one():
    plan = bl.plan("llama3-70b", bl.Cluster(64))
    assert len(plan.layouts) > 3
    for each in plan.layouts:
        assert plan.estimate(each.tensor, each.stages, each.chunks, each.zero, each.recompute) == each


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ({"tensor": 3, "stages": 2}, "do not divide 64"),
        ({"tensor": 8, "stages": 0}, "stages"),
        ({"tensor": 8, "stages": 2, "zero": 3}, "with one stage"),
        ({"tensor": 8, "stages": 2, "zero": 2}, "zero must be"),
        ({"tensor": 1, "stages": 1}, "cannot share 32"),
        ({"tensor": 2, "stages": 32}, "cannot be cut evenly"),
    ],
)
def test_an_impossible_layout_is_refused(choice, words):
    with pytest.raises(ValueError, match=words):
        bl.plan("llama3-70b", bl.Cluster(64), batch=32).estimate(**choice)
