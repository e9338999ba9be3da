"""Grading again loses no mark, and a doubt is a blank until a person settles it."""

import csv
import random
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from made_up_class import CANVAS, PLAIN, WORKSHEET, feedback, grade, lab, settle, stand_in, table, zipped

from bubblelab.cli import main
from bubblelab.course.notebook import Notebook
from bubblelab.teaching.gradebook import results
from bubblelab.teaching.gradebook.results import Journal
from bubblelab.teaching.marking import batch
from bubblelab.teaching.marking.grade import ExerciseMark, Grade, Rules
from bubblelab.teaching.written import public

SLOW = "second reached the time-out."


def test_written_marks_reach_the_gradebook_and_survive_a_regrade():
    files = {"s001.ipynb": lab(14, written="The bubble stays the same.")}
    grade(files, roster=PLAIN)
    assert table("grades.csv", "written", "final")[0] == ("", "")
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 2.5"))
    assert main(["grade", "--marks-only"]) == 0
    assert table("grades.csv", "total", "written", "final")[0] == ("14", "2.5", "16.5")
    grade(files | {"s002.ipynb": lab(3)}, roster=PLAIN)
    assert table("grades-canvas.csv", "Lab 3") == [("24",), ("16.5",), ("3",)]
    assert "16.5 of 24" in Path("grades-feedback", feedback()[0]).read_text()


def test_a_whole_folder_for_a_later_lab_changes_no_other_labs_mark():
    grade({"bstudent_LATE_4102_902_a.ipynb": lab(6)}, roster=CANVAS)
    folder = zipped({"2.ipynb": lab(0, 2), "3.ipynb": lab(16), "5.ipynb": lab(5, 5)})
    others = {"astudent_4101_911_a.ipynb": lab(5, 5), "cstudent_4103_913_a.ipynb": lab(5, 5)}
    grade(others | {"bstudent_4102_912_labs.zip": folder}, roster=CANVAS)
    own = {row["lab"]: row for row in table() if row["id"] == "s002"}
    found = {number: (row["total"], row["regrade"]) for number, row in own.items()}
    assert found == {"2": ("", "yes"), "3": ("6", "yes"), "5": ("5", "")}
    assert own["3"]["late"] == "yes"
    grade({"bstudent_4102_912_3.ipynb": lab(16)}, roster=CANVAS)
    (alone,) = (row for row in table() if (row["id"], row["lab"]) == ("s002", "3"))
    assert (alone["total"], alone["regrade"]) == ("16", "yes")
    assert "gave 6 for bstudent_LATE_4102_902_a.ipynb, which was late" in alone["notes"]


def test_part_marks_are_for_all_of_a_lab_or_for_none(capsys):
    grade({"s001.ipynb": lab(3)}, "--part-marks", roster=PLAIN)
    grade({"s002.ipynb": lab(3)}, roster=PLAIN, code=2)
    assert "Student A (s001) was given with --part-marks" in capsys.readouterr().err
    grade({"s002.ipynb": lab(3, 2)}, roster=PLAIN)
    grade({"s001.ipynb": lab(0), "s002.ipynb": lab(0)}, roster=PLAIN)


def test_a_regrade_with_no_deadline_keeps_the_lateness():
    roster = "name,id,submitted\nStudent A,s001,2027-03-06 02:00\n"
    for options in (["--due", "2027-03-05"], []):
        grade({"s001.ipynb": lab(3)}, *options, roster=roster)
        assert table("grades.csv", "late", "hours_late", "regrade") == [("yes", "2", "")]
    grade({"s001.ipynb": lab(3)}, "--due", "2027-03-06", roster=roster)
    assert table("grades.csv", "late") == [("no",)]


def test_a_column_of_ones_own_stays_on_the_sheet_of_doubts():
    grade({"s001.ipynb": lab(3)}, roster=PLAIN)
    sheet = Path("grades-doubts.csv")
    lines = zip(sheet.read_text().splitlines(), ["Agreed", "ill", "ask the dean"], strict=True)
    sheet.write_text("\n".join(map(",".join, lines)))
    assert settle("s002", "whole lab", "12") == 0
    assert table("grades-doubts.csv", "mark", "Agreed") == [("12", "ill"), ("", "ask the dean")]


def test_a_fault_is_no_zero(capsys):
    grade(
        {"s001.ipynb": lab("fault"), "s001-Copy1.ipynb": lab(0), "s002.ipynb": lab(5)}, roster=PLAIN, code=1
    )
    assert table("grades.csv", "total", "written", "final", "status")[0] == ("", "", "", "not graded")
    assert table("grades-moodle.csv", "ID number") == [("s002",)]
    assert "No space left." in capsys.readouterr().err


def test_an_interrupted_run_is_kept_and_taken_up(monkeypatch):
    asked = []

    def one_then_stop(submissions, rules, jobs, keep, isolation):
        asked.append(len(submissions))
        stand_in(submissions[:1], rules, jobs, keep, isolation)
        if len(submissions) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(batch, "grade_all", one_then_stop)
    files = {"a.ipynb": lab(1), "b.ipynb": lab(2)}
    grade(files, code=130)
    assert table("grades.csv", "total") == [("1",), ("",)]
    grade(files)
    grade(files, code=130)
    assert table("grades.csv", "total") == [("1",), ("2",)]
    assert asked == [2, 1, 2]


def test_stored_results_and_a_stored_journal_are_read():
    shutil.copy(ROOT / "tests/stored/grades-results-1.json", "grades-results.json")
    assert main(["grade", "--marks-only"]) == 0
    assert table("grades.csv", "id", "total", "status") == [("s001", "4", "graded"), ("s002", "0", "missing")]
    journal = Journal(ROOT / "tests/stored/grades-unfinished-1.jsonl")
    assert [each.total for each in journal.grades.values()] == [4]


def test_results_of_format_1_take_a_late_batch():
    shutil.copy(ROOT / "tests/stored/grades-results-1.json", "grades-results.json")
    grade({"s002.ipynb": lab(9)}, roster=PLAIN)
    assert table("grades.csv", "id", "total") == [("s001", "4"), ("s002", "9"), ("s003", "")]


