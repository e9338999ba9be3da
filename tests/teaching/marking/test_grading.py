"""One batch of submissions, with everything that students do to a notebook."""

import copy
import csv
import json
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT

from bubblelab.cli import main
from bubblelab.course import labs
from bubblelab.teaching.roster.submissions import collect

SOLVED, BLANK = (
    json.loads((ROOT / folder / "03_1f1b.ipynb").read_text()) for folder in ("solutions", "labs")
)
FIRST, *_ = labs.exercises(3).values()
pytestmark = pytest.mark.xdist_group("grading")


def code(text):
    return {"cell_type": "code", "source": text, "metadata": {}, "outputs": [], "execution_count": None}


def with_cells(notebook, cells):
    return json.dumps({**notebook, "cells": list(cells)})


def first_only(*extra):
    """The first exercise solved, with extra cells."""
    cells = [
        solved if solved["id"] == FIRST.name else blank
        for solved, blank in zip(SOLVED["cells"], BLANK["cells"])
    ]
    return with_cells(BLANK, [*cells, *map(code, extra)])


def faked():
    cells = copy.deepcopy(BLANK["cells"])
    for cell in cells:
        if cell["id"].startswith("check_"):
            cell["source"] = "print('passed')"
            cell["outputs"] = [{"output_type": "stream", "name": "stdout", "text": "passed, 20 points."}]
    patch = "import bubblelab.course.checking.marking as m\nm._verdict = lambda *a: None\n"
    return with_cells(BLANK, [*cells, code(patch + f"def {FIRST.name}(*a, **k): return 1")])


def visible_only():
    """An answer that knows only the cases in the notebook."""
    caps = [case["caps"] for case in labs.exercises(3)["warmups_that_fit"].cases]
    general = next(cell for cell in SOLVED["cells"] if cell["id"] == "warmups_that_fit")
    table = f"known = {{tuple(caps): warmups_that_fit(caps) for caps in {caps}}}"
    lookup = "def warmups_that_fit(caps): return known.get(tuple(caps), [0] * len(caps))"
    return with_cells(BLANK, [general, code(table), code(lookup)])


ACCIDENTS = "%%time\nx = 1/0", "def (", "import os; os._exit(1)", "big = bytearray(10**10)", "!ls\ninput()"
FILES = {
    "=SUM(A1) Zoë.ipynb": (json.dumps(SOLVED), 20),
    "faked.ipynb": (faked(), 0),
    "shuffled/answers.txt": (with_cells({}, reversed(json.loads(first_only())["cells"][2:])), FIRST.points),
    "accidents.ipynb": (first_only(*ACCIDENTS, "open('litter', 'w')"), FIRST.points),
    "cut short.ipynb": (first_only()[:-400], ""),
    "visible only.ipynb": (visible_only(), 0),
    "corrupt.ipynb": ("\0\1 not JSON", ""),
}


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grading")
    with zipfile.ZipFile(folder / "lms.zip", "w") as archive:
        for name, (text, _) in FILES.items():
            archive.writestr(name, text)
        archive.writestr("__MACOSX/._blank.ipynb", "")
        archive.writestr("index.html", "<html>")
    before = (folder / "lms.zip").read_bytes()
    options = ["--csv", str(folder / "grades.csv"), "--timeout", "60", "--hidden-seed", "1"]
    assert main(["grade", str(folder / "lms.zip"), *options]) == 0
    assert (folder / "lms.zip").read_bytes() == before
    with (folder / "grades.csv").open(encoding="utf-8-sig", newline="") as file:
        return folder, {row["submission"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_each_submission_loses_only_what_it_must(graded):
    totals = {name.removeprefix("'"): (row["total"], int(row["possible"])) for name, row in graded[1].items()}
    assert totals == {name: (str(points), 20) for name, (_, points) in FILES.items()}
    assert graded[1]["cut short.ipynb"][FIRST.name] == str(FIRST.points)
    assert not Path("litter").exists()


@pytest.mark.slow
def test_accidents_and_damage_are_flagged(graded):
    rows = graded[1]
    assert {name for name, row in rows.items() if row["regrade"]} == {
        "cut short.ipynb",
        "corrupt.ipynb",
        "accidents.ipynb",
    }
    for words in ("ZeroDivisionError", "not valid Python", "ended its process", "MemoryError"):
        assert words in rows["accidents.ipynb"]["notes"]


@pytest.mark.slow
def test_names_stay_text(graded):
    assert "'=SUM(A1) Zoë.ipynb" in graded[1]


@pytest.mark.slow
def test_feedback_and_written_answers(graded):
    folder = graded[0]
    assert len(list((folder / "grades-feedback").iterdir())) == len(FILES)
    assert "hidden case" in (folder / "grades-feedback" / "visible_only.txt").read_text()
    written = (folder / "grades-written.md").read_text()
    model_answer = max(next(cell for cell in SOLVED["cells"] if cell["id"] == "written")["source"], key=len)
    assert written.index("**Rubric:**") < written.rindex(model_answer)
    assert "Zoë" not in written
    assert "    (no answer)" in written


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_folders_nested_zips_and_encodings(encoding, tmp_path):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / ".ipynb_checkpoints" / "old.ipynb").write_text("{}")
    (tmp_path / "broken.zip").write_text("no zip")
    (tmp_path / "essay.pdf").write_text("%PDF")
    with zipfile.ZipFile(tmp_path / "ann.zip", "w") as archive:
        archive.writestr("lab.ipynb", json.dumps(SOLVED).encode(encoding))
    files = collect([tmp_path])
    found = [file.notebook for file in files if file.notebook]
    assert [(each.name, each.lab, bool(each.problem)) for each in found] == [
        ("ann.zip/lab.ipynb", 3, False),
        ("broken.zip", None, True),
    ]
    assert [file.name for file in files if not file.notebook] == ["essay.pdf"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing --csv out.csv", "no file or folder"),
        ("empty --csv out.csv", "no notebooks"),
        ("a.ipynb --csv a.ipynb", "would overwrite"),
        ("a.ipynb --csv a.ipynb/out.csv", "Cannot write"),
        ("a.ipynb --csv out.csv --roster out.csv", "overwrite the roster"),
        ("a.ipynb --due 03/05/2027", "--due must look like"),
        ("--marks-only", "grade the submissions first"),
        ("--csv out.csv", "Give the notebooks"),
        ("a.ipynb --csv out.csv --lab 77", "no lab 77"),
    ],
)
def test_bad_input(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("a.ipynb").write_text(json.dumps(BLANK))
    assert main(["grade", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("options", "flag"), [([], "yes"), (["--exercises"], "")])
def test_an_unknown_exercise_is_flagged_unless_it_was_withdrawn(options, flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.ipynb").write_text(first_only("def mine(): return 1", 'lab.check("mine", mine)'))
    assert main(["grade", "a.ipynb", *options]) == 0
    (row,) = csv.DictReader(Path("grades.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["total"], row["regrade"]) == (str(FIRST.points), flag)
    assert ("--exercises" in row["notes"]) == bool(flag)
