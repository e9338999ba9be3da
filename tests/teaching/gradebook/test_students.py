"""From a download and a roster to a row for each student."""

import os
import subprocess
from datetime import date
from pathlib import Path
from unittest.mock import Mock

import pytest
from made_up_class import CANVAS, PLAIN, WORKSHEET, grade, lab, table, zipped

from bubblelab.cli import main
from bubblelab.teaching.roster.owners import assign
from bubblelab.teaching.roster.roster import Roster, read_roster
from bubblelab.teaching.roster.submissions import collect

CLASSROOM = """\
"identifier","github_username","github_id","name"
"s001","student-a","1","Student A"
"s002","a","2",""
"s003","","",""
"""
CLASSROOM_50 = """\
username,first_name,last_name,email,section,github_id,role
Student-A,Student,A,,One,1,student
a,Student,B,,One,2,
,Student,C,c@example.edu,One,,student
teacher-t,Teacher,T,,,3,teacher
helper-h,Helper,H,,,4,hta
"""


@pytest.mark.parametrize(
    ("numbers", "roster"),
    [([71], "name,id\nStudent A,s001\nStudent A,s002"), ([71, 72], "name,id\nStudent A,s001")],
)
def test_namesakes_are_never_guessed(numbers, roster):
    grade({f"Student A_{n}_assignsubmission_file/lab.ipynb": lab(20) for n in numbers}, roster=roster)
    assert {(row["total"], row["status"]) for row in table() if row["id"].startswith("s")} == {
        ("", "not graded")
    }
    assert "may belong to Student A (s001)" in table()[-1]["notes"]
    assert not Path("grades-moodle.csv").exists()


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["b/essay.pdf"], ["b/essay.pdf"]),
        (["a.ipynb", "figures/a.png", "b/lab.py"], ["a.ipynb", "b/lab.py"]),
        (["README.txt", "all/a/a.ipynb", "all/b/photo.png"], ["all/a/a.ipynb", "all/b/photo.png"]),
    ],
)
def test_a_folder_with_no_notebook_has_a_row_if_it_is_a_students(names, rows):
    grade({name: lab(1) if name.endswith(".ipynb") else "" for name in names})
    assert [row["submission"] for row in table()] == rows


def test_classroom_repositories_count_by_their_labs_and_commits():
    for login, day in (("student-a", 5), ("a", 7)):
        clone = Path("lab-3-submissions", f"lab-3-{login}")
        for folder, text in (("labs", lab(day)), ("solutions", lab(20)), ("notebooks", lab(0, None))):
            (clone / folder).mkdir(parents=True)
            (clone / folder / "03_1f1b.ipynb").write_text(text)
        dated = os.environ | {"GIT_COMMITTER_DATE": f"2027-03-0{day}T12:00:00Z"}
        git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.edu", "-c", "commit.gpgsign=false"]
        for command in ("init", "add .", "commit -m Work"):
            subprocess.run([*git, *command.split()], cwd=clone, env=dated, check=True, capture_output=True)
    Path("roster.csv").write_text(CLASSROOM)
    assert main(["grade", "lab-3-submissions", "--roster", "roster.csv", "--due", "2027-03-06T12:00Z"]) == 0
    assert table("grades.csv", "id", "total", "late") == [
        ("s001", "5", "no"),
        ("s002", "7", "yes"),
        ("s003", "", ""),
    ]


def test_reading_a_commits_date_fetches_nothing(tmp_path):
    """A partial clone would fetch what it lacks, with the program that its own settings name."""
    clone = Path("in/s001")
    clone.mkdir(parents=True)
    (clone / "lab.ipynb").write_text(lab(5))
    settings = {"user.name": "A", "user.email": "a@example.edu", "commit.gpgsign": "false"}
    settings |= {"remote.origin.url": tmp_path, "remote.origin.promisor": "true"}
    settings |= {"remote.origin.uploadpack": f"touch {tmp_path / 'fetched'}; false"}

    def git(*words):
        return subprocess.run(["git", *words], cwd=clone, check=True, capture_output=True, text=True).stdout

    for command in [["init"], *(["config", *each] for each in settings.items()), ["add", "."]]:
        git(*command)
    git("commit", "-m", "Work")
    tree = git("rev-parse", "HEAD^{tree}").strip()
    (clone / ".git/objects" / tree[:2] / tree[2:]).unlink()
    assert main(["grade", "in", "--due", "2027-03-06"]) == 0
    assert table("grades.csv", "total", "late") == [("5", "")] and not Path("fetched").exists()


