"""A student, and the ways of writing a name."""

import re
import unicodedata
from dataclasses import dataclass, field

UNMARKED = str.maketrans("łøđı", "lodi")  # Unicode takes none of these for a letter with an accent


@dataclass(frozen=True)
class Student:
    name: str = ""
    id: str = ""  # the institution's, where the roster has it
    login: str = ""
    email: str = ""
    canvas_id: str = ""
    moodle_id: str = ""  # the participant's number, which differs from one assignment to the next
    submitted: str = ""  # the time, as the roster writes it
    record: dict[str, str] = field(default_factory=dict, compare=False)  # their line of the roster

    @property
    def ids(self) -> list[str]:
        """Whatever they might type when asked for their ID."""
        known = [self.id, self.login, self.email, self.email.partition("@")[0], self.canvas_id]
        return [each for each in known if each]

    def is_same_as(self, other: "Student") -> bool:
        """In another run, which may have had another roster, or none."""
        if self.record and other.record and not (self.id or other.id):
            return self.name == other.name
        numbers = [(self.id, other.id), (self.canvas_id, other.canvas_id), (self.moodle_id, other.moodle_id)]
        return any(mine and mine == theirs for mine, theirs in numbers)


def words(text: str) -> list[str]:
    """Without case, accents or punctuation, which each system treats in its own way."""
    letters = unicodedata.normalize("NFKD", text.casefold().translate(UNMARKED))
    return re.findall(r"[^\W_]+", "".join(each for each in letters if not unicodedata.combining(each)))


def squeezed(text: str) -> str:
    return "".join(words(text))


def spellings(name: str) -> set[str]:
    """With the family name first or last: "Student A" gives "studenta" and "astudent"."""
    parts = words(name)
    return {"".join(parts[start:] + parts[:start]) for start in range(len(parts))}
