"""The course as a learner meets it: JupyterLab on loopback, driven in Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import bubblelab as bl
from bubblelab.cli import main

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PANEL = "window.jupyterapp.shell.currentWidget"
PATIENCE = 90  # seconds for any one thing to happen
SETTINGS = {
    # Every cell is in the page, and not only those in view.
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false"},
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium on PATH"),
]
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("course")
    assert main(["init", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def server(course, tmp_path_factory):
    """The address and token of a JupyterLab that keeps all its files in a temporary folder."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex(16)
    for plugin, values in SETTINGS.items():
        file = home / "lab/user-settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | dict.fromkeys(folders, str(home)) | {"PATH": path, "JUPYTER_TOKEN": token}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=course, env=env) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not list(home.glob("jpserver-*-open.html")):  # written after the JSON
                assert process.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
                time.sleep(0.1)
            yield json.loads(next(home.glob("jpserver-*.json")).read_text())["url"], token
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def page(server):
    assert CHROMIUM, "CI must install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(1000 * PATIENCE)
        page.goto("{}lab?token={}".format(*server))
        page.wait_for_selector(".jp-Launcher")
        yield page


@pytest.fixture
def open_notebook(page, course):
    def open_it(name):
        command(page, "docmanager:open", path=name)
        page.wait_for_function(f"{PANEL}.sessionContext?.session?.kernel?.status === 'idle'")
        return Notebook(page, nbformat.read(course / name, as_version=4).cells)

    yield open_it
    page.evaluate(
        f"async () => {{ const panel = {PANEL}; await panel.sessionContext.shutdown(); panel.dispose(); }}"
    )


def command(page, name, **arguments):
    """Run one of JupyterLab's menu commands to its end."""
    page.evaluate("async call => { await window.jupyterapp.commands.execute(...call); }", [name, arguments])


class Notebook:
    def __init__(self, page, cells):
        self.page, self.cells = page, cells

    def index(self, words):
        return next(n for n, c in enumerate(self.cells) if c.cell_type == "code" and words in c.source)

    def cell(self, words):
        """The first code cell that was saved with `words` in it."""
        return self.page.locator(".jp-Notebook .jp-Cell").nth(self.index(words))

    def run(self, *wordings):
        """Run a cell for each wording, and return the last one's output."""
        for words in wordings:
            self.page.evaluate(f"{PANEL}.content.activeCellIndex = {self.index(words)}")
            command(self.page, "notebook:run-cell")
        return self.cell(wordings[-1]).locator(".jp-OutputArea")

    def rewrite(self, words, source):
        self.cell(words).locator(".cm-content").fill(source)


def slide(widget, name, value):
    """Type into the number beside a slider."""
    number = widget.locator(f".bl-{name} .widget-readout")
    number.fill(str(value))
    number.press("Enter")


def values(widget, name):
    return widget.locator(f".bl-value-{name}")


def pixels(widget):
    """What the browser decoded, once it has."""
    return widget.locator("img.bl-picture").evaluate("""async image => {
        await image.decode().catch(() => image.decode());
        const canvas = document.createElement("canvas");
        canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
        return canvas.toDataURL();
    }""")


def described(widget, words):
    """The picture, if a screen reader would be told `words` about it."""
    return widget.get_by_role("img", name=re.compile(re.escape(words)))


def test_the_explorer_follows_its_sliders_and_runs_real_processes(open_notebook):
    widget = open_notebook("notebooks/04_interleaving.ipynb").run("import bubblelab", "bl.explore(")
    setting, pictures = {"stages": 4, "microbatches": 8, "chunks": 2}, set()
    for name, value in [("chunks", 2), ("stages", 8), ("microbatches", 32), ("chunks", 4), ("stages", 2)]:
        slide(widget, name, value)
        S, M, v = (setting := setting | {name: value}).values()
        bubbles = [f"{float(Fraction(S - 1, chunks * M + S - 1)):.1%}" for chunks in (v, 1)]
        expect(values(widget, "bubble")).to_have_text(bubbles)
        expect(values(widget, "transfers")).to_have_text([str(2 * M * (S * chunks - 1)) for chunks in (v, 1)])
        expect(described(widget, f"S={S}, M={M}")).to_have_count(1)
        assert (picture := pixels(widget)) not in pictures
        pictures.add(picture)

    slide(widget, "chunks", 2)
    slide(widget, "microbatches", 2)
    expect(values(widget, "bubble")).to_have_text(["20.0%", "33.3%"])
    widget.get_by_role("button", name="Run on real processes").click()
    expect(values(widget, "measured")).to_have_count(2)
    expect(described(widget, "paced")).to_have_count(1)
    for text, formula in zip(values(widget, "measured").all_inner_texts(), (20.0, 33.3)):
        assert formula / 2 < float(text.rstrip("%")) < 100
    expect(widget.locator("img")).to_have_count(1)


