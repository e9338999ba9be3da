"""Keep a run's weights and optimizer state on disk: now and then, and when it ends."""

import atexit
import shutil
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ..processes.failures import Failure
from ..processes.pool import Pool
from ..processes.torchrun import TorchrunPool
from ..training.rank import Rank
from .users_line import warn_user

AnyPool = Pool[Rank] | TorchrunPool[Rank]

PREFIX = "bubblelab-weights-"
MOST_SECONDS = 300  # of training between two snapshots
RARITY = 100  # they come sooner if training has lasted this many times as long as one takes
BYTES_A_SECOND = 200e6  # a slow disk, to guess the time of the first
LEAST_SECONDS = 0.05
DEAR_SECONDS = 60  # of training. So much is not deleted if the caller has never taken the weights.
HOW_TO_LOAD = "Load each rank's weights-*.pt with model.load_state_dict(torch.load(file), strict=False)."


class Snapshots:
    """Only the newest is kept. It is deleted with this object, unless it has been named to the user."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.updates = 0  # that it holds
        self.is_whole = False  # under torchrun, a process writes only its own rank's files
        self.seconds = LEAST_SECONDS  # that it took
        self.taken_at: float | None = None
        self.last_update_at: float | None = None
        self.trained_seconds = 0.0
        self.given = 0  # the update whose weights the caller has last been given
        self.ended_alone = False  # under torchrun, so that no other process can say that it wants this part
        self._delete: weakref.finalize | None = None
        self._open_files: dict[Path, BinaryIO] = {}  # these outlast their folder

    @property
    def may_be_missed(self) -> bool:
        """If so, it stays when the script ends."""
        if self.ended_alone:
            return self.given < self.updates
        return not self.given and self.trained_seconds > DEAR_SECONDS

    def expect(self, state_bytes: int) -> None:
        self.seconds = LEAST_SECONDS + state_bytes / BYTES_A_SECOND

    def after_update(self, pool: AnyPool, updates: int, now: float) -> None:
        """`now` is by one rank's clock, so that under torchrun all processes decide alike."""
        step = now - (self.last_update_at or now)
        self.last_update_at = now
        self.trained_seconds += step
        self.taken_at = self.taken_at or now
        since = now - self.taken_at
        if since < RARITY * self.seconds and since + step < MOST_SECONDS:
            return
        start = time.monotonic()
        self.take(pool, updates)
        self.seconds = max(LEAST_SECONDS, *pool.gather(time.monotonic() - start))
        self.taken_at = now

    def take(self, pool: AnyPool, updates: int, otherwise: str = "") -> bool:
        if problem := self._take(pool, updates):
            where = f"in {tempfile.gettempdir()}, which may be full"
            warn_user(f"No snapshot of the weights could be saved {where}: {problem}.{otherwise}")
        return not problem

    def link_all_parts(self, pool: AnyPool) -> bool:
        """Where torchrun's processes share a disk, give each one's folder the others' files too."""
        assert self.folder
        files = [file for own in pool.gather(list(self.folder.iterdir())) for file in own]
        with suppress(OSError):
            for file in files:
                if file.parent != self.folder:
                    (self.folder / file.name).hardlink_to(file)
        self.is_whole = all(pool.gather(all((self.folder / file.name).exists() for file in files)))
        return self.is_whole

    def load(self, name: str, rank: int) -> Any:
        assert self.folder
        path = self.folder / f"{name}-{rank}.pt"
        if file := self._open_files.get(path):
            file.seek(0)
        elif not self.folder.exists():
            raise RuntimeError(f"This pipeline is closed, and the files it left in {self.folder} are gone.")
        # This run wrote it, in a folder that only its user can open. A layer's extra state may be any object.
        return torch.load(file or path, weights_only=False)

    def rescue(self, pool: AnyPool, updates: int, error: BaseException) -> None:
        """Save the last update if the workers still can."""
        problem = self._take(pool, updates) if getattr(error, "kind", "") != "killed" else "a worker has gone"
        self.keep_for(error, updates, problem)

    def keep_for(self, error: BaseException, updates: int, problem: str) -> None:
        """Leave the folder on disk, and add to the error how to get it."""
        if self.folder is None:
            error.add_note(
                f"The run's {updates} updates could not be kept ({problem}), and it had no snapshot yet."
            )
            return
        if isinstance(error, SystemExit):  # Python shows none of its notes
            self.leave("sys.exit has ended a pipeline's run.")
            return
        if not self._keep():
            return
        which = "trained so far"
        if self.updates < updates:
            which = f"of update {self.updates} of {updates} ({problem}, so this is the last snapshot)"
        how = "" if self.is_whole else ", if all processes call them"
        error.add_note(
            f"The weights {which} are kept: the pipeline's state_dict() and optimizer_state() still "
            f"work{how}. They are also {self._whereabouts()}"
        )
        atexit.register(_name_if_unseen, self.folder)

    def leave(self, why: str) -> None:
        """Leave the folder on disk, and say so once."""
        if self._keep():
            print(f"{why} The trained weights are {self._whereabouts()}", file=sys.stderr)

    def _whereabouts(self) -> str:
        others = "That is this process's part; each other one that keeps its part names a folder of its own. "
        return f"in {self.folder}, until you delete it. {'' if self.is_whole else others}{HOW_TO_LOAD}"

    def _keep(self) -> bool:
        """Leave the folder on disk. False if that has been done before."""
        if self._open_files:
            self.folder = Path(tempfile.mkdtemp(prefix=PREFIX))
            for path, file in self._open_files.items():
                file.seek(0)
                with (self.folder / path.name).open("wb") as copy:
                    shutil.copyfileobj(file, copy)
            self._open_files = {}
            return True
        return bool(self._delete and self._delete.detach())

    def unlink(self) -> None:
        """Keep it as open files alone, which the system frees even if this process is killed."""
        if self.folder and self._delete and self._delete.alive:
            self._open_files = {path: path.open("rb") for path in self.folder.iterdir()}
            for file in self._open_files.values():
                weakref.finalize(self, file.close)
            self._delete()

    def _take(self, pool: AnyPool, updates: int) -> str:
        """Returns what went wrong, if anything did. The earlier snapshot then stays."""
        try:
            folder = Path(tempfile.mkdtemp(prefix=PREFIX))
        except OSError as error:
            return str(error)
        delete = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for _ in range(2):  # an update may have been under way, which some ranks had finished
            answers = pool.run_on_side_thread(partial(Rank.save, folder=folder, updates=updates))
            saved = {answer for answer in answers if isinstance(answer, int)}
            if len(saved) < 2:
                break
        failure = next((answer for answer in answers if isinstance(answer, Failure)), None)
        if failure or None in answers or len(saved) != 1:
            delete()
            return failure.message if failure else "a worker does not answer"
        if self._delete:
            self._delete()
        self.folder, self.updates, self._delete = folder, saved.pop(), delete
        self.is_whole = not pool.has_other_callers
        return ""


def _name_if_unseen(folder: Path) -> None:
    """Python shows the notes of an error that ends the script, but not those of one that was caught."""
    shown = getattr(getattr(sys, "last_value", None), "__notes__", [])
    if folder.exists() and not any(str(folder) in note for note in shown):
        print(f"A run that an error ended has left its weights in {folder}.", file=sys.stderr)
