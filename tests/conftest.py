import atexit
import os
import shutil
import subprocess

import pytest
import torch
from pages import PATIENCE
from playwright.sync_api import expect, sync_playwright

from bubblelab.runtime.client import snapshots
from bubblelab.teaching.marking import isolation
from bubblelab.teaching.marking.isolation import find_sandbox

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# The search for doctests imports every module. The first would make this process Windows; the second is data.
# The third is for `make test-gpu`.
collect_ignore = ["like_windows.py", "stored", "gpu"]

os.environ.setdefault("BUBBLELAB_DEVICE", "cpu")


def pytest_sessionfinish():
    atexit.unregister(snapshots._name_if_unseen)  # many tests catch an error that has ended a run


@pytest.fixture
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def sandbox():
    plainest = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    if not shutil.which("bwrap") or subprocess.run(plainest, capture_output=True).returncode:
        pytest.skip("there is no bubblewrap that works here")
    return find_sandbox()


@pytest.fixture(scope="session", autouse=True)
def graded_also_without_a_sandbox():
    """The tests' own notebooks need none. `sandbox` is for those that test it."""
    try:
        isolation.find_sandbox()
    except ValueError:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(isolation, "find_sandbox", isolation.Isolation)
            yield
    else:
        yield


@pytest.fixture(scope="session")
def chromium():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("there is no chromium on PATH")
    assert CHROMIUM, "CI must install chromium"
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
