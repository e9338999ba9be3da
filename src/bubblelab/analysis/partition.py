"""Cut a sequence of layers so that the heaviest part is as light as it can be."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from fractions import Fraction
from itertools import accumulate
from numbers import Rational

from ..arguments import plain_numbers, require_count


def partition(weights: Iterable[float], parts: int) -> list[int]:
    """Boundaries, from 0 to the number of layers, of `parts` non-empty runs with the least bottleneck.

    Among the cuts that reach it, each is placed as near to an even share as it can be.

    >>> partition([4, 1, 1, 1, 1, 4], parts=3)
    [0, 1, 5, 6]
    """
    parts = require_count("parts", parts)
    sums = list(accumulate(_whole_numbers(weights), initial=0))
    layers = len(sums) - 1
    if parts > layers:
        raise ValueError(f"{layers} layers cannot fill {parts} parts.")

    def earliest_cuts(limit: int) -> list[int]:
        """Fill parts from the end, each up to `limit`. The limit is feasible if that reaches 0."""
        cuts = [layers]
        for _ in range(parts):
            cuts.append(bisect_left(sums, sums[cuts[-1]] - limit))
        return cuts[::-1]

    low, high = 0, sums[-1]
    while low < high:
        middle = (low + high) // 2
        if earliest_cuts(middle)[0] == 0:
            high = middle
        else:
            low = middle + 1
    bottleneck = high

    earliest = earliest_cuts(bottleneck)
    cuts = [0]
    for left in range(parts, 1, -1):
        start = cuts[-1]
        first = max(start + 1, earliest[len(cuts)])
        last = min(layers - left + 1, bisect_right(sums, sums[start] + bottleneck) - 1)
        remaining = sums[-1] - sums[start]
        misses = [abs(left * (sums[cut] - sums[start]) - remaining) for cut in range(first, last + 1)]
        cuts.append(first + misses.index(min(misses)))
    return [*cuts, layers]


def _whole_numbers(weights: Iterable[float]) -> list[int]:
    """The weights in exact proportion, so that rounding cannot change which cut is best."""
    given = plain_numbers("weights", weights)
    try:
        # Adding 0 refuses a string, which float() alone would read as a number.
        exact = [Fraction(w) if isinstance(w, Rational) else Fraction(float(w + 0)) for w in given]
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"weights must be finite numbers, one for each layer; got {weights!r:.60}."
        ) from None
    if min(exact, default=0) < 0:
        raise ValueError(
            f"weights must be 0 or more; layer {exact.index(min(exact))} has {float(min(exact)):g}."
        )
    unit = math.lcm(*(weight.denominator for weight in exact))
    return [int(weight * unit) for weight in exact]