def test_results_of_format_2_open_with_their_sheet_of_doubts():
    shutil.copy(ROOT / "tests/stored/grades-results-2.json", "grades-results.json")
    shutil.copy(ROOT / "tests/stored/grades-doubts-1.csv", "grades-doubts.csv")
    assert main(["grade", "--marks-only"]) == 0
    assert table("grades.csv", "final", "regrade") == [("9", "yes"), ("18.5", ""), ("0", "")]


def test_results_of_format_3_know_their_own_scores_and_their_part_marks(capsys):
    shutil.copy(ROOT / "tests/stored/grades-results-3.json", "grades-results.json")
    assert main(["grade", "--marks-only"]) == 0
    assert "A, Student (s001) from 14.00 to 16" in capsys.readouterr().out
    grade({"bstudent_4102_903_a.ipynb": lab(9)}, roster=CANVAS, code=2)


def test_late_work_joins_the_table():
    grade({"s001.ipynb": lab(20), "s002.ipynb": lab(14, doubt=SLOW)}, roster=PLAIN)
    grade({"s003.ipynb": lab(5)}, roster=PLAIN, name="late.zip")
    assert table("grades.csv", "id", "first", "total") == [
        ("s001", "14", "20"),
        ("s002", "14", ""),
        ("s003", "5", "5"),
    ]
    assert table("grades-moodle.csv", "Lab 3") == [("20",), ("5",)]
    assert "20 of 20" in Path("grades-feedback/Student_A_s001_lab3.txt").read_text()


@pytest.mark.parametrize("roster", [PLAIN, None])
def test_another_lab_keeps_the_last(roster):
    grade({"s001.ipynb": lab(7, 2, "A reason.")}, roster=roster)
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 2"))
    assert main(["grade", "--marks-only"]) == 0
    before = {path: path.read_text() for path in Path("grades-feedback").iterdir()}
    grade({"s001.ipynb": lab(9)}, roster=roster)
    assert [row for row in table("grades.csv", "lab", "final") if row[1]] == [("2", "9"), ("3", "9")]
    assert {path: path.read_text() for path in before} == before
    if roster:
        assert "Lab 2" not in table("grades-moodle.csv")[0]
        assert table("grades-moodle-lab2.csv", "Lab 2") == [("9",)]


def test_last_weeks_lab_need_not_be_in_this_weeks_edition(monkeypatch):
    def only_lab_3(number, original=public.original):
        if number != 3:
            raise ValueError("This copy of the course has no such notebook.")
        return original(number)

    grade({"a.ipynb": lab(7, 2)})
    monkeypatch.setattr(public, "original", only_lab_3)
    grade({"b.ipynb": lab(9)})
    assert table("grades.csv", "total") == [("7",), ("9",)]


def test_a_file_of_the_same_name_elsewhere_is_other_work():
    grade({"lab.ipynb": lab(7)}, name="a.zip")
    grade({"lab.ipynb": lab(9)}, name="b.zip")
    grade({"lab.ipynb": lab(11)}, name="b.zip")
    assert table("grades.csv", "total") == [("7",), ("11",)]


def test_two_students_with_the_same_file_keep_a_mark_each():
    for student in ("s001", "s002"):
        grade({"lab.ipynb": lab(7)}, roster=PLAIN, name=f"{student}.zip")
    assert table("grades.csv", "total") == [("7",), ("7",), ("",)]


@pytest.mark.parametrize("again", ["in", "in/s002.ipynb"])
def test_a_file_that_is_renamed_takes_its_mark_from_the_wrong_student(again):
    Path("in").mkdir()
    Path("roster.csv").write_text(PLAIN)
    for student in ("s001", "s003"):
        Path(f"in/{student}.ipynb").write_text(lab(7))
    assert main(["grade", "in", "--roster", "roster.csv"]) == 0
    Path("in/s001.ipynb").rename("in/s002.ipynb")
    for _ in range(2):
        assert main(["grade", again, "--roster", "roster.csv"]) == 0
        assert table("grades.csv", "total", "regrade") == [("", "yes"), ("7", ""), ("7", "")]
        assert table("grades-moodle.csv", "ID number") == [("s002",), ("s003",)]
        assert "Not graded yet" in Path("grades-feedback/Student_A_s001_lab3.txt").read_text()


def test_a_renamed_copy_is_flagged_and_takes_the_mark_once_the_first_file_is_gone():
    grade({"s001.ipynb": lab(7)}, roster=PLAIN)
    grade({"s002.ipynb": lab(7)}, roster=PLAIN, name="renamed.zip")
    assert table("grades.csv", "total", "regrade")[:2] == [("7", ""), ("7", "yes")]
    Path("in.zip").unlink()
    grade({"s002.ipynb": lab(7)}, roster=PLAIN, name="renamed.zip")
    assert table("grades.csv", "total", "regrade")[:2] == [("", "yes"), ("7", "")]


@pytest.mark.parametrize(
    ("first", "late"),
    [(["s001.ipynb", "s002.ipynb"], "s003.ipynb"), (["s001.ipynb"], "cstudent_4103_903_a.ipynb")],
)
def test_a_late_copy_under_the_same_zips_name_takes_no_mark(first, late):
    grade(dict.fromkeys(first, lab(7)), roster=CANVAS)
    grade({late: lab(7)}, roster=CANVAS)
    assert [row["total"] for row in table() if row["submission"]] == ["7"] * (len(first) + 1)


def test_a_stopped_runs_grades_are_not_used_after_a_check_has_changed(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "PACKAGE", tmp_path)
    Path("course").mkdir()
    keys = set()
    for check in ("one", "other", "one"):
        Path("course/lab3.py").write_text(check)
        keys.add(Journal(Path("unfinished.jsonl")).key(Notebook("a"), Rules(0, 1, 20)))
    assert len(keys) == 2


