"""What an edition and its autograder both hold: the package, with its pins, and the labs that are set."""

import json
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import nbformat

from ...course.handout import materials
from ...course.labs import LabId
from ...locations import MATERIALS, PACKAGE
from ..exercises import own
from . import pins

TEMPLATES = Path(__file__).parent / "templates"
PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "bubblelab"
version = "{version}"
license = "MIT"
requires-python = ">={python}"
dependencies = {dependencies}

[project.optional-dependencies]
pretrained = ["peft", "transformers"]

[project.scripts]
bubblelab = "bubblelab.cli:main"

[tool.hatch.build.targets.wheel.shared-data]
"src/bubblelab/course/handout/jupyterlab" = "share/jupyter/labextensions/bubblelab"
"""
LAB_CALL = re.compile(r'(\bLab\((?:\d+|"project"), seed=)\d+(?:, student="")?')
LEFT_OUT = (
    "__pycache__",
    "materials",  # a wheel's copy of every lab
    "originals",  # an edition's copy of its own labs
    "written_keys.py",  # it works out the answers to the written questions
)


def write_project(folder: Path, labs: list[LabId], seed: int, per_student: bool) -> None:
    """Ready for `pip install -e .`. It has the instructor's exercises that are in use: see own.use."""
    sources = [materials.lab_path(lab) for lab in labs]
    package = folder / "src" / "bubblelab"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns(*LEFT_OUT))
    own.install(folder)
    (folder / "labs").mkdir()
    for source in sources:
        nbformat.write(_as_set(source, seed, per_student), folder / "labs" / source.name)
    # Students write in labs/, so `bubblelab grade` in an edition needs copies that they have not touched.
    shutil.copytree(folder / "labs", package / materials.ORIGINALS.relative_to(PACKAGE))
    dependencies = json.dumps(pins.requirements(), indent=4)
    project = PYPROJECT.format(
        version=version("bubblelab"), python=pins.oldest_python(), dependencies=dependencies
    )
    (folder / "pyproject.toml").write_text(project, encoding="utf-8")
    shutil.copyfile(MATERIALS / "LICENSE", folder / "LICENSE")


def _as_set(source: Path, seed: int, per_student: bool) -> nbformat.NotebookNode:
    notebook = nbformat.read(source, as_version=4)
    notebook.metadata.bubblelab.seed = seed
    notebook.metadata.bubblelab.edition = True  # so that it offers no solutions, wherever it is run
    for cell in notebook.cells:
        cell.source = with_seed(cell.source, seed, per_student)
    return notebook


def with_seed(code: str, seed: int, per_student: bool = False) -> str:
    student = ', student=""' if per_student else ""
    return LAB_CALL.sub(rf"\g<1>{seed}{student}", code)
