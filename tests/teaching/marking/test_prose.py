"""A written answer is found wherever the student typed it."""

import json
from dataclasses import replace

import pytest

from bubblelab.course import labs
from bubblelab.course.handout.materials import original
from bubblelab.course.notebook import NotebookCell, parse
from bubblelab.teaching.marking.prose import written_answer

WORDS = "The second rank doesn't wait for its gradient."


def answer(text, place):
    course = original(3)
    cells = list(course.cells)
    question = next(number for number, cell in enumerate(cells) if "question" in cell.tags)
    cells.insert(question + place, NotebookCell("code", text))
    return written_answer(replace(course, cells=tuple(cells)), course)


@pytest.mark.parametrize("lab", labs.lab_ids())
def test_an_untouched_lab_has_none(lab):
    assert written_answer(original(lab), original(lab)) == ""


@pytest.mark.parametrize(
    "text", [f"# {WORDS}", f'"""{WORDS}"""', WORDS, f"# {WORDS}\nlab.summary()", f'print("{WORDS}")']
)
def test_words_in_a_code_cell_below_the_question(text):
    assert answer(text, 1) == text.removesuffix("\nlab.summary()")


def test_above_the_question_comments_beside_code_count_only_if_there_is_little_else():
    assert answer(f"# {WORDS}", 0) == f"# {WORDS}"
    assert answer(f"def f():\n    return 1\n    # {WORDS}\n# That is all.", 0) == f"# {WORDS}\n# That is all."
    course = original(3)
    cells = NotebookCell("code", f"# {WORDS}\nx = 1"), *course.cells, NotebookCell("markdown", "Name: A")
    assert written_answer(replace(course, cells=cells), course) == f"Name: A\n# {WORDS}"
    cells = *cells[:-1], NotebookCell("markdown", 4 * WORDS)
    assert written_answer(replace(course, cells=cells), course) == 4 * WORDS


@pytest.mark.parametrize("text", ["lab.check_all()", "x = 1 + 1", "def f():\n    return 1  # one"])
def test_code_is_no_answer(text):
    assert answer(text, 1) == ""


def test_an_added_exercises_text_is_no_answer_though_the_grader_has_other_words_for_it():
    cell = {"cell_type": "markdown", "id": "text_first_backward", "source": "## 6. When (3 points)"}
    assert written_answer(parse("a.ipynb", json.dumps({"cells": [cell]}).encode()), original(3)) == ""
