"""What many checks ask: is it a number, is it this tensor, is it a schedule of this size?"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

import bubblelab as bl

from ...analysis.simulation import simulate
from ...analysis.trace import Trace
from ...arguments import require_cuts
from ...schedules.actions import Action, ScheduleError
from ...schedules.schedule import Schedule
from ...schedules.validation import validate_training
from ..exercise import Wrong


def plain(value: object) -> object:
    """The same value in Python's own types, at any depth, so that a check need know only those.

    >>> plain((np.arange(2), torch.tensor(0.5), range(2), {"count": 3.0}))
    ([0, 1], 0.5, [0, 1], {'count': 3})
    """
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list | range):
        return [plain(each) for each in value]
    if type(value) is tuple:
        return tuple(plain(each) for each in value)
    if isinstance(value, Action):
        return Action._make(plain(each) for each in value)
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return value


def items(value: object, count: int, what: str) -> Sequence[Any]:
    """A list or a tuple of this many things, which `what` describes."""
    if not isinstance(value, list | tuple) or len(value) != count:
        raise Wrong(f"Expected {what}; got {value!r:.60}.")
    return value


def with_function(value: object, what: str) -> Sequence[Any]:
    """A result, and a function that is left to be called later."""
    pair = items(value, 2, what)
    if not callable(pair[1]):
        raise Wrong(f"Expected {what}; got {value!r:.60}.")
    return pair


def number(value: object, what: str) -> float:
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise Wrong(f"{what} must be a finite number; got {value!r:.60}.")
    return float(value)


def numbers(values: object, *names: str) -> list[float]:
    """The answer to a numeric question that asks for these quantities, in this order."""
    if isinstance(values, Tensor | np.ndarray):
        values = values.tolist()
    found = items(values, len(names), f"{len(names)} numbers ({'; '.join(names)})")
    return [number(value, name.capitalize()) for value, name in zip(found, names)]


def near(actual: float, expected: float, what: str, mistakes: Mapping[str, float], advice: str) -> None:
    """Within 0.5%. The expected number is the whole answer, so the message leaves it out."""
    if not math.isclose(actual, expected, rel_tol=0.005):
        side = "high" if actual > expected else "low"
        mistakes = {**mistakes, "Check the unit.": expected * (1000 if actual > expected else 1 / 1000)}
        fitting = (text for text, value in mistakes.items() if math.isclose(actual, value, rel_tol=0.005))
        raise Wrong(f"{what}: {actual:g} is too {side}.\n{next(fitting, advice)}")


def close(actual: object, expected: Tensor) -> bool:
    """Loose enough for a step in float32, or the 1e-6 that `clip_grad_norm_` adds to a norm."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return torch.allclose(actual.double(), expected.double(), rtol=1e-5, atol=1e-6)


def same(
    actual: object, expected: Tensor, what: str, mistakes: Mapping[str, Tensor] = {}, advice: str = ""
) -> None:
    """`mistakes` maps a sentence to the tensor that this mistake would give; `advice` covers the rest."""
    if close(actual, expected):
        return
    fitting = (sentence for sentence, result in mistakes.items() if close(actual, result))
    likely = next(fitting, f"{_wrong_scale(actual, expected)} {advice}".strip())
    raise Wrong(f"{what}: {_difference(actual, expected)}.\n{likely}".strip())


def valid_schedule(rows: object, advice: str = "") -> Schedule:
    """The learner's rows as a Schedule that can run, or else their timeline and its fault."""
    rows = plain(rows)
    if not isinstance(rows, Schedule | list | tuple):
        raise Wrong(f"Expected one list of actions for each rank; got {rows!r:.60}.")
    try:
        made = rows if isinstance(rows, Schedule) else Schedule(rows, "Yours")
    except ScheduleError as error:
        raise Wrong(str(error)) from None
    try:
        validate_training(made)
    except ScheduleError as error:
        picture = partial(_plot_fault, made, error) if any(made.rows) else None
        raise Wrong(f"{error}\n{advice}".strip(), picture) from None
    return made


def schedule(
    rows: object, stages: int, microbatches: int, virtual_stages: int | None = None, advice: str = ""
) -> Schedule:
    """A valid schedule of this size. `advice` is the likely cause of one that is not."""
    made = valid_schedule(rows, advice)
    sizes = {
        "ranks": (stages, made.stages),
        "micro-batches": (microbatches, made.microbatches),
        "virtual stages": (virtual_stages or stages, made.virtual_stages),
    }
    for what, (wanted, got) in sizes.items():
        if got != wanted:
            raise fault(
                f"Expected {wanted} {what}; the schedule has {got}.\n{advice}".strip(), simulate(made)
            )
    return made


def rising_cuts(cuts: Sequence[int], layers: int, part: str) -> None:
    """`part` is the exercise's word for what lies between two cuts."""
    try:
        require_cuts(plain(cuts), layers, len(cuts) - 1)
    except ValueError:
        raise Wrong(f"The cuts {cuts} must rise from 0 to {layers}: every {part} needs a layer.") from None


def fault(message: str, trace: Trace, *faults: tuple[int, Action]) -> Wrong:
    """A failure shown on the learner's own timeline, with these (rank, action) pairs outlined."""
    return Wrong(message, lambda: bl.plot(trace, faults=faults))


def _plot_fault(made: Schedule, error: ScheduleError) -> object:
    from ...view.plots.timeline import plot_fault  # a grader never draws, and need not load matplotlib

    return plot_fault(made, error)


def _difference(actual: object, expected: Tensor) -> str:
    """The entry that is furthest off, where the two can be compared."""
    wanted = f"expected a tensor of shape {tuple(expected.shape)}"
    if not isinstance(actual, Tensor):
        return f"{wanted}, got {actual!r:.60}"
    if actual.shape != expected.shape:
        return f"{wanted}, got one of shape {tuple(actual.shape)}"
    worst = torch.unravel_index((actual.double() - expected).abs().argmax(), expected.shape)
    place = f" at {plain(list(worst))}" if worst else ""
    return f"expected {expected[worst].item():.7g}{place}, got {actual[worst].item():.7g}"


def _wrong_scale(actual: object, expected: Tensor) -> str:
    """A sentence, if every entry is off by one factor, as when a mean has the wrong divisor."""
    if not isinstance(actual, Tensor) or expected.numel() < 2:
        return ""
    factor = (actual.double().norm() / expected.double().norm()).item()
    if not close(actual.double() / factor, expected):
        return ""
    size = f"{factor:.4g} times too large" if factor > 1 else f"{1 / factor:.4g} times too small"
    return f"Every entry is {size}, so look at what you multiply or divide by."
