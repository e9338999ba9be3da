import json
from dataclasses import replace

import pytest
from helpers import ROOT

from bubblelab.course import labs
from bubblelab.course.handout.materials import original
from bubblelab.course.notebook import parse
from bubblelab.course.running import extraction
from bubblelab.course.running.marking import mark_notebook
from bubblelab.course.running.task import Task
from bubblelab.teaching.marking.grade import Rules, grade
from bubblelab.teaching.marking.isolation import Isolation


@pytest.mark.slow
def test_a_released_copy_keeps_its_own_words_and_no_old_cell_is_a_fault():
    released = parse("old.ipynb", (ROOT / "tests" / "stored" / "lab-1.ipynb").read_bytes())
    opening, *rest = (
        cell for cell in released.cells if "capped_1f1b" not in cell.text or cell.kind != "code"
    )
    cells = (replace(opening, text=f"{opening.text}\n\nMy own note."), *rest)
    result = grade(replace(released, cells=cells), 3, Rules(0, 1, 60), Isolation())
    assert result.written.startswith("My own note.") and "lab.hint" not in result.written
    assert not result.notes and result.total > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [True, False])
def test_messages_that_only_gloo_lets_through_cost_a_released_notebook_no_mark_unseen(
    is_released, monkeypatch
):
    document = json.loads((ROOT / "solutions" / "07_pipedream.ipynb").read_text())
    (cell,) = (each for each in document["cells"] if "def vertical_sync" in "".join(each["source"]))
    one_by_one = "class dist:\n    from torch.distributed import P2POp, irecv, isend\n"
    one_by_one += "    batch_isend_irecv = lambda ops: [op.op(op.tensor, op.peer) for op in ops]\n"
    cell["source"] = one_by_one + "".join(cell["source"])
    if is_released:
        del document["metadata"]["bubblelab"]["link"]
    only = {"vertical_sync": labs.exercises(7)["vertical_sync"]}
    monkeypatch.setattr(labs, "exercises", lambda *_: only)
    monkeypatch.setattr(extraction, "one_at_a_time", lambda *_: [])  # it would find the same answer
    submission = parse("lab.ipynb", json.dumps(document).encode())
    (mark,) = mark_notebook(Task(submission, original(7), 7, 0, 60, 1)).marks
    assert "strict link" in mark.message and ("strict link" in mark.doubt) == is_released


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [True, False])
def test_a_case_that_was_added_later_costs_a_released_notebook_nothing(is_released, monkeypatch):
    document = json.loads((ROOT / "solutions" / "09_production.ipynb").read_text())
    (cell,) = (each for each in document["cells"] if "def loss_for_padding" in "".join(each["source"]))
    opening = "def loss_fn(logits, targets):\n"
    skip = "        if (targets == -100).all():\n            return logits.new_zeros(())\n"
    cell["source"] = "".join(cell["source"]).replace(opening, opening + skip)
    if is_released:
        del document["metadata"]["bubblelab"]["link"]
    only = {"loss_for_padding": labs.exercises(9)["loss_for_padding"]}
    monkeypatch.setattr(labs, "exercises", lambda *_: only)
    monkeypatch.setattr(extraction, "one_at_a_time", lambda *_: [])
    submission = parse("lab.ipynb", json.dumps(document).encode())
    (mark,) = mark_notebook(Task(submission, original(9), 9, 0, 60, 1)).marks
    assert mark.points == (3 if is_released else 0) and not mark.doubt
