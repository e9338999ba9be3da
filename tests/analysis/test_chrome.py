import json
from itertools import pairwise

import pytest

import bubblelab as bl


@pytest.mark.parametrize("forward", [1 / 3, 0.0123457, 1e-5 / 7, 1000 / 7])
def test_no_slices_overlap_once_perfetto_has_truncated_them(forward):
    trace = bl.simulate(bl.schedule("zb_h1", 4, 10), bl.Costs(forward=forward))
    events = json.loads(bl.to_chrome_json(trace))["traceEvents"]
    for rank, row in enumerate(trace.rows):
        slices = [event for event in events if event["ph"] == "X" and event["pid"] == rank + 1]
        assert [each["ts"] for each in slices] == pytest.approx([e.start * 1e6 for e in row], abs=0.07)
        for earlier, later in pairwise(slices):
            assert int(earlier["ts"] * 1000) + int(earlier["dur"] * 1000) <= int(later["ts"] * 1000)
