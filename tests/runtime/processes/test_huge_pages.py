import mmap
import sys

import psutil
import pytest

import bubblelab as bl
from bubblelab.runtime.host.huge_pages import use_huge_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="huge pages are asked for on Linux alone")


def test_memory_that_is_hardly_used_is_not_filled_up():
    def growth(rank, ranks):
        sparse = mmap.mmap(-1, 2**29, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        sparse.madvise(mmap.MADV_DONTDUMP)  # so that it is a region of its own
        sparse[:: 2**21] = bytes([1] * 256)
        before = psutil.Process().memory_info().rss
        use_huge_pages()
        return psutil.Process().memory_info().rss - before

    assert bl.launch(growth, 1)[0] < 2**27


def test_a_sandbox_that_hides_the_regions_is_no_error(monkeypatch):
    asked = []

    def hidden(process, grouped):
        asked.append(process.pid)
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "memory_maps", hidden)
    use_huge_pages()
    assert len(asked) == 1
