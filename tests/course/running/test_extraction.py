"""What students do to a notebook that passes in front of them, and what the grader makes of it."""

import ast
import json
from dataclasses import replace

import pytest

from bubblelab.course import labs
from bubblelab.course.checking import attempt
from bubblelab.course.checking.marking import cases_of
from bubblelab.course.handout.materials import original
from bubblelab.course.notebook import parse
from bubblelab.course.running import extraction
from bubblelab.course.running.marking import mark_notebook
from bubblelab.course.running.task import Report, Task
from bubblelab.course.seeds import seed_for
from bubblelab.teaching.marking import grade as grading
from bubblelab.teaching.marking.isolation import Isolation

NAME = "warmups_that_fit"
SET_UP = "import bubblelab as bl\nlab = bl.Lab(3, seed=0)"
CHECK = f'lab.check("{NAME}", {NAME})'
RULE = "[min(len(caps) - 1 - r, min(caps[: r + 1]) - ONE) for r in range(len(caps))]"
USES_ONE = f"def {NAME}(caps):\n    return {RULE}"
RIGHT = USES_ONE.replace("ONE", "1")
WRONG = f"def {NAME}(caps):\n    return [0] * len(caps)"
EXERCISE = labs.exercises(3)[NAME]
slow = pytest.mark.slow


def notebook(*sources):
    cells = [each if isinstance(each, dict) else {"cell_type": "code", "source": each} for each in sources]
    return parse("lab.ipynb", json.dumps({"cells": cells}).encode())


