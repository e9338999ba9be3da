"""Improve a schedule by small random moves. It matters most on small ones, where each action counts."""

from random import Random

from .problem import ROUNDING, Patterns, Problem


def polish(problem: Problem, patterns: Patterns, moves: int, good_enough: float) -> Patterns:
    """Moves that leave the longest span as it is are kept too, to cross level ground."""
    rng = Random(0)
    longest = max(problem.spans(patterns) or [])
    for _ in range(moves):
        if longest <= good_enough:
            break
        trial = list(patterns)
        how_many = min(problem.stages, rng.choice((1, 1, 2)))
        for rank in rng.sample(range(problem.stages), how_many):
            trial[rank] = _moved(problem, patterns[rank], rng)
        if trial == patterns:
            continue
        spans = problem.spans(trial)
        if spans and max(spans) <= longest + ROUNDING:
            patterns = trial
            longest = min(longest, max(spans))
    return patterns


def _moved(problem: Problem, pattern: str, rng: Random) -> str:
    """`pattern` with one action a few places earlier or later, if a few tries find such a move."""
    for _ in range(8):
        old = rng.randrange(len(pattern))
        new = max(0, old + rng.choice((-4, -3, -2, -1, 1, 2, 3, 4)))
        kinds = list(pattern)
        kinds.insert(new, kinds.pop(old))
        moved = "".join(kinds)
        if moved != pattern and problem.allows(moved):
            return moved
    return pattern
