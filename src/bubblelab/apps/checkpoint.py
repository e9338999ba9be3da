"""The file in which `bubblelab train` keeps a run. docs/reference/formats.md describes it."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..files import replacing

KIND = "bubblelab checkpoint"
VERSION = 1


@dataclass(frozen=True)
class Recipe:
    """All that decides the losses. How the work is split does not, so a run may resume under another."""

    text: str = "default"  # or the SHA-256 of the user's text
    blocks: int = 8
    width: int = 64
    length: int = 64
    batch: int = 16
    lr: float = 3e-3
    seed: int = 0
    bf16: bool = False


@dataclass(frozen=True)
class Checkpoint:
    recipe: Recipe
    losses: list[float]  # one for each step so far
    model: dict[str, torch.Tensor]
    optimizer: dict[str, dict[str, Any]]


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Two runs at once would replace each other's saves. The lock ends with its process."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another run is using {path}; give this one its own --checkpoint.") from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def save(checkpoint: Checkpoint, path: Path) -> None:
    contents = {"kind": KIND, "version": VERSION, **vars(checkpoint), "recipe": asdict(checkpoint.recipe)}
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(contents, file)


def load(path: Path) -> Checkpoint:
    refusal = ValueError(f"{path} is not a bubblelab checkpoint, or is damaged; give another --checkpoint.")
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not look at the checksums
        contents = torch.load(path, map_location="cpu", weights_only=True)  # data only: no code can run
    except PermissionError:
        raise
    except Exception:
        raise refusal from None
    if damaged or not isinstance(contents, dict) or contents.get("kind") != KIND:
        raise refusal
    if contents.get("version") != VERSION:
        raise ValueError(
            f"{path} has format {contents.get('version')}, and this bubblelab reads {VERSION}; upgrade it."
        )
    try:
        return Checkpoint(
            Recipe(**contents["recipe"]), contents["losses"], contents["model"], contents["optimizer"]
        )
    except (KeyError, TypeError):
        raise refusal from None
