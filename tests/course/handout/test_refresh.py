"""`init` on a copy that an earlier version of the course handed out."""

import re
import shutil

import nbformat
import pytest
from helpers import ROOT
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from bubblelab.cli import main
from bubblelab.course.handout import materials
from bubblelab.course.handout.origins import RECORD
from bubblelab.course.handout.refresh import REPLACED, Outcome, refresh

NAME = "labs/03_1f1b.ipynb"
STORED = ROOT / "tests" / "stored"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(text)` makes a version of a course that has one lab, and returns that lab's path."""
    monkeypatch.setattr(materials, "MATERIALS", tmp_path / "course")
    path = tmp_path / "course" / NAME
    path.parent.mkdir(parents=True)

    def publish_it(text):
        nbformat.write(new_notebook(cells=[new_markdown_cell(text), new_code_cell("1 + 1")]), path)
        return path

    return publish_it


@pytest.fixture
def work(publish, tmp_path):
    publish("first")
    assert refresh(tmp_path / "work") == Outcome(copied=[NAME])
    return tmp_path / "work"


def change(path, edit):
    notebook = nbformat.read(path, as_version=4)
    edit(notebook)
    nbformat.write(notebook, path)
    return path.read_bytes()


def run_and_save(notebook):
    notebook.metadata.update(language_info={"name": "python", "version": "3.13"}, widgets={"state": {}})
    for cell in notebook.cells:
        cell.metadata.update(editable=True, slideshow={"slide_type": ""})
        if cell.cell_type == "code":
            cell.update(execution_count=1, outputs=[new_output("stream", text="2")])
            cell.metadata.scrolled = True
    notebook.cells.append(new_code_cell(""))


EDITS = {
    "code": lambda notebook: notebook.cells[1].update(source="1 + 2"),
    "note": lambda notebook: notebook.cells.append(new_markdown_cell("a note")),
    "deletion": lambda notebook: notebook.cells.pop(),
    "order": lambda notebook: notebook.cells.reverse(),
    "tag": lambda notebook: notebook.cells[1].metadata.update(tags=["ask about this"]),
    "picture": lambda notebook: notebook.cells[0].update(attachments={"a.png": {"image/png": "AA=="}}),
    "name": lambda notebook: notebook.metadata.update(authors=[{"name": "me"}]),
}


def test_a_notebook_that_was_only_run_is_refreshed_and_its_old_file_is_kept(work, publish):
    saved = change(work / NAME, run_and_save)
    assert refresh(work) == Outcome() and (work / NAME).read_bytes() == saved
    for version in ("second", "third"):
        newest = publish(version).read_bytes()
        assert refresh(work) == Outcome(refreshed=[NAME])
        assert (work / NAME).read_bytes() == newest
    assert saved in [path.read_bytes() for path in (work / REPLACED).rglob("*.ipynb")]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_notebook_is_kept_and_named(edit, work, publish):
    mine = change(work / NAME, EDITS[edit])
    assert refresh(work) == Outcome(edited=[NAME])
    publish("second")
    assert refresh(work) == refresh(work) == Outcome(outdated=[NAME])
    assert (work / NAME).read_bytes() == mine


@pytest.mark.parametrize("record", ["", "[]", "{", '{"version": 1, "notebooks": 3}'])
def test_with_a_damaged_record_an_old_notebook_is_kept(record, work, publish):
    (work / RECORD).write_text(record)
    publish("second")
    assert refresh(work) == Outcome(outdated=[NAME])


@pytest.mark.parametrize("content", ["", '{"cells": [', "<<<<<<< HEAD"])
def test_a_damaged_notebook_is_kept_and_not_called_edited(content, work, capsys):
    (work / NAME).write_text(content)
    assert refresh(work) == Outcome(unreadable=[NAME])
    assert main(["init", str(work)]) == 0
    assert f"cannot be read; rename one to get a new copy:\n- {NAME}" in capsys.readouterr().out
    assert (work / NAME).rename(work / "damaged.txt").read_text() == content
    assert refresh(work) == Outcome(copied=[NAME])


def test_a_newer_record_is_left_alone(work):
    (work / RECORD).write_text('{"version": 2}')
    with pytest.raises(ValueError, match="newer bubblelab"):
        refresh(work)


def test_a_link_is_not_replaced(work, publish, tmp_path):
    (work / NAME).symlink_to((work / NAME).rename(tmp_path / "elsewhere.ipynb"))
    publish("second")
    assert refresh(work) == Outcome(outdated=[NAME]) and (work / NAME).is_symlink()


def test_the_new_version_goes_beside_an_edited_one_and_over_nothing(work, publish, capsys):
    mine = change(work / NAME, EDITS["code"])
    newest = publish("second").read_bytes()
    assert main(["init", str(work)]) == 0
    for text in (capsys.readouterr().out, (work / "start.ipynb").read_text()):
        assert f"- {NAME}" in text and f"init {work} --beside" in text
    assert main(["init", str(work), "--beside"]) == 0
    assert refresh(work, beside=True).beside == ["labs/03_1f1b-new.ipynb"]
    also_mine = change(work / "labs/03_1f1b-new.ipynb", EDITS["note"])
    assert refresh(work, beside=True).beside == ["labs/03_1f1b-new-2.ipynb"]
    assert {path.read_bytes() for path in (work / "labs").iterdir()} == {mine, also_mine, newest}


def test_a_copy_from_the_first_release_is_recognised_without_a_record(work):
    (work / RECORD).unlink()
    shutil.copy(STORED / "lab-1.ipynb", work / NAME)  # with an answer in it
    assert refresh(work) == Outcome(outdated=[NAME])
    shutil.copy(STORED / "lab-1-blank.ipynb", work / NAME)
    change(work / NAME, run_and_save)
    assert refresh(work) == Outcome(refreshed=[NAME])


def test_a_record_of_version_1_still_recognises_its_notebook(work):
    shutil.copy(STORED / "origins-1.json", work / RECORD)
    assert nbformat.read(work / NAME, as_version=4).cells[0].source == "first"
    change(materials.lab_path(3), EDITS["note"])
    assert refresh(work) == Outcome(refreshed=[NAME])


def test_the_lessons_links_to_the_manual_lead_somewhere_and_a_learners_notes_there_are_kept(tmp_path):
    assert main(["init", str(tmp_path)]) == 0
    texts = [path.read_text() for path in tmp_path.glob("*/*.ipynb")]
    pages = {page for text in texts for page in re.findall(r"\]\(\.\./(docs/[^)#]+)", text)}
    assert pages and all((tmp_path / page).is_file() for page in pages)
    for page in tmp_path.glob("docs/*/*.md"):
        assert all((page.parent / file).exists() for file in re.findall(r"\]\((\.[^)#]+)", page.read_text()))
    (tmp_path / "docs/learn/glossary.md").write_text("my notes")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "docs/learn/glossary.md").read_text() == "my notes"


def test_another_edition_is_not_given_labs_that_its_checks_lack(tmp_path, capsys):
    (tmp_path / "src" / "bubblelab").mkdir(parents=True)
    assert main(["init", str(tmp_path)]) == 2
    assert "another copy of the course" in capsys.readouterr().err
    assert not (tmp_path / "labs").exists()
