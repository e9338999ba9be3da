"""The lab notebooks: as handed out, as solved, and as the learner's calls see them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from answers.judging import InProcess, solution
from helpers import ROOT

import bubblelab as bl
from bubblelab.course import labs
from bubblelab.course.checking import marking
from bubblelab.course.exercise import TooSlow, Wrong
from bubblelab.course.handout import materials

every_lab = pytest.mark.parametrize("number", labs.lab_ids())


def read(folder, number):
    return nbformat.read(ROOT / folder / materials.lab_path(number).name, as_version=4)


def test_each_chapter_has_a_lesson_a_lab_a_solution_and_checks():
    names = [sorted(p.name for p in (ROOT / f).glob("*.ipynb")) for f in ("notebooks", "labs", "solutions")]
    assert names[1] == names[2]
    assert names[0] == [materials.lab_path(number).name for number in labs.lab_numbers()]
    assert materials.labs_with_notebooks() == labs.lab_ids()
    exercises = [name for number in labs.lab_ids() for name in labs.exercises(number)]
    assert len(exercises) == len(set(exercises))


@every_lab
def test_a_lab_is_what_its_solution_generates_and_gives_nothing_away(number):
    handout = runpy.run_path(str(ROOT / "tools" / "make_labs.py"))["handout"]
    lab = read("labs", number)
    assert lab == handout(ROOT / "solutions" / materials.lab_path(number).name), "run `make labs`"
    assert not any(cell.get("outputs") for cell in lab.cells)
    handed_out = "\n".join(cell.source for cell in lab.cells)
    assert "SOLUTION" not in handed_out
    published = handed_out + "".join(path.read_text() for path in Path(labs.__file__).parent.rglob("*.py"))
    source = "\n".join(cell.source for cell in read("solutions", number).cells)
    secrets = re.findall(r"BEGIN SOLUTION[ =]*\n(.*?)\n[ #=]*END SOLUTION", source, re.DOTALL)
    assert len(secrets) > len(labs.exercises(number))
    for secret in secrets:
        assert " ".join(secret.split()) not in " ".join(published.split())


@every_lab
def test_the_text_the_metadata_and_the_checks_agree_on_points(number):
    cells, exercises = read("labs", number).cells, labs.exercises(number)
    points = [exercise.points for exercise in exercises.values()]
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    checks = [cell for cell in cells if cell.source.startswith("lab.check(")]
    assert [cell.source.split('"')[1] for cell in checks] == list(exercises)
    assert [cell.metadata.nbgrader.points for cell in checks] == points
    assert [int(n) for n in re.findall(r"^#{2,3} \d+\..*\((\d+) points", text, re.MULTILINE)] == points
    assert text.count("**May use:**") == len(points) and "**Rubric:**" in text
    assert number == labs.PROJECT or (sum(points) == 20 and 4 <= len(points) <= 6)


@pytest.mark.slow
def test_under_nbval_a_lab_as_handed_out_fails_exactly_its_checks_as_unanswered(tmp_path, monkeypatch):
    """One lab will do, since test_coming_back.py runs them all in one kernel."""
    number = 3
    monkeypatch.delenv(
        "JPY_SESSION_NAME", raising=False
    )  # under a Jupyter server, a run goes on after an error
    options = [
        "--nbval",
        "--nbval-current-env",
        "-pnbval_kernels",
        "-pno:cacheprovider",
        f"--junitxml={tmp_path}/report.xml",
    ]
    subprocess.run(
        [sys.executable, "-m", "pytest", *options, materials.lab_path(number)], capture_output=True
    )
    code = [cell.source for cell in read("labs", number).cells if cell.cell_type == "code"]
    cases = ElementTree.parse(tmp_path / "report.xml").findall(".//testcase")
    for source, case in zip(code, cases, strict=True):
        if source.startswith("lab.check("):
            assert f"{source.split(chr(34))[1]}: unanswered" in case.find("failure").text
        else:
            assert [outcome.tag for outcome in case] in ([], ["skipped"]), source


def test_checks_hints_and_the_summary(capsys, monkeypatch):
    monkeypatch.setattr(marking, "Attempt", InProcess)
    first, second, *_ = labs.exercises(3).values()
    lab = bl.Lab(3)
    lab.check(first.name, solution(3)[first.name])
    with pytest.raises(AssertionError, match=rf'(?s){second.name}: fails for.*lab.hint\("{second.name}"\)'):
        lab.check(second.name, lambda *args, **kwargs: None)
    lab.hint(first.name)
    assert first.hints[1] not in capsys.readouterr().out
    lab.hint(first.name)
    assert first.hints[1] in capsys.readouterr().out
    lab.summary()
    lines = capsys.readouterr().out.splitlines()
    assert "passed" in lines[0] and "not yet" in lines[1] and "unanswered" in lines[2]
    assert f"{first.points} / 20" in lines[-1]
    with pytest.raises(ValueError, match=f"it has {first.name}"):
        lab.hint("nothing")


@pytest.mark.slow
def test_an_endless_loop_in_an_answer_ends_with_its_line():
    def spin(*args, **kwargs):
        while True:
            pass

    with pytest.raises(TooSlow, match="(?s)loop that never ends.*in spin"):
        bl.Lab(3, timeout=2).check(next(iter(labs.exercises(3))), spin)


@pytest.mark.slow
def test_an_answer_that_returns_a_generator_is_told_to_use_a_list():
    with pytest.raises(Wrong, match="holds a generator.*Use a list"):
        bl.Lab(4).check("best_chunks", lambda *job: (v for v in [1]))


def test_the_seed_varies_the_numeric_questions():
    numeric = [(n, e.name) for n in labs.lab_ids() for e in labs.exercises(n).values() if e.given]
    assert numeric
    for number, name in numeric:
        assert bl.Lab(number, seed=5).given(name) == bl.Lab(number, seed=5).given(name)
        assert len({str(bl.Lab(number, seed).given(name)) for seed in range(8)}) > 3
