"""Say whose each file is. Where two students fit, neither is chosen."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from .downloads import sign
from .matching import Directory, Students, agreed, years_in
from .roster import Roster
from .students import Student
from .submissions import File, Parts, with_helpers

COPY = re.compile(r"-Copy\d+(?=\.ipynb$)")  # Jupyter's; "name (1)" may well be another student's download
LEADING_ZEROS = re.compile(r"(?<![^\W_])0+")
WORK = (".pdf", ".py", ".docx", ".html", ".gz", ".tgz", ".tar", ".rar", ".7z")  # handed in for a notebook


@dataclass
class Owner:
    """A student, or failing that a folder or a file that stands for one."""

    student: Student
    files: list[File] = field(default_factory=list)
    listed: bool = False  # on the roster
    doubt: str = ""
    candidates: Students = ()  # those on the roster who fit equally well
    places: set[str] = field(default_factory=set)  # the files or folders that give their name and no ID


@dataclass(frozen=True)
class _Layout:
    """Of one folder or zip that was given."""

    wrappers: int  # how many folders lie around everything
    has_loose_notebooks: bool  # then a folder of pictures or data is no student
    is_one_students: bool


@dataclass(frozen=True)
class _Match:
    students: Students
    named_by: tuple[Parts, ...] = ()  # the folders and the file whose names say so, from the top down
    has_id: bool = True  # or only a name


def assign(files: list[File], roster: Roster) -> list[Owner]:
    """Every student on the roster, in its order, then the owners of what is left, but for the staff."""
    directory, staff = Directory(roster.students), Directory(roster.staff)
    sources = defaultdict(list)
    for file in sign(files, [each.login for each in (*roster.students, *roster.staff)]):
        signer = file.signature and file.signature.student
        if not signer or directory.signed_as(signer) or not staff.signed_as(signer):
            sources[file.source].append(file)
    listed = {student: Owner(student, listed=True) for student in roster.students}
    others: dict[object, Owner] = {}
    layouts = {source: _layout(its_files, len(sources) == 1) for source, its_files in sources.items()}
    for its_files, layout in zip(sources.values(), layouts.values()):
        matches = _match_all(its_files, layout, directory)
        shared = _claimed_twice(its_files, matches)
        for file, match in zip(its_files, matches):
            if len(match.students) == 1 and match.students[0] not in shared:
                owner = listed[match.students[0]]
                if file.notebook and not match.has_id:
                    owner.places.add(match.named_by[0][-1])
                if file.signature and file.signature.student.canvas_id:
                    owner.student = replace(owner.student, canvas_id=file.signature.student.canvas_id)
            else:
                key, student = _stand_in(file, layout)
                doubt = _doubt(file, match.students, directory) if roster.students else ""
                owner = others.setdefault(key, Owner(student, doubt=doubt, candidates=match.students))
            owner.files.append(file)
    return _with_helpers([*listed.values(), *others.values()], layouts)


def _match_all(files: list[File], layout: _Layout, directory: Directory) -> list[_Match]:
    """A folder around everything counts, unless the notebooks in it name several students."""
    matches = [_match(file, layout.wrappers, directory) for file in files]
    if len({match.students for file, match in zip(files, matches) if file.notebook and match.students}) < 2:
        matches = [_match(file, 0, directory) for file in files]
    # A folder that names one student, and holds another's notebook, is no sign of whose the rest are.
    disputed = {
        match.named_by[:1]: match.students
        for file, match in zip(files, matches)
        if file.notebook and len(match.named_by) > 1 and len(match.students) > 1
    }
    return [replace(match, students=disputed.get(match.named_by, match.students)) for match in matches]


def _match(file: File, wrappers: int, directory: Directory) -> _Match:
    """By the download's signature, or else by every ID and name in the path, and the ID in the notebook."""
    if file.signature:
        return _Match(directory.signed_as(file.signature.student))
    parts = tuple(COPY.sub("", part) for part in file.edition or file.parts)
    named_by = tuple(
        parts[: end + 1] for end in range(wrappers, len(parts)) if directory.mentions(parts[end])
    )
    mentions = [students for place in named_by for students in directory.mentions(place[-1])]
    if file.notebook and (typed := directory.with_id(file.notebook.student or "")):
        return _Match(agreed([*mentions, typed]), (*named_by, file.parts))
    has_id = any(directory.mentions(place[-1], names=False) for place in named_by)
    return _Match(agreed(mentions), named_by, has_id)


