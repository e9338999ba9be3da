"""What a Gradescope autograder runs: python -m bubblelab.course.grading.gradescope /autograder"""

import json
import sys
from pathlib import Path

from ..labs import PROJECT, lab_name
from ..notebook import Notebook
from .grade import Grade, Rules, grade, lab_of, nothing
from .submissions import find


def main(root: Path) -> None:
    settings = json.loads((root / "source" / "settings.json").read_text())
    rules = Rules(settings["seed"], settings["hidden_seed"], settings["timeout"])
    try:
        notebooks = find([root / "submission"], [])
    except ValueError:
        notebooks = []
    tests: list[dict[str, object]] = []
    notes: list[str] = []
    for lab in settings["labs"]:
        mine = [each for each in notebooks if lab_of(each) == lab]
        why = " ".join(
            [f"No notebook for {lab_name(lab)} was submitted.", *(each.problem for each in notebooks)]
        )
        result = grade(mine[0], lab, rules) if mine else nothing(Notebook(""), lab, why.strip())
        tests += _tests(result)
        notes += result.notes
        if len(mine) > 1:
            notes.append(f"There are {len(mine)} notebooks for {lab_name(lab)}; {mine[0].name} was graded.")
    (root / "results").mkdir(exist_ok=True)
    results = {"tests": tests, "output": "\n".join(notes)}
    (root / "results" / "results.json").write_text(json.dumps(results, indent=1))


def _tests(result: Grade) -> list[dict[str, object]]:
    """Students may submit again, so a hidden case's numbers stay hidden."""
    hidden = "It passes the cases in your notebook, but fails on another size. Does it assume too much?"
    title = "Project" if result.lab == PROJECT else f"Lab {result.lab}"
    return [
        {
            "name": f"{title}: {mark.name}",
            "score": mark.points,
            "max_score": mark.possible,
            "output": hidden if mark.hidden else mark.message,
            "visibility": "visible",
        }
        for mark in result.marks
    ]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
