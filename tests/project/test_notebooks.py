"""What goes wrong in notebooks: with real kernels, and in the lessons as they are saved."""

import json
import os
import re
import signal
import time

import nbformat
import psutil
import pytest
from helpers import ROOT, assert_gone
from jupyter_client.manager import start_new_kernel

LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
PATIENCE = 90  # seconds

SETUP = """
import os, time, torch, torch.distributed as dist
import bubblelab as bl

def meet(name, everyone):
    "Leave a mark, and wait until `everyone` has."
    open(f"{name}.{os.getpid()}", "w").close()
    while sum(file.startswith(name) for file in os.listdir()) < everyone:
        time.sleep(0.02)
"""


class Kernel:
    def __init__(self, folder):
        env = os.environ | {"IPYTHONDIR": str(folder), "TMPDIR": str(folder)}
        self.manager, self.client = start_new_kernel(PATIENCE, cwd=folder, env=env)
        self.folder, self.process = folder, psutil.Process(self.manager.provisioner.pid)

    def start(self, cell):
        self._request = self.client.execute(cell, stop_on_error=False)

    def finish(self):
        """What the cell printed, then the name of its error if it had one."""
        text = ""
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == self._request:
                content = message["content"]
                text += content.get("text", "") + content.get("ename", "")
                if content.get("execution_state") == "idle":
                    return text.strip()

    def run(self, cell):
        self.start(cell)
        return self.finish()

    def start_endless_workers(self, name):
        self.start(f"bl.launch(lambda rank, ranks: meet('{name}', 3), 2, timeout=300)")
        deadline = time.monotonic() + PATIENCE
        while len(marks := list(self.folder.glob(f"{name}.*"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return [int(mark.suffix[1:]) for mark in marks]

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    assert kernel.run(SETUP) == ""
    yield kernel
    kernel.close()


def test_workers_use_the_newest_class_and_print_in_the_cell(kernel):
    kernel.run("def work(rank, ranks): print(Layer().version)")
    for version in ("old", "new"):
        kernel.run(f"class Layer(torch.nn.Module): version = {version!r}")
        assert re.findall("old|new", kernel.run("bl.launch(work, 2)")) == [version, version]


def test_an_interrupted_cell_leaves_no_worker_and_the_next_launch_works(kernel):
    workers = kernel.start_endless_workers("interrupted")
    kernel.process.send_signal(signal.SIGINT)  # the kernel alone, so that it must stop the workers itself
    assert kernel.finish().endswith("KeyboardInterrupt")
    assert_gone(workers)
    workers = kernel.start_endless_workers("stopped")
    kernel.manager.interrupt_kernel()  # the whole process group, as the stop button does
    assert kernel.finish().endswith("KeyboardInterrupt")
    assert_gone(workers)
    assert kernel.run("print(bl.launch(lambda rank, ranks: rank, 2))") == "[0, 1]"


def test_two_notebooks_launch_at_once_and_a_killed_one_leaves_no_process(kernel):
    cell = """
def work(rank, ranks):
    meet("both", 4)
    total = torch.tensor(NUMBER)
    dist.all_reduce(total)
    return int(total)
print(bl.launch(work, 2, timeout=80))"""
    other = Kernel(kernel.folder)
    try:
        other.start(SETUP + cell.replace("NUMBER", "10"))
        assert kernel.run(cell.replace("NUMBER", "1")) == "[2, 2]"
        assert other.finish() == "[20, 20]"

        workers = other.start_endless_workers("killed")
        family = [child.pid for child in other.process.children(recursive=True)]
        assert set(workers) <= set(family)
        other.process.kill()
        assert_gone(family)
    finally:
        other.close()


def test_a_widget_still_works_after_its_inputs_and_names_are_reused(kernel):
    kernel.run("times = [1, 1, 1, 9]; widget = bl.explore_cuts(times, 2); press = widget.handle")
    kernel.run("app = widget.app; times.reverse(); times = widget = None")
    assert "'cells': ['3, 1', '2, 2']" in kernel.run("press('balance'); print(app.page())")


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_saved_lesson_can_be_read_without_running_it(path):
    lesson = nbformat.read(path, as_version=4)
    nbformat.validate(lesson)
    assert "widgets" not in lesson.metadata
    pictures = 0
    for cell in (cell for cell in lesson.cells if cell.cell_type == "code"):
        assert cell.execution_count, cell.source
        for output in cell.outputs:
            assert output.output_type != "error", cell.source
            data = output.get("data", {})
            assert WIDGET not in data, "Save lessons with `make lessons`."
            if "bubblelab" in output.get("metadata", {}) or "image/png" in data:
                assert data.pop("image/png").startswith("iVBORw0KGgo"), cell.source
                assert output.metadata["image/png"]["alt"].strip(), cell.source
                pictures += 1
    assert pictures
    assert (
        re.findall(
            r"(?<![\w.])/(?:home|root|Users|work|tmp|usr|opt|var)/\S*|site-packages", json.dumps(lesson)
        )
        == []
    )
