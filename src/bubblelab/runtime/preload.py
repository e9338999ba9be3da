"""Imported once by the fork server, which does here what every worker would otherwise pay for."""

import gc
import multiprocessing
import signal
import sys
from contextlib import suppress

from ..analysis.collector import young_collections_only

is_server = multiprocessing.parent_process() is None  # a spawned worker imports this too, and forks no others
on_interrupt = signal.getsignal(signal.SIGINT)
if is_server and on_interrupt is signal.default_int_handler:  # or Ctrl-C prints a traceback from here
    signal.signal(signal.SIGINT, signal.SIG_DFL)

with young_collections_only():
    import multiprocessing.popen_forkserver

    import torch._dynamo  # optimizers import it on first use
    import torch.fx.experimental.symbolic_shapes  # so does a backward that is given gradients

    from .host.huge_pages import use_huge_pages
    from .processes import launch  # noqa: F401
    from .training import rank  # noqa: F401

# A worker copies each page that it writes to, and to free an object or to visit it for garbage is to write.
with suppress(AttributeError):
    torch._dynamo.trace_rules.clear_lru_cache()  # as joining a process group does
sys.path_importer_cache.clear()  # as worker.py does
gc.freeze()
if is_server:
    use_huge_pages()
    signal.signal(signal.SIGINT, on_interrupt)
