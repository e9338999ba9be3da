"""Make this process quicker to fork.

A fork copies an entry for each page of memory, and the child frees them all when it ends. With PyTorch
imported there are over 50,000. One huge page stands for 512, and a write still copies only a small one.
"""

import ctypes
import sys
from contextlib import suppress

import psutil

MADV_COLLAPSE = 25  # from Linux 6.1. An earlier one refuses it, which costs only time.


def use_huge_pages() -> None:
    if sys.platform == "linux":
        madvise = ctypes.CDLL(None).madvise
        with suppress(AttributeError, OSError, psutil.Error):  # a sandbox may hide the list of regions
            for region in psutil.Process().memory_maps(grouped=False):
                if region.anonymous > region.size / 2:  # an emptier one would be filled up with zeros
                    start = int(region.addr.partition("-")[0], 16)
                    madvise(ctypes.c_void_p(start), ctypes.c_size_t(region.size), MADV_COLLAPSE)
