"""Give a learner a copy of the course, and keep it up to date without touching what they wrote."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from ...files import replacing
from ...locations import MATERIALS
from ..digests import digest
from . import materials
from .links import unlinked
from .origins import RECORD, RELEASED, Origins, fingerprint, read_origins, write_origins

REPLACED = ".replaced"  # the folder in which a refreshed notebook's old file is kept, with its outputs


@dataclass
class Outcome:
    """What became of each notebook, by its path in the learner's folder. The rest were up to date."""

    copied: list[str] = field(default_factory=list)  # it was missing
    refreshed: list[str] = field(default_factory=list)  # it was old, and not edited
    edited: list[str] = field(default_factory=list)  # kept, and the course has nothing newer
    outdated: list[str] = field(default_factory=list)  # kept, though the course's version differs
    beside: list[str] = field(default_factory=list)  # the course's version of an outdated one
    unreadable: list[str] = field(default_factory=list)  # kept, since it may still hold their work


def refresh(folder: Path, beside: bool = False) -> Outcome:
    """With `beside`, an outdated notebook gets the course's version next to it, under another name."""
    folder.mkdir(parents=True, exist_ok=True)
    origins = read_origins(folder / RECORD)
    released = read_origins(RELEASED)
    outcome = Outcome()
    for source in materials.all_notebooks():
        name = f"{source.parent.name}/{source.name}"
        target = folder / name
        newest = fingerprint(source)
        if newest is None:
            raise ValueError(f"The course's own {source} is not a readable notebook.")
        theirs = fingerprint(target)
        origin = origins.get(name, released.get(name))
        is_unedited = theirs in (origin, released.get(name))

        if not _is_taken(target):
            _write(target, materials.learners_copy(source))
            outcome.copied.append(name)
        elif theirs is None:
            outcome.unreadable.append(name)
            continue
        elif theirs == newest:
            pass
        elif is_unedited and not target.is_symlink():
            _put_away(target, folder / REPLACED / source.parent.name)
            _write(target, materials.learners_copy(source))
            outcome.refreshed.append(name)
        elif origin == newest:
            outcome.edited.append(name)
            continue
        else:
            outcome.outdated.append(name)
            if beside:
                outcome.beside.append(_copy_beside(source, target).relative_to(folder).as_posix())
            continue
        origins[name] = newest
    _refresh_manual(folder, origins)
    write_origins(folder / RECORD, origins)
    return outcome


def _refresh_manual(folder: Path, origins: Origins) -> None:
    """The lessons link to these pages. One that the learner has written in stays."""
    pages = materials.manual_pages()
    copied = {each.resolve() for each in [*pages, *materials.all_notebooks()]}
    for page in pages:
        name = page.relative_to(MATERIALS).as_posix()
        target = folder / name
        content = _with_live_links(page, copied).encode()
        newest = hashlib.sha256(content).hexdigest()
        theirs = hashlib.sha256(target.read_bytes()).hexdigest() if target.is_file() else None
        is_outdated = theirs is not None and theirs == origins.get(name) and theirs != newest
        if is_outdated or not _is_taken(target):
            _write(target, content)
            origins[name] = newest


def _with_live_links(page: Path, copied: set[Path]) -> str:
    text = page.read_text(encoding="utf-8")
    return unlinked(text, lambda file: (page.parent / file).resolve() not in copied)


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _write(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as draft:
        draft.write_bytes(content)


def _put_away(notebook: Path, folder: Path) -> None:
    """Its outputs may be the only trace of an experiment. The hash keeps one version from hiding another."""
    content = notebook.read_bytes()
    _write(folder / f"{notebook.stem}-{digest(content)[:8]}.ipynb", content)


def _copy_beside(source: Path, theirs: Path) -> Path:
    """To NAME-new.ipynb, or if that holds something else, to NAME-new-2.ipynb and so on."""
    target = theirs.with_stem(f"{theirs.stem}-new")
    number = 1
    while _is_taken(target) and fingerprint(target) != fingerprint(source):
        number += 1
        target = theirs.with_stem(f"{theirs.stem}-new-{number}")
    if not _is_taken(target):
        _write(target, materials.learners_copy(source))
    return target
