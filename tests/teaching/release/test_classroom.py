"""Handing the course out: init, release and nbgrader."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from bubblelab.cli import main
from bubblelab.course.handout.materials import learners_copy
from bubblelab.course.notebook import parse
from bubblelab.teaching.marking.grade import lab_of


def test_init_never_overwrites(tmp_path):
    assert main(["init", str(tmp_path)]) == 0
    mine, deleted = tmp_path / "labs" / "03_1f1b.ipynb", tmp_path / "notebooks" / "01_naive.ipynb"
    mine.write_text("my work")
    deleted.unlink()
    assert main(["init", str(tmp_path)]) == 0
    assert mine.read_text() == "my work"
    assert deleted.read_bytes() == learners_copy(ROOT / "notebooks" / deleted.name)
    assert main(["init", str(mine)]) == 2


def test_an_edition_has_the_chosen_labs_with_their_seed_and_no_secret(tmp_path):
    edition = tmp_path / "edition"
    options = ["--labs", "project", "1", "3", "--seed", "7", "--hidden-seed", "987654321"]
    assert main(["release", str(edition), *options, "--gradescope", str(tmp_path / "grader.zip")]) == 0
    notebooks = [parse(path.name, path.read_bytes()) for path in sorted((edition / "labs").iterdir())]
    assert all(
        json.loads(path.read_text())["metadata"]["bubblelab"]["edition"] for path in edition.glob("labs/*")
    )
    assert [(each.lab, each.seed) for each in notebooks] == [(1, 7), (3, 7), ("project", 7)]
    start = (edition / "start.ipynb").read_text()
    assert set(re.findall(r"labs/(\w+)", start)) == {"01_naive", "03_1f1b", "project"}
    everything = b"".join(path.read_bytes() for path in edition.rglob("*") if path.is_file())
    assert b"BEGIN SOLUTION" not in everything and b"987654321" not in everything
    assert "--nbval" in (edition / ".github" / "workflows" / "labs.yml").read_text()
    assert all((edition / "src" / "bubblelab" / name).exists() for name in ("__init__.pyi", "py.typed"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (".", "not an empty folder"),
        ("new --labs 77", "no notebook for lab 77"),
        ("new --exercises", "at least one file"),
        ("new --gradescope new/a.zip", "outside"),
        ("new --gradescope a.zip --gradescope-minutes 41", "40 minutes at most"),
        ("new --gradescope-minutes 20", "give --gradescope"),
    ],
)
def test_a_refused_release_writes_nothing(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine").touch()
    assert main(["release", *arguments.split()]) == 2
    assert words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("metadata", "source"),
    [
        ({"bubblelab": {"format": 1, "lab": "project"}}, ""),
        ({}, "lab = bl.Lab('project', seed=0)"),
        ({}, "def gpipe_step(job): ...\ndef interleaved_step(job): ..."),
    ],
)
def test_the_project_is_known_by_its_metadata_its_set_up_or_its_names(metadata, source):
    notebook = {"metadata": metadata, "cells": [{"cell_type": "code", "source": source}]}
    assert lab_of(parse("mine.ipynb", json.dumps(notebook).encode())) == "project"


@pytest.mark.slow
def test_the_project_is_graded_beside_a_numbered_lab(tmp_path):
    paths = [ROOT / "solutions/project.ipynb", ROOT / "labs/project.ipynb", ROOT / "labs/03_1f1b.ipynb"]
    assert main(["grade", *map(str, paths), "--csv", str(tmp_path / "grades.csv"), "--timeout", "60"]) == 0
    rows = csv.DictReader((tmp_path / "grades.csv").read_text().splitlines())
    assert [(row["lab"], row["total"]) for row in rows] == [("project", "20"), ("project", "0"), ("3", "0")]
    written = (tmp_path / "grades-written.md").read_text()
    assert re.findall("^# (.*)", written, re.MULTILINE) == ["Lab 3", "Project"]


@pytest.mark.slow
def test_a_lab_goes_through_nbgrader(tmp_path, monkeypatch):
    from nbgrader.api import Gradebook

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # nbgrader runs alembic by name

    def nbgrader(*arguments):
        subprocess.run([sys.executable, "-m", "nbgrader", *arguments], cwd=tmp_path, check=True)

    def place(source, folder):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(source, tmp_path / folder)

    solved = ROOT / "solutions" / "01_naive.ipynb"
    (tmp_path / "nbgrader_config.py").write_text("c.ExecutePreprocessor.timeout = 120\n")
    place(solved, "source/lab1")
    nbgrader("generate_assignment", "lab1")
    released = tmp_path / "release" / "lab1" / solved.name
    assert "BEGIN SOLUTION" not in released.read_text()
    place(solved, "submitted/solved/lab1")
    place(released, "submitted/blank/lab1")
    nbgrader("autograde", "lab1")
    with Gradebook(f"sqlite:///{tmp_path}/gradebook.db") as book:
        assert [book.find_submission("lab1", name).code_score for name in ("solved", "blank")] == [20, 0]
