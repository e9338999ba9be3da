"""What is known of one student's work on one lab."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ...course.labs import LabId
from ..marking.grade import Grade
from ..roster.lateness import Lateness
from ..roster.students import Student
from ..written.sheet import Entry

Status = Literal["graded", "unusable", "missing", "not graded"]


@dataclass(frozen=True)
class Row:
    student: Student
    grade: Grade
    status: Status
    lateness: Lateness = Lateness()
    unmatched: bool = False  # there is a roster, and this is nobody's on it
    files: dict[str, str] = field(default_factory=dict)  # digests by absolute path, the one that counts first
    seen: dict[str, Lateness] = field(default_factory=dict)  # of each of their notebooks so far, by digest
    remark: str = ""  # for the instructor alone, on how it stands to another run's row
    latest: bool = True  # it is from the last batch
    first_record: dict[str, str] = field(default_factory=dict)  # their line before our latest scores came
    scores: list[float] = field(default_factory=list)  # that the imports have had, with the latest last
    later_record: dict[str, str] = field(default_factory=dict)  # their line in a later batch's roster
    has_left: bool = False  # the latest roster no longer has them
    by_hand: float | None = None  # the instructor's score, for work that was not run
    written: Entry | None = None
    alike: tuple[str, ...] = ()  # notes on answers that are like another's

    @property
    def has_total(self) -> bool:
        return self.status != "not graded" and self.grade.lab is not None and not self.grade.doubt

    @property
    def has_mark(self) -> bool:
        """One that may go into a gradebook."""
        is_marked = self.by_hand is not None or (self.status == "graded" and self.has_total)
        return is_marked and not self.unmatched

    @property
    def is_flagged(self) -> bool:
        is_doubtful = self.status != "missing" and not self.has_total
        has_lost_its_mark = self.awaits_marking and bool(self.written and self.written.note)
        return (
            bool(self.remark)
            or has_lost_its_mark
            or (self.by_hand is None and (self.grade.regrade or is_doubtful))
        )

    @property
    def awaits_marking(self) -> bool:
        return self.status == "graded" and (self.written is None or self.written.points is None)

    @property
    def score(self) -> float:
        """The exercises' points and the written answer's, as far as it has been marked."""
        if self.by_hand is not None:
            return self.by_hand
        written = self.written.points if self.written else None
        return round(self.grade.total + (written or 0), 2)

    @property
    def counted(self) -> str:
        """The digest of the notebook that counts."""
        return next(iter(self.files.values()), "")

    def has_the_work_of(self, other: "Row") -> bool:
        return bool(set(self.files.values()) & set(other.files.values()))

    @property
    def owner(self) -> str:
        """The same from one run to the next, and for Canvas and Moodle with a roster or without."""
        return self.student.canvas_id or self.student.moodle_id or self.student.id or self.grade.submission

    @property
    def label(self) -> str:
        """What a message calls it."""
        if self.student.id:
            return f"{self.student.name} ({self.student.id})"
        return self.student.name if self.student.record else self.grade.submission or self.student.name


def seen_in(rows: Iterable[Row]) -> dict[str, Lateness]:
    """A later row knows better."""
    return {digest: lateness for row in rows for digest, lateness in row.seen.items()}


def labs_set(handed_in: Iterable[LabId | None]) -> list[LabId]:
    """Those handed in over half as often as the commonest. Any other is a stray, which nobody is missing."""
    counts = Counter(lab for lab in handed_in if lab is not None)
    return [lab for lab, count in counts.items() if 2 * count > max(counts.values())]
