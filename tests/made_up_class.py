"""Rosters, downloads and a stand-in grader, so that no student's code runs in the gradebook's tests."""

import csv
import io
import json
import zipfile
from pathlib import Path

from bubblelab.cli import main
from bubblelab.course.labs import added
from bubblelab.teaching.marking.grade import ExerciseMark, Grade, faulty, nothing

PLAIN = "name,id\nStudent A,s001\nStudént B,s002\nStudent C,s003\n"
CANVAS = """\
Student,ID,SIS User ID,SIS Login ID,Section,Lab 3: 1F1B (77),Lab 30 (78),Current Score
,,,,,Manual Posting,,
    Points Possible,,,,,100.00,5.00,(read only)
"A, Student",4101,s001,sa,One,,,
"B, Student",4102,s002,sb,One,,,
"C, Student",4103,s003,sc,Two,,,
"Student, Test",4199,,f00,One,,,
"""
WORKSHEET = """\
\ufeffIdentifier,"Full name","Email address",Status,Grade,"Maximum Grade",\
"Last modified (submission)","Last modified (grade)"
"Participant 71","Student A",a@example.edu,"Submitted for grading",,24.00,"Friday, 5 March 2027, 11:59 PM",-
"Participant 72","Student A",b@example.edu,"Submitted for grading",,24.00,"Saturday, 6 March 2027, 2:00 AM",-
"Participant 73","Student C",c@example.edu,"No submission",,24.00,-,-
"""


def lab(points, number=3, written="", doubt="", code=None):
    """A notebook that tells the stand-in what it earns: up to 14 for `first`, and the rest for `second`."""
    cells = [{"cell_type": "raw", "source": json.dumps([points, written, doubt])}]
    cells += [{"cell_type": "code", "source": code}] if code else []
    return json.dumps({"cells": cells, "metadata": {"bubblelab": {"lab": number}}})


def stand_in(submissions, rules, jobs, keep, isolation):
    for index, (notebook, number) in enumerate(submissions):
        if not notebook.cells or number is None:
            keep(index, nothing(notebook, number, "Unreadable."))
            continue
        points, written, doubt = json.loads(notebook.cells[0].text)
        if points == "fault":
            keep(index, faulty(notebook, number, "No space left."))
            continue
        first = ExerciseMark("first", min(points, 14), 14, "first: run.")
        second = ExerciseMark("second", max(points - 14, 0), 6, "second: run.", doubt=doubt)
        more = {"written": written, "student": notebook.student, "part_marks": rules.part_marks}
        keep(index, Grade(notebook.name, number, (first, second), own_checks=added.digests(number), **more))


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def table(path="grades.csv", *columns):
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [tuple(row[column] for column in columns) for row in rows] if columns else rows


def grade(files, *options, roster=None, code=0, name="in.zip"):
    Path(name).write_bytes(zipped(files))
    if roster:
        Path("roster.csv").write_text(roster, encoding="utf-8")
        options += ("--roster", "roster.csv")
    assert main(["grade", name, *options]) == code


def feedback():
    return sorted(path.name for path in Path("grades-feedback").iterdir())


def settle(student, exercise, mark, delimiter=","):
    """Type a mark into the sheet of doubts, and bring it in. Returns the exit status."""
    lines = table("grades-doubts.csv")
    [line] = [each for each in lines if (each["id"], each["exercise"]) == (student, exercise)]
    line["mark"] = mark
    with open("grades-doubts.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(line), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(lines)
    return main(["grade", "--marks-only"])
