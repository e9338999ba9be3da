"""An answer that knows only the visible cases fails on every hidden seed."""

from random import Random
from types import SimpleNamespace

import pytest
from answers import lab2, lab4

from bubblelab.course import labs
from bubblelab.course.checking.marking import cases_of
from bubblelab.course.exercise import Wrong

FEW_ANSWERS = [
    (2, "least_microbatches", lab2.least),
    (4, "lean_warmups", lab4.RIGHT["lean_warmups"][0]),
    (4, "best_chunks", lab4.chooser()),
]


@pytest.mark.parametrize(("lab", "name", "right"), FEW_ANSWERS, ids=[name for _, name, _ in FEW_ANSWERS])
def test_a_table_of_the_visible_cases_fails_each_hidden_case_whatever_else_it_returns(lab, name, right):
    exercise = labs.exercises(lab)[name]
    table = {tuple(case.values()): right(*case.values()) for case in exercise.cases}
    for case in cases_of(exercise, 0, hidden_seed=1)[len(exercise.cases) :]:
        guesses = list(table.values())
        if "twin" in case:  # even the luckiest guess
            guesses = [right(*(value for key, value in case.items() if key != "twin"))]
        for guess in guesses:
            attempt = SimpleNamespace(call=lambda *args, guess=guess: table.get(args, guess))
            with pytest.raises(Wrong):
                exercise.check(attempt, **case)


def test_no_hidden_target_is_a_tie_that_floats_could_miss():
    draw = labs.exercises(2)["least_microbatches"].draw
    for seed in range(200):
        case = draw(Random(seed))
        for stages in (case["stages"], case["twin"]["stages"]):
            microbatches = lab2.least(stages, case["percent"])
            assert 100 * (stages - 1) < case["percent"] * (microbatches + stages - 1)


def test_no_hidden_lean_warmups_are_visible_too():
    exercise = labs.exercises(4)["lean_warmups"]
    assert not any(exercise.draw(Random(seed)) in exercise.cases for seed in range(200))