def test_the_wrong_lab_is_flagged():
    files = {f"student{n}_410{n}_90{n}_lab.ipynb": lab(20) for n in range(5)}
    grade(files | {"student9_4109_909_lab.ipynb": lab(20, 2)})
    assert table("grades.csv", "lab", "status", "regrade")[-1] == ("3", "missing", "yes")
    assert "student9_4109_909_lab.ipynb" in table()[-1]["notes"]


def test_similarity_tells_namesakes_apart():
    words = " ".join(f"word{letter}{other}" for letter in "abcdefgh" for other in "abcdefgh")
    files = {f"Student A_{n}_assignsubmission_file/lab.ipynb": lab(20, written=words) for n in (71, 72)}
    grade(files, roster=WORKSHEET)
    assert table()[0]["similarity"] == "Like Student A (b@example.edu): written answer."


def test_without_a_roster_only_copies_are_merged():
    files = {
        "a/lab.ipynb": lab(20),
        "a/lab-Copy1.ipynb": lab(0),
        "a/figure.png": "",
        "b/work.tar.gz": "",
        "section/lab_3_2027_c.ipynb": lab(1),
        "section/lab_3_2027_d.ipynb": lab(2),
        "index.html": "",
    }
    grade(files)
    assert table("grades.csv", "submission", "total") == [
        ("a/lab.ipynb", "20"),
        ("b/work.tar.gz", ""),
        ("section/lab_3_2027_c.ipynb", "1"),
        ("section/lab_3_2027_d.ipynb", "2"),
    ]


def test_two_zips_name_their_rows_and_a_new_folder_is_made():
    for name in ("first.zip", "second.zip"):
        Path(name).write_bytes(zipped({"lab.ipynb": lab(20)}))
    assert main(["grade", "first.zip", "second.zip", "--csv", "new/out.csv"]) == 0
    assert table("new/out.csv", "submission") == [("first.zip/lab.ipynb",), ("second.zip/lab.ipynb",)]


def test_classroom_50_leaves_the_staff_out():
    logins = {"student-a": 5, "a": 7, "teacher-t": 20, "group-1": 9}
    files = {f"download/cs50-lab-3-{login}/labs/03.ipynb": lab(points) for login, points in logins.items()}
    grade(files | {"download/scores.csv": ""}, roster=CLASSROOM_50)
    assert table("grades.csv", "name", "total", "status") == [
        ("Student A", "5", "graded"),
        ("Student B", "7", "graded"),
        ("Student C", "", "missing"),
        ("group-1", "", "not graded"),
    ]


def test_canvas_test_student_is_left_out_under_any_headings():
    roster = (
        "LastName,FirstName,ID,SIS User ID\nPoints Possible,,,\nA,Student,4101,s001\nStudent,Test,4199,\n"
    )
    grade({"astudent_4101_901_a.ipynb": lab(3), "studenttest_4199_902_a.ipynb": lab(0)}, roster=roster)
    assert table("grades.csv", "name", "total") == [("Student A", "3")]


@pytest.mark.parametrize(
    "names",
    [
        ["a/pipeline_2027_10_15.ipynb", "b/pipeline_2027_10_15.ipynb"],
        ["a/pipeline_2027_1015_final.ipynb", "b/pipeline_2027_1015_final.ipynb"],
        ["studenta_1001_10_trace.ipynb", "studentb_1002_10_trace.ipynb"],
        ["studenta_1001_2027_trace.ipynb", "studentb_1002_2027_trace.ipynb"],
        ["a.ipynb", "b.ipynb", "pipeline_2027_1015_final.ipynb"],
    ],
)
def test_a_name_that_only_looks_like_canvass_is_not_trusted(names):
    grade({name: lab(points) for points, name in enumerate(names)})
    assert table("grades.csv", "submission", "id", "total") == [
        (name, "", str(points)) for points, name in enumerate(names)
    ]
    assert not Path("grades-canvas.csv").exists()


def test_downloads_side_by_side_keep_their_names():
    sections = {
        f"{n}.zip": zipped({f"student{n}{m}_41{n}{m}_9{n}{m}_a.ipynb": lab(m) for m in (1, 2)})
        for n in (1, 2)
    }
    grade(sections | {"by mail.ipynb": lab(3)})
    assert [row["id"] for row in table()] == ["4111", "4112", "4121", "4122", ""]


