"""A learner's copy of a released lab, in a real kernel: hints, and results that outlast it."""

import re

import nbformat
import pytest
from helpers import ROOT
from jupyter_client.manager import start_new_kernel

from bubblelab.course.labs import exercises
from bubblelab.course.progress import progress_path, read_progress

pytestmark = pytest.mark.slow

FIRST = "forecast_1f1b"
LATER = "warmups_that_fit"


class Kernel:
    def __init__(self, folder, **options):
        self.manager, self.client = start_new_kernel(cwd=str(folder), **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def outputs(self, source, watch=lambda message: None):
        messages = []

        def keep(message):
            messages.append(message)
            watch(message)

        self.client.execute_interactive(source, output_hook=keep, timeout=200, stop_on_error=False)
        return [m["content"] for m in messages if m["msg_type"] in ("stream", "display_data", "error")]

    def text(self, source):
        outputs = self.outputs(source)
        assert not any("traceback" in each for each in outputs), outputs
        return "".join(each.get("text", "") for each in outputs)


def cell(folder, start):
    cells = nbformat.read(folder / "mine.ipynb", as_version=4).cells
    return next(each.source for each in cells if re.search(f"^{start}", each.source, re.MULTILINE))


@pytest.fixture
def folder(tmp_path):
    """Holds lab 3 as the first release handed it out, with the answers filled in."""
    notebook = nbformat.read(ROOT / "tests" / "stored" / "lab-1.ipynb", as_version=4)
    solved = {
        each.id: each for each in nbformat.read(ROOT / "solutions" / "03_1f1b.ipynb", as_version=4).cells
    }
    notebook.cells = [solved[each.id] if each.id in exercises(3) else each for each in notebook.cells]
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    return tmp_path


def test_a_released_check_cell_offers_hints_below_its_failure_and_the_result_is_saved(folder):
    check = cell(folder, rf'lab.check\("{FIRST}')
    with Kernel(folder) as kernel:
        kernel.text(cell(folder, "lab = "))
        kernel.text(f"def {FIRST}():\n    for n in range(20_000):\n        print(n)\n    return 1, 1")
        *printed, error, offer = kernel.outputs(check)
        assert len("".join(each["text"] for each in printed).splitlines()) == 25
        assert error["ename"] == "Wrong" and "hint" not in error["traceback"][0]
        assert f'lab.hint("{FIRST}")' in offer["data"]["text/plain"]  # only where the boxes cannot show
        boxes = offer["data"]["text/html"]
        steps = len(exercises(3)[FIRST].hints) + 1
        assert boxes.count("<details>") == steps and boxes.endswith("</details>" * steps)
        assert boxes.index("Hint 1 of") < boxes.index("Hint 2 of") < boxes.index("lab.solution")
        assert kernel.outputs("pass") == []

        kernel.text(cell(folder, f"def {FIRST}"))
        assert "passed" in kernel.text(check)
        assert read_progress(folder, 3).earned == exercises(3)[FIRST].points

        kernel.text(f"def {FIRST}():\n    print('started')\n    while True:\n        pass")
        assert read_progress(folder, 3).earned == 0

        def interrupt(message):
            if "started" in message["content"].get("text", ""):
                kernel.manager.interrupt_kernel()

        *_, error = kernel.outputs(check, interrupt)
        assert error["traceback"] == [f"{FIRST}: interrupted. Its processes have been stopped."]


def test_results_outlast_a_restart_and_check_all_needs_only_the_set_up_cell(folder):
    points = exercises(3)[LATER].points
    with Kernel(folder) as kernel:
        for start in ("lab = ", f"def {LATER}", rf'lab.check\("{LATER}'):
            kernel.text(cell(folder, start))
    saved = progress_path(folder, 3).read_text()
    with Kernel(folder) as kernel:
        kernel.text(cell(folder, "lab = "))
        kernel.text(f"def {FIRST}():\n    raise NotImplementedError()")
        assert kernel.outputs(f"lab.check('{FIRST}', {FIRST})")[0]["ename"] == "Unanswered"
        assert f" {points} / 20" in kernel.text("lab.summary()")
        kernel.text("# a comment moves every line\n" + cell(folder, f"def {LATER}"))
        assert progress_path(folder, 3).read_text() == saved

        shown = kernel.text("lab.check_all()")
        assert "20 / 20" in shown and f"The kernel has other code for {FIRST}." in shown
        assert shown.startswith("These are the points")
        assert read_progress(folder, 3).next_exercise == FIRST

        notebook = nbformat.read(folder / "mine.ipynb", as_version=4)
        (edited,) = (each for each in notebook.cells if each.id == "capped_1f1b")
        edited.source = "def capped_1f1b(stages, microbatches, cap):\n    return []"
        nbformat.write(notebook, folder / "mine.ipynb")
        assert f"{20 - exercises(3)['capped_1f1b'].points} / 20" in kernel.text("lab.check_all()")
        (broken,) = (each for each in notebook.cells if each.id == "blocking_1f1b")
        whole, broken.source = broken.source, "def blocking_1f1b()"
        nbformat.write(notebook, folder / "mine.ipynb")
        before = read_progress(folder, 3).earned
        kernel.text("lab.check_all()")
        assert read_progress(folder, 3).earned == before - exercises(3)["blocking_1f1b"].points
        broken.source = whole
        nbformat.write(notebook, folder / "mine.ipynb")
        kernel.text("lab.check_all()")
        kernel.text(cell(folder, "def blocking_1f1b"))
        assert "stale" not in kernel.text("lab.summary()")
        assert " 0 / 20" in kernel.text("bl.Lab(3, seed=4).summary()")


def test_the_solutions_folder_gets_no_progress_file():
    with Kernel(ROOT / "solutions") as kernel:
        kernel.outputs(f"import bubblelab as bl\nlab = bl.Lab(3)\nlab.check('{FIRST}', lambda: 0)")
        assert "not yet" in kernel.text("lab.summary()")
    assert not progress_path(ROOT / "solutions", 3).exists()
