"""Lab 12's server: seeded traffic, the run of a learner's scheduler, and its baseline. Times are in ms."""

from bisect import bisect_left
from collections.abc import Callable
from random import Random
from statistics import median

from ...analysis.serving import (
    Choice,
    Gap,
    Prices,
    Ready,
    Request,
    Served,
    fixed_chunks,
    legal_choice,
    simulate_serving,
)
from ...analysis.trace import Trace
from ..exercise import Wrong
from . import expect

ROUNDING = 1e-6


def traffic(stages: int, seed: int) -> tuple[list[Request], Prices, float]:
    """Short chats with two long documents among them, the prices, and the budget for an ITL."""
    rng = Random(seed)
    unit = rng.uniform(0.5, 2)
    prices = Prices(unit, unit * rng.uniform(0.004, 0.006), unit * rng.uniform(1.5e-5, 2e-5))
    requests = []
    for number in range(20):
        prompt = rng.randint(3000, 3500) if number in (3, 10) else rng.randint(20, 120)
        requests.append(Request(unit * 15 * (number + rng.random()), prompt, rng.randint(15, 30)))
    requests[0] = requests[0]._replace(arrival=0.0)
    return requests, prices, unit * (stages + 1) * rng.uniform(2, 2.4)


def serve_answer(
    answer: Callable[[list[Ready]], object], requests: list[Request], stages: int, prices: Prices
) -> Served:
    """An illegal batch is a wrong answer, while an error in the learner's code stays that error."""

    def scheduler(ready: list[Ready]) -> Choice:
        choice = expect.plain(answer(list(ready)))
        try:
            return legal_choice(choice, ready)
        except ValueError as error:
            raise Wrong(str(error)) from None

    return simulate_serving(scheduler, requests, stages, prices, name="Your batches")


def best_fixed(requests: list[Request], stages: int, prices: Prices, budget: float) -> tuple[int, Served]:
    """A size with which `fixed_chunks` keeps the budget, where one token more would not, and its run."""

    def run(size: int) -> Served:
        return simulate_serving(fixed_chunks(size), requests, stages, prices)

    sizes = range(1, 64)
    size = bisect_left(sizes, True, key=lambda size: run(size).longest_gap > budget)
    return size, run(size)


def usual_prefill(served: Served) -> float:
    """The median time of a pass that has tokens of a prompt."""
    return median(
        event.end - event.start
        for event, batch in zip(served.trace.rows[0], served.batches)
        if any(map(served.is_prefill, batch))
    )


def batches_in(gap: Gap, trace: Trace) -> Trace:
    """The batches that came out from the start of `gap` to its end, numbered and timed from the first."""
    end = gap.start + gap.length + ROUNDING
    batches = {event.action.microbatch for event in trace.rows[-1] if gap.start <= event.end <= end}
    first = min(batches)
    events = tuple(
        event._replace(action=event.action._replace(microbatch=event.action.microbatch - first))
        for event in trace.events
        if event.action.microbatch in batches
    )
    name = f"Your batches {first} to {max(batches)}, numbered from 0 and timed in ms"
    return Trace.join([Trace(trace.kind, name, events)], name)
