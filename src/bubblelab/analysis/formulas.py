"""The closed forms that the lessons derive. They assume equal stages and free links."""

from fractions import Fraction


def bubble_formula(name: str, stages: int, microbatches: int, chunks: int = 1) -> Fraction | None:
    """Idle over total time for the named schedule, or None where the course derives no formula.

    >>> bubble_formula("1f1b", stages=4, microbatches=8)
    Fraction(3, 11)
    """
    if name == "naive":
        return 1 - Fraction(1, stages)
    if name not in ("gpipe", "1f1b", "interleaved", "looped_bfs"):
        return None
    work = chunks * microbatches
    if microbatches < stages:  # the first micro-batch is not back in time for a rank's next chunk
        return 1 - Fraction(work, chunks * stages + microbatches - 1)
    return Fraction(stages - 1, work + stages - 1)