@pytest.mark.parametrize("roster", ["Name,Surname,ID\nStudent,A,1\n", "First name,Name,ID\nStudent,A,1\n"])
def test_only_a_whole_name_matches(roster):
    grade({"Student B.ipynb": lab(20), "A, Student.ipynb": lab(3)}, roster=roster)
    assert table("grades.csv", "name", "total", "regrade") == [("Student A", "3", ""), ("", "", "yes")]


@pytest.mark.parametrize("beside", [{}, {"other/Student C.ipynb": lab(1)}])
def test_a_folder_does_not_outrank_the_name_in_it(beside):
    files = {"cs-101-lab3/Student B.ipynb": lab(20), "cs-101-lab3/more/untitled.ipynb": lab(9)}
    grade(files | beside, roster="name,id\nStudent A,101\nStudent B,102\nStudent C,103\n")
    rows = [row for row in table() if row["id"] != "103"]
    assert [(row["total"], row["first"], row["regrade"]) for row in rows] == [("", "", "yes")] * 4
    assert "Student A (101) or Student B (102)" in rows[2]["notes"]


def test_a_folder_around_a_whole_class_names_nobody():
    files = {f"cs-101/{name}.ipynb": lab(9) for name in ("Student B", "Student C", "untitled")}
    grade(files, roster="name,id\nStudent A,101\nStudent B,102\nStudent C,103\n")
    assert [row["total"] for row in table()] == ["", "9", "9", ""]


def test_the_id_in_a_notebook_counts_as_much_as_its_name():
    def typed(student):
        return lab(20, code=f"lab = bl.Lab(3, student={student!r})")

    grade({"untitled.ipynb": typed("S003"), "s001.ipynb": typed("s002")}, roster=PLAIN)
    assert table("grades.csv", "id", "total") == [("s001", ""), ("s002", ""), ("s003", "20"), ("", "")]


@pytest.mark.parametrize(("options", "total"), [([], "20"), (["--seed-per-student"], "")])
def test_another_id_in_a_signed_notebook_matters_where_it_sets_the_numbers(options, total):
    notebook = lab(20, code="lab = bl.Lab(3, student='s002')")
    grade({"astudent_4101_901_a.ipynb": notebook}, *options, roster=CANVAS)
    assert table()[0]["total"] == total and "gives the ID s002" in table()[0]["notes"]


@pytest.mark.parametrize(
    ("files", "total"),
    [
        ({"s001.ipynb": lab(5), "s001 final.ipynb": lab(9)}, "9"),
        ({"Student A.ipynb": lab(5), "Other Student A.ipynb": lab(9)}, ""),
        ({"s001.ipynb": lab(5), "s001 or s002.ipynb": lab(9)}, ""),
        ({"s001.ipynb": lab(9), "s001 or s002.ipynb": lab(5)}, "9"),
    ],
)
def test_a_copy_that_may_be_anothers_decides_no_mark(files, total):
    grade(files, roster=PLAIN)
    assert table()[0]["total"] == total


def test_a_stray_lab_in_a_class_of_four_is_missed_by_nobody():
    files = {f"s00{n}.ipynb": lab(n) for n in (1, 2, 3, 4)}
    grade(files | {"s004 old.ipynb": lab(7, 2)}, roster=f"{PLAIN}Student D,s004\n")
    assert table("grades.csv", "lab", "total") == [("3", "1"), ("3", "2"), ("3", "3"), ("2", ""), ("3", "4")]
    assert "Lab 2" not in table("grades-moodle.csv")[0]


@pytest.mark.parametrize(
    ("in_labs", "beside", "total"),
    [
        (0, {"solutions/03.ipynb": lab(20, code="### BEGIN SOLUTION")}, ""),
        (5, {"solutions/03.ipynb": lab(20, code="### BEGIN SOLUTION")}, "5"),
        (5, {"solutions/03.ipynb": lab(20, code="def mine(): ...")}, ""),
        (0, {"solutions/02.ipynb": lab(20, 2), "src/module.py": ""}, "0"),
        (0, {"answers.py": ""}, ""),
        (5, {"answers.py": ""}, "5"),
        (5, {"labs/newer.ipynb": "damaged"}, ""),
    ],
)
def test_work_that_may_lie_elsewhere_gets_no_mark(in_labs, beside, total):
    files = {"labs/03.ipynb": lab(in_labs)} | beside
    grade({f"s001/{name}": text for name, text in files.items()}, roster=PLAIN)
    assert (table()[0]["total"], table()[0]["regrade"]) == (total, "" if total else "yes")


def test_another_lab_under_lab_gets_no_0():
    grade({"s001.ipynb": lab(0, 2)}, "--lab", "3", roster=PLAIN)
    assert table("grades.csv", "lab", "total", "regrade")[0] == ("3", "", "yes")


