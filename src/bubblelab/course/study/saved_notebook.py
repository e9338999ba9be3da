"""The learner's own notebook as it was last saved, and what it would earn."""

from dataclasses import replace
from pathlib import Path

from ..checking.attempt import MachineFault
from ..exercise import is_stub
from ..fingerprints import Namespace, fingerprint
from ..handout.materials import original
from ..labs import LabId
from ..notebook import read
from ..progress import Result
from ..running.task import ExerciseMark, Task
from . import kernel
from .scorecard import Scorecard, print_points

GRADERS_TIMEOUT = 20  # seconds, unless the instructor gives more


def candidates(folder: Path, lab: LabId) -> list[Path]:
    """The file that the editor says this kernel runs, or else the folder's notebooks for this lab."""
    path = kernel.notebook_path(folder)
    if _is_lab(path, lab):
        return [path]
    return [path for path in sorted(folder.glob("*.ipynb")) if _is_lab(path, lab)]


def find_notebook(folder: Path, lab: LabId) -> Path:
    copies = candidates(folder, lab)
    if len(copies) > 1:
        raise ValueError(f"This notebook could be any of {', '.join(path.name for path in copies)}.")
    if not copies:
        raise ValueError(f"This notebook is not saved in {folder}.")
    return copies[0]


def mark_as_saved(path: Path, scorecard: Scorecard, seed: int, timeout: float) -> None:
    """Print what the grader will make of this file, but for its hidden cases."""
    from ..running.marking import mark_notebook  # here, since it imports IPython, which a worker need not

    helpers = tuple((file.name, file.read_bytes()) for file in sorted(path.parent.glob("*.py")))
    saved = replace(read(path), helpers=helpers)
    timeout = max(timeout, GRADERS_TIMEOUT)
    report = mark_notebook(Task(saved, original(scorecard.lab), scorecard.lab, seed, timeout))
    if report.fault:
        raise MachineFault(report.fault)
    unsaved = []
    for mark in report.marks:
        prints = report.fingerprints.get(mark.name)
        if _kernel_differs(mark.name, prints, kernel.namespace()):
            unsaved.append(mark.name)
        elif prints is None:
            scorecard.forget(mark.name)
        else:
            scorecard.record(mark.name, Result(mark.passed, seed, prints))
    if unsaved:
        print(
            f"These are the points of {path.name} as it was last saved. The kernel has other code for "
            f"{', '.join(unsaved)}.\nIf that code is the newer, save the notebook and run this cell again.\n"
        )
    for mark in report.marks:
        if not mark.passed:
            print(f"{mark.message}\n")
    if report.regrade:
        print(*report.notes, "", sep="\n")
    print_points([(mark.name, int(mark.points), mark.possible, _verdict(mark)) for mark in report.marks])


def _kernel_differs(name: str, prints: dict[str, str] | None, namespace: Namespace) -> bool:
    if prints is None:
        return name in namespace and not is_stub(namespace[name])
    return any(fingerprint(used, namespace) != prints[used] for used in prints.keys() & namespace.keys())


def _verdict(mark: ExerciseMark) -> str:
    return "passed" if mark.passed else "no mark: see above" if mark.doubt else "not yet"


def _is_lab(path: Path, lab: LabId) -> bool:
    try:
        return read(path).lab == lab
    except OSError:
        return False