def test_a_cut_can_be_moved(open_notebook):
    lesson = open_notebook("notebooks/05_balancing.ipynb")
    needed = ["import bubblelab", "def make_model", "def profile", "def loads_of", "def three_cuts"]
    widget = lesson.run(*needed, "bl.explore_cuts(")
    widget.get_by_role("button", name="Uniform cuts").click()
    expect(values(widget, "layers")).to_have_text(["4, 4, 4, 4", "4, 4, 4, 4"])
    before = pixels(widget)
    widget.locator(".bl-cut-3 .noUi-handle").press("ArrowRight")
    expect(values(widget, "layers")).to_have_text(["4, 4, 5, 3", "4, 4, 4, 4"])
    expect(values(widget, "held")).to_have_text(["16, 12, 10, 3", "16, 12, 8, 4"])
    expect(described(widget, "cut at [0, 4, 8, 13, 16]")).to_have_count(1)
    assert pixels(widget) != before


def test_the_planner_ranks_again_or_says_that_nothing_fits(open_notebook):
    widget = open_notebook("notebooks/08_3d_parallelism.ipynb").run("import bubblelab", "bl.explore_plan(")
    before = pixels(widget)
    widget.locator(".bl-model select").select_option("Llama 3 405B")
    widget.locator(".bl-gpus .noUi-handle").press("Home")
    expect(widget.get_by_role("status")).to_contain_text("Nothing fits")
    expect(widget.locator("img")).to_be_hidden()

    widget.locator(".bl-gpus .noUi-handle").press("End")
    found = bl.plan("llama3-405b", bl.Cluster(16_384))
    expect(values(widget, "step")).to_have_text([f"{each.step_seconds:.2f}" for each in found.layouts[:8]])
    expect(described(widget, "Llama 3 405B on 16,384 GPUs")).to_be_visible()
    assert pixels(widget) != before
    widget.locator(".bl-choice input").fill("2")
    widget.locator(".bl-choice input").press("Enter")
    expect(widget.locator(".bl-megatron-lm pre")).to_have_text("\n".join(found.megatron_flags(1)))


FORECAST = """def forecast_1f1b():
    S, M, size = job["stages"], job["microbatches"], job["held_mb"]
    return dict(
        step_ms=(M + S - 1) * (job["forward_ms"] + job["backward_ms"]),
        peak_mb=HELD * size,
        small_total_mb=sum(min(job["small_microbatches"], S - rank) for rank in range(S)) * size,
    )
"""


def test_an_exercise_answered_wrongly_and_then_rightly(open_notebook):
    lab = open_notebook("labs/03_1f1b.ipynb")
    answer, check = "def forecast_1f1b", 'lab.check("forecast_1f1b"'
    lab.run("bl.Lab(", "job = lab.given")
    lab.rewrite(answer, FORECAST.replace("HELD", "M"))
    expect(lab.run(answer, check)).to_contain_text(re.compile("peak_mb.*GPipe", re.DOTALL))
    lab.rewrite(answer, FORECAST.replace("HELD", '(S - job["rank"])'))
    expect(lab.run(answer, check)).to_contain_text("forecast_1f1b: passed, 4 points.")
    expect(lab.run("lab.summary()")).to_contain_text(re.compile(r"total +4 / 20"))


def test_the_mathematics_of_every_lesson_is_typeset(open_notebook, course):
    """One notebook holds the prose of all lessons, which saves starting a kernel for each."""
    lessons = [nbformat.read(path, as_version=4) for path in sorted(course.glob("notebooks/*.ipynb"))]
    prose = [
        c.source for each in lessons for c in each.cells if c.cell_type == "markdown" and "$" in c.source
    ]
    cells = [nbformat.v4.new_markdown_cell(source) for source in prose]
    notebook = nbformat.v4.new_notebook(cells=cells, metadata=lessons[0].metadata)
    nbformat.write(notebook, course / "prose.ipynb")
    page = open_notebook("prose.ipynb").page
    rendered = page.locator(".jp-MarkdownOutput")
    expect(rendered.filter(has=page.locator("mjx-container"))).to_have_count(len(prose))
    assert page.locator("mjx-merror, mjx-mtext[style*=red]").count() == 0
    assert [text for text in rendered.all_inner_texts() if "$" in text] == []
