"""Read the text files that users bring, however an editor saved them, and write files whole or not at all."""

import codecs
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

MAX_FILE_BYTES = 256 * 2**20
MAX_JSON_BYTES = 16 * 2**20
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
CONTROL = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1a\x1b"))


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text, with no byte-order mark and with plain line feeds."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file." if path.exists() else f"There is no file called {path}.")
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} has {size / 2**20:,.0f} MiB, and the limit is {limit / 2**20:,.0f} MiB.")
    text = decode(path.read_bytes(), str(path))
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text


def read_json(path: Path) -> Any:
    text = read_text(path, MAX_JSON_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None


def decode(data: bytes, name: str) -> str:
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding).lstrip("\ufeff").rstrip("\x1a")
        except UnicodeError:
            continue
        start = text[:4096].encode()
        if "\0" not in text and len(start.translate(None, CONTROL)) >= 0.98 * len(start):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError(f"{name} is not plain text, or is damaged; save it as text in UTF-8.")


def _likely_encodings(data: bytes) -> list[str]:
    for encoding, marks in BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            return [encoding]
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > len(data[:4096]) / 4:  # Latin letters in UTF-16 with no mark
        return ["utf-16-be" if even > odd else "utf-16-le"]
    # Notepad's "ANSI" is the fallback, unless this is plainly UTF-8 with a damaged character.
    return ["utf-8", "cp1252"] if data.decode(errors="ignore").isascii() else ["utf-8"]


def require_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after the work is done."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: {path.parent} is not a folder that you can write to.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then takes `path`'s place in one step."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # left by runs that were killed
        if (pid := stale.suffixes[-2][1:]).isdigit() and not psutil.pid_exists(int(pid)):
            stale.unlink(missing_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
