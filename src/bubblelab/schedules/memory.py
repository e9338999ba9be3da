"""How many activations a rank holds, counted in chunks. Every cap on memory is judged by this count.

An F stores one activation and a B frees it. Of a split backward, the I leaves the share `kept` for its W.

>>> held_after_each("FFBFBB")
[1, 2, 1, 2, 1, 0]
>>> held_after_each("FFIWIW", kept=0.25)
[1.0, 2.0, 1.25, 1.0, 0.25, 0.0]
"""

from collections.abc import Iterable


def activations_held(forwards: int, inputs: int, weights: int, kept: float = 1) -> float:
    """After this many Fs, Is and Ws. A B counts as both an I and a W."""
    whole = forwards - inputs
    awaiting_w = inputs - weights
    return whole + kept * awaiting_w


def held_after_each(kinds: Iterable[str], kept: float = 1) -> list[float]:
    """What a rank holds after each action of its row, given their kinds."""
    forwards = inputs = weights = 0
    levels = []
    for kind in kinds:
        if kind == "F":
            forwards += 1
        if kind in ("I", "B"):
            inputs += 1
        if kind in ("W", "B"):
            weights += 1
        levels.append(activations_held(forwards, inputs, weights, kept))
    return levels
