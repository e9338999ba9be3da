"""Help for a learner who is stuck: the hints in steps and then, in self-study, the worked solution."""

import html
import re
from contextlib import suppress
from pathlib import Path

from ...files import read_json
from ...locations import MATERIALS
from ..exercise import Exercise
from ..handout.materials import lab_path
from ..labs import LabId
from .saved_notebook import candidates

SOLUTIONS = MATERIALS / "solutions"  # only a checkout has this folder
WRITTEN = "written"  # stands for the written question, where an exercise's name would
MARKER = re.compile(r"^ *(###|===) (BEGIN|END) SOLUTION.*\n?", re.MULTILINE)


def boxes(exercise: Exercise, afterwards: str) -> dict[str, str]:
    """By MIME type: the hints as closed boxes, each inside the one before, which open with no kernel."""
    hints = exercise.hints
    inner = _box("Still stuck?", afterwards, "")
    for number in range(len(hints), 0, -1):
        inner = _box(f"Hint {number} of {len(hints)}", hints[number - 1], inner)
    return {"text/html": inner, "text/plain": how_to_ask(exercise.name)}


def how_to_ask(name: str) -> str:
    return f'For a hint, run lab.hint("{name}") in a cell of its own, and again for the next.'


def after_the_last(name: str, lab: LabId, seed: int, folder: Path) -> str:
    look = f'`lab.show("{name}", {name})` shows what your answer does on one case.'
    solution = why_no_solutions(lab, seed, folder) or f'`lab.solution("{name}")` shows the worked solution.'
    return f"There are no more hints. {look} {solution}"


def why_no_solutions(lab: LabId, seed: int, folder: Path) -> str:
    """Empty in self-study. A class's lab is known by its own marks, whichever copy of the package runs it."""
    notebooks = candidates(folder, lab)
    in_edition = (folder.parent / ".github" / "workflows" / "labs.yml").exists()
    if in_edition or any(map(_is_stamped_for_a_class, notebooks)):
        return "A class edition has no worked solutions or model answers; ask your instructor."
    if seed != 0:
        return (
            f"With seed={seed} this is a class edition's lab, which has no worked solutions or model answers."
        )
    if not SOLUTIONS.is_dir():
        return "This copy of the course has no worked solutions or model answers; its repository has them."
    return ""


def worked_solution(lab: LabId, name: str) -> str:
    """An exercise's whole cell as Python, or the model written answer as Markdown."""
    found = []
    for cell in read_json(SOLUTIONS / lab_path(lab).name)["cells"]:
        source = "".join(cell["source"])
        if name == WRITTEN:
            wanted = cell["cell_type"] == "markdown"
        else:
            wanted = bool(re.search(rf"^(def|class) {name}\b", source, re.MULTILINE))
        if wanted and MARKER.search(source):
            found.append(MARKER.sub("", source).strip())
    if not found:
        raise ValueError(f"{SOLUTIONS / lab_path(lab).name} has no solution for {name}.")
    return "\n\n".join(found)


def _is_stamped_for_a_class(notebook: Path) -> bool:
    with suppress(ValueError, OSError, KeyError, TypeError):
        return bool(read_json(notebook)["metadata"]["bubblelab"]["edition"])
    return False


def _box(title: str, text: str, inner: str) -> str:
    text = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text, quote=False))
    return f'<details><summary style="cursor: pointer">{title}</summary><p>{text}</p>{inner}</details>'
