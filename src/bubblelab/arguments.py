"""Checks of arguments that several layers share. Each raises a ValueError that names what was wrong."""

import inspect
from collections.abc import Iterable, Mapping, Set
from itertools import pairwise
from numbers import Integral, Real
from typing import Any


def require_count(name: str, value: object, least: int = 1) -> int:
    """`value` as an int."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")
    return int(value)


def require_positive(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Real) and float(value) > 0):
        raise ValueError(f"{name} must be a number above 0, or None; got {value!r}.")


def plain_numbers(name: str, value: Any) -> Any:
    """A list, an array or a tensor of them as a tuple, and a tensor of one number as that number."""
    if isinstance(value, Mapping | Set):  # its keys would pass for the numbers
        raise ValueError(f"{name} takes numbers in a list, in order; got {value!r:.60}.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


def require_cuts(cuts: object, layers: int, parts: int) -> list[int]:
    """`cuts` as the boundaries of `parts` runs of layers, none of them empty.

    >>> require_cuts((0, 1, 6), layers=6, parts=2)
    [0, 1, 6]
    >>> require_cuts([3], layers=6, parts=2)
    Traceback (most recent call last):
    ValueError: cuts must be 3 rising numbers from 0 to 6, such as [0, 3, 6]; got [3].
    """
    bounds = list(cuts) if isinstance(cuts, Iterable) else []
    if len(bounds) == parts + 1 and all(isinstance(bound, Integral) for bound in bounds):
        rising = all(start < stop for start, stop in pairwise(bounds))
        if rising and bounds[0] == 0 and bounds[-1] == layers:
            return [int(bound) for bound in bounds]
    example = [layers * part // parts for part in range(parts + 1)]
    raise ValueError(
        f"cuts must be {parts + 1} rising numbers from 0 to {layers}, such as {example}; got {cuts!r:.60}."
    )


def takes(fn: object, arguments: int) -> bool:
    """Can `fn` be called with that many positional arguments?"""
    if not callable(fn):
        return False
    try:
        inspect.signature(fn).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature to read
        return True
    return True