def _with_helpers(owners: list[Owner], layouts: dict[Path, _Layout]) -> list[Owner]:
    """A notebook gets its owner's Python files, and those that name nobody in a folder that it has alone."""
    sharers = defaultdict(set)
    unnamed = defaultdict(list)
    for number, owner in enumerate(owners):
        for file in owner.files:
            if file.notebook:
                for folder in file.path.parents:
                    sharers[folder].add(number)
            elif file.code is not None and not (owner.listed or owner.candidates or file.signature):
                for folder in file.path.parents:
                    unnamed[folder].append(file)

    def beside(file: File) -> list[File]:
        if not file.notebook or file.signature or len(sharers[folder := file.path.parent]) > 1:
            return []
        is_at_the_top = len(file.parts) <= layouts[file.source].wrappers + 1  # where a folder is a student
        return [each for each in unnamed[folder] if each.path.parent == folder or not is_at_the_top]

    found = [[each for file in owner.files for each in beside(file)] for owner in owners]
    taken = {id(each) for files in found for each in files}
    for owner, helpers in zip(owners, found):
        files = [
            with_helpers(file, [*beside(file), *owner.files]) for file in owner.files if id(file) not in taken
        ]
        owner.files = [*files, *{id(each): each for each in helpers}.values()]
    return [owner for owner in owners if owner.files or owner.listed]


def _layout(files: list[File], is_only_source: bool) -> _Layout:
    depth = 0
    while len({file.parts[depth] for file in files if len(file.parts) > depth + 1}) == 1:
        if any(file.notebook and len(file.parts) == depth + 1 for file in files):
            break
        depth += 1
    notebooks = [file for file in files if file.notebook]
    is_one_students = not notebooks and (depth > 1 or not is_only_source)
    return _Layout(depth, any(len(file.parts) == depth + 1 for file in notebooks), is_one_students)


def _claimed_twice(files: list[File], matches: list[_Match]) -> set[Student]:
    """Those on the roster whom two different people in one download fit."""
    claims = defaultdict(set)
    for file, match in zip(files, matches):
        if len(match.students) == 1 and file.signature:
            claims[match.students[0]].add(file.signature.student)
    return {student for student, claimants in claims.items() if len(claimants) > 1}


def _stand_in(file: File, layout: _Layout) -> tuple[object, Student]:
    """What tells one owner from another where the roster does not, and what to call them."""
    if file.signature:
        return file.signature.student, file.signature.student
    student = Student(_folder_of(file, layout).removesuffix(".zip"))
    if file.edition:
        return (file.source, file.edition), student
    # A folder may be a whole section's, so its notebooks are never taken for one student's.
    return COPY.sub("", file.name) if file.notebook else (file.source, student), student


def _folder_of(file: File, layout: _Layout) -> str:
    """The folder or zip that stands for its owner, if any does."""
    if file.edition:
        return file.parts[min(layout.wrappers, len(file.edition) - 1)]
    if len(file.parts) > layout.wrappers + 1:
        is_work = file.notebook or file.name.lower().endswith(WORK)
        return file.parts[layout.wrappers] if is_work or not layout.has_loose_notebooks else ""
    if layout.is_one_students and len(file.parts) > layout.wrappers:
        return file.parts[layout.wrappers - 1]
    return ""


def _doubt(file: File, students: Students, directory: Directory) -> str:
    if not students and (year := next(filter(directory.with_id, sorted(years_in(file.name))), "")):
        return f"{year} may be a year or an ID. Rename it to its owner's ID alone, and grade again."
    if not students and directory.mentions(LEADING_ZEROS.sub("", file.name), names=False):
        return (
            "Its ID has leading zeros that the roster lacks; a spreadsheet drops them. Export that again, "
            "and grade under a new --csv."
        )
    if not students:
        return "It matches nobody on the roster. Rename it to its owner's ID, or add them, and grade again."
    named = " or ".join(f"{each.name} ({each.id})" for each in students)
    others = "" if len(students) > 1 else ", but so may another student's"
    return f"It may belong to {named}{others}. Rename it to its owner's ID, and grade again."
