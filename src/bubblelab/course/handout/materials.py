"""Find the lessons and labs, and give a learner a copy to work in."""

import shutil
from pathlib import Path

from ...files import replacing
from ...locations import MATERIALS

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


def lab_path(number: int) -> Path:
    for path in (MATERIALS / "labs").glob(f"{number:02}_*.ipynb"):
        return path
    raise ValueError(f"This copy of the course has no notebook for lab {number}.")


def lab_numbers() -> list[int]:
    return sorted(int(path.name[:2]) for path in (MATERIALS / "labs").glob("[0-9][0-9]_*.ipynb"))
