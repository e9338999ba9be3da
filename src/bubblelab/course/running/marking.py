"""Mark one notebook: run it, score its answers, and set aside the marks that are in doubt."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path

from .. import labs
from ..checking.attempt import MachineFault
from ..exercise import Exercise
from ..lab_calls import read_calls
from ..notebook import Notebook
from ..statements import defined_by, valid_statements
from .answers import Snapshot
from .doubts import doubt_about, unknown_exercises
from .extraction import Runner
from .scoring import Scorer
from .task import Report, Task


def exercises_of(notebook: Notebook, lab: labs.LabId) -> dict[str, Exercise]:
    """A notebook of an earlier release has that release's exercises."""
    code = notebook.texts("code")
    return labs.exercises(lab, set(read_calls(code).checked).union(*map(defined_by, code)))


def mark_notebook(task: Task) -> Report:
    """Changes the working folder and the output streams while it runs, so it is not for threads."""
    exercises = exercises_of(task.submission, task.lab)
    scorer = Scorer(task, exercises)
    try:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            contextlib.chdir(scratch),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            runner = Runner(task, list(exercises), Path(scratch))
            for answers in runner.runs(scorer.passes_in_the_notebook):
                scorer.offer(answers)
                if all(each.passed for each in scorer.best.values()):
                    break
    except MachineFault as fault:
        return Report(fault=str(fault))
    except (OSError, MemoryError) as error:
        return Report(fault=f"This machine failed ({type(error).__name__}: {error}).")
    found = runner.found
    unknown = {
        name: f"It has the exercise {name!r:.60}, which this grader does not know. For an instructor's own, "
        "grade with --exercises."
        for name in unknown_exercises(task, list(exercises), found)
        if not task.withdraws
    }
    # Without an exercise that the instructor has set, the total would be too low.
    incomplete = next((unknown[cell.states] for cell in task.submission.cells if cell.states in unknown), "")
    marks = tuple(
        replace(mark, doubt=incomplete or ("" if mark.passed else doubt_about(name, task, scorer, found)))
        for name, mark in scorer.best.items()
    )
    doubts = [*(mark.doubt for mark in marks if mark.doubt), *unknown.values()]
    has_lost_points = not all(mark.passed for mark in marks)
    return Report(
        marks,
        notes=tuple(dict.fromkeys([*doubts, *found.notes])),
        regrade=bool(doubts or (has_lost_points and found.notes)),
        sources={name: _own_source(answer, task) for name, answer in scorer.graded.items()},
        fingerprints={name: answer.fingerprints for name, answer in scorer.graded.items()},
    )


def _own_source(answer: Snapshot, task: Task) -> str:
    """Without the helpers that the lab hands out."""
    handed_out = "\n".join(task.course.texts("code"))
    statements = (each for text in task.submission.texts("code") for each in valid_statements(text))
    # A function that was defined under %%time has no source to look up.
    sources = answer.sources or [each.source for each in statements if answer.name in each.defines][-1:]
    return "\n\n".join(source for source in sources if source not in handed_out)
