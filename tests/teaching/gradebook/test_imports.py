"""The files for Canvas and Moodle hold marks, and nothing that would clear or replace one unseen."""

from pathlib import Path

import pytest
from made_up_class import CANVAS, PLAIN, WORKSHEET, feedback, grade, lab, table, zipped

from bubblelab.cli import main


def test_canvas(capsys):
    files = {
        "astudent_4101_901_03_1f1b.ipynb": lab(14),
        "astudent_4101_902_03_1f1b-Copy1.ipynb": lab(0),
        "bstudent_LATE_4102_903_report.pdf": "%PDF",
        "dstudent_4104_904_lab.zip": zipped({"lab.ipynb": lab(20)}),
    }
    grade(files, roster=CANVAS)
    assert table("grades.csv", "name", "id", "total", "status", "late", "regrade") == [
        ("A, Student", "s001", "14", "graded", "no", ""),
        ("B, Student", "s002", "", "unusable", "yes", "yes"),
        ("C, Student", "s003", "", "missing", "", "yes"),
        ("dstudent", "4104", "", "not graded", "no", "yes"),
    ]
    assert "Copy1" in table()[0]["notes"]
    assert list(table()[0])[:4] == ["submission", "lab", "total", "possible"]
    assert Path("grades-canvas.csv").read_text().splitlines() == [
        "Student,ID,SIS User ID,SIS Login ID,Section,Lab 3: 1F1B (77)",
        "Points Possible,,,,,24",
        '"A, Student",4101,s001,sa,One,14',
    ]
    assert "is out of 100.00" in capsys.readouterr().out
    assert feedback()[0] == "A_Student_s001_lab3.txt"


def test_moodle_tells_namesakes_apart_by_its_worksheet():
    files = {
        f"Student A_71_assignsubmission_file/{'long ' * 40}/lab.ipynb": lab(20),
        "Student A_72_assignsubmission_file_lab.ipynb": lab(8),
    }
    grade(files, "--due", "2027-03-05T23:59+01:00", roster=WORKSHEET)
    assert table("grades.csv", "late", "hours_late") == [("no", "0"), ("yes", "2"), ("", "")]
    assert table("grades-moodle.csv", "Identifier", "Grade", "Last modified (grade)") == [
        ("Participant 71", "20", "-"),
        ("Participant 72", "8", "-"),
    ]
    grade(files, "--csv", "bare.csv")
    assert table("bare.csv", "name", "id") == [("Student A", "71"), ("Student A", "72")]
    assert table("bare-moodle.csv", "Identifier", "Grade")[1] == ("Participant 72", "8")


def test_moodle_gets_a_worksheet_for_each_lab():
    grade({f"Student A_7{n}_assignsubmission_file/lab.ipynb": lab(n, n) for n in (2, 3)})
    assert table("grades-moodle-lab2.csv", "Identifier", "Grade") == [("Participant 72", "2")]
    assert table("grades-moodle-lab3.csv", "Identifier", "Grade") == [("Participant 73", "3")]


@pytest.mark.parametrize("roster", [WORKSHEET, None])
def test_two_worksheets_of_one_assignment_are_warned_of(roster, capsys):
    grade({f"Student A_71_assignsubmission_file/{n}.ipynb": lab(n, n) for n in (2, 3)}, roster=roster)
    assert "Lab 2 and Lab 3 are of one assignment" in capsys.readouterr().out


def test_whoever_is_absent_is_left_out_and_listed(capsys):
    grade({"s001.ipynb": lab(0), "s003.pdf": "%PDF"}, roster=PLAIN)
    assert table("grades-moodle.csv", "ID number", "Lab 3") == [("s001", "0")]
    assert table("grades-canvas.csv", "SIS User ID", "Lab 3") == [("", "24"), ("s001", "0")]
    out = capsys.readouterr().out
    assert "1 missing in lab 3, and so in no file to import: Studént B (s002)." in out
    assert "1 with nothing usable in lab 3, and so in no file to import: Student C (s003)." in out


def test_labs_share_a_file_only_if_no_cell_is_empty():
    files = {f"s00{n} lab{number}.ipynb": lab(n, number) for n in (1, 2) for number in (2, 3)}
    grade(files, roster=PLAIN)
    assert table("grades-moodle.csv", "Lab 2", "Lab 3") == [("1", "1"), ("2", "2")]
    grade(files | {"s003 lab2.ipynb": lab(3, 2), "s003 lab3.ipynb": lab("fault")}, roster=PLAIN, code=1)
    assert not Path("grades-moodle.csv").exists() and not Path("grades-canvas.csv").exists()
    assert table("grades-moodle-lab2.csv", "Lab 2") == [("1",), ("2",), ("3",)]
    assert table("grades-canvas-lab3.csv", "Lab 3") == [("24",), ("1",), ("2",)]


