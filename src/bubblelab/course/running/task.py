"""What it takes to mark one notebook, and what comes of it."""

from dataclasses import dataclass, field

from ..labs import LabId
from ..notebook import Notebook


@dataclass(frozen=True)
class Task:
    submission: Notebook
    course: Notebook  # the lab as it is handed out
    lab: LabId
    seed: int
    timeout: float
    hidden_seed: int | None = None
    part_marks: bool = False
    added: dict[str, str] = field(default_factory=dict)  # the instructor's own checks, for added.register
    withdraws: bool = False  # the instructor has said that none of their own exercises counts


@dataclass(frozen=True)
class ExerciseMark:
    name: str
    points: float  # whole, but for part marks
    possible: int
    message: str
    hidden: bool = False  # it passed every case that the student could see
    doubt: str = ""  # why its lost points may be no fault of the answer; it then has no mark, and not 0

    @property
    def passed(self) -> bool:
        return self.points == self.possible


@dataclass(frozen=True)
class Report:
    marks: tuple[ExerciseMark, ...] = ()
    notes: tuple[str, ...] = ()
    regrade: bool = False  # a person should look
    sources: dict[str, str] = field(default_factory=dict)  # of each marked answer and its helpers
    fingerprints: dict[str, dict[str, str]] = field(default_factory=dict)  # of each marked answer
    fault: str = ""  # how the machine failed; there are then no marks
