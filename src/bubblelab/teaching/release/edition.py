"""A student edition. It is made from the labs as handed out and from this package, so it has no solution."""

import shutil
import sys
from pathlib import Path
from string import Template
from urllib.parse import quote

import nbformat

from ...course.handout import install, materials
from ...course.handout.course_map import title
from ...course.handout.links import without_dead_links
from ...course.handout.start_page import write_start_page
from ...course.labs import LabId
from ...locations import MATERIALS, PACKAGE
from . import manual, pins
from .project import TEMPLATES, write_project

YOUR_ID = """
In each lab's first code cell, type your student ID between the quotes of `student=""`. Your numbers come
from it, and you are graded on them, so do not change it afterwards.
"""


def require_room(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not an empty folder; give a new one, so that nothing is overwritten.")
    for copied in (PACKAGE, MATERIALS / "notebooks"):
        if folder.resolve().is_relative_to(copied.resolve()):
            raise ValueError(f"{folder} is inside {copied}, which the edition copies; give another folder.")


def write_edition(
    folder: Path, labs: list[LabId], seed: int, per_student: bool = False, address: str | None = None
) -> None:
    write_project(folder, labs, seed, per_student)
    clutter = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(MATERIALS / "notebooks", folder / "notebooks", ignore=clutter)
    for lesson in folder.glob("notebooks/*.ipynb"):
        lesson.write_bytes(materials.learners_copy(lesson))
    manual.write_manual(folder)
    for notebook in [*folder.glob("notebooks/*.ipynb"), *folder.glob("labs/*.ipynb")]:
        _mend_links(notebook)
    _fill_templates(folder, labs, per_student, address)
    shutil.copyfile(install.__file__, folder / "install.py")
    (folder / ".gitignore").write_text(
        ".venv*/\n__pycache__/\n.ipynb_checkpoints/\n.progress-*.json\n", encoding="utf-8"
    )
    write_start_page(folder)


def _mend_links(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = without_dead_links(cell.source, path.parent)
    nbformat.write(notebook, path)


def _fill_templates(folder: Path, labs: list[LabId], per_student: bool, address: str | None) -> None:
    paths = [materials.lab_path(lab) for lab in labs]
    blanks = {
        "labs": "\n".join(f"- [{title(path)}](labs/{quote(path.name)})" for path in paths),
        "student": YOUR_ID if per_student else "",
        "oldest_python": pins.oldest_python(),
        "newest_python": f"3.{install.NEWEST_PYTHON}",
        "origin": f"\nThe course's repository is <{address}>." if address else "",
        "python": f"3.{sys.version_info.minor}",
        "torch": pins.requirement("torch"),
        "manual": manual.contents(),
    }
    files = {
        "edition-README.md": "README.md",
        "edition-workflow.yml": ".github/workflows/labs.yml",
        "edition-devcontainer.json": ".devcontainer/devcontainer.json",
    }
    for template, name in files.items():
        text = Template((TEMPLATES / template).read_text(encoding="utf-8")).substitute(blanks)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
