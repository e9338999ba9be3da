"""When work was handed in. A file's own date is never used: copying and downloading change it."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo

from .dates import read_time
from .students import Student
from .submissions import File
from .tables import cell

EXTENSION = re.compile(r"Extension granted until: (.+?)(?: - |$)")  # in the status on Moodle's worksheet
LAST_COMMIT = ["git", "--literal-pathspecs", "log", "-1", "--no-show-signature", "--format=%cI"]


@dataclass(frozen=True)
class Lateness:
    late: bool | None = None  # None where nothing says
    hours: float | None = None
    submitted: str = ""


def read_due(text: str) -> datetime:
    """A date alone means the end of that day, and a time without a zone is in this machine's."""
    try:
        due, has_time = read_time(text)
    except ValueError as error:
        raise ValueError(f"--due must look like 2027-03-05T23:59+01:00 or 2027-03-05; {error}.") from None
    if not has_time:
        due = due.replace(hour=23, minute=59)
    if not due.second:  # work at 23:59:30 meets a deadline of 23:59
        due = due.replace(second=59, microsecond=999_999)
    return due if due.tzinfo else due.astimezone()


def submitted_at(student: Student, zone: tzinfo | None) -> datetime | None:
    """The roster's time. One without a zone is in `zone`."""
    if not student.submitted:
        return None
    try:
        when, _ = read_time(student.submitted)
    except ValueError as error:
        raise ValueError(
            f"The roster's time for {student.name} must look like 2027-03-05 23:59; {error}."
        ) from None
    return when if when.tzinfo else when.replace(tzinfo=zone)


def lateness(student: Student, file: File, due: datetime | None) -> Lateness:
    if file.signature and file.signature.late is not None and not (due and student.submitted):
        return Lateness(file.signature.late)
    if due and (when := submitted_at(student, due.tzinfo) or _last_commit(file)):
        due = _extended(due, student)
        hours = max(0, (when - due).total_seconds() / 3600)
        return Lateness(when > due, round(hours, 2), when.isoformat(timespec="seconds"))
    if student.moodle_id and cell(student.record, "status").startswith("Submitted"):
        return Lateness(is_late_in_moodle(student), submitted=student.submitted)
    return Lateness(submitted=student.submitted)


def remembered(then: Lateness, now: Lateness, is_same_work: bool = True) -> Lateness:
    """A run with no deadline keeps the hours, and handing a notebook in again does not make it late."""
    knew_more = now.hours is None and (then.hours is not None or then.late is False)
    return then if now.late is None or (knew_more and is_same_work) else now


def last_of(seen: dict[str, Lateness], due: datetime | None = None) -> str:
    """The notebook with the latest time; in a tie, the one that was seen later."""

    def seconds(digest: str) -> float:
        with suppress(ValueError):  # a run with no deadline did not read the time
            if when := submitted_at(Student(submitted=seen[digest].submitted), due.tzinfo if due else None):
                return when.timestamp()
        return 0

    return max(reversed(seen), key=seconds, default="")


def lateness_again(
    student: Student, file: File, due: datetime | None, then: Lateness | None, is_last: bool
) -> Lateness:
    """`then` is what an earlier run knew. A roster has the time of only the student's last notebook.

    A new time for that one is a correction if a person typed it. Moodle's is that of another submission.
    """
    now = lateness(student, file, due)
    if then is None:
        return now
    if due and student.submitted and then.submitted and (student.moodle_id or not is_last):
        with suppress(ValueError):
            first = lateness(replace(student, submitted=then.submitted), file, due)
            return min(first, now, key=lambda each: each.hours or 0)
    return remembered(then, now)


def is_late_in_moodle(student: Student) -> bool:
    return bool(re.search(r"\blate\b", cell(student.record, "status")))


def has_other_timing(then: Student, now: Student) -> bool:
    """In two rosters. They have handed in again, or have been given an extension."""
    return then.submitted != now.submitted or is_late_in_moodle(then) != is_late_in_moodle(now)


def _extended(due: datetime, student: Student) -> datetime:
    if extension := EXTENSION.search(cell(student.record, "status")):
        with suppress(ValueError):
            return max(due, read_due(extension[1]).replace(tzinfo=due.tzinfo))
    return due


def _last_commit(file: File) -> datetime | None:
    """Of this file, if it lies in a clone at or below what was given."""
    path = file.source.joinpath(*file.parts[1:])
    if not any((folder / ".git").is_dir() for folder in path.parents[: len(file.parts) - 1]):
        return None
    command = [*LAST_COMMIT, "--", path.name]
    # It may fetch nothing, since it would do so with a program that the student's clone names.
    offline = os.environ | {"GIT_ALLOW_PROTOCOL": "none"}
    try:
        date = subprocess.check_output(
            command, cwd=path.parent, env=offline, stderr=subprocess.PIPE, timeout=20
        )
        return datetime.fromisoformat(date.decode().strip())
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