@pytest.mark.parametrize(
    ("earlier", "imported", "said"),
    [("EX", [], "keeps EX"), ("17.50", [("9",)], "from 17.50 to 9"), ("9.00", [("9",)], None)],
)
def test_canvas_loses_no_earlier_mark_in_silence(earlier, imported, said, capsys):
    files = {"astudent_4101_901_lab.ipynb": lab(14), "bstudent_4102_902_lab.ipynb": lab(9)}
    grade(files, roster=CANVAS.replace("sb,One,", f"sb,One,{earlier}"))
    assert table("grades-canvas.csv", "Lab 3: 1F1B (77)")[2:] == imported
    out = capsys.readouterr().out
    assert f"B, Student (s002) {said}" in out if said else "has marks" not in out


def test_a_mark_that_was_changed_in_canvas_outlasts_a_late_batch(capsys):
    grade({"astudent_4101_901_a.ipynb": lab(14), "bstudent_4102_902_a.ipynb": lab(9)}, roster=CANVAS)
    later = CANVAS.replace("sa,One,", "sa,One,14.00").replace("sb,One,", "sb,One,7.00")
    grade({"cstudent_LATE_4103_903_a.ipynb": lab(5)}, roster=later)
    assert table("grades-canvas.csv", "ID", "Lab 3: 1F1B (77)")[1:] == [("4101", "14"), ("4103", "5")]
    assert "B, Student (s002) keeps 7.00" in capsys.readouterr().out


def test_a_penalty_in_canvas_outlasts_a_regrade_and_new_work(capsys):
    files = {"astudent_4101_901_a.ipynb": lab(14), "bstudent_4102_902_a.ipynb": lab(9)}
    grade(files, roster=CANVAS)
    later = CANVAS.replace("sb,One,", "sb,One,7.00")
    for _ in range(2):
        grade(files, roster=later)
        assert table("grades-canvas.csv", "ID")[1:] == [("4101",)]
    grade({"bstudent_4102_903_a.ipynb": lab(12)}, roster=later)
    assert table("grades-canvas.csv", "ID")[1:] == [("4101",)]
    assert "B, Student (s002) keeps 7.00, though their work now earns 12." in capsys.readouterr().out


@pytest.mark.parametrize("first", [{}, {"bstudent_4102_902_a.ipynb": lab(9)}])
def test_new_work_replaces_an_imported_score_or_a_mark_for_no_work(first):
    grade({"astudent_4101_901_a.ipynb": lab(14)} | first, roster=CANVAS)
    grade({"bstudent_4102_903_a.ipynb": lab(12)}, roster=CANVAS.replace("sb,One,", "sb,One,9.00"))
    assert table("grades-canvas.csv", "ID", "Lab 3: 1F1B (77)")[2] == ("4102", "12")


def test_a_corrected_written_mark_replaces_the_score_that_was_imported(capsys):
    def mark(before, after):
        sheet = Path("grades-written.md")
        sheet.write_text(sheet.read_text().replace(f"\nMark: {before}", f"\nMark: {after}", 1))
        assert main(["grade", "--marks-only"]) == 0

    grade({"astudent_4101_901_a.ipynb": lab(10, written="Because.")}, roster=CANVAS)
    mark("", 4)
    grade({"bstudent_4102_902_a.ipynb": lab(9)}, roster=CANVAS.replace("sa,One,", "sa,One,14.00"))
    mark(4, 3)
    assert table("grades-canvas.csv", "ID", "Lab 3: 1F1B (77)")[1] == ("4101", "13")
    assert (
        capsys.readouterr().out.count("lower than after the last run: A, Student (s001) from 14 to 13") == 1
    )


def test_a_worksheets_zeros_are_listed_to_enter_by_hand(capsys):
    roster = WORKSHEET.replace('grading",,', 'grading",12.00,')
    grade({f"Student A_7{n}_assignsubmission_file/a.ipynb": lab(n - 1) for n in (1, 2)}, roster=roster)
    out = capsys.readouterr().out
    assert "enter these by hand: Student A (a@example.edu)." in out
    assert "the import changes: Student A (b@example.edu) from 12.00 to 1." in out


