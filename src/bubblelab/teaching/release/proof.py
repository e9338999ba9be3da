"""Before an instructor's exercise is handed out, grade its solution and an empty answer as a student's."""

from collections.abc import Sequence
from dataclasses import replace

from ...course.checking.marking import cases_of
from ...course.handout.materials import original
from ...course.labs import LabId, lab_name
from ...locations import MATERIALS, PACKAGE
from ..exercises.exercise_file import ExerciseFile
from ..marking.grade import ExerciseMark, Rules, grade
from ..marking.isolation import Isolation
from .project import with_seed


def prove(files: Sequence[ExerciseFile], labs: Sequence[LabId], rules: Rules) -> None:
    """Raise ValueError unless each file is fit to hand out. Call it while they are in use: see own.use."""
    for file in files:
        for folder in (PACKAGE, MATERIALS / "notebooks"):
            if file.path.resolve().is_relative_to(folder.resolve()):
                raise ValueError(
                    f"{file.path} holds a solution, and students get all of {folder}; move it out."
                )
        if file.lab not in labs:
            raise ValueError(f"{file.path} is for {lab_name(file.lab)}, which --labs leaves out.")
        try:
            cases_of(file.exercise, rules.seed, rules.hidden_seed)
        except Exception as error:
            raise ValueError(f"{file.path}: its draw or given raised {error!r}.") from None
        _prove(file, Rules(rules.seed, rules.hidden_seed, rules.timeout))


def _prove(file: ExerciseFile, rules: Rules) -> None:
    mark, notes = _graded(file, file.solution, rules)
    if mark.points < mark.possible:
        raise ValueError("\n".join([f"{file.path}: the solution fails its own check.", mark.message, *notes]))
    # The stub's `raise` fails any check that calls it, so `pass` is the harder test of the check.
    mark, _ = _graded(file, file.answer_with("pass"), rules)
    if mark.points:
        raise ValueError(f"{file.path}: the check passes an answer with `pass` in the solution's place.")


def _graded(file: ExerciseFile, answer: str, rules: Rules) -> tuple[ExerciseMark, tuple[str, ...]]:
    blank = original(file.lab)
    cells = tuple(
        replace(cell, text=answer if cell.text == file.stub else with_seed(cell.text, rules.seed))
        for cell in blank.cells
    )
    result = grade(replace(blank, cells=cells, seed=rules.seed), file.lab, rules, Isolation())
    if result.fault:
        raise RuntimeError(f"{file.path} could not be tried: {result.fault}")
    (mark,) = (each for each in result.marks if each.name == file.exercise.name)
    return mark, result.notes
