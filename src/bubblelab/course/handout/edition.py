"""A student edition, and the Gradescope autograder that goes with it.

Both are made from the labs as handed out and from this package, so neither can hold a solution, and both
carry any exercise that an instructor has added.
"""

import json
import re
import shutil
import tempfile
import zipfile
from importlib.metadata import metadata, version
from pathlib import Path

import nbformat

from ...files import replacing
from ...locations import MATERIALS, PACKAGE
from ..labs import LabId
from . import materials
from .start_page import write_start_page

TEMPLATES = Path(__file__).parent / "templates"
PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "bubblelab"
version = "{version}"
license = "MIT"
requires-python = ">=3.11"
dependencies = {dependencies}

[project.scripts]
bubblelab = "bubblelab.cli:main"
"""


def write_edition(folder: Path, labs: list[LabId], seed: int) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not empty; give a new folder, so that nothing is overwritten.")
    if folder.resolve().is_relative_to(PACKAGE):
        raise ValueError(f"{folder} is inside the package that the edition copies; give another folder.")
    _write_project(folder, labs, seed)
    clutter = shutil.ignore_patterns(".*")
    shutil.copytree(MATERIALS / "notebooks", folder / "notebooks", ignore=clutter)
    (folder / ".github" / "workflows").mkdir(parents=True)
    shutil.copyfile(TEMPLATES / "edition-workflow.yml", folder / ".github" / "workflows" / "labs.yml")
    shutil.copyfile(TEMPLATES / "edition-README.md", folder / "README.md")
    (folder / ".gitignore").write_text(".venv/\n__pycache__/\n.ipynb_checkpoints/\n.progress-*.json\n")
    write_start_page(folder)


def write_autograder(path: Path, labs: list[LabId], seed: int, hidden_seed: int, timeout: float) -> None:
    """The zip holds the hidden seed, so it is for the instructor alone."""
    with tempfile.TemporaryDirectory() as scratch, replacing(path) as draft:
        folder = Path(scratch)
        _write_project(folder, labs, seed)
        settings = {"labs": labs, "seed": seed, "hidden_seed": hidden_seed, "timeout": timeout}
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "requirements.txt").write_text(f"torch=={version('torch').split('+')[0]}\n")
        for script in ("setup.sh", "run_autograder"):
            Path(shutil.copyfile(TEMPLATES / script, folder / script)).chmod(0o755)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(folder.rglob("*")):
                archive.write(file, file.relative_to(folder))


def _write_project(folder: Path, labs: list[LabId], seed: int) -> None:
    """The package, ready for `pip install -e .`, and the chosen labs with the class's seed."""
    sources = [materials.lab_path(lab) for lab in labs]
    (folder / "labs").mkdir(parents=True)
    for source in sources:
        notebook = nbformat.read(source, as_version=4)
        notebook.metadata.bubblelab.seed = seed
        notebook.metadata.bubblelab.edition = True  # so that it offers no worked solutions
        notebook.metadata.bubblelab.edition = True  # so that it offers no solutions, wherever it is run
        for cell in notebook.cells:
            cell.source = re.sub(r'(\bLab\((?:\d+|"project"), seed=)\d+', rf"\g<1>{seed}", cell.source)
        nbformat.write(notebook, folder / "labs" / source.name)
    shutil.copytree(
        PACKAGE, folder / "src" / "bubblelab", ignore=shutil.ignore_patterns("__pycache__", "materials")
    )
    about = metadata("bubblelab")
    needs = [each for each in about.get_all("Requires-Dist", []) if "extra ==" not in each]
    (folder / "pyproject.toml").write_text(
        PYPROJECT.format(version=about["Version"], dependencies=json.dumps(needs))
    )
    shutil.copyfile(MATERIALS / "LICENSE", folder / "LICENSE")
