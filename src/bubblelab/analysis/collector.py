"""Keep Python's garbage collector from slowing the making of a large trace, or a large import."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

NEVER = 2**30


@contextmanager
def young_collections_only() -> Iterator[None]:
    """What is made there stays, and searching all the older objects again and again takes much of the time.

    Switching the collector off is slower than this: it then meets every new object at the end, when they
    have left the processor's cache.
    """
    young, middle, old = gc.get_threshold()
    if middle == NEVER:  # another thread got here first, and will put the threshold back
        yield
        return
    gc.set_threshold(young, NEVER, old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
