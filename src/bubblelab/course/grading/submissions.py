"""Find the notebooks among files, folders and zips. They are only read, and no zip is unpacked to disk."""

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from ...files import MAX_FILE_BYTES
from ..notebook import Notebook, parse

CLUTTER = {"__MACOSX", "__pycache__"}
MAX_NESTING = 3  # an LMS's zip holds each student's own zip
Opener = Callable[[], IO[bytes]]


def find(paths: Iterable[Path], ignored: list[str]) -> list[Notebook]:
    """The submissions, in a steady order. The names of other files are added to `ignored`."""
    found: list[Notebook] = []
    paths = list({path.resolve(): path for path in paths}.values())
    for path in paths:
        if path.is_dir():
            for file in sorted(file for file in path.rglob("*") if file.is_file()):
                if not _is_clutter(file.relative_to(path).parts):
                    name = file if len(paths) > 1 else file.relative_to(path)
                    found += _look_in(name.as_posix(), partial(_open_binary, file), ignored)
        elif path.is_file():
            found += _look_in(str(path), partial(_open_binary, path), ignored, named=True)
        else:
            raise ValueError(f"There is no file or folder called {path}.")
    if not found:
        raise ValueError(f"There are no notebooks in {', '.join(map(str, paths))}.")
    return found


def _look_in(
    name: str, opener: Opener, ignored: list[str], named: bool = False, depth: int = 0
) -> list[Notebook]:
    name = name.encode(errors="replace").decode()
    try:
        with opener() as file:
            if name.lower().endswith(".zip") and depth < MAX_NESTING:
                with zipfile.ZipFile(io.BytesIO(_limited(file)) if depth else file) as archive:
                    return list(_look_in_zip("" if named else f"{name}/", archive, ignored, depth))
            start = file.read(4096)
            renamed = b'"cells"' in start or b'"nbformat"' in start
            if named or renamed or ".ipynb" in PurePosixPath(name).name.lower():
                return [parse(name, start + _limited(file))]
    except Exception as error:  # zipfile alone raises half a dozen kinds, and no file may stop the batch
        return [Notebook(name, problem=f"The file cannot be read: {error}")]
    ignored.append(name)
    return []


def _look_in_zip(prefix: str, archive: zipfile.ZipFile, ignored: list[str], depth: int) -> Iterator[Notebook]:
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        name = member.filename
        with suppress(UnicodeError):  # many tools write UTF-8 names without saying so
            name = name.encode("cp437").decode()
        name = name.replace("\\", "/")
        if not member.is_dir() and not _is_clutter(PurePosixPath(name).parts):
            yield from _look_in(prefix + name, partial(archive.open, member), ignored, depth=depth + 1)


def _open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def _limited(file: IO[bytes]) -> bytes:
    data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB.")
    return data


def _is_clutter(parts: Iterable[str]) -> bool:
    return any(part in CLUTTER or (part.startswith(".") and part != "..") for part in parts)