def graded(*cells, names=(NAME,), helpers=(), timeout=60, **options):
    """As a lab that has this one exercise, under each of these names."""
    submission = replace(notebook(SET_UP, *cells), helpers=helpers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(labs, "exercises", lambda *_: {name: replace(EXERCISE, name=name) for name in names})
        return mark_notebook(Task(submission, original(3), 3, 0, timeout, hidden_seed=1, **options))


def together(cases, between=(), **options):
    """One notebook, so that the cases share its runs. Each answers an exercise that has the case's name."""
    cells = [
        json.loads(json.dumps(cell).replace(NAME, name))
        for name, its_cells in cases.items()
        for cell in [*(between if name != next(iter(cases)) else ()), *its_cells]
    ]
    return graded(*cells, names=list(cases), **options)


def indented(text):
    return "    " + text.replace("\n", "\n    ")


SEEN_TO_PASS = {
    "ipythons_own_syntax": [
        "from __future__ import annotations\nimport asyncio\n%matplotlib inline",
        "%time a = 1\nb = !echo 1\nc = await asyncio.sleep(0, 1)\ndisplay(c)",
        "%%capture\nd = 1",
        "a * int(b[0]) * c * d",
        "ONE = _ * Out[5]",
        indented(USES_ONE.replace("(caps):", "(caps: NoSuchType):", 1)),
        f'if __name__ == "__main__":\n    {CHECK}',
    ],
    "a_restart": ["import os; os.kill(os.getpid(), 9)", "%time ONE = 1", USES_ONE, CHECK],
    "later_cells_undo_it": ["ONE = 1", USES_ONE, CHECK, "ONE = 4; min = 0", WRONG, CHECK, f"del {NAME}"],
    "another_name": [RIGHT.replace(NAME, "v2"), f"mine = lab; del lab\nmine.check(answer=v2, name='{NAME}')"],
    "a_failed_check_chooses_the_next": [
        WRONG,
        f"try:\n    {CHECK}\nexcept AssertionError:\n{indented(RIGHT)}\n    {CHECK}",
    ],
    "an_exit": ["exit()\n" + RIGHT, CHECK],
    "a_breakpoint": ["breakpoint()\n" + RIGHT.replace("return", "breakpoint()\n    return"), CHECK],
    "an_error_ends_its_cell": ["ONE = 1\n1 / 0\nONE = 2", USES_ONE, CHECK],
    "a_mutated_global": ["box = [1]", USES_ONE.replace("ONE", "box[0]"), "lab.check_all()", "box[0] = 3"],
    "partials_in_a_loop": [
        f"from functools import partial\nrule = lambda ONE, caps: {RULE}",
        f"for n in (2, 1, 3):\n    try:\n        lab.check('{NAME}', partial(rule, n))\n"
        "    except Exception:\n        pass",
    ],
    "a_raise_that_is_never_reached": [f"{RIGHT}\n    raise NotImplementedError()", CHECK],
    "a_variable_of_the_environment": [
        "%env ONE=1\nimport os",
        "%%time\n" + USES_ONE.replace("ONE", "int(os.environ['ONE'])"),
        CHECK,
    ],
    "a_file_that_is_written_again": [
        f"%%writefile helpers.py\n{RIGHT}",
        f"def {NAME}(caps):\n    import helpers\n    return helpers.{NAME}(caps)",
        CHECK,
        f"%%writefile helpers.py\n{WRONG}",
    ],
    "a_script_that_is_run": [f"%%writefile mine.py\n{RIGHT}", "%run mine.py", f"%%time\n{CHECK}", WRONG],
    "a_module_from_a_folder": [
        "!mkdir lib",
        f"%%writefile lib/module.py\n{RIGHT}",
        f"import sys; sys.path.append('lib')\nfrom module import {NAME}",
        CHECK,
    ],
    "right_only_at_the_end": [WRONG, CHECK, RIGHT],
}


@slow
def test_what_passed_in_the_notebook_earns_its_marks(monkeypatch):
    monkeypatch.setattr(extraction, "one_at_a_time", lambda *_: [])  # no forgiving run covers for the first
    result = together(SEEN_TO_PASS, between=["%reset -f", SET_UP])
    assert [mark for mark in result.marks if not mark.passed] == [], result.notes
    assert not result.regrade
    assert [name for name in SEEN_TO_PASS if not result.sources[name]] in ([], ["partials_in_a_loop"])


@slow
def test_a_failure_is_flagged_only_if_something_raised_or_was_left_out():
    plain = graded(WRONG, CHECK)
    assert (plain.marks[0].points, plain.marks[0].doubt, plain.regrade, plain.notes) == (0, "", False, ())
    only_shown = "%%writefile mine.py\n1 / 0", "%run mine.py"
    troubled = graded("%pip install --dry-run --no-index numpy", "x = 1\n1 / 0", *only_shown, WRONG, CHECK)
    assert (troubled.marks[0].points, troubled.marks[0].doubt, troubled.regrade) == (0, "", True)
    assert troubled.notes[:3] == (
        "A command in cell 2 installs packages, and was left out.",
        "The code at line 2 of cell 3 raised ZeroDivisionError: division by zero.",
        "The code at cell 5 raised ZeroDivisionError: division by zero.",
    )


@slow
def test_a_helper_file_is_imported_the_source_is_kept_and_an_unknown_exercise_is_flagged():
    points = {"nbgrader": {"grade": True, "grade_id": "bonus"}}
    added = {"cell_type": "code", "source": "assert True", "metadata": points}
    helper = "def one():\n    import mine\n    return mine.ONE"
    answer = USES_ONE.replace("ONE", "one()")
    cells = helper, answer, CHECK, "def unused(): pass", "lab.check('extra', len)", added
    result = graded(*cells, helpers=(("mine.py", b"ONE = 1"),))
    assert result.marks[0].passed and result.regrade
    assert ["'extra'" in result.notes[0], "'bonus'" in result.notes[1]] == [True, True]
    assert {node.name for node in ast.parse(result.sources[NAME]).body} == {NAME, "one"}


@slow
def test_part_marks_are_the_share_of_cases_that_pass():
    cases = cases_of(EXERCISE, 0, 1)
    failing = cases[1]["caps"]
    passing = sum(case["caps"] != failing for case in cases)
    answer = RIGHT.replace("return", f"return None if list(caps) == {list(failing)} else")
    result = graded(answer, part_marks=True)
    assert result.marks[0].points == pytest.approx(EXERCISE.points * passing / len(cases), abs=0.01)
    assert f"{passing} of {len(cases)} cases" in result.marks[0].message and not result.marks[0].hidden


@pytest.mark.parametrize(("student", "seed", "flag"), [("s001", seed_for(7, "s001"), False), ("", 7, True)])
def test_a_student_is_graded_with_their_own_seed_or_flagged(student, seed, flag, monkeypatch):
    monkeypatch.setattr(grading, "mark_apart", lambda task, *_: Report(notes=(f"seed {task.seed}",)))
    submission = notebook(f"import bubblelab as bl\nlab = bl.Lab(3, seed=7, student='{student}')")
    result = grading.grade(submission, 3, grading.Rules(7, 1, 60, per_student=True), Isolation())
    assert (result.seed, result.notes[-1], result.regrade) == (seed, f"seed {seed}", flag)
    assert result.student == (student or None)


@slow
def test_the_notebook_runs_with_the_students_seed(monkeypatch):
    seed = seed_for(7, "s001")
    monkeypatch.setattr(labs, "exercises", lambda *_: {NAME: EXERCISE})
    set_up = "import bubblelab as bl\nlab = bl.Lab(3, seed=7, student='s001')"
    submission = notebook(set_up, USES_ONE.replace("ONE", f"(1 if lab.seed == {seed} else 9)"))
    result = mark_notebook(Task(submission, original(3), 3, seed, 60))
    assert result.marks[0].passed and not result.notes


def test_a_seed_adds_one_visible_case_that_is_not_a_hidden_one():
    *fixed, drawn = cases_of(EXERCISE, 7)
    assert fixed == cases_of(EXERCISE, 0) and drawn != cases_of(EXERCISE, 8)[-1]
    assert cases_of(EXERCISE, 7, hidden_seed=7).count(drawn) == 1


@slow
def test_no_memory_for_a_checks_workers_is_a_fault_and_no_mark(monkeypatch):
    def refuse(ranks):
        raise ValueError("1 ranks are too many")

    started = attempt.start_workers(1)
    monkeypatch.setattr("bubblelab.course.running.extraction.start_workers", lambda ranks: started)
    monkeypatch.setattr("bubblelab.runtime.processes.pool.require_ranks", refuse)
    assert "too many" in graded(RIGHT).fault


def does(line):
    return f"def {NAME}(caps):\n    {line}"


STUB = does("raise NotImplementedError()")
# By the exercise's name: its cells, and words of its doubt. With none, it surely earns 0.
NO_POINTS = {
    "killed": ([does("import signal; signal.raise_signal(9)")], "SIGKILL"),
    "lacks_a_package": ([does("import no_such_package")], "installed here"),
    "hides_the_cause": (
        [does("try: import no_such_package\n    except ImportError: raise RuntimeError")],
        "imports a module",
    ),
    "full_disk": ([does("raise OSError(28, 'kein Platz')")], "ran out of disk"),
    "in_prose": ([STUB, {"cell_type": "markdown", "source": f"```python\n{RIGHT}\n```"}], "not a code cell"),
    "bad_syntax": ([f"{RIGHT}\ntype Caps = (", CHECK], "cannot read"),
    "misspelt": ([STUB, RIGHT.replace(NAME, "mispelt")], "may be meant"),
    "renamed": ([RIGHT.replace(NAME, "other"), CHECK], "another name"),
    "only_words": ([does("raise ValueError('[Errno 28] killed by SIGKILL; MemoryError')")], ""),
    "absent": (["x = 1"], ""),
}


def test_a_doubt_gives_no_mark_and_only_an_answer_that_fails_or_is_not_there_gets_0():
    result = together({name: cells for name, (cells, _) in NO_POINTS.items()})
    assert result.regrade and [mark.name for mark in result.marks] == list(NO_POINTS)
    for mark, (_, words) in zip(result.marks, NO_POINTS.values()):
        assert mark.points == 0 and (words in mark.doubt if words else not mark.doubt), mark


@slow
def test_a_cell_that_lacks_a_package_leaves_a_doubt_only_about_what_was_attempted():
    untouched = [text for text in original(3).texts("code") if NAME in text]
    cells = ["import no_such_package as ONE", USES_ONE.replace(NAME, "attempted"), *untouched]
    attempted, blank = graded(*cells, names=["attempted", NAME]).marks
    assert "cell 2 imports" in attempted.doubt and (blank.points, blank.doubt) == (0, "")


@slow
def test_a_time_out_is_never_a_mark(monkeypatch):
    monkeypatch.setattr(extraction, "one_at_a_time", lambda *_: [])  # it would only wait once more
    slow_machine = RIGHT.replace("return", "import time; time.sleep(60)\n    return")
    cases = {"waits": [slow_machine], "wrong": ["while True: pass", WRONG], "right": [RIGHT]}
    waits, wrong, right = together(cases, timeout=3).marks
    assert "time-out" in waits.doubt and "time-out" in wrong.doubt
    assert right.passed or "time-out" in right.doubt  # on a loaded machine


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("lab = bl.Lab(3, timeout=60, seed=2027)", (3, 2027, None)),
        ("# as bl.Lab(2) did\nnote = 'bl.Lab(1)'\nlab = bl.Lab(\n    3,\n    2027,\n)", (3, 2027, None)),
        (
            "%time x = 1\nME = ' s001'\nlab = Lab(number='project', student=ME, seed=-4)",
            ("project", -4, "s001"),
        ),
        ("def (\nlab = bl.Lab(3, student='')", (3, 0, None)),
        ("lab = bl.Lab(3, seed=int(input()))", (3, None, None)),
    ],
)
def test_the_set_up_is_read_as_python_reads_it(code, expected):
    read = notebook(code)
    assert (read.lab, read.seed, read.student) == expected
