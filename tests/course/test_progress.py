import shutil

import pytest
from helpers import ROOT

from bubblelab.course.labs import added, exercises
from bubblelab.course.progress import Result, progress_path, read_progress
from bubblelab.course.study.scorecard import Scorecard

PASS = Result(True, 0, {})


def test_a_stored_file_still_earns_its_fresh_passes(tmp_path):
    shutil.copyfile(ROOT / "tests" / "stored" / "progress-1.json", progress_path(tmp_path, 3))
    progress = read_progress(tmp_path, 3)
    assert progress.earned == exercises(3)["forecast_1f1b"].points + exercises(3)["blocking_1f1b"].points
    assert (progress.possible, progress.next_exercise) == (20, "warmups_that_fit")


@pytest.mark.parametrize("text", ["", "{", "[]", "\0\1", '{"version": 1, "results": {"a": {"passed": 1}}}'])
def test_a_damaged_file_costs_one_sentence_and_is_replaced(text, tmp_path, capsys):
    progress_path(tmp_path, 3).write_text(text)
    assert read_progress(tmp_path, 3).problem
    scorecard = Scorecard(3, tmp_path)
    scorecard.refresh({}, 0)
    scorecard.record("forecast_1f1b", PASS)
    assert capsys.readouterr().err.count("is damaged") == 1
    assert read_progress(tmp_path, 3).next_exercise == "warmups_that_fit"


@pytest.mark.parametrize(("version", "reason"), [(2, "newer bubblelab"), (1, "read-only")])
def test_a_newer_or_read_only_file_is_left_alone(version, reason, tmp_path, capsys):
    path = progress_path(tmp_path, 3)
    text = f'{{"version": {version}, "results": {{}}}}'
    path.write_text(text)
    path.chmod(0o444 if reason == "read-only" else 0o644)
    scorecard = Scorecard(3, tmp_path)
    scorecard.record("forecast_1f1b", PASS)
    scorecard.record("capped_1f1b", PASS)
    assert capsys.readouterr().err.count(reason) == 1
    assert path.read_text() == text and len(scorecard.results) == 2


def test_two_kernels_keep_each_others_results(tmp_path):
    one, other = Scorecard(3, tmp_path), Scorecard(3, tmp_path)
    one.record("forecast_1f1b", PASS)
    other.record("warmups_that_fit", PASS)
    assert read_progress(tmp_path, 3).next_exercise == "capped_1f1b"


def test_a_pass_does_not_outlive_the_correction_of_an_instructors_check(tmp_path, monkeypatch):
    check = "from bubblelab.course.exercise import Exercise\nEXERCISE = Exercise('mine', 3, print, [])\n"
    monkeypatch.setattr(added, "registered", {"3-001-mine.py": check})
    scorecard = Scorecard(3, tmp_path)
    scorecard.record("mine", PASS)
    scorecard.record("forecast_1f1b", PASS)
    stored = ROOT / "tests" / "stored" / "progress-1-own-exercise.json"
    assert progress_path(tmp_path, 3).read_text() == stored.read_text()
    assert read_progress(tmp_path, 3).earned == 7
    added.register({"3-001-mine.py": check.replace("print", "repr")})
    assert read_progress(tmp_path, 3).earned == 4