def test_a_roster_or_a_new_name_leaves_no_second_row():
    grade({"s001.ipynb": lab(7), "x.ipynb": lab(9)})
    grade({"s001.ipynb": lab(7), "y.ipynb": lab(11)}, roster=PLAIN)
    grade({"s002.ipynb": lab(11)}, roster=PLAIN)
    assert table("grades.csv", "submission", "id", "total") == [
        ("s001.ipynb", "s001", "7"),
        ("x.ipynb", "", "9"),
        ("s002.ipynb", "s002", "11"),
        ("", "s003", ""),
    ]
    assert "s001.txt" not in feedback() and "y.txt" not in feedback()


def test_a_lower_mark_replaces_an_earlier_one_with_a_flag():
    grade({"s001.ipynb": lab(20)}, roster=PLAIN)
    grade({"s001.ipynb": lab(5)}, roster=PLAIN)
    assert table("grades.csv", "total", "regrade")[0] == ("5", "yes")
    assert "An earlier run gave 20" in table()[0]["notes"]


@pytest.mark.parametrize(
    ("again", "code"),
    [({"s001.ipynb": lab(14, doubt=SLOW)}, 0), ({"s001.ipynb": lab("fault")}, 1), ({"s001.pdf": ""}, 0)],
)
def test_a_regrade_with_no_mark_replaces_none(again, code):
    grade({"s001.ipynb": lab(9)}, roster=PLAIN)
    for _ in range(2):
        grade(again, "--lab", "3", roster=PLAIN, code=code)
        assert table("grades.csv", "total", "regrade")[0] == ("9", "yes")
        assert table("grades-moodle.csv", "Lab 3") == [("9",)]
        assert "9 of 20" in Path("grades-feedback", feedback()[0]).read_text()


def test_a_late_batch_with_no_notebook_adds_only_its_own_row():
    grade({"s001.ipynb": lab(9), "s002.ipynb": lab(9)}, roster=PLAIN)
    grade({"s003.pdf": ""}, roster=PLAIN)
    assert [row["status"] for row in table()] == ["graded", "graded", "missing", "unusable"]


def test_what_a_person_edited_is_never_lost(capsys):
    grade({"a.ipynb": lab(1), "b.ipynb": lab(2)})
    for name in ("grades-feedback/a.txt", "grades-feedback/b.txt", "grades-feedback/mine.txt", "grades.csv"):
        with open(name, "a") as file:
            file.write("My words")
    grade({"b.ipynb": lab(3)})
    mine = [str(path) for path in sorted(Path().glob("grades*/*")) if "My words" in path.read_text("utf-8")]
    assert mine == [
        "grades-feedback/a.txt",
        "grades-feedback/mine.txt",
        "grades-kept/b.1.txt",
        "grades-kept/grades.1.csv",
    ]
    assert "grades-kept/ keeps them" in capsys.readouterr().out


def test_a_doubt_is_a_blank_until_it_is_settled():
    files = {"s001.ipynb": lab(14, doubt=SLOW), "s002.ipynb": lab(5)}
    grade(files, roster=PLAIN)
    columns = ("first", "second", "total", "final", "regrade", "status")
    assert table("grades.csv", *columns)[0] == ("14", "", "", "", "yes", "not graded")
    assert SLOW in table()[0]["notes"]
    assert table("grades-moodle.csv", "ID number") == [("s002",)]
    told = Path("grades-feedback", feedback()[0])
    assert "Not graded yet" in told.read_text() and "[-/6] second: not graded yet." in told.read_text()
    assert settle("s001", "second", "4,5", delimiter=";") == 0
    for _ in range(2):
        assert table("grades.csv", *columns)[0] == ("14", "4.5", "18.5", "18.5", "", "graded")
        assert table("grades-moodle.csv", "Lab 3") == [("18.5",), ("5",)]
        assert "[4.5/6] second: marked by your instructor." in told.read_text()
        grade(files, roster=PLAIN)
    assert settle("s001", "second", "") == 0
    assert table()[0]["total"] == ""


def test_a_typed_mark_does_not_pass_to_other_work():
    grade({"s001.ipynb": lab(14, doubt=SLOW)}, roster=PLAIN)
    assert settle("s001", "second", "6") == 0
    grade({"s001.ipynb": lab(3, doubt=SLOW)}, roster=PLAIN)
    assert table("grades.csv", "total", "regrade")[0] == ("20", "yes")
    assert [row["mark"] for row in table("grades-doubts.csv") if row["id"] == "s001"] == ["6", ""]


def test_work_that_was_not_run_takes_one_mark_until_a_notebook_comes():
    grade({"s001.ipynb": lab(9), "s002.pdf": ""}, roster=PLAIN)
    assert settle("s002", "whole lab", "22") == settle("s003", "whole lab", "0") == 0
    assert table("grades-moodle.csv", "Lab 3") == [("9",), ("22",), ("0",)]
    grade({"s003.ipynb": lab(5)}, roster=PLAIN)
    assert table("grades.csv", "final", "status")[1:] == [("22", "marked by hand"), ("5", "graded")]


@pytest.mark.parametrize("mark", ["7", "-1", "nan", "full"])
def test_a_bad_typed_mark_is_refused_with_its_line(mark, capsys):
    grade({"s001.ipynb": lab(14, doubt=SLOW)}, roster=PLAIN)
    assert settle("s001", "second", mark) == 2
    assert "grades-doubts.csv, line 2:" in capsys.readouterr().err


@pytest.mark.parametrize(("sure", "total"), [(5, ""), (12, ""), (16, "16")])
def test_a_doubtful_copy_loses_only_to_one_that_it_cannot_better(sure, total):
    grade({"s001.ipynb": lab(sure), "s001-Copy1.ipynb": lab(10, doubt=SLOW)}, roster=PLAIN)
    assert table()[0]["total"] == total


