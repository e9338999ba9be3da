import nbformat
import pytest

from bubblelab.course.study.saved_notebook import define_missing, find_notebook


def save(path, *cells):
    cells = [nbformat.v4.new_code_cell(text) for text in ("lab = bl.Lab(3)", *cells)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


def test_only_what_the_answers_need_is_run_and_the_kernels_own_names_stay(tmp_path):
    path = save(
        tmp_path / "mine.ipynb",
        "import math\nmath.sqrt(-1)\nexperiment = 1 / 0",
        "def (",
        "%time pass\ntable = []\nfor n in range(3):\n    table.append(n)",
        "def helper(): return 'saved'\ndef answer(): return helper(), table, math.floor(2.5)",
        "lab.check('answer', answer)\nother = int('x')",
    )
    names = {"helper": lambda: "newer"}
    problems = define_missing(path, ["answer", "other"], names)
    assert names["answer"]() == ("newer", [0, 1, 2], 2)
    assert len(problems) == 2 and "cell 3 is not valid" in problems[0] and "cell 6 raised" in problems[1]


def test_among_copies_only_the_editor_can_say_which_is_open(tmp_path):
    save(tmp_path / "a.ipynb")
    second = save(tmp_path / "b.ipynb")
    assert find_notebook(tmp_path, 3, {"__session__": "labs/b.ipynb"}) == second
    with pytest.raises(ValueError, match="any of a.ipynb, b.ipynb"):
        find_notebook(tmp_path, 3, {})
