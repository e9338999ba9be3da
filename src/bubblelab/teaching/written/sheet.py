"""The marking sheet as a file: Markdown that a person types marks into, and that is read back.

Each answer is an entry, which ends at a rule:

    ## Answer k3m6xq-2b7wfa

        The student's words, indented so that none can pass for a heading or a mark.

    Mark: 3.5
    Comment: The remedy has no cost.

    ---
"""

import itertools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ...course.digests import digest
from ...files import read_text, replacing

FORMAT = 1
POINTS = 4  # of every lab's written question
RULE = "---"
STAMP = re.compile(r"^<!-- bubblelab marking sheet, format (\d+)(?:, text (\w+))? -->", re.MULTILINE)
HEADING = re.compile(r"#+ Answer ([a-z2-7]{6}-[a-z2-7]{6})(.*)")
FIELD = re.compile(r" {0,3}(mark|comment) *:(.*)", re.IGNORECASE)
MARK = re.compile(rf"(\d+|\d*[.,]\d\d?)(?: *(?:/|of|out of) *{POINTS})?")


@dataclass
class Entry:
    code: str
    answer: str = ""
    points: float | None = None  # None until a person has marked it
    comment: str = ""  # for the student
    note: str = ""  # for the instructor, on how it stands to earlier marks

    def markdown(self, key: str = "") -> str:
        answer = "\n".join(f"    {line}".rstrip() for line in self.answer.splitlines())
        quoted = ["\n".join(f"> {line}" for line in each.splitlines()) for each in (key, self.note) if each]
        mark = "" if self.points is None else f"{self.points:g}"
        fields = f"Mark: {mark}\nComment: {self.comment}"
        return "\n\n".join([f"## Answer {self.code}", answer, *quoted, fields, RULE])


def read(path: Path) -> dict[str, Entry]:
    """The entries by code. Raises ValueError, with the line, at anything that might be a misplaced mark."""
    return _parse(read_text(path), path)[0] if path.exists() else {}


def write(path: Path, text: str) -> None:
    """Entries' marks and comments are the caller's to carry over. Any other edit is saved in a copy."""
    if path.exists() and _has_other_edits(path):
        copies = (path.with_suffix(f".{number}.md") for number in itertools.count(1))
        copy = next(each for each in copies if not each.exists())
        copy.write_bytes(path.read_bytes())
        print(f"{path} held text that a new sheet does not carry over; {copy} keeps it.", file=sys.stderr)
    opening = f"<!-- bubblelab marking sheet, format {FORMAT}"
    _, stamp = _parse(f"{opening} -->\n{text}", path)
    with replacing(path) as draft:
        draft.write_text(f"{opening}, text {stamp} -->\n\n{text}\n", encoding="utf-8")


def _has_other_edits(path: Path) -> bool:
    text = read_text(path)
    stamp = STAMP.search(text)
    return not stamp or stamp[2] != _parse(text, path)[1]


def _parse(text: str, path: Path) -> tuple[dict[str, Entry], str]:
    """The entries, and a digest of all the words that are not the marker's to change."""
    stamp = STAMP.search(text)
    if stamp and int(stamp[1]) > FORMAT:
        raise ValueError(f"{path} comes from a newer bubblelab; upgrade this one.")
    lines = text.split("\n")
    if not stamp and not any(HEADING.match(line) for line in lines):
        return {}, ""  # such as the plain list of answers that an earlier release wrote
    found: list[tuple[str, Entry]] = []  # each with its place
    above_its_mark: dict[str, str] = {}  # the place of each entry whose line `Mark:` has not come yet
    entry = None
    fixed: list[str] = []
    for number, line in enumerate(lines, 1):
        place = f"{path}, line {number}"
        typed = FIELD.match(line)
        if heading := HEADING.match(line):
            if heading[2].strip():
                raise _misplaced(place, heading[2])
            entry = Entry(heading[1])
            found.append((place, entry))
            above_its_mark[entry.code] = place
        elif line.rstrip() == RULE:
            entry = None
        elif entry and typed and typed[1].lower() == "mark":
            if not above_its_mark.pop(entry.code, None):
                raise ValueError(f"{place}: answer {entry.code} has a second mark; keep one.")
            entry.points = _points(typed[2].strip(), place)
            continue
        elif entry and (typed or (entry.comment and entry.code not in above_its_mark)):
            entry.comment += f"{typed[2].strip() if typed else line.rstrip()}\n"
            continue
        elif typed:
            raise ValueError(f"{place}: this line belongs to no answer; restore the heading above it.")
        elif entry and entry.code in above_its_mark and line.startswith(("    ", "\t", ">")):
            entry.answer += "" if line.startswith(">") else f"{line.removeprefix('    ')}\n"
        elif entry and line.strip():
            raise _misplaced(place, line)
        elif entry:
            entry.answer += "\n"
        fixed += STAMP.sub("", line).split()
    for place in above_its_mark.values():
        raise ValueError(f"{place}: this answer has no line that starts with Mark:; restore it.")
    return _joined(found), digest(" ".join(fixed))[:12]


def _joined(found: list[tuple[str, Entry]]) -> dict[str, Entry]:
    """The file may be several markers' copies, one after another."""
    entries: dict[str, Entry] = {}
    for place, entry in found:
        first = entries.setdefault(entry.code, Entry(entry.code, entry.answer.strip("\n")))
        if entry.points is not None:
            if first.points not in (None, entry.points):
                raise ValueError(f"{place}: answer {entry.code} has another mark above; keep one.")
            first.points = entry.points
        if entry.comment.strip() not in first.comment:
            first.comment = f"{first.comment}\n{entry.comment}".strip()
    return entries


def _points(text: str, place: str) -> float | None:
    if not text:
        return None
    mark = MARK.fullmatch(text)
    if not mark or (points := float(mark[1].replace(",", "."))) > POINTS:
        raise ValueError(
            f"{place}: {text[:40]!r} is not a mark. Type a number from 0 to {POINTS} with at most two "
            "decimals, or nothing; words go after Comment:."
        )
    return int(points) if points.is_integer() else points


def _misplaced(place: str, text: str) -> ValueError:
    return ValueError(
        f"{place}: {text.strip()[:40]!r} is out of place. A mark goes after Mark: on the same line, and "
        "words go after Comment:."
    )
