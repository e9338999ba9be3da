"""An instructor's exercise, from its one file to the edition, the autograder and the grades."""

import ast
import builtins
import csv
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import nbformat
import pytest
from helpers import ROOT

from bubblelab.cli import main
from bubblelab.course import labs
from bubblelab.course.fingerprints import globals_read
from bubblelab.course.handout import materials
from bubblelab.course.labs import added
from bubblelab.course.notebook import NotebookCell
from bubblelab.teaching.exercises import own
from bubblelab.teaching.exercises.exercise_file import read_exercise
from bubblelab.teaching.marking.grade import Rules, grade
from bubblelab.teaching.marking.isolation import Isolation
from bubblelab.teaching.release.proof import prove

EXAMPLE = ROOT / "docs" / "examples" / "first_backward.py"
STORED = ROOT / "tests" / "stored" / "exercise-1.py"
slow = pytest.mark.slow
SOLUTION = "return stages + 2 * (stages - 1)"


def edited(folder, *changes):
    text = EXAMPLE.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "mine.py").write_text(text)
    return folder / "mine.py"


def handed_out(lab):
    notebook = nbformat.read(materials.lab_path(lab), as_version=4)
    nbformat.validate(notebook)
    return notebook


def test_the_guide_shows_the_example_file():
    assert EXAMPLE.read_text().partition("\n")[2] in (ROOT / "docs" / "teach" / "exercises.md").read_text()


def test_exercises_are_added_and_replaced_only_while_they_are_in_use():
    stock = list(labs.exercises(3)), materials.lab_path(3)
    with own.use([EXAMPLE, STORED]):
        assert list(labs.exercises(3)) == ["idle_time", *stock[0][1:], "first_backward"]
        text = "\n".join(cell.source for cell in handed_out(3).cells)
    assert (list(labs.exercises(3)), materials.lab_path(3)) == stock
    headings = re.findall("^## (.*)", text, re.MULTILINE)
    assert headings[0] == "1. Rank 0's idle time (4 points)"
    assert headings[4] == "5. When the first gradient comes home (3 points)"
    assert headings[5].startswith("Written question")
    assert r"$M \ge S$" in text
    assert not any(secret in text for secret in ("forecast_1f1b", "private", SOLUTION))


def test_a_file_brings_up_to_date_an_edition_that_carries_it(tmp_path, monkeypatch):
    with own.use([STORED, EXAMPLE]):
        shutil.copy(materials.lab_path(3), tmp_path)
        own.install(tmp_path)
        names = list(labs.exercises(3))
        cells = [cell.id for cell in handed_out(3).cells]
    monkeypatch.setattr(materials, "ORIGINALS", tmp_path)
    monkeypatch.setattr(added, "CARRIED", tmp_path / "src/bubblelab/course/labs/added_checks")
    assert list(labs.exercises(3)) == names
    with own.use([edited(tmp_path, ("points=3", "points=9")), STORED]):
        assert list(labs.exercises(3)) == names
        assert labs.exercises(3)["first_backward"].points == 9
        assert [cell.id for cell in handed_out(3).cells] == cells


def undefined(notebook):
    tree = ast.parse("\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code"))
    nodes = list(ast.walk(tree))
    known = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    known |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return set(globals_read(compile(tree, "", "exec"))) - known - set(dir(builtins))


@pytest.mark.parametrize("lab", labs.lab_numbers())
def test_any_exercise_can_be_replaced_and_the_lab_still_has_all_its_names(lab, tmp_path):
    stock = list(labs.exercises(lab))
    imported = undefined(handed_out(lab))
    for name in stock:
        with own.use([edited(tmp_path, ("LAB = 3", f"LAB = {lab}\nREPLACES = {name!r}"))]):
            notebook = handed_out(lab)
            expected = ["first_backward" if each == name else each for each in stock]
            assert list(labs.exercises(lab)) == expected
        code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
        assert re.findall(r'lab\.check\("(\w+)"', code) == expected
        assert f'"{name}"' not in code
        assert undefined(notebook) <= imported


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("# %% check", "# %% chek", "line 19 starts a section that is none of"),
        ("# %% check", "# %% answer", "second answer section"),
        ("# %% text", "# text", "needs a line `# %% text`"),
        ("# %% text", "import math\n# %% text", "line 2 is in no section"),
        ("# **May", "words\n# **May", "line 8 is in the text section"),
        ("### BEGIN SOLUTION", "# begin solution", "spelt just so"),
        ("### END SOLUTION", "### END SOLUTION\n    ## BEGIN SOLUTION", "spelt just so"),
        ("LAB = 3", "### BEGIN SOLUTION\nLAB = 3", "students get the whole check section"),
        ("LAB = 3", "### BEGIN HIDDEN TESTS\nLAB = 3", "cannot hide tests"),
        ("def first_backward", "def other", "must define first_backward"),
        ("LAB = 3", "LAB = = 3", "line 33 is not valid Python"),
        ("LAB = 3", "LAB = first_backward(1, 1)", "line 33 raised NameError"),
        ("LAB = 3", "LAB = 77", "must set LAB"),
        ("LAB = 3", "LAB = 3\nFORMAT = 2", "Upgrade"),
        ("LAB = 3", "LAB = 3\nREPLACE = 'capped_1f1b'", "the setting is REPLACES"),
        ("LAB = 3", "LAB = 3\nREPLACES = 'nothing'", "no exercise 'nothing' to replace"),
        ("LAB = 3", "LAB = 'project'\nREPLACES = 'train'", "build on each other"),
        ("EXERCISE =", "exercise =", "must set EXERCISE"),
        ("points=3", "points=2.5", "whole number"),
        ("points=3", "points=3, may_use=['simulat']", "may_use"),
        ("    cases=", "    # cases=", "either cases or given"),
        ("first_backward", "capped_1f1b", 'set REPLACES = "capped_1f1b"'),
        ("first_backward", "alternating", "defines alternating already"),
        ("first_backward", "status", "cannot be called status"),
        ("first_backward", "written", "cannot be called written"),
    ],
)
def test_a_faulty_file_is_refused_by_name_and_cause(old, new, words, tmp_path):
    path = edited(tmp_path, (old, new))
    with pytest.raises(ValueError, match=f"mine.py.*{re.escape(words)}"), own.use([path]):
        pass


