"""Draw each lab's opening figure. labs/ is stored without outputs, so its first cells run here.

Also keep the links to the project's parts working.
"""

import re

import nbformat
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from sphinx.application import Sphinx
from sphinx.errors import ExtensionError
from traitlets.config import Config


def draw_opening(lab: nbformat.NotebookNode, name: str) -> None:
    """Run the code cells up to the first that draws, and keep its picture."""
    # One shell in this process serves every lab, so torch is imported once.
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.reset()
    for cell in lab.cells:
        if cell.cell_type != "code":
            continue
        if cell.metadata.get("nbgrader", {}).get("solution"):
            break
        with capture_output() as captured:
            result = shell.run_cell(cell.source)
        if not result.success:
            error = result.error_before_exec or result.error_in_exec
            raise ExtensionError(f"{name} failed before its opening figure: {error!r}")
        cell.outputs = [
            nbformat.v4.new_output("display_data", output.data, metadata=output.metadata)
            for output in captured.outputs
            if "image/png" in output.data
        ]
        if cell.outputs:
            return
    if name != "labs/project":  # its figures are of the learner's own pipeline
        raise ExtensionError(f"{name} draws no figure before its first exercise.")


def add_opening(app: Sphinx, name: str, source: list[str]) -> None:
    if name.startswith("labs/"):
        lab = nbformat.reads(source[0], as_version=4)
        draw_opening(lab, name)
        source[0] = nbformat.writes(lab)


def rename_anchors(app: Sphinx, name: str, source: list[str]) -> None:
    """A heading that JupyterLab calls #Part-3.-1F1B is #part-3-1f1b in the book."""
    source[0] = re.sub(
        r"(?<=\.ipynb#)[^)\s]+(?=\))", lambda anchor: re.sub(r"[^\w-]", "", anchor[0].lower()), source[0]
    )


def setup(app: Sphinx) -> None:
    app.connect("source-read", rename_anchors)
    app.connect("source-read", add_opening, priority=100)  # before book.pictures reads the outputs
