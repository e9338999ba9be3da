"""The start page: a notebook of Markdown alone, so that it is right without being run.

`bubblelab init` writes it, and each check of an exercise writes its map again.
"""

import json
import platform
from pathlib import Path
from typing import Any

from ...files import read_json, replacing
from ..digests import digest
from .course_map import course_map

START_PAGE = "start.ipynb"
VERSION = 1
MAP = """\
# Pipeline parallelism

{course_map}

Each check of an exercise brings this page up to date. To go on in a lesson or a lab after a restart, select
the cell where you stopped, and choose **Run > Run All Above Selected Cell**."""

Json = dict[str, Any]  # a notebook, or one of its cells


def write_start_page(folder: Path, notice: str = "") -> bool:
    """Returns False, and writes nothing, if a file of that name is not a start page of this version."""
    path = folder / START_PAGE
    page = _read(path) if path.exists() or path.is_symlink() else _empty_page()
    if page is None:
        return False
    _set_cell(page, "notice", notice)
    _write(path, page)
    return True


def update_start_page(folder: Path) -> None:
    """Bring the map up to date, if the folder has a start page."""
    if page := _read(folder / START_PAGE):
        _write(folder / START_PAGE, page)


def _read(path: Path) -> Json | None:
    try:
        page: Json = read_json(path)
        is_ours = page["metadata"]["bubblelab"]["start_page"] == VERSION
        is_whole = all("source" in cell and isinstance(cell["metadata"], dict) for cell in page["cells"])
    except (ValueError, KeyError, TypeError):
        return None
    return page if is_ours and is_whole else None


def _write(path: Path, page: Json) -> None:
    _set_cell(page, "map", MAP.format(course_map=course_map(path.parent)))
    text = json.dumps(page, indent=1, sort_keys=True, ensure_ascii=False) + "\n"
    if not path.exists() or path.read_bytes() != text.encode():
        with replacing(path) as draft:
            draft.write_bytes(text.encode())


def _set_cell(page: Json, role: str, text: str) -> None:
    """Put `text` at the top, in place of the last such cell. Cells that the learner added or changed stay."""
    page["cells"] = [cell for cell in page["cells"] if not _is_as_written(cell, role)]
    if text:
        metadata = {"bubblelab": {role: digest(text)}, "editable": False}
        taken = "".join(str(cell.get("id")) for cell in page["cells"])
        cell_id = f"{role}-{digest(taken)}"
        page["cells"].insert(
            0, {"cell_type": "markdown", "id": cell_id, "metadata": metadata, "source": text}
        )


def _is_as_written(cell: Json, role: str) -> bool:
    return bool(cell["metadata"].get("bubblelab") == {role: digest("".join(cell["source"]))})


def _empty_page() -> Json:
    """With the metadata that JupyterLab would add, so that opening the page leaves nothing to save."""
    language = {
        "codemirror_mode": {"name": "ipython", "version": 3},
        "file_extension": ".py",
        "mimetype": "text/x-python",
        "name": "python",
        "nbconvert_exporter": "python",
        "pygments_lexer": "ipython3",
        "version": platform.python_version(),
    }
    kernel = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
    metadata = {"bubblelab": {"start_page": VERSION}, "kernelspec": kernel, "language_info": language}
    return {"cells": [], "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
