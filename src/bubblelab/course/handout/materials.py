"""Find the lessons and labs, and give a learner a copy to work in."""

import shutil
from pathlib import Path

from ...files import replacing
from ...locations import MATERIALS
from ..labs import PROJECT, LabId, lab_ids, lab_name

FOLDERS = ("notebooks", "labs")


def copy_missing(destination: Path) -> tuple[list[Path], list[Path]]:
    """Copy each notebook that `destination` lacks. Returns those copied and those left as they were."""
    copied, kept = [], []
    for source in sorted(path for folder in FOLDERS for path in (MATERIALS / folder).glob("*.ipynb")):
        target = destination / source.parent.name / source.name
        if target.exists() or target.is_symlink():
            kept.append(target)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            shutil.copyfile(source, draft)
        copied.append(target)
    return copied, kept


def lab_path(lab: LabId) -> Path:
    for path in (MATERIALS / "labs").glob(_file_pattern(lab)):
        return path
    raise ValueError(f"This copy of the course has no notebook for {lab_name(lab)}.")


def labs_with_notebooks() -> list[LabId]:
    """An edition has the checks of every lab, but the notebooks of only some."""
    return [lab for lab in lab_ids() if any((MATERIALS / "labs").glob(_file_pattern(lab)))]


def _file_pattern(lab: LabId) -> str:
    return "project.ipynb" if lab == PROJECT else f"{lab:02}_*.ipynb"