def test_a_worksheet_keeps_text_as_text_and_carries_no_old_comments():
    roster = (
        "Identifier,Full name,Grade,Online text,Feedback comments,Last modified (grade)\n"
        "Participant 71,@Student A,,=1+1,Old words,-\n"
    )
    grade({"Student A_71_assignsubmission_file/a.ipynb": lab(5)}, roster=roster)
    assert Path("grades-moodle.csv").read_text().splitlines() == [
        "Identifier,Full name,Grade,Online text,Last modified (grade)",
        "Participant 71,'@Student A,5,'=1+1,-",
    ]


@pytest.mark.parametrize("back", ["10", "6", "3"])
def test_a_mark_that_is_set_back_after_an_import_stays(back, capsys):
    def export(mark):
        return CANVAS.replace("sa,One,", f"sa,One,{mark}")

    def imported(mark):
        Path("fresh.csv").write_text(export(mark))
        assert main(["grade", "--marks-only", "--roster", "fresh.csv"]) == 0
        return table("grades-canvas.csv", "ID", "Lab 3: 1F1B (77)")[1:-1]

    other = {"bstudent_4102_902_a.ipynb": lab(9)}
    grade({"astudent_4101_901_a.ipynb": lab(6)} | other, roster=export(3))
    grade({"astudent_4101_901_a.ipynb": lab(10, written="Because.")}, roster=export(3))
    assert imported(6) == [("4101", "10")]
    sheet = Path("grades-written.md")
    sheet.write_text(sheet.read_text().replace("\nMark: ", "\nMark: 4", 1))
    assert imported(10) == imported(14) == [("4101", "14")]
    assert imported(back) == imported(back) == []
    assert f"A, Student (s001) keeps {back}" in capsys.readouterr().out


@pytest.mark.parametrize("again", ["--marks-only", "late.zip"])
def test_a_student_who_has_left_the_roster_is_in_no_import_until_they_are_back(again, capsys):
    grade({"s003.ipynb": lab(3)}, roster=PLAIN, name="late.zip")
    grade({"s001.ipynb": lab(1), "s002.ipynb": lab(2)}, roster=PLAIN)
    Path("fresh.csv").write_text(PLAIN.replace("Student A,s001\n", ""), encoding="utf-8")
    for options in [again, "--roster", "fresh.csv"], ["--marks-only"]:
        assert main(["grade", *options]) == 0
        assert table("grades-moodle.csv", "ID number") == [("s002",), ("s003",)]
        assert table("grades.csv", "id", "total")[0] == ("s001", "1")
        assert "give a --roster that has them: Student A (s001)." in capsys.readouterr().out
    assert main(["grade", "--marks-only", "--roster", "roster.csv"]) == 0
    assert table("grades-moodle.csv", "Lab 3") == [("1",), ("2",), ("3",)]


def test_one_download_may_be_graded_with_each_sections_roster_in_turn():
    files = {"astudent_4101_901_lab.ipynb": lab(1), "cstudent_4103_903_lab.ipynb": lab(3)}
    for other in ",Two,", ",One,":
        grade(files, roster="".join(line for line in CANVAS.splitlines(True) if other not in line))
    assert table("grades-canvas.csv", "ID", "Lab 3: 1F1B (77)")[1:] == [("4101", "1"), ("4103", "3")]
    assert {("s001", "", ""), ("s003", "", "")} <= set(table("grades.csv", "id", "regrade", "notes"))


def test_a_roster_with_none_of_a_labs_students_takes_none_from_its_import():
    grade({"s001.ipynb": lab(1)}, roster=PLAIN)
    grade({"t001.ipynb": lab(2)}, roster="name,id\nStudent T,t001\n")
    assert table("grades-moodle.csv", "ID number") == [("s001",), ("t001",)]


@pytest.mark.parametrize(
    ("roster", "name", "changed"),
    [
        (CANVAS, "s001.ipynb", CANVAS.replace("sa,One,", "sa,One,EX")),
        (WORKSHEET, "a@example.edu.ipynb", WORKSHEET.replace('grading",,', 'grading",2.00,')),
    ],
    ids=["canvas", "moodle"],
)
def test_a_mark_that_is_spared_is_in_neither_systems_file(roster, name, changed, capsys):
    grade({name: lab(9)}, roster=roster)
    capsys.readouterr()
    grade({name: lab(9)}, roster=changed)
    assert not Path("grades-canvas.csv").exists() and not Path("grades-moodle.csv").exists()
    out = capsys.readouterr().out
    assert "leaves alone" in out and "To import" not in out