def helpers(files, roster=None):
    Path("in.zip").write_bytes(zipped({name: lab(1) if name.endswith(".ipynb") else name for name in files}))
    Path("roster.csv").write_text(roster or PLAIN, encoding="utf-8")
    owners = assign(collect([Path("in.zip")]), read_roster(Path("roster.csv")) if roster else Roster())
    notebooks = [file.notebook for owner in owners for file in owner.files if file.notebook]
    return [{name: code.decode() for name, code in each.helpers} for each in notebooks]


@pytest.mark.parametrize("roster", [None, PLAIN])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            ["s001/a.ipynb", "s001/util.py", "s001/more/b.py", "s002/a.ipynb", "s002/../c.py", "top.py"],
            [{"util.py": "s001/util.py", "more/b.py": "s001/more/b.py"}, {}],
        ),
        (["s001.ipynb", "s002.ipynb", "util.py"], [{}, {}]),
        (["s001.ipynb", "util.py", "s002/lab.py"], [{"util.py": "util.py"}]),
        (
            ["studenta_11_901_a.ipynb", "studenta_11_902_util-1.py", "studentb_12_903_a.ipynb"],
            [{"util.py": "studenta_11_902_util-1.py"}, {}],
        ),
        (
            [
                f"Student {n}_assignsubmission_file_{name}"
                for n in ("A_1", "B_2")
                for name in ("a.ipynb", "u.py")
            ],
            [{"u.py": f"Student {n}_assignsubmission_file_u.py"} for n in ("A_1", "B_2")],
        ),
    ],
)
def test_a_notebook_gets_only_its_owners_python_files(files, expected, roster):
    assert helpers(files, roster) == expected


def test_a_classmates_python_file_in_a_flat_folder_is_no_helper():
    assert helpers(["s001.ipynb", "s001_util.py", "s002_lab.py"], PLAIN) == [{"s001_util.py": "s001_util.py"}]


def test_one_submissions_helpers_are_bounded_and_follow_no_link():
    Path("in").mkdir()
    Path("in/lab.ipynb").write_text(lab(1))
    Path("in/util.py").write_text("x = 1")
    Path("in/huge.py").write_text("#" * 2**21)
    Path("private.py").write_text("answers = 1")
    Path("in/link.py").symlink_to(Path("private.py").resolve())
    for paths in (["in"], ["in/lab.ipynb", "in/util.py"]):
        files = [file for owner in assign(collect(map(Path, paths)), Roster()) for file in owner.files]
        assert [file.notebook.helpers for file in files if file.notebook] == [(("util.py", b"x = 1"),)]


def test_a_link_to_a_classmates_notebook_earns_nothing():
    for student in ("s001", "s002"):
        Path("in", student).mkdir(parents=True)
    Path("in/s001/lab.ipynb").write_text(lab(20))
    Path("in/s002/lab.ipynb").symlink_to("../s001/lab.ipynb")
    assert main(["grade", "in"]) == 0
    assert table("grades.csv", "total", "regrade") == [("20", ""), ("", "yes")]


def test_a_helper_that_is_given_by_name_has_no_row():
    Path("lab.ipynb").write_text(lab(1))
    Path("util.py").write_text("x = 1")
    assert main(["grade", "lab.ipynb", "util.py"]) == 0
    assert table("grades.csv", "submission") == [("lab.ipynb",)]


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("homework 1 - 03_1f1b.ipynb", None),
        ("Student_S_03_1f1b.ipynb", None),
        ("Student A week 1 - 03_1f1b.ipynb", "101"),
        ("103 - 03_1f1b.ipynb", "103"),
        ("27_0042_lab3.ipynb", "27-0042"),
        ("270042_lab3.ipynb", "27-0042"),
        ("Student_Lo_lab3.ipynb", "s03"),
    ],
)
def test_numbers_in_a_files_name_are_not_joined_to_make_an_id(name, owner):
    roster = "name,id\nStudent A,101\nStudent B,103\nStudent C,27-0042\nStudent Łø,s03\n"
    grade({name: lab(11)}, roster=roster)
    assert [row["id"] for row in table() if row["total"]] == ([owner] if owner else [])


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("lab3 YEAR-01-04.ipynb", None),
        ("lab3 4.1.YEAR.ipynb", None),
        ("Lab 3 Michaelmas YEAR.ipynb", None),
        ("s001 lab3 Spring YEAR.ipynb", "s001"),
        ("Student B YEAR-01-04.ipynb", "YEAR"),
        ("lab 3 YEAR.ipynb", "YEAR"),
        ("YEAR.ipynb", "YEAR"),
    ],
)
def test_a_year_is_an_id_only_where_it_can_be_no_date(name, owner):
    year = str(date.today().year)
    grade({name.replace("YEAR", year): lab(11)}, roster=f"name,id\nStudent A,s001\nStudent B,{year}\n")
    marked = [row["id"].replace(year, "YEAR") for row in table() if row["total"]]
    assert marked == ([owner] if owner else [])
    assert any("may be a year" in row["notes"] for row in table()) == (owner is None)


