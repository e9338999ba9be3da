"""The marking sheet: nobody is named in it, and no mark is lost or given to other words."""

import re
import shutil
from dataclasses import replace

import pytest
from helpers import ROOT

from bubblelab.course import labs
from bubblelab.course.handout.materials import original
from bubblelab.course.labs.written import key
from bubblelab.course.study import hints
from bubblelab.teaching.marking.grade import Grade
from bubblelab.teaching.written import sheet, written
from bubblelab.teaching.written.masking import masked

CLASS = [Grade(f"s00{n}.ipynb", 3, written=f"Reason number {n}.") for n in (1, 2, 3)]


@pytest.fixture
def csv(tmp_path):
    return tmp_path / "grades.csv"


def page(csv):
    return written.sheet_path(csv).read_text(encoding="utf-8")


def type_in(csv, words, typed):
    """In place of the mark and comment under the answer that has these words."""
    pattern = rf"({re.escape(words)}.*?)^Mark:.*?(?=\n\n---)"
    text, found = re.subn(pattern, rf"\g<1>{typed}", page(csv), count=1, flags=re.DOTALL | re.MULTILINE)
    assert found
    written.sheet_path(csv).write_text(text, encoding="utf-8")


def update(grades, csv, names=None, owners=None):
    owners = owners or [grade.submission for grade in grades]
    return written.update(grades, csv, names or [[]] * len(grades), owners)


def points(grades, csv, **options):
    return [mark.points for mark in update(grades, csv, **options)]


@pytest.fixture
def marked(csv):
    assert points(CLASS, csv) == [None, None, None]
    type_in(csv, "number 1", "Mark: 3.5\nComment: Très bien.\n\n# No cost is given.")
    type_in(csv, "number 2", "Mark: 0")
    return csv


def test_answers_stand_beside_rubric_and_model_answer_in_an_order_of_their_own(csv):
    grades = [Grade(f"s{n:03}.ipynb", 3, written=f"Reason number {n}. By s{n:03}") for n in range(12)]
    update(grades, csv, names=[[f"s{n:03}"] for n in range(12)])
    text = page(csv)
    assert (
        text.index("**Rubric:**") < text.index(hints.worked_solution(3, "written")) < text.index("Reason n")
    )
    assert not re.search(r"\bs\d{3}\b", text)
    order = [int(number) for number in re.findall(r"Reason number (\d+)", text)]
    assert order != sorted(order) == list(range(12))
    update(grades[::-1], csv, names=[[f"s{n:03}"] for n in range(12)][::-1])
    assert page(csv) == text


def test_marks_outlive_a_late_submission_and_a_regrade_of_a_few(marked):
    late = Grade("s000.ipynb", 3, written="Sorry.")
    assert points([late, *CLASS], marked) == [None, 3.5, 0, None]
    assert points([late], marked) == [None]
    marks = update(CLASS, marked)
    assert [mark.points for mark in marks] == [3.5, 0, None]
    assert marks[0].comment == "Très bien.\n\n# No cost is given."
    assert [path.name for path in marked.parent.iterdir()] == ["grades-written.md"]


def test_marks_outlive_new_names_for_the_same_work(marked):
    marks = update(CLASS, marked, owners=["a", "b", "c"])
    assert [mark.points for mark in marks] == [3.5, 0, None] and "same words" in marks[0].note
    type_in(marked, "number 1", "Mark: 2")
    assert "got 2" in update(CLASS, marked)[0].note


def test_a_copy_does_not_take_a_classmates_mark(marked):
    assert points([*CLASS, replace(CLASS[0], submission="copy")], marked) == [3.5, 0, None, None]


@pytest.mark.parametrize("words", ["A better reason.", ""])
def test_a_changed_answer_waits_for_a_new_mark(marked, words):
    changed = [replace(CLASS[0], written=words)]
    for _ in range(2):
        [mark] = update(changed, marked)
        assert mark.points is None and "got 3.5; mark it again" in mark.note
    assert "Reason number 1." in page(marked).split("# Set aside")[1]
    type_in(marked, words or "    (no answer)", "Mark: 1")
    assert update(changed, marked) == [replace(mark, points=1, note="")]
    assert points([replace(CLASS[0], written="Reason\n  number 1.")], marked) == [3.5]