def test_two_files_may_not_define_one_exercise(tmp_path):
    with pytest.raises(ValueError, match="both define"), own.use([EXAMPLE, edited(tmp_path)]):
        pass


def test_a_file_from_a_windows_editor_reads_the_same(tmp_path):
    path = tmp_path / "mine.py"
    path.write_bytes(STORED.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert read_exercise(path).stub == read_exercise(STORED).stub


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        pytest.param(SOLUTION, "return {2: 4, 4: 10}.get(stages, 0)", "fails its own check", marks=slow),
        pytest.param("    trace = ", "    return\n    trace = ", "passes an answer with `pass`", marks=slow),
        ("rng.randint(2, 9)", "rng.randint(9, 2)", "its draw or given raised"),
        ("LAB = 3", "LAB = 4", "--labs leaves out"),
    ],
)
def test_an_exercise_that_is_unfit_to_hand_out_is_refused(old, new, words, tmp_path):
    paths = [edited(tmp_path, (old, new))]
    with own.use(paths) as files, pytest.raises(ValueError, match=words):
        prove(files, [3], Rules(seed=7, hidden_seed=1, timeout=60))


@slow
def test_release_grade_and_the_autograder_carry_the_exercises_and_no_solution(tmp_path):
    edition = tmp_path / "edition"
    options = ["--seed", "7", "--timeout", "60", "--exercises", str(EXAMPLE), str(STORED)]
    grader = tmp_path / "grader.zip"
    assert main(["release", str(edition), "--labs", "3", "--gradescope", str(grader), *options]) == 0
    with zipfile.ZipFile(grader) as archive:
        archive.extractall(tmp_path / "source")
    for folder in (edition, tmp_path / "source"):
        everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        assert not any(secret.encode() in everything for secret in (SOLUTION, "private_formula"))

    notebook = nbformat.read(edition / "labs" / "03_1f1b.ipynb", as_version=4)
    solutions = {file.exercise.name: file.solution for file in map(read_exercise, (EXAMPLE, STORED))}
    for cell in notebook.cells:
        cell.source = solutions.get(cell.id.removeprefix("answer_"), cell.source)
    (tmp_path / "submission").mkdir()
    nbformat.write(notebook, tmp_path / "submission" / "s001.ipynb")

    assert main(["grade", str(tmp_path / "submission"), "--csv", str(tmp_path / "g.csv"), *options]) == 0
    (row,) = csv.DictReader((tmp_path / "g.csv").read_text("utf-8-sig").splitlines())
    assert (row["total"], row["possible"]) == ("7", "23")

    autograder = [sys.executable, "-m", "bubblelab.teaching.gradescope", str(tmp_path)]
    subprocess.run(autograder, env=os.environ | {"PYTHONPATH": str(tmp_path / "source" / "src")}, check=True)
    tests = json.loads((tmp_path / "results" / "results.json").read_text())["tests"]
    assert [test["score"] for test in tests] == [4, 0, 0, 0, 3]


@pytest.mark.slow
def test_a_notebook_from_before_an_exercise_was_added_gets_no_zero_for_it():
    before = materials.original(3)
    with own.use([EXAMPLE]):
        notebooks = before, materials.original(3)
        old, new = (grade(each, 3, Rules(0, 0, 20), Isolation()) for each in notebooks)
    assert [mark.name for mark in old.marks if mark.doubt] == ["first_backward"]
    assert (new.total, new.doubt) == (0, "")


@pytest.mark.slow
def test_forgetting_ones_own_exercises_leaves_every_mark_in_doubt():
    with own.use([EXAMPLE]):
        notebook = materials.original(3)
    report = grade(notebook, 3, Rules(0, 0, 20), Isolation())
    assert {"--exercises" in mark.doubt for mark in report.marks} == {True}


@pytest.mark.slow
def test_a_wrong_answer_is_in_doubt_only_if_its_question_has_been_reworded(tmp_path):
    def answered():
        notebook = materials.original(3)
        wrong = NotebookCell("code", "def first_backward(stages, microbatches):\n    return 0")
        return replace(notebook, cells=(*notebook.cells, wrong))

    earlier = tmp_path / "earlier.py"
    earlier.write_text(EXAMPLE.read_text().replace("rank 0 start its first", "the last rank start its first"))
    with own.use([earlier]):
        before = answered()
    with own.use([EXAMPLE]):
        old, new = (grade(each, 3, Rules(0, 0, 20), Isolation()) for each in (before, answered()))
    assert "may answer another question" in old.doubt
    assert (new.total, new.doubt) == (0, "")