@pytest.mark.parametrize(("names", "blank"), [(["old", "old", "new"], []), (["old", "new", "new"], ["0"])])
def test_an_earlier_releases_exercise_counts_only_where_the_class_was_set_it(names, blank, monkeypatch):
    called = {"old": "place_layers", "new": "place_with_headroom"}

    def with_these_names(submissions, rules, jobs, keep, isolation):
        for index, (notebook, _) in enumerate(submissions):
            mark = ExerciseMark(called[names[int(notebook.name[0])]], 4, 4, "")
            keep(index, Grade(notebook.name, 0, (mark,)))

    monkeypatch.setattr(batch, "grade_all", with_these_names)
    grade({f"{n}.ipynb": lab(n, 0) for n in range(3)})
    rows = csv.DictReader(Path("grades.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["submission"][0] for row in rows if not row["total"]] == blank


def test_late_work_that_replaces_a_mark_by_hand_is_flagged():
    grade({"s001.ipynb": lab(20)}, roster=PLAIN)
    assert settle("s002", "whole lab", "20") == 0
    grade({"s002.ipynb": lab(10)}, roster=PLAIN)
    total, flag, notes = table("grades.csv", "total", "regrade", "notes")[1]
    assert (total, flag) == ("10", "yes") and "the 20 that you gave by hand" in notes


@pytest.mark.parametrize(
    ("roster", "words"), [(PLAIN.replace("s00", ""), "leading zeros"), (None, "Give --roster")]
)
def test_a_batch_that_would_give_students_second_rows_is_refused(roster, words, capsys):
    grade({"Student A.ipynb": lab(20)}, roster=PLAIN.replace("s00", "00"))
    before = table()
    grade({"Student C.ipynb": lab(10)}, roster=roster, code=2)
    assert words in capsys.readouterr().err and table() == before


def test_the_sheet_has_the_written_answer_of_each_of_a_students_notebooks():
    files = {
        "s001_draft.ipynb": lab(9, written="To do: " * 30),
        "s001_final.ipynb": lab(9, written="It halves."),
    }
    grade(files, roster=PLAIN)
    assert "It halves." in Path("grades-written.md").read_text()


def test_of_two_notebooks_with_equal_points_the_punctual_one_counts():
    files = {"bstudent_4102_901_a.ipynb": lab(6, written="Short.")}
    grade(files | {"bstudent_LATE_4102_902_a.ipynb": lab(6, written="Much longer.")}, roster=CANVAS)
    assert [(row["total"], row["late"]) for row in table() if row["id"] == "s002"] == [("6", "no")]


def test_an_exercise_that_earlier_marks_include_cannot_be_forgotten(capsys):
    grade({"s001.ipynb": lab(3)}, roster=PLAIN)
    grade({"s002.ipynb": lab(3, code='lab.check("first", first)')}, roster=PLAIN, code=2)
    assert "Give --exercises again" in capsys.readouterr().err
    grade({"s002.ipynb": lab(3, code='lab.check("a_slip", first)')}, roster=PLAIN)


def test_bringing_in_the_marks_spares_what_a_fresh_export_shows_to_have_changed(capsys):
    files = {f"{name}student_410{n}_90{n}_lab.ipynb": lab(10) for n, name in enumerate("abc", 1)}
    grade(files, roster=CANVAS)
    assert "--marks-only as --roster" in capsys.readouterr().out
    Path("fresh.csv").write_text(CANVAS.replace("sa,One,", "sa,One,5").replace("sb,One,", "sb,One,EX"))
    for options in ["--roster", "fresh.csv"], []:
        assert main(["grade", "--marks-only", *options]) == 0
        assert table("grades-canvas.csv", "SIS User ID")[1:] == [("s003",)]
        assert "keeps 5; B, Student (s002) keeps EX" in capsys.readouterr().out
    Path("fresh.csv").write_text("name,id\nStudent Z,s999\n")
    assert main(["grade", "--marks-only", "--roster", "fresh.csv"]) == 2
    assert "Nobody on this roster" in capsys.readouterr().err


@pytest.mark.parametrize(
    "then, now, named",
    [
        ('grading",,', 'grading - Graded",9.00,', []),
        ("Friday, 5 March", "Sunday, 7 March", ["a"]),
        (" - 2 hours late", " - Extension granted", ["b"]),
        ('"No submission",,24.00,-', '"Submitted for grading",,24.00,"Sunday, 7 March 2027, 1:00 AM"', ["c"]),
    ],
)
def test_a_fresh_worksheet_names_whose_submission_has_changed(then, now, named, capsys):
    status = 'b@example.edu,"Submitted for grading'
    worksheet = WORKSHEET.replace(status, f"{status} - 2 hours late")
    grade({f"Student A_{n}_assignsubmission_file/lab.ipynb": lab(9) for n in (71, 72)}, roster=worksheet)
    assert table("grades.csv", "late") == [("no",), ("yes",), ("",)]
    Path("fresh.csv").write_text(worksheet.replace(then, now))
    assert main(["grade", "--marks-only", "--roster", "fresh.csv"]) == 0
    said = capsys.readouterr().out.partition("extension has changed: ")[2].partition("\n")[0]
    assert [each for each in "abc" if f"({each}@example.edu)" in said] == named


def test_a_mark_that_was_changed_in_moodles_gradebook_is_spared(capsys):
    export = (
        "Full name,ID number,Assignment: Lab 3 (Real),Assignment: Lab 30 (Real)\nA,s001,-,1\nB,s002,-,2\n"
    )
    grade({"s001.ipynb": lab(14), "s002.ipynb": lab(14)}, roster=export)
    Path("fresh.csv").write_text(export.replace("-,1", "14.00,3").replace("-,2", "18.00,2"))
    assert main(["grade", "--marks-only", "--roster", "fresh.csv"]) == 0
    assert table("grades-moodle.csv", "ID number") == [("s001",)]
    assert "B (s002) keeps 18.00" in capsys.readouterr().out


def test_an_export_that_says_nothing_of_the_worksheets_marks_is_refused(capsys):
    grade({"c@example.edu.ipynb": lab(14)}, roster=WORKSHEET)
    Path("fresh.csv").write_text("Full name,Email address,Lab 3 (Real)\nStudent C,c@example.edu,18\n")
    assert main(["grade", "--marks-only", "--roster", "fresh.csv"]) == 2
    assert "the same assignment's worksheet" in capsys.readouterr().err


@pytest.mark.parametrize("points", [1, 5])
def test_a_mark_by_hand_is_asked_for_again_when_the_points_change(points):
    files = {"s001.ipynb": lab(3), "s002.pdf": "text"}
    grade(files, *own_exercise(), roster=PLAIN)
    assert settle("s002", "whole lab", "27") == 0
    grade(files, *own_exercise("points=3", f"points={points}"), roster=PLAIN)
    assert table("grades.csv", "final", "regrade")[1] == ("", "yes")
    assert table()[1]["notes"].startswith("The earlier mark no longer counts")
    assert table("grades-moodle.csv", "ID number") == [("s001",)]
    assert settle("s002", "whole lab", str(24 + points)) == 0
    assert table("grades.csv", "final", "final_possible")[1] == (str(24 + points),) * 2
    assert ("s002", "27 of 27") in table("grades-doubts.csv", "id", "before the points changed")


def test_a_written_answer_that_must_be_marked_again_is_flagged():
    grade({"s001.ipynb": lab(3, written="It halves.")}, roster=PLAIN)
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 3"))
    grade({"s001.ipynb": lab(3, written="It doubles.")}, roster=PLAIN)
    assert table("grades.csv", "written", "regrade")[0] == ("", "yes")


def test_a_roster_that_has_lost_its_leading_zeros_is_named_as_the_cause():
    grade({"lab3_001234.ipynb": lab(3), "lab3_005678.ipynb": lab(3)}, roster="name,id\nStudent A,1234\n")
    assert ["leading zeros" in row["notes"] for row in table() if row["submission"]] == [True, False]


def own_exercise(old="", new=""):
    Path("own.py").write_text((ROOT / "docs/examples/first_backward.py").read_text().replace(old, new))
    return "--exercises", "own.py"


@pytest.mark.parametrize("change", [('== "B"', '== "F"'), ("first_backward", "renamed")])
def test_all_of_a_labs_marks_come_from_the_same_checks(change, capsys):
    first, second = {"s001.ipynb": lab(3)}, {"s002.ipynb": lab(3)}
    grade(first, roster=PLAIN)
    for options in (), change:
        grade(second, *own_exercise(*options), roster=PLAIN, code=2)
        assert "Student A (s001) was given with other --exercises" in capsys.readouterr().err
        grade(first | second, *own_exercise(*options), roster=PLAIN)
    grade({"s003.ipynb": lab(3)}, *own_exercise(*change), roster=PLAIN)


def test_an_exercise_may_take_the_place_of_one_that_earlier_marks_include():
    files = {"s001.ipynb": lab(3, code='lab.check("first", first)')}
    grade(files, roster=PLAIN)
    grade(files, *own_exercise(), roster=PLAIN)


def test_results_of_format_4_know_their_checks():
    shutil.copy(ROOT / "tests/stored/grades-results-4.json", "grades-results.json")
    grade({"s002.ipynb": lab(9)}, roster=PLAIN, code=2)
    grade({"s002.ipynb": lab(9)}, "--exercises", str(ROOT / "tests/stored/exercise-1.py"), roster=PLAIN)
    assert table("grades.csv", "total") == [("4",), ("9",), ("",)]


@pytest.mark.parametrize(("roster", "code"), [(CANVAS, 2), (None, 0)])
def test_a_roster_is_not_forgotten_even_where_canvas_names_the_student(roster, code):
    grade({"astudent_4101_901_a.ipynb": lab(6)}, roster=roster)
    grade({"bstudent_LATE_4102_902_a.ipynb": lab(6)}, code=code)


def test_a_doubt_does_not_make_the_punctual_notebook_lose_a_tie():
    files = {"bstudent_4102_901_a.ipynb": lab(6, doubt=SLOW), "bstudent_LATE_4102_902_a.ipynb": lab(6)}
    grade(files, roster=CANVAS)
    assert settle("s002", "second", "0") == 0
    assert [(row["total"], row["late"]) for row in table() if row["id"] == "s002"] == [("6", "no")]


ON_TIME, LATE = "astudent_4101_901_a.ipynb", "astudent_LATE_4101_902_a.ipynb"


@pytest.mark.parametrize("name", ["in.zip", "late.zip"])
@pytest.mark.parametrize(("points", "counted"), [(5, ("14", "no")), (14, ("14", "no")), (20, ("20", "yes"))])
def test_a_late_copy_that_is_graded_alone_counts_only_if_it_is_better(points, counted, name):
    grade({ON_TIME: lab(14, code="first = 1")}, roster=CANVAS)
    for _ in range(2):
        grade({LATE: lab(points)}, roster=CANVAS, name=name)
        assert table("grades.csv", "total", "late")[0] == counted
        assert table("grades-canvas.csv", "Lab 3: 1F1B (77)")[1:] == [counted[:1]]
    grade({ON_TIME: lab(14, code="first = 1")}, roster=CANVAS)
    assert table("grades.csv", "total", "late")[0] == counted


def test_the_worse_of_two_notebooks_takes_no_mark_when_it_is_regraded_alone():
    grade({LATE: lab(5), ON_TIME: lab(14)}, roster=CANVAS)
    grade({LATE: lab(5)}, roster=CANVAS)
    assert table("grades.csv", "total", "regrade")[0] == ("14", "yes")


@pytest.mark.parametrize(("mark", "total"), [("0", "12"), ("6", "16")])
def test_a_late_copy_waits_for_a_doubt_that_may_beat_it(mark, total):
    grade({ON_TIME: lab(10, doubt=SLOW)}, roster=CANVAS)
    grade({LATE: lab(12)}, roster=CANVAS)
    assert table()[0]["total"] == ""
    assert settle("s001", "second", mark) == 0
    assert table()[0]["total"] == total


def test_a_mark_by_other_rules_does_not_compete_with_a_late_copy():
    grade({ON_TIME: lab(14)}, "--part-marks", roster=CANVAS)
    grade({LATE: lab(5)}, roster=CANVAS)
    assert table("grades.csv", "total", "regrade")[0] == ("5", "yes")


def test_the_same_notebook_handed_in_again_stays_punctual():
    for name in (ON_TIME, LATE):
        grade({name: lab(14)}, roster=CANVAS)
        assert table("grades.csv", "total", "late")[0] == ("14", "no")
    grade({ON_TIME: lab(14), LATE: lab(20)}, roster=CANVAS)
    assert table("grades.csv", "total", "late")[0] == ("20", "yes")


@pytest.mark.parametrize(("points", "final"), [(5, "17"), (14, "17"), (20, "23")])
def test_a_resubmitters_written_mark_outlasts_a_regrade_of_both_downloads(points, final):
    sheet = Path("grades-written.md")
    downloads = {
        "in.zip": {ON_TIME: lab(14, written="It halves.")},
        "late.zip": {LATE: lab(points, written="It stays the same.")},
    }
    for name, files in downloads.items():
        grade(files, roster=CANVAS, name=name)
        sheet.write_text(sheet.read_text().replace("\nMark: \n", "\nMark: 3\n"))
    assert main(["grade", *downloads, "--roster", "roster.csv"]) == 0
    assert table("grades.csv", "written", "final")[0] == ("3", final)


def test_results_of_format_5_know_who_has_left():
    shutil.copy(ROOT / "tests/stored/grades-results-5.json", "grades-results.json")
    assert main(["grade", "--marks-only"]) == 0
    assert table("grades.csv", "id", "total") == [("s001", "4"), ("s002", "9")]
    assert table("grades-moodle.csv", "ID number") == [("s002",)]


def test_an_exercise_is_withdrawn_from_the_whole_class_under_the_same_csv(capsys):
    files = {f"s00{n}.ipynb": lab(n, written="Because.", code='lab.check("first", first)') for n in (1, 2)}
    grade(files, *own_exercise(), roster=PLAIN)
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 3"))
    grade(files, roster=PLAIN, code=2)
    assert "--exercises with no file" in capsys.readouterr().err
    grade({"s001.ipynb": files["s001.ipynb"]}, "--exercises", roster=PLAIN, code=2)
    grade(files, "--exercises", roster=PLAIN)
    assert table("grades.csv", "final", "final_possible")[:2] == [("4", "24"), ("5", "24")]


@pytest.mark.parametrize(
    ("roster", "wrong", "right", "inside"),
    [
        (CANVAS, "astudent_4101_901_a.ipynb", "cstudent_4103_901_a.ipynb", ""),
        (WORKSHEET, "Student A_71_assignsubmission_file", "Student C_73_assignsubmission_file", "a.ipynb"),
    ],
    ids=["canvas", "moodle"],
)
def test_a_new_name_in_the_downloads_own_form_takes_the_mark_too(roster, wrong, right, inside):
    Path("roster.csv").write_text(roster, encoding="utf-8")
    notebook = Path("in", wrong, inside)
    notebook.parent.mkdir(parents=True)
    notebook.write_text(lab(7))
    assert main(["grade", "in", "--roster", "roster.csv"]) == 0
    Path("in", wrong).rename(Path("in", right))
    for _ in range(2):
        assert main(["grade", "in", "--roster", "roster.csv"]) == 0
        assert table("grades.csv", "total", "regrade") == [("", "yes"), ("", ""), ("7", "")]


def test_a_classmates_work_in_a_later_download_is_flagged():
    grade({ON_TIME: lab(7)}, roster=CANVAS)
    grade({"cstudent_4103_903_a.ipynb": lab(7)}, roster=CANVAS)
    assert table("grades.csv", "total", "regrade") == [("7", ""), ("", ""), ("7", "yes")]


def test_a_missing_students_mark_does_not_keep_a_withdrawn_exercises_points():
    grade({"s001.ipynb": lab(3)}, *own_exercise(), roster=PLAIN)
    assert settle("s002", "whole lab", "0") == 0
    grade({"s001.ipynb": lab(3)}, "--exercises", roster=PLAIN)
    assert table("grades-canvas.csv", "Lab 3") == [("24",), ("3",)]
    assert table()[1]["notes"].startswith("The earlier mark no longer counts")
    assert settle("s002", "whole lab", "0") == 0
    assert table("grades-canvas.csv", "Lab 3") == [("24",), ("3",), ("0",)]


def test_a_student_who_has_left_blocks_no_withdrawal_and_brings_back_no_old_mark():
    stays, leaves = {"s001.ipynb": lab(3)}, {"s003.ipynb": lab(5)}
    grade(stays | leaves, *own_exercise(), roster=PLAIN)
    for _ in range(2):
        grade(stays, "--exercises", roster=PLAIN.replace("Student C,s003\n", ""))
    Path("roster.csv").write_text(PLAIN, encoding="utf-8")
    assert main(["grade", "--marks-only", "--roster", "roster.csv"]) == 0
    assert table("grades-canvas.csv", "Lab 3") == [("24",), ("3",)]
    assert table()[2]["notes"].count("Grade it again") == 1
    grade(leaves, "--exercises", roster=PLAIN)
    assert table("grades-canvas.csv", "Lab 3") == [("24",), ("3",), ("5",)]


def test_a_late_copys_prose_is_named_as_a_cause_of_marking_again():
    grade({ON_TIME: lab(14, written="It halves.")}, roster=CANVAS)
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 3"))
    grade({LATE: lab(5, written="It doubles.")}, roster=CANVAS)
    assert "another of their notebooks has added to it" in table()[0]["notes"]


def test_results_of_format_6_know_what_else_was_handed_in():
    shutil.copy(ROOT / "tests/stored/grades-results-6.json", "grades-results.json")
    assert main(["grade", "--marks-only"]) == 0
    assert "also handed in [name].pdf" in Path("grades-written.md").read_text()


@pytest.mark.parametrize("first", ["", "Short."])
def test_the_marker_is_told_which_written_answer_came_late(first):
    name = "Student C_73_assignsubmission_file/lab.ipynb"
    for day, written in (("5", first), ("8", "A longer and better one.")):
        roster = f"name,id,submitted\nStudent C,s003,2027-03-0{day} 12:00\n"
        grade({name: lab(9, written=written)}, "--due", "2027-03-06", roster=roster, name=f"{day}.zip")
    sheet = " ".join(Path("grades-written.md").read_text().split())
    assert f"{first} (A notebook that they handed in late has this:) A longer" in sheet


def on_time_and_then_late(first, second):
    """Two batches, each as its files and its roster."""
    batches = []
    for day, points, written in (("5", first, "It halves."), ("8", second, "It doubles.")):
        files = {f"s003 day{day}.ipynb": lab(points, written=written)}
        batches.append((files, f"name,id,submitted\nStudent C,s003,2027-03-0{day} 12:00\n"))
        grade(files, "--due", "2027-03-06", roster=batches[-1][1], name=f"{day}.zip")
    return batches


def test_a_resubmission_stays_late_when_each_batch_is_graded_by_new_rules():
    (first, _), (second, roster) = on_time_and_then_late(4, 13)
    grade(first, "--part-marks", roster=roster, name="5.zip")
    assert table("grades.csv", "total", "late") == [("4", "no")]
    grade(second, "--part-marks", roster=roster, name="8.zip")
    assert table("grades.csv", "total", "late", "hours_late") == [("13", "yes", "36")]


@pytest.mark.parametrize(("points", "late"), [((4, 13), "yes"), ((13, 4), "no")])
def test_a_resubmissions_time_is_not_the_first_notebooks_when_both_are_graded_again(points, late):
    (first, _), (second, roster) = on_time_and_then_late(*points)
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 3"))
    for _ in range(2):
        grade(first | second, "--due", "2027-03-06", roster=roster, name="both.zip")
        assert table("grades.csv", "final", "late") == [("16", late)]


def test_a_new_deadline_is_compared_with_each_notebooks_own_time():
    (first, _), (_, roster) = on_time_and_then_late(13, 4)
    grade(first, "--due", "2027-03-07", roster=roster, name="5.zip")
    assert table("grades.csv", "total", "late", "regrade") == [("13", "no", "")]
    grade(first, "--due", "2027-03-04", roster=roster, name="5.zip")
    assert table("grades.csv", "total", "late", "hours_late") == [("13", "yes", "12")]
    assert "which was on time" in table()[0]["notes"]


def test_a_resubmissions_time_may_be_corrected_to_a_later_one():
    roster = "name,id,submitted\nStudent C,s003,2027-03-0{} 12:00\n".format
    due, again = ("--due", "2027-03-06"), {"s003 again.ipynb": lab(13)}
    grade({"s003.ipynb": lab(4)}, *due, roster=roster(5), name="first.zip")
    grade(again, *due, roster=roster(5))
    grade(again, roster=roster(8))
    assert table("grades.csv", "late", "regrade") == [("no", "yes")]
    assert "Give --due" in table()[0]["notes"]
    for day, hours in (8, "36"), (9, "60"):
        grade(again, *due, roster=roster(day))
        assert table("grades.csv", "total", "hours_late", "regrade") == [("13", hours, "yes")]


def test_marks_only_names_a_corrected_time_in_a_typed_roster(capsys):
    roster = "name,id,submitted\nStudent A,s001,2027-03-{} 12:00\nStudent B,s002,2027-03-0{} 12:00\n".format
    for number, times in (2, ("01", 1)), (3, ("15", 5)):
        grade({f"s00{n} lab{number}.ipynb": lab(4, number) for n in (1, 2)}, roster=roster(*times))
    Path("fresh.csv").write_text(roster("05", 5))
    assert main(["grade", "--marks-only", "--roster", "fresh.csv"]) == 0
    assert "extension has changed: Student A (s001).\n" in capsys.readouterr().out


def moodle_row(day, status=""):
    heading = 'Identifier,Full name,Status,Grade,Maximum Grade,"Last modified (submission)"'
    when = f"{day} March 2027, 1:00 PM"
    return f'{heading}\nParticipant 73,Student C,"Submitted for grading{status}",,24,"{when}"\n'


MOODLES_NAME = "Student C_73_assignsubmission_file/lab.ipynb"


@pytest.mark.parametrize(("until", "late"), [(9, ("no", "0")), (7, ("yes", "24")), (2, ("yes", "37"))])
def test_moodles_extension_moves_the_deadline(until, late):
    files, due = {MOODLES_NAME: lab(9)}, ("--due", "2027-03-06T23:59+05:00")
    grade(files, *due, roster=moodle_row(8, " - 1 day late"))
    extended = moodle_row(8, f" - Graded - Extension granted until: {until} March 2027, 12:59 PM")
    for options in due, due, ():
        grade(files, *options, roster=extended)
        assert table("grades.csv", "late", "hours_late") == [late]


def test_moodles_time_of_a_resubmission_is_not_given_to_the_first_download():
    first, due, later = {MOODLES_NAME: lab(9)}, ("--due", "2027-03-06"), moodle_row(8, " - 1 day late")
    grade(first, *due, roster=moodle_row(5), name="5.zip")
    grade(first, *due, roster=later, name="5.zip")
    assert table("grades.csv", "late", "regrade") == [("no", "yes")]
    grade({MOODLES_NAME: lab(4)}, "5.zip", *due, roster=later, name="8.zip")
    assert table("grades.csv", "total", "late") == [("9", "no")]


def test_one_late_time_for_two_downloads_is_flagged():
    Path("5.zip").write_bytes(zipped({MOODLES_NAME: lab(9)}))
    for _ in range(2):
        grade({MOODLES_NAME: lab(4)}, "5.zip", "--due", "2027-03-06", roster=moodle_row(8), name="8.zip")
        assert table("grades.csv", "total", "late", "regrade") == [("9", "yes", "yes")]
        assert "may be an earlier one" in table()[0]["notes"]


def test_work_under_an_id_that_was_since_corrected_is_named_until_it_is_graded_again():
    roster = "name,id,submitted\nStudent A,s001,\nStudent C,{},2027-03-0{} 12:00\n".format
    due, first = ("--due", "2027-03-06"), {"s001.ipynb": lab(1), "Student C.ipynb": lab(9)}
    grade(first, *due, roster=roster("s030", 5), name="5.zip")
    grade({"Student C.ipynb": lab(4)}, *due, roster=roster("s003", 8), name="8.zip")
    assert table("grades.csv", "id", "total", "regrade")[-1] == ("s003", "4", "yes")
    assert "Student C (s030) has a mark, and has left the roster" in table()[-1]["notes"]
    grade(first, *due, roster=roster("s003", 8), name="5.zip")
    assert table("grades.csv", "id", "total", "late")[1:] == [("s003", "9", "no")]
    assert "has left" not in table()[-1]["notes"]


def test_a_written_mark_follows_the_work_to_a_corrected_id():
    work = lab(7, written="It halves.")
    grade({"s003.ipynb": work, "s001.ipynb": lab(1)}, roster="name,id\nStudent A,s001\nStudent C,s003\n")
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 2.5"))
    grade({"s033.ipynb": work, "s001.ipynb": lab(1)}, roster="name,id\nStudent A,s001\nStudent C,s033\n")
    assert {("s003", ""), ("s033", "9.5")} <= set(table("grades.csv", "id", "final"))


def test_the_punctual_notebook_wins_a_tie_in_a_regrade_with_no_deadline():
    (first, _), (second, roster) = on_time_and_then_late(9, 9)
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark:", "\nMark: 3"))
    grade(second | first, roster=roster, name="both.zip")
    assert table("grades.csv", "submission", "final", "late") == [("s003 day5.ipynb", "12", "no")]


def test_results_of_format_7_know_when_a_notebook_that_no_longer_counts_came():
    shutil.copy(ROOT / "tests/stored/grades-results-7.json", "grades-results.json")
    files = {"s003 day8.ipynb": lab(13, written="It doubles.")}
    grade(files, "--part-marks", roster="name,id\nStudent C,s003\n")
    assert table("grades.csv", "total", "late", "hours_late") == [("13", "yes", "36")]


def test_a_student_who_has_left_stays_masked_when_their_file_is_graded_again():
    files = {"s001.ipynb": lab(3, written="It halves, says s001."), "s002.ipynb": lab(4)}
    grade(files, roster=PLAIN)
    grade(files, roster="name,id\nStudent B,s002\n")
    assert "s001" not in Path("grades-written.md").read_text()
    assert table("grades.csv", "id", "total")[0] == ("s001", "3")
    assert table("grades-moodle.csv", "ID number") == [("s002",)]


def test_nobody_is_told_of_their_own_mark_for_the_same_work():
    better, lesser = {"s001 a.ipynb": lab(9)}, {"s001 b.ipynb": lab(4)}
    for files, name in (lesser, "b.zip"), (better | lesser, "both.zip"), (lesser, "b.zip"):
        grade(files, roster=PLAIN, name=name)
    assert table("grades.csv", "total")[0] == ("9",)
    assert "same work" not in Path("grades-results.json").read_text()


@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_regrades_changes_when_a_notebook_came(seed):
    rng, due = random.Random(seed), ("--due", "2027-03-06")
    days = sorted(rng.sample(range(4, 10), 3))
    points = {day: rng.choice([4, 9]) for day in days}
    files = {day: {f"s003 day{day}.ipynb": lab(points[day], written=f"Day {day}.")} for day in days}
    for day in days:
        roster = f"name,id,submitted\nStudent C,s003,2027-03-0{day} 12:00\n"
        grade(files[day], *due, roster=roster, name=f"{day}.zip")
    for _ in range(6):
        chosen = rng.sample(days, rng.randint(1, 3))
        options = [*rng.choice([due, ()]), *rng.choice([["--part-marks"], []])]
        assert main(["grade", *(f"{day}.zip" for day in chosen), "--roster", "roster.csv", *options]) == 0
        [row] = table()
        day = int(row["submission"][-7])
        assert (row["total"], row["late"]) == (str(points[day]), "yes" if day > 6 else "no")
        assert row["submitted"].startswith(f"2027-03-0{day}")


def test_a_change_is_flagged_beside_a_mark_that_was_typed(monkeypatch):
    def more_generous(name, points, *rest, **more):
        return ExerciseMark(name, points + 4, *rest, **more)

    files = {"s001.ipynb": lab(3, doubt=SLOW)}
    grade(files, roster=PLAIN)
    assert settle("s001", "second", "2") == 0
    monkeypatch.setattr("made_up_class.ExerciseMark", more_generous)
    grade(files, "--part-marks", roster=PLAIN)
    assert table("grades.csv", "total", "regrade")[0] == ("9", "yes")
    assert "An earlier run gave 5" in table()[0]["notes"]


def test_a_better_notebook_that_other_rules_put_aside_is_named_with_the_cause():
    grade({"s001.ipynb": lab(4)}, roster=PLAIN)
    grade({"s001 again.ipynb": lab(11)}, roster=PLAIN, name="again.zip")
    grade({"s001.ipynb": lab(4)}, "--part-marks", roster=PLAIN)
    assert "s001 again.ipynb. That was without --part-marks, so it counts only if" in table()[0]["notes"]


def test_a_fresh_roster_with_other_leading_zeros_is_refused_for_that(capsys):
    grade({"791.ipynb": lab(4)}, roster="name,id\nStudent A,791\n")
    Path("fresh.csv").write_text("name,id\nStudent A,00791\n")
    assert main(["grade", "--marks-only", "--roster", "fresh.csv"]) == 2
    assert "leading zeros" in capsys.readouterr().err
