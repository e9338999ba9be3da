"""Put an instructor's exercise into a lab's notebook, in the form that the course's own exercises have."""

import re

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from ...course.notebook import ADDED_TEXT
from ...course.statements import defined_by, statements_of
from .exercise_file import ExerciseFile

HEADING = re.compile(r"^## (\d+)\. ", re.MULTILINE)


def add_exercise(notebook: NotebookNode, file: ExerciseFile) -> None:
    """Changes `notebook`. The exercise takes the old one's place, or comes before the written question."""
    cells = notebook.cells
    # An edition that carries this exercise has its cells already.
    old = _span(cells, file.exercise.name) or _span(cells, file.replaces)
    if old:
        number = int(HEADING.findall(cells[old.start].source)[0])
        rest = cells[: old.start] + cells[old.stop :]
        kept = _still_needed(cells[old.start : old.stop], rest, file)
        cells[old.start : old.stop] = kept + _cells(file, number)
    else:
        numbers = [int(number) for cell in cells for number in HEADING.findall(cell.source)]
        questions = [index for index, cell in enumerate(cells) if "question" in cell.metadata.get("tags", [])]
        place = min(questions, default=len(cells))
        cells[place:place] = _cells(file, max(numbers, default=0) + 1)


def _span(cells: list[NotebookNode], name: str | None) -> range | None:
    """From an exercise's heading to its check."""
    for end, cell in enumerate(cells):
        if cell.cell_type == "code" and cell.source.startswith(f'lab.check("{name}"'):
            headings = [index for index in range(end) if HEADING.match(cells[index].source)]
            return range(headings[-1], end + 1)
    return None


def _still_needed(
    old: list[NotebookNode], rest: list[NotebookNode], file: ExerciseFile
) -> list[NotebookNode]:
    """The old exercise's set-up cells that define something which the rest of the lab uses."""
    code = [cell.source for cell in rest if cell.cell_type == "code"]
    prose = [cell.source for cell in rest if cell.cell_type == "markdown"]
    quoted = [name for text in prose for name in re.findall(r"`(\w+)[`(]", text)]
    read = {name for text in code for statement in statements_of(text) for name in statement.reads}
    used = (read | set(quoted)).difference(*map(defined_by, code))
    if file.replaces in read:
        raise ValueError(f"{file.path}: other cells of the lab call {file.replaces}, so it must stay.")
    return [
        cell
        for cell in old
        if "setup" in cell.metadata.get("tags", [])
        and not cell.id.endswith(f"_{file.exercise.name}")
        and f'"{file.replaces}"' not in cell.source  # its given numbers go with it
        and defined_by(cell.source) & used
    ]


def _cells(file: ExerciseFile, number: int) -> list[NotebookNode]:
    name = file.exercise.name
    points = file.exercise.points
    heading = f"## {number}. {file.title} ({points} point{'s' * (points != 1)})"
    cells = [new_markdown_cell(f"{heading}\n\n{file.text}", id=ADDED_TEXT + name)]
    if file.setup:
        cells.append(new_code_cell(file.setup, id=f"setup_{name}", metadata={"tags": ["setup"]}))
    if file.exercise.given and "lab.given(" not in file.setup:
        cells.append(new_code_cell(f'lab.given("{name}")', id=f"given_{name}"))
    check = (
        f'lab.check("{name}", {name})\n'
        f'# Hints come with a failure. To see one case: lab.show("{name}", {name})'
    )
    return [
        *cells,
        _nbgrader_cell(file.stub, f"answer_{name}", grade=False, locked=False, solution=True),
        _nbgrader_cell(check, f"check_{name}", grade=True, locked=True, solution=False, points=points),
    ]


def _nbgrader_cell(source: str, name: str, **settings: object) -> NotebookNode:
    nbgrader = {"grade_id": name, "schema_version": 3, "task": False, **settings}
    return new_code_cell(source, id=name, metadata={"nbgrader": nbgrader})