def test_a_regrade_years_later_takes_no_date_for_an_id(monkeypatch):
    monkeypatch.setattr("bubblelab.teaching.roster.matching.date", Mock(today=lambda: date(2033, 1, 1)))
    grade({"lab3 2027-01-04.ipynb": lab(11)}, roster="name,id\nStudent A,s001\nStudent B,2027\n")
    assert [row["id"] for row in table() if row["total"]] == []


def test_a_renamed_notebook_leaves_its_wrong_owner_the_mark_of_their_own():
    files = {"s001.ipynb": lab(3), "s001 final.ipynb": lab(11)}
    Path("class").mkdir()
    for name, text in files.items():
        Path("class", name).write_text(text)
    Path("roster.csv").write_text(PLAIN)
    assert main(["grade", "class", "--roster", "roster.csv"]) == 0
    Path("class/s001 final.ipynb").rename("class/s002.ipynb")
    assert main(["grade", "class", "--roster", "roster.csv"]) == 0
    assert table("grades.csv", "id", "total")[:2] == [("s001", "3"), ("s002", "11")]


def test_a_written_answer_that_may_be_moodles_online_text_waits_for_a_mark():
    roster = f"name,id,Online text\nStudent A,s001,<img src={'A' * 200_000}>\nStudent B,s002,\n"
    grade({f"s00{n}.ipynb": lab(9) for n in (1, 2)}, roster=roster)
    assert table("grades.csv", "written") == [("",), ("0",)]
    assert "Online text" in Path("grades-written.md").read_text()


def test_a_written_answer_that_may_be_in_another_file_waits_for_a_mark():
    files = {f"s00{n}.ipynb": lab(9) for n in (1, 2, 3)}
    grade(files | {"s001 answer.docx": "", "s002/answer.ipynb": lab(0, None)}, roster=PLAIN)
    assert table("grades.csv", "written") == [("",), ("",), ("0",)]
    sheet = Path("grades-written.md")
    sheet.write_text(
        sheet.read_text().replace("[name] answer.docx.)\n\nMark:", "[name] answer.docx.)\n\nMark: 3")
    )
    assert main(["grade", "--marks-only"]) == 0
    assert table("grades.csv", "written") == [("3",), ("",), ("0",)]


def test_a_short_answer_comes_with_the_names_of_other_files_also_from_a_later_batch():
    grade(
        {"s001.ipynb": lab(9, written="Name: A"), "s002.ipynb": lab(9, written="It waits. " * 20)},
        roster=PLAIN,
    )
    grade({"s001.pdf": "", "s002.pdf": "", "s003.ipynb": lab(1)}, roster=PLAIN, name="late.zip")
    sheet = Path("grades-written.md").read_text()
    assert sheet.count("also handed in [name].pdf") == sheet.count("also handed in") == 1
    assert f"## Answer {table()[1]['answer']}\n\n    It waits." in sheet


@pytest.mark.parametrize(
    ("name", "written", "is_flagged"),
    [
        ("lab3_Second_4127.ipynb", "", True),
        ("4127.ipynb", "Authors: First Learner and Second Pupil", True),
        ("spupil_lab3_4127.ipynb", "", True),
        ("4127.ipynb", "By 4127 and s002.", True),
        ("First_Learner.ipynb", "The second rank waits.", False),
    ],
)
def test_a_notebook_that_names_a_missing_student_is_flagged_until_they_have_one(name, written, is_flagged):
    roster = "name,id\nFirst Learner,4127\nSecond Pupil,s002\n"
    grade({name: lab(9, written=written)}, roster=roster)
    assert [f"{name} names Second Pupil" in row["notes"] for row in table()] == [is_flagged] * 2
    assert table("grades.csv", "regrade") == [("yes" if is_flagged else "",)] * 2
    grade({"s002.ipynb": lab(5)}, roster=roster, name="late.zip")
    assert table("grades.csv", "total", "regrade") == [("9", ""), ("5", "")]