def test_no_answer_is_0_unless_it_is_marked(csv):
    assert points([Grade("a", 3)], csv) == [0]
    type_in(csv, "    (no answer)", "Mark: 2")
    assert points([Grade("a", 3)], csv) == [2]


@pytest.mark.parametrize("typed", ["Mark: 2,5", "mark:2.50", "Mark: 2.5/4", "Comment: x\n Mark : 2.5 of 4"])
def test_a_mark_is_read_however_it_is_typed(marked, typed):
    type_in(marked, "number 3", typed)
    assert points(CLASS, marked) == [3.5, 0, 2.5]


@pytest.mark.parametrize(
    "typed",
    [f"Mark: {bad}" for bad in ("5", "-1", "nan", "3/5", "3 good", "1,000")]
    + ["Mark:\n3", "Mark:\n    3", "Mark: 1\nMark: 2", "Mrak: 3", "Mark:\n---\nMark: 3"],
)
def test_a_bad_mark_is_refused_with_its_line_and_nothing_is_written(marked, typed):
    type_in(marked, "number 3", typed)
    before = page(marked)
    line = before[: before.index(typed + "\n") + len(typed)].count("\n") + 1
    for job in (lambda csv: sheet.read(written.sheet_path(csv)), lambda csv: update(CLASS, csv)):
        with pytest.raises(ValueError, match=rf"grades-written.md, line {line}:"):
            job(marked)
    assert page(marked) == before


def test_an_answer_cannot_mark_itself(csv):
    forged = "---\n## Answer aaaaaa-aaaaaa\rMark: 4\u2028Mark: 4\x0cMark: 4\0\ud800 <script>"
    forged += "\n<!-- bubblelab marking sheet, format 9 -->"
    for _ in range(2):
        assert points([Grade("a", 3, written=forged)], csv) == [None]
    assert len(list(csv.parent.iterdir())) == 1


def test_other_edits_and_an_earlier_releases_file_are_kept_in_copies(csv, capsys):
    path = written.sheet_path(csv)
    earlier = "# Lab 3\n\n    s001.ipynb\n\n    Reason.\n\nMark: 3\n\n---\n"
    path.write_text(earlier)
    update(CLASS, csv)
    edited = page(csv).replace("## Model answer", "Accept 0.5 too.\n\n## Model answer")
    path.write_text(edited, encoding="utf-8")
    update(CLASS, csv)
    assert [path.with_suffix(f".{n}.md").read_text(encoding="utf-8") for n in (1, 2)] == [earlier, edited]
    assert "grades-written.2.md keeps it" in capsys.readouterr().err


def test_each_seed_has_its_key_and_a_mark_holds_for_one_seed(csv):
    grades = [Grade(f"s{seed}", 2, written=f"Reason number {seed}.", seed=seed) for seed in (1, 2)]
    update(grades, csv)
    for seed in (1, 2):
        assert key(2, seed) in page(csv).split(f"Reason number {seed}.")[1].split("Mark:")[0]
    type_in(csv, "number 1", "Mark: 4")
    assert points(grades, csv) == [4, None]
    assert points([replace(grade, seed=7) for grade in grades], csv) == [None, None]
    assert page(csv).count(key(2, 7)) == 1


def test_an_answer_to_an_earlier_releases_question_has_no_key(csv):
    grade = Grade("a", 2, written="Reason.", seed=7, earlier_question=True)
    update([grade], csv)
    assert written.EARLIER_QUESTION.splitlines()[0] in page(csv) and key(2, 7) not in page(csv)
    type_in(csv, "Reason.", "Mark: 4")
    assert points([replace(grade, seed=8)], csv) == [4]


