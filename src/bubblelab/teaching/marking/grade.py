"""Grade one submission with the course's own checks."""

import re
from dataclasses import dataclass, field, replace
from threading import Event

from ...course import labs
from ...course.handout.materials import original
from ...course.labs import LabId, added
from ...course.notebook import Notebook
from ...course.running.task import ExerciseMark, Report, Task
from ...course.seeds import seed_for
from .apart import mark_apart
from .isolation import Isolation
from .prose import written_answer

SEEDED_QUESTION = 'given("written")'


@dataclass(frozen=True)
class Rules:
    seed: int  # of the class's numeric questions
    hidden_seed: int
    timeout: float
    lab: LabId | None = None  # grade everything as this lab
    part_marks: bool = False  # an exercise earns its points by the share of its cases that pass
    per_student: bool = False  # each student has a seed of their own, made from `seed` and their ID
    withdraws: bool = False  # the instructor has said that none of their own exercises counts


@dataclass(frozen=True)
class Grade:
    submission: str
    lab: LabId | None
    marks: tuple[ExerciseMark, ...] = ()
    notes: tuple[str, ...] = ()
    regrade: bool = False  # a person should look, or grade it again with more time
    written: str = ""
    seed: int = 0  # that it was graded with
    student: str | None = None  # as its `bl.Lab(...)` gives it
    sources: dict[str, str] = field(default_factory=dict)  # of each graded answer and its helpers
    fault: str = ""  # how the grading machine failed; there is then no mark, which is not a mark of 0
    earlier_question: bool = False  # its written question is from before that had seeded numbers
    part_marks: bool | None = None  # None if it was not run, or a release stored it without this
    own_checks: dict[str, str] | None = None  # the digests of the instructor's; None likewise
    documents: str = ""  # the names of what else was handed in, which may hold the written answer

    @property
    def total(self) -> float:
        return round(sum(each.points for each in self.marks), 2)

    @property
    def possible(self) -> int:
        return sum(each.possible for each in self.marks)

    @property
    def doubt(self) -> str:
        """Why it has no total. Empty if it has one."""
        return self.fault or next((each.doubt for each in self.marks if each.doubt), "")


def title(lab: LabId) -> str:
    return "Project" if lab == labs.PROJECT else f"Lab {lab}"


def lab_of(submission: Notebook) -> LabId | None:
    """The lab that it says it is, or else the one whose exercises it defines."""
    if submission.lab in labs.lab_ids():
        return submission.lab
    defined = set(re.findall(r"^def (\w+)", "\n".join(submission.texts("code")), re.MULTILINE))
    matches = {lab: len(defined & set(labs.every_exercise(lab))) for lab in labs.lab_ids()}
    lab = max(matches, key=lambda lab: (matches[lab], labs.course_order(lab)))
    return lab if matches[lab] else None


def nothing(submission: Notebook, lab: LabId | None, why: str) -> Grade:
    exercises = labs.exercises(lab).values() if lab is not None else []
    marks = tuple(ExerciseMark(exercise.name, 0, exercise.points, why) for exercise in exercises)
    return Grade(submission.name, lab, marks, notes=(why,), regrade=True)


def faulty(submission: Notebook, lab: LabId | None, why: str) -> Grade:
    """No mark, since the grading machine failed. Its zeros only hold the exercises' places."""
    return replace(nothing(submission, lab, f"Not graded. {why}"), student=submission.student, fault=why)


def grade(
    submission: Notebook, lab: LabId | None, rules: Rules, isolation: Isolation, stop: Event | None = None
) -> Grade:
    """Another thread may set `stop`, which ends the notebook's processes and gives no mark."""
    if lab is None or not submission.cells:
        return nothing(submission, lab, submission.problem or "The notebook is none of the course's labs.")
    course = original(lab)
    seed = seed_for(rules.seed, submission.student)
    task = Task(
        submission,
        course,
        lab,
        seed,
        rules.timeout,
        hidden_seed=rules.hidden_seed,
        part_marks=rules.part_marks,
        added=added.registered,
        withdraws=rules.withdraws,
    )
    try:
        report = mark_apart(task, isolation, stop or Event())
    except OSError as error:
        report = Report(fault=f"This machine failed ({type(error).__name__}: {error}).")
    result = Grade(submission.name, lab, report.marks, report.notes, report.regrade, sources=report.sources)
    if report.fault:
        result = faulty(submission, lab, report.fault)
    doubts = _doubts(submission, lab, rules)
    notes = [*doubts, *result.notes]
    if earlier := [mark.name for mark in report.marks if labs.current_name(lab, mark.name) != mark.name]:
        notes.append(f"It has an earlier release's {', '.join(earlier)}, which today's lab no longer sets.")
    return replace(
        result,
        notes=tuple(dict.fromkeys(notes)),
        regrade=result.regrade or bool(doubts),
        written=written_answer(submission, course),
        seed=seed,
        part_marks=rules.part_marks,
        own_checks=added.digests(lab),
        student=submission.student,
        earlier_question=_has_seeded_question(course) and not _has_seeded_question(submission),
    )


def _doubts(submission: Notebook, lab: LabId, rules: Rules) -> list[str]:
    doubts = [submission.problem] if submission.problem else []
    if submission.seed not in (None, rules.seed):
        doubts.append(
            f"Its numeric questions have seed {submission.seed}, but it was graded with {rules.seed}."
        )
    if rules.per_student and submission.student is None:
        doubts.append("Its `bl.Lab(...)` gives no student's ID, so it was graded with the class's seed.")
    if not rules.per_student and submission.student is not None:
        doubts.append(
            "It was graded with the seed of the ID that it gives, though no --seed-per-student was set."
        )
    if lab_of(submission) != lab:
        doubts.append(f"It does not look like {labs.lab_name(lab)}.")
    return doubts


def _has_seeded_question(notebook: Notebook) -> bool:
    return any(SEEDED_QUESTION in text for text in notebook.texts("code", "markdown"))
