"""Find the lessons and labs."""

import json
from pathlib import Path

from ...locations import MATERIALS
from ..labs import PROJECT, LabId, lab_ids, lab_name
from ..notebook import Notebook, read

# An edition keeps an untouched copy of each lab here, since the student writes in those in labs/.
ORIGINALS = Path(__file__).with_name("originals")
changed_labs: list[Path] = []  # while a command runs, a folder of labs with the instructor's own exercises


def all_notebooks() -> list[Path]:
    return [path for folder in ("notebooks", "labs") for path in sorted((MATERIALS / folder).glob("*.ipynb"))]


def manual_pages() -> list[Path]:
    """Those that a learner gets. The pages for instructors and developers stay behind."""
    return [page for part in ("learn", "reference") for page in sorted(MATERIALS.glob(f"docs/{part}/*.md"))]


def lab_path(lab: LabId) -> Path:
    """The lab as it is handed out, with any exercises of the instructor's that are in use."""
    for folder in (*changed_labs, ORIGINALS, MATERIALS / "labs"):
        if path := find_notebook(folder, lab):
            return path
    raise ValueError(f"This copy of the course has no notebook for {lab_name(lab)}.")


def original(lab: LabId) -> Notebook:
    return read(lab_path(lab))


def labs_with_notebooks() -> list[LabId]:
    """An edition has the checks of every lab, but the notebooks of only some."""
    return [lab for lab in lab_ids() if find_notebook(MATERIALS / "labs", lab)]


def find_notebook(folder: Path, lab: LabId) -> Path | None:
    """A lab, or the lesson with its number. The shortest name wins, because a copy has a longer one."""
    pattern = "project.ipynb" if lab == PROJECT else f"{lab:02}_*.ipynb"
    return min(sorted(folder.glob(pattern)), key=lambda path: len(path.name), default=None)


def learners_copy(notebook: Path) -> bytes:
    """A lesson keeps its saved outputs only as far as its first prediction, since they answer those."""
    document = json.loads(notebook.read_bytes())
    cells = document["cells"]
    asked = [at for at, cell in enumerate(cells) if "".join(cell["source"]).startswith("**Predict:**")]
    for cell in cells[asked[0] :] if asked else []:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return (json.dumps(document, indent=1, ensure_ascii=False) + "\n").encode()
