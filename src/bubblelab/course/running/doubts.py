"""When an exercise's lost points may be no fault of its answer. It then gets no mark, which is not 0."""

import re
from difflib import get_close_matches

from ..lab_calls import read_calls
from ..labs import added
from ..statements import defined_by
from .causes import has_too_little_memory
from .cells import code_cells, syntax_error
from .scoring import Scorer
from .session import Findings
from .task import Task


def unknown_exercises(task: Task, names: list[str], found: Findings) -> list[str]:
    """What the notebook checks or gives points for, and the grader lacks."""
    known_cells = {"", *(cell.graded_as for cell in task.course.cells)}
    graded = [
        cell.graded_as.removeprefix("check_")
        for cell in task.submission.cells
        if cell.graded_as not in known_cells
    ]
    checked = [*read_calls(task.submission.texts("code")).checked, *found.unknown, *graded]
    return [name for name in dict.fromkeys(checked) if name not in names]


def doubt_about(name: str, task: Task, scorer: Scorer, found: Findings) -> str:
    """For an exercise that has lost points. Empty if its answer ran and failed, or plainly is not there."""
    if doubt := task.submission.problem or scorer.doubts.get(name):
        return doubt
    if place := _definition_that_cannot_run(name, task, has_run=name in scorer.graded):
        return f"{name} is defined in {place}."
    cells = code_cells(task.submission, task.course)
    is_attempted = name in scorer.graded or any(name in cell.text for cell in cells if not cell.is_handed_out)
    if is_attempted and found.doubts:
        return found.doubts[0]
    if is_attempted and has_too_little_memory():
        return "The grader was given too little memory."
    if name in scorer.graded:
        if len(_wordings(name, task)) > 1:
            return f"The notebook words {name} otherwise than your file, so it may answer another question."
        is_numeric = scorer.exercises[name].given is not None
        return f"{name} may answer another seed's numbers." if is_numeric and found.has_other_seed else ""
    own_names = {each for cell in cells if not cell.is_handed_out for each in defined_by(cell.text)}
    if alike := get_close_matches(name, own_names - scorer.exercises.keys(), n=1, cutoff=0.8):
        return f"{name} is unanswered, and {alike[0]} may be meant for it."
    if any(name in defined_by(cell.text) for cell in cells):
        return f"No answer for {name} could be run." if is_attempted and found.notes else ""
    if any(name in cell.text for cell in cells) or unknown_exercises(task, list(scorer.exercises), found):
        return f"Nothing is called {name}, so its answer may have another name."
    if name in added.digests(task.lab):
        return f"The notebook lacks {name}, so it may have been handed out before that was added."
    return ""


def _wordings(name: str, task: Task) -> set[str]:
    """Of an instructor's exercise, without the heading that numbers it."""
    cells = [*task.submission.cells, *task.course.cells]
    return {cell.text.partition("\n")[2].strip() for cell in cells if cell.states == name}


def _definition_that_cannot_run(name: str, task: Task, has_run: bool) -> str:
    definition = re.compile(rf"\b(def|class)\s+{name}\b")
    handed_out = set(task.course.texts("markdown", "raw"))
    for number, cell in enumerate(task.submission.cells, start=1):
        if cell.kind != "code" and cell.text not in handed_out and definition.search(cell.text):
            return f"cell {number}, which is not a code cell"
    for code in code_cells(task.submission, task.course):
        if definition.search(code.text) and syntax_error(code):
            return f"{code.place}, which this Python cannot read"
    for file, content in () if has_run else task.submission.helpers:
        if definition.search(content.decode(errors="replace")):
            return f"{file}, but the notebook does not use it"
    return ""
