"""Run lessons (all, or those named) and save them with their outputs, ready to commit."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def run(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, store_widget_state=False, coalesce_streams=True).execute(
        cwd=path.parent
    )
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # The widget died with its kernel. A trusted notebook would show an error in place of the still.
            output.get("data", {}).pop(WIDGET, None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for lesson in sys.argv[1:] or sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb")):
        print(lesson, flush=True)
        run(Path(lesson))
