import itertools
import random
from fractions import Fraction

import pytest
import torch

import bubblelab as bl


def bottleneck(weights, cuts):
    return max(sum(map(Fraction, weights[a:b])) for a, b in itertools.pairwise(cuts))


def test_equal_to_brute_force():
    rng = random.Random(0)
    for _ in range(400):
        weights = [rng.choice((0, rng.randint(1, 9), rng.random(), 1e17)) for _ in range(rng.randint(1, 8))]
        parts = rng.randint(1, len(weights))
        every = [
            [0, *inner, len(weights)] for inner in itertools.combinations(range(1, len(weights)), parts - 1)
        ]
        cuts = bl.partition(weights, parts)
        assert cuts in every
        assert bottleneck(weights, cuts) == min(bottleneck(weights, other) for other in every)


def test_known_optima():
    assert bottleneck([6, 7, 3, 5, 7], bl.partition([6, 7, 3, 5, 7], 3)) == 12
    gpt2_medium = [52511744, *[12596224] * 24, 2048, 51463168]
    assert bottleneck(gpt2_medium, bl.partition(gpt2_medium, 3)) == 139_638_784
    assert bl.partition(torch.ones(12), 4) == [0, 3, 6, 9, 12]
    assert bl.partition([9, 1, 1, 1, 1], 3) == [0, 1, 3, 5]


def test_a_thousand_layers():
    weights = [random.Random(n).random() for n in range(1000)]
    assert bottleneck(weights, bl.partition(weights, 64)) < sum(weights) / 64 + max(weights)


@pytest.mark.parametrize(
    ("weights", "parts", "words"),
    [
        ([1, 2], 3, "cannot fill"),
        ([1], 0, "parts"),
        ([1, -1], 1, "layer 1"),
        ([float("nan")], 1, "finite"),
        (["1"], 1, "finite"),
    ],
)
def test_bad_input(weights, parts, words):
    with pytest.raises(ValueError, match=words):
        bl.partition(weights, parts)
