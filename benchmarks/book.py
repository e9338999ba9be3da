"""The book's first live picture, against the start of Pyodide alone."""

import shutil
import subprocess
import sys
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright
from timing import report

ROOT = Path(__file__).parents[1]
LESSON = "notebooks/03_1f1b"
REPEATS = 4

BARE_WORKER = """
import { loadPyodide } from "./_static/pyodide/pyodide.mjs";
postMessage((await loadPyodide()).runPython("1 + 1"));
"""
# Each gives its milliseconds by the page's own clock.
START_PYODIDE = """async () => {
    const start = performance.now();
    await new Promise((done) => new Worker("/bare.js", {type: "module"}).onmessage = done);
    return performance.now() - start;
}"""
START_PICTURE = """async () => {
    const start = performance.now();
    const explorer = document.querySelector(".book-live[data-spec*=explorer]");
    explorer.querySelector(".book-start").click();
    await new Promise((mounted) => new MutationObserver(mounted).observe(explorer, {childList: true}));
    await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
    return performance.now() - start;
}"""


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def build(site: Path) -> None:
    """A book of one lesson. Its links to the others are broken, so warnings are not shown."""
    only = ["-D", f"root_doc={LESSON}", "-D", f"include_patterns={LESSON}.ipynb"]
    subprocess.run([sys.executable, "-m", "sphinx", "-Q", *only, "-c", ROOT / "docs", ROOT, site], check=True)
    (site / "bare.js").write_text(BARE_WORKER)


def seconds(browser: Browser, url: str, script: str) -> float:
    with browser.new_context() as first_visit:  # nothing is cached
        page = first_visit.new_page()
        page.goto(url)
        page.wait_for_selector(".book-start:enabled")
        page.evaluate("MathJax.startup.promise")
        page.wait_for_load_state("networkidle")
        return page.evaluate(script) / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        site = Path(folder) / "site"
        build(site)
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=site))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{LESSON}.html"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        times: dict[str, list[float]] = {START_PICTURE: [], START_PYODIDE: []}
        for repeat in range(REPEATS):
            for script in list(times)[:: 1 if repeat % 2 else -1]:
                times[script].append(seconds(browser, url, script))
        report("the book's first live picture / Pyodide's own start", *times.values())


if __name__ == "__main__":
    main()
