"""Read the one file in which an instructor writes an exercise: its text, its answer and its check."""

import ast
import re
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bubblelab

from ...course.exercise import Exercise
from ...course.labs import LabId, current_name, lab_ids
from ...course.labs.added import Addition, run_check_section
from ...files import read_text

FORMAT = 1
MAX_BYTES = 2**20
SECTIONS = ("text", "setup", "answer", "check")
SETTINGS = ("FORMAT", "LAB", "EXERCISE", "REPLACES")
HEADER = re.compile(r"# ?%%(.*)")
# In pieces, so that a search of an edition for a marker finds only what has leaked.
BEGIN, END = (f"### {word} SOLUTION" for word in ("BEGIN", "END"))
MARKER = re.compile(r"#.*\b(BEGIN|END)[ _-]*SOLUTION", re.IGNORECASE)  # loose, so that a slip leaks nothing
SOLUTION = re.compile(
    rf"^(?P<indent>[ \t]*){BEGIN}[ \t]*\n.*?^[ \t]*{END}[ \t]*$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class ExerciseFile(Addition):
    path: Path
    lab: LabId
    title: str
    text: str
    setup: str
    solution: str
    check: str

    @property
    def stub(self) -> str:
        return self.answer_with("# YOUR CODE HERE", "raise NotImplementedError()")

    def answer_with(self, *lines: str) -> str:
        """The answer's cell, with these lines in the place of each part of the solution."""
        return SOLUTION.sub(lambda part: textwrap.indent("\n".join(lines), part["indent"]), self.solution)


def read_exercise(path: Path) -> ExerciseFile:
    """Runs the file's check section, and no other."""
    source = read_text(path, MAX_BYTES)
    try:
        return _exercise_file(path, source)
    except SyntaxError as error:
        raise ValueError(f"{path}: line {error.lineno} is not valid Python: {error.msg}.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _exercise_file(path: Path, source: str) -> ExerciseFile:
    sections = _sections(source)
    title, text = _prose(sections["text"])
    for section in sections.values():
        ast.parse(section)
    names = _run(sections["check"], path)
    exercise = _exercise(names)
    _require_solution(sections, exercise.name)
    lab, replaces = _lab(names), names.get("REPLACES")
    return ExerciseFile(
        exercise=exercise,
        replaces=replaces and current_name(lab, replaces),  # it may since have been given a successor
        path=path,
        lab=lab,
        title=title,
        text=text,
        setup=sections.get("setup", "").strip(),
        solution=sections["answer"].strip(),
        check=sections["check"].strip() + "\n",
    )


def _sections(source: str) -> dict[str, str]:
    """Each begins with a blank line for each line above it, so that errors give the file's line numbers."""
    sections: dict[str, str] = {}
    preface = ""
    current = None
    for number, line in enumerate(source.split("\n"), start=1):
        if header := HEADER.match(line):
            current = header[1].strip().lower()
            if current not in SECTIONS:
                raise ValueError(f"line {number} starts a section that is none of {', '.join(SECTIONS)}.")
            if current in sections:
                raise ValueError(f"line {number} starts a second {current} section; a file has one exercise.")
            sections[current] = "\n" * number
        elif current:
            sections[current] += f"{line}\n"
        else:
            preface += f"{line}\n"
    for name in SECTIONS:
        if name != "setup" and not sections.get(name, "").strip():
            raise ValueError(f"it needs a line `# %% {name}`, with that section below it.")
    for node in ast.parse(preface).body:
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            raise ValueError(f"line {node.lineno} is in no section; move it to the section that uses it.")
    return sections


def _prose(section: str) -> tuple[str, str]:
    """The title and the rest. They are comments, in which LaTeX's backslashes mean nothing to Python."""
    lines = section.split("\n")
    for number, line in enumerate(lines, start=1):
        if line.strip() and not line.startswith("#"):
            raise ValueError(f"line {number} is in the text section, so it must begin with #.")
    markdown = "\n".join(line.removeprefix("#").removeprefix(" ") for line in lines)
    title, _, text = markdown.strip().partition("\n")
    if not text.strip():
        raise ValueError("the text section needs a title on its first line, and the task below that.")
    return title.lstrip("#").strip(), text.strip()


def _run(check: str, path: Path) -> dict[str, Any]:
    try:
        return run_check_section(check, str(path))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"line {lines[-1]}" if lines else "the check section"
        raise ValueError(
            f"{place} raised {type(error).__name__}: {error}. The check section runs with no other section."
        ) from None


def _lab(names: dict[str, Any]) -> LabId:
    lab = names.get("LAB")
    if type(lab) not in (int, str) or lab not in lab_ids():
        choices = ", ".join(map(repr, lab_ids()))
        raise ValueError(f"the check section must set LAB to one of {choices}; got {lab!r}.")
    return names["LAB"]


def _exercise(names: dict[str, Any]) -> Exercise:
    if names.get("FORMAT", FORMAT) != FORMAT:
        raise ValueError(f"it has FORMAT = {names['FORMAT']!r}; this bubblelab reads {FORMAT}. Upgrade it.")
    for name in names:
        if name not in SETTINGS and name.upper() in ("REPLACE", "REPLACES"):
            raise ValueError(f"it sets {name}, which nothing reads; the setting is REPLACES.")
    if not isinstance(names.get("REPLACES"), str | None):
        raise ValueError(f"REPLACES must be one exercise's name, in quotes; got {names['REPLACES']!r}.")
    exercise = names.get("EXERCISE")
    if not isinstance(exercise, Exercise):
        raise ValueError("the check section must set EXERCISE = Exercise(...).")
    if type(exercise.points) is not int or exercise.points < 1:
        raise ValueError(f"points must be a whole number, at least 1; got {exercise.points!r}.")
    if not _is_list_of(str, exercise.hints) or not exercise.hints:
        raise ValueError("hints must be a list of one or more strings.")
    if not _is_list_of(dict, exercise.cases):
        raise ValueError("cases must be a list of dicts, each with the check's keyword arguments.")
    if bool(exercise.cases) == bool(exercise.given):
        raise ValueError("the exercise needs either cases or given, and not both.")
    if not _is_list_of(str, exercise.may_use) or not set(exercise.may_use) <= set(dir(bubblelab)):
        raise ValueError('may_use must be a list of the toolkit\'s names, such as ["simulate"].')
    return exercise


def _is_list_of(kind: type, values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def _require_solution(sections: dict[str, str], name: str) -> None:
    for section, text in sections.items():
        if section != "answer" and MARKER.search(text):
            raise ValueError(f"students get the whole {section} section, so it may hold no solution.")
        if re.search(r"#.*\bBEGIN[ _-]*HIDDEN", text, re.IGNORECASE):
            raise ValueError(f"the {section} section cannot hide tests; hidden cases come from `draw`.")
    answer = sections["answer"]
    parts = SOLUTION.findall(answer)
    if not parts or len(MARKER.findall(answer)) != 2 * len(parts):
        raise ValueError(
            "in the answer section, put each part that students write between "
            f"a line `{BEGIN}` and a line `{END}`, spelt just so."
        )
    stub = ast.parse(SOLUTION.sub(r"\g<indent>pass", answer))
    if name not in [node.name for node in stub.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]:
        raise ValueError(f"the answer section must define {name}, with its first line above the solution.")
    for node in stub.body:
        if isinstance(node, ast.Pass):
            raise ValueError("each part of the solution must be inside a function, or its cell would raise.")