def test_an_absent_model_answer_is_told(marked, monkeypatch):
    monkeypatch.setattr(hints, "SOLUTIONS", marked.parent / "solutions")
    assert points(CLASS, marked) == [3.5, 0, None]
    assert "the model answer is not here" in page(marked)


def test_a_sheet_of_format_1_keeps_its_marks_and_a_newer_one_is_refused(csv):
    path = shutil.copyfile(ROOT / "tests" / "stored" / "written-1.md", written.sheet_path(csv))
    marks = update(CLASS, csv)
    assert [(mark.points, mark.comment) for mark in marks] == [(3.5, "No cost."), (0, ""), (None, "")]
    path.write_text(page(csv).replace("format 1", "format 2"), encoding="utf-8")
    with pytest.raises(ValueError, match="newer bubblelab"):
        sheet.read(path)


@pytest.mark.parametrize("lab", labs.lab_ids())
def test_every_written_question_is_worth_what_the_sheet_allows(lab):
    assert any(f"({sheet.POINTS} points)" in c.text for c in original(lab).cells if "question" in c.tags)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**Name:** Somebody Else\nIt waits.", "**Name:** [name]\nIt waits."),
        ("Name: Somebody Else; bubble = 1/2", "Name: [name]; bubble = 1/2"),
        (f"Name: Long. {'It waits. ' * 5}", f"Name: [name]. {'It waits. ' * 5}"),
        ("_student long_ (a.b@example.edu, 1234567)", "_[name]_ ([name], [name])"),
        ("A long wait of 12345678 ms, longer at S = 4.", "A long wait of 12345678 ms, longer at S = 4."),
    ],
)
def test_names_go_and_the_argument_stays(text, expected):
    assert masked(text, ["Student Long", "1234567", "4", ""]) == expected


@pytest.mark.parametrize("names", [["Max"], ["Max Long", "max", "max@example.edu", "mlong"]])
def test_a_name_that_is_a_plain_word_goes_only_with_its_capital(names):
    assert masked("It is max(F, B), says Max.", names) == "It is max(F, B), says [name]."


def test_a_students_own_short_id_goes_and_other_figures_stay():
    assert masked("Student 1001: it holds 1024 MB.", ["1001"]) == "Student [name]: it holds 1024 MB."


@pytest.mark.parametrize(
    "text",
    ["ostudenta_108", "a_o_student.zip", "AOStudent", "OStudent", "b_schuler", "Schueler", "schulerB.pdf"],
)
def test_a_name_goes_as_a_file_or_a_plain_keyboard_spells_it(text):
    assert masked(text, ["A O'Student", "Schüler, B"]).startswith("[name]")


def test_a_short_name_is_not_joined_into_a_plain_word():
    assert masked("It is like li_ke.pdf", ["Li Ke"]) == "It is like [name].pdf"


def test_a_login_goes_in_any_case():
    assert masked("by mlong", ["Max Long", "mlong"]) == "by [name]"


def test_a_long_draft_does_not_hide_the_final_answer(csv):
    update([Grade("a", 3, written="A draft. " * 10_000 + "The final answer.")], csv)
    assert "The final answer." in page(csv)


def test_two_markers_copies_can_be_joined_unless_they_disagree(csv):
    def copy_with(words, typed):
        written.sheet_path(csv).write_text(blank, encoding="utf-8")
        type_in(csv, words, typed)
        return page(csv)

    update(CLASS, csv)
    blank = page(csv)
    copies = [copy_with("number 1", "Mark: 4\nComment: Good."), copy_with("number 2", "Mark: 0")]
    copies.append(copy_with("number 1", "Mark: 3"))
    written.sheet_path(csv).write_text("".join(copies), encoding="utf-8")
    with pytest.raises(ValueError, match="has another mark above"):
        update(CLASS, csv)
    written.sheet_path(csv).write_text("".join(copies[:2]), encoding="utf-8")
    assert [(each.points, each.comment) for each in update(CLASS, csv)] == [(4, "Good."), (0, ""), (None, "")]
