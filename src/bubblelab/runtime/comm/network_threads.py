"""Keep gloo's network threads from interrupting the thread that computes.

When bytes arrive, Linux wakes a network thread at once, even in place of the main thread. If that one was in
the middle of a send or a receive, it holds the connection's lock, and the network thread spins on the lock
for a whole time slice. Under the batch policy a thread that wakes takes a free core, or waits for its turn.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

THREAD_NAME = "gloo_tcp_loop"


def network_threads() -> list[int]:
    """The ids of this process's gloo threads, one for each process group. Only Linux lists them."""
    found = []
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has just ended
            if name.read_text().strip() == THREAD_NAME:
                found.append(int(name.parent.name))
    return found


def let_network_threads_wait() -> None:
    if sys.platform == "linux":
        for thread in network_threads():
            with suppress(OSError):  # some sandboxes forbid it, which costs only time
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
