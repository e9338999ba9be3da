"""An edition works on its own: its links lead somewhere, it has a manual, and it pins what the grader has."""

import json
import re
import runpy
import tomllib
import zipfile
from importlib.metadata import version
from urllib.parse import unquote

import pytest
from helpers import ROOT

from bubblelab.cli import main
from bubblelab.course.handout import links
from bubblelab.course.notebook import parse
from bubblelab.teaching.gradescope.autograder import Settings
from bubblelab.teaching.release import pins


@pytest.fixture(scope="module")
def edition(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "edition"
    options = "--labs 2 3 --seed 7 --hidden-seed 5 --seed-per-student --part-marks --gradescope-minutes 20"
    assert main(["release", str(folder), *options.split(), "--gradescope", f"{folder}.zip"]) == 0
    return folder


def prose(path):
    if path.suffix == ".md":
        return [path.read_text()]
    return parse(path.name, path.read_bytes()).texts("markdown")


def test_no_link_is_dead(edition):
    pages = [path for pattern in ("*.md", "*.ipynb", "*/*.md", "*/*.ipynb") for path in edition.glob(pattern)]
    targets = [
        path.parent / unquote(file)
        for path in pages
        for text in prose(path)
        for file in re.findall(r"\]\(([^:#()\s]+\.\w+)[#)]", text)
    ]
    assert {edition / "labs/02_gpipe.ipynb", edition / "docs/reference/api.md"} <= set(targets)
    assert [target for target in targets if not target.exists()] == []
    lesson = "\n".join(prose(edition / "notebooks/02_gpipe.ipynb"))
    assert "[lab 2](../labs/02_gpipe.ipynb)" in lesson and "the project (not set in this edition)" in lesson


def test_code_and_addresses_are_not_taken_for_links(tmp_path):
    text = "`ORDERS[name](rank)`\n```\nrows[0](x)\n```\n[a paper](https://example.org/a.md), [below](#part)"
    assert links.without_dead_links(text, tmp_path) == text


def test_the_grader_knows_each_cell_as_it_was_handed_out(edition):
    known = set().union(*map(links.wordings, prose(ROOT / "labs/03_1f1b.ipynb")))
    handed_out = set(prose(edition / "labs/03_1f1b.ipynb"))
    assert handed_out - set(prose(ROOT / "labs/03_1f1b.ipynb"))
    assert handed_out <= known


def test_the_readme_names_the_labs_that_are_set(edition):
    readme = (edition / "README.md").read_text()
    assert re.findall(r"\(labs/(\w+)", readme) == ["02_gpipe", "03_1f1b"]
    assert 'student=""' in readme
    assert 'bl.Lab(3, seed=7, student=\\"\\")' in (edition / "labs/03_1f1b.ipynb").read_text()


def test_the_manual_is_the_students_part_and_a_wheel_has_it(edition):
    pages = {path.name for path in edition.glob("docs/**/*.md")}
    assert {"api.md", "troubleshooting.md"} <= pages
    assert not pages & {"instructors.md", "answers.md", "exercises.md"}
    assert not list(edition.rglob("written_keys*"))
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    in_a_wheel = [edition / path for path in build["targets"]["wheel"]["force-include"]]
    assert all(any(map(page.is_relative_to, in_a_wheel)) for page in edition.glob("docs/**/*.md"))


def test_students_and_the_autograder_get_the_versions_that_are_installed_here(edition):
    torch = f"torch=={version('torch').split('+')[0]}"
    project = (edition / "pyproject.toml").read_text()
    assert {torch, f"numpy=={version('numpy')}"} <= set(tomllib.loads(project)["project"]["dependencies"])
    for name in ("README.md", ".github/workflows/labs.yml"):
        assert torch in (edition / name).read_text()
    with zipfile.ZipFile(f"{edition}.zip") as archive:
        assert archive.read("pyproject.toml").decode() == project
        assert archive.read("requirements.txt").decode() == f"{torch}+cpu\n"
        assert Settings(**json.loads(archive.read("settings.json"))) == Settings(
            7, 5, 20, part_marks=True, per_student=True, labs=[2, 3], minutes=20
        )


def test_a_nightly_build_is_not_pinned_and_that_is_said(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        pins, "version", lambda name: "2.15.0.dev1+cu130" if name == "torch" else version(name)
    )
    assert main(["release", str(tmp_path), "--labs", "0"]) == 0
    assert "torch is not pinned" in capsys.readouterr().err
    assert re.search(r'"torch(<[\d.]+,)?>=', (tmp_path / "pyproject.toml").read_text())


def test_an_edition_has_jupyterlab_though_it_is_an_extra(monkeypatch):
    declared = ["torch>=2.10", "jupyterlab>=4.2; extra == 'lab'", "ruff>=0.6; extra == 'dev'"]
    monkeypatch.setattr(pins, "requires", lambda name: declared)
    assert [each.split("==")[0] for each in pins.requirements()] == ["ipython", "torch", "jupyterlab"]


def test_an_editions_installer_reads_its_pin(edition, monkeypatch):
    monkeypatch.chdir(edition)
    assert runpy.run_path("install.py")["pinned_torch"]() == pins.pin("torch")
    container = json.loads((edition / ".devcontainer/devcontainer.json").read_text())
    assert container["updateContentCommand"] == "python3 install.py"
