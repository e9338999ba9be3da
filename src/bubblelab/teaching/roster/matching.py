"""Find a student on the roster, by a download's signature or by the words of a name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import date

from .students import Student, spellings, squeezed, words

SHORTEST_PART = 3  # a shorter ID inside a longer name is chance: the 3 of "lab 3"
FIRST_YEAR = 2026  # of this course. Past years stay in doubt, or a later regrade would take a date for an ID
SUFFIX = re.compile(r"\.(ipynb|zip|py)$")
Students = tuple[Student, ...]


class Directory:
    def __init__(self, students: Students) -> None:
        self.students = students
        self._by_name: dict[str, list[Student]] = defaultdict(list)
        self._by_id: dict[str, list[Student]] = defaultdict(list)
        for student in students:
            for spelling in spellings(student.name):
                self._by_name[spelling].append(student)
            ids = [words(each) for each in student.ids]
            for spelling in {*map("".join, ids), *map(_as_id, ids)} - {""}:
                self._by_id[spelling].append(student)

    def signed_as(self, signed: Student) -> Students:
        """By the system's own number or login where the roster has those, and else by the whole name."""
        if signed.canvas_id and any(each.canvas_id for each in self.students):
            return tuple(each for each in self.students if each.canvas_id == signed.canvas_id)
        if signed.login:
            return tuple(each for each in self.students if signed.login in map(str.casefold, each.ids))
        if signed.moodle_id and (same := [s for s in self.students if s.moodle_id == signed.moodle_id]):
            return tuple(same)
        named = self._exactly(words(signed.name))
        numbered = tuple(each for each in self.students if each.id == signed.id)
        if signed.moodle_id:  # it is no student's ID, so it can only tell namesakes apart
            namesake = tuple(each for each in named if each in numbered)
            return namesake or named or agreed(self.mentions(signed.name, names=False))
        return agreed([each for each in (named, numbered) if each])

    def with_id(self, text: str) -> Students:
        return tuple(self._by_id.get(squeezed(text), ()))

    def mentions(self, text: str, names: bool = True) -> list[Students]:
        """Who fits each run of whole words that is an ID or a whole name, and is not part of a longer one."""
        parts = words(SUFFIX.sub("", text))
        years = years_in(text)
        runs = {}
        for start in range(len(parts)):
            for end in range(start + 1, len(parts) + 1):
                telling = len("".join(parts[start:end])) >= SHORTEST_PART or end - start == len(parts)
                telling &= not (end == start + 1 and parts[start] in years)
                if telling and (students := self._exactly(parts[start:end], names)):
                    runs[frozenset(range(start, end))] = students
        return [students for run, students in runs.items() if not any(run < other for other in runs)]

    def _exactly(self, parts: list[str], names: bool = True) -> Students:
        named = self._by_name.get("".join(parts), []) if names else []
        return tuple(dict.fromkeys([*self._by_id.get(_as_id(parts), []), *named]))


def years_in(text: str) -> set[str]:
    """Words that may date the work, as in "lab3 fall 2027", and so are no ID. In "lab3_2027" it is one."""
    parts = words(SUFFIX.sub("", text))
    years = set(map(str, range(FIRST_YEAR, date.today().year + 2))).intersection(parts)
    is_plain = re.fullmatch(r"(lab ?\d+|project)?", " ".join(part for part in parts if part not in years))
    return set() if is_plain and len(years) == 1 else years


def _as_id(parts: list[str]) -> str:
    """A number is never joined to the word beside it: "week 1 - 03_1f1b" does not hold the ID 103."""
    return re.sub(r"(?<=\D) (?=\D)", "", " ".join(parts))


def agreed(mentions: Sequence[Students]) -> Students:
    """Those whom every mention fits, or else all whom any does. No mention outranks another."""
    anyone = tuple(dict.fromkeys(student for students in mentions for student in students))
    return tuple(each for each in anyone if all(each in students for students in mentions)) or anyone
