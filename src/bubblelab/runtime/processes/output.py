"""Carry what workers print to the parent's own streams, rank by rank, so the order is always the same."""

import os
import sys
from pathlib import Path

STREAMS = {"stdout": 1, "stderr": 2}
MAX_BYTES = 100_000  # for each rank, stream and job; a print in an endless loop must not flood a notebook


def redirect(folder: Path, rank: int) -> None:
    """In a worker. Replacing the descriptors also catches what C++ code prints."""
    for stream, descriptor in STREAMS.items():
        file = os.open(folder / f"{rank}.{stream}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(file, descriptor)
        os.close(file)
        setattr(sys, stream, os.fdopen(descriptor, "w", 1, "utf-8", "replace", closefd=False))


class Relay:
    """One stream of one worker, seen from the parent."""

    def __init__(self, folder: Path, rank: int, stream: str) -> None:
        self.rank = rank
        self.stream = stream
        self.path = folder / f"{rank}.{stream}"
        self.path.touch()
        self.shown = 0

    def keep_up(self) -> None:
        """While a job runs. Rank 0 comes first anyway, so its lines need not wait."""
        if self.path.stat().st_size > 2 * MAX_BYTES:
            os.truncate(self.path, MAX_BYTES + 1)
        if self.rank == 0:
            unseen = self._unseen()
            self._show(unseen[: unseen.rfind(b"\n") + 1])

    def finish(self) -> None:
        if size := self.path.stat().st_size:
            self._show(self._unseen())
            if size > MAX_BYTES:
                self._show(f"\n[rank {self.rank} printed more, which is left out]\n".encode())
            os.truncate(self.path, 0)
        self.shown = 0

    def _unseen(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(MAX_BYTES)[self.shown :]

    def _show(self, text: bytes) -> None:
        self.shown += len(text)
        lines = text.decode(errors="replace").splitlines(keepends=True)
        if wanted := "".join(line for line in lines if not line.startswith("[Gloo] Rank")):
            print(wanted, end="", file=getattr(sys, self.stream), flush=True)
