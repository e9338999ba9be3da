"""What a submission's statements can count on when the grader runs them."""

import json
import pickle

from bubblelab.course.grading.extraction import extract
from bubblelab.course.notebook import parse


def notebook(*sources):
    cells = [{"cell_type": "code", "source": source, "metadata": {}} for source in sources]
    return parse("lab.ipynb", json.dumps({"cells": cells}).encode())


def test_a_statement_may_call_display_without_importing_it():
    setup = "sizes = []\nfor size in (1, 2):\n    display(size)\n    sizes.append(size)"
    submission = notebook(setup, "def answer():\n    return sizes")
    found = extract(submission, notebook("pass"), ["answer"], seed=0, timeout=60)
    assert found.notes == []
    assert pickle.loads(found.answers["answer"])() == [1, 2]
