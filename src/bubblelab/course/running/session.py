"""Inside a worker: one run of a notebook, where `lab.check` keeps the answer for later."""

import os
import sys
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ..checking.guard import limit_memory
from ..exercise import Answer, Wrong, is_stub
from ..labs import added
from ..seeds import seed_for
from .answers import Snapshot, snapshot
from .causes import doubt_from_error
from .cells import END, Cell, syntax_error
from .shell import GradingShell


@dataclass
class Findings:
    """Of one cell, or of all the runs of a notebook."""

    checks: list[Snapshot | None] = field(default_factory=list)  # None where there was no answer to keep
    notes: list[str] = field(default_factory=list)  # of everything that raised or was left out
    doubts: list[str] = field(default_factory=list)  # how the run may differ from the student's own
    unknown: list[str] = field(default_factory=list)  # exercises that it checks and the grader lacks
    has_other_seed: bool = False  # it made a Lab whose seed is not the grader's
    lacked_a_name: bool = False


class Session:
    """Each Lab in the notebook hands it the answers. It takes over the process, so a worker has one."""

    def __init__(self, names: list[str], seed: int, folder: Path, checks: dict[str, str]) -> None:
        self.names = names
        self.graders_seed = seed
        self.folder = folder
        self.cell = END
        self.failing: Collection[int] = ()
        self.found = Findings()
        added.register(checks)
        os.environ.update(IPYTHONDIR=str(folder.with_name("ipython")), MPLBACKEND="agg", PYTHONBREAKPOINT="0")
        self.shell = GradingShell.start(self._note, self._note_install)
        self.shell.grader = self
        self.environment = dict(os.environ)
        os.chdir(folder)
        sys.path.insert(0, "")  # as in a kernel
        limit_memory()

    def run(self, cell: Cell, failing: Collection[int]) -> Findings:
        """As a kernel does. `failing` numbers the cell's checks that are known to fail, which then raise."""
        self.cell = cell
        self.failing = failing
        self.found = Findings()
        if cell == END:
            self.keep_all()
        else:
            self._note(self.shell.run_as(cell.file, cell.text))
        return self.found

    def seed(self, class_seed: int, student: str | None) -> int:
        has_id = isinstance(student, str) and student.strip()  # it is handed out empty
        seed = seed_for(class_seed, student if has_id else None)
        if seed != self.graders_seed and not self.cell.is_the_graders:
            self.found.has_other_seed = True
            self.found.notes.append(f"The `Lab` in {self.cell.place} has another seed than the grader.")
        return self.graders_seed

    def check(self, name: str, answer: Answer) -> None:
        is_known_to_fail = len(self.found.checks) in self.failing
        if name not in self.names:
            self.found.unknown.append(str(name))
        elif not self._keep(name, answer, raises=True) or is_known_to_fail:
            raise Wrong(f"{name}: fails.")

    def keep_all(self) -> None:
        for name in self.names:
            self._keep(name, self.shell.user_ns.get(name), raises=False)

    def _keep(self, name: str, answer: object, raises: bool) -> bool:
        kept = None
        if callable(answer) and not is_stub(answer):
            try:
                kept = snapshot(name, answer, self.shell.user_ns, self.folder, self.environment, raises)
            except ValueError as error:
                self.found.notes.append(str(error))
        self.found.checks.append(kept)
        return kept is not None

    def _note(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, Wrong):  # a failed check shows in the exercise's own mark
            return
        frames = traceback.walk_tb(error.__traceback__)
        line = next((line for frame, line in frames if frame.f_code.co_filename == self.cell.file), None)
        self.found.lacked_a_name = type(error) is NameError
        # An untouched check of an exercise that was never defined is only an unanswered exercise.
        if not (self.cell.is_handed_out and self.found.lacked_a_name) and not syntax_error(self.cell):
            what = f"{type(error).__name__}: {str(error)[:200].rstrip('.')}"
            self.found.notes.append(f"The code at {self.cell.at(line)} raised {what}.")
        if doubt := doubt_from_error(error):
            self.found.doubts.append(f"The code at {self.cell.at(line)} {doubt}.")

    def _note_install(self) -> None:
        self.found.notes.append(f"A command in {self.cell.place} installs packages, and was left out.")
