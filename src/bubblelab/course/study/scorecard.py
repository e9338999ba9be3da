"""A lab's results while it is open: recorded, kept in step with the answers, and saved."""

import stat
import sys
from dataclasses import replace
from pathlib import Path

from ...tables import table
from ..exercise import Exercise
from ..fingerprints import Namespace, fingerprint, first_fingerprint
from ..handout.start_page import update_start_page
from ..labs import LabId
from ..progress import NewerFormat, Result, progress_path, read_results, write_results


class Scorecard:
    """With no `folder`, or once its file proves unusable, the results last as long as this object."""

    def __init__(self, lab: LabId, folder: Path | None) -> None:
        self.lab = lab
        self.folder = folder
        self.results: dict[str, Result] = {}
        self._said: set[str] = set()

    def record(self, name: str, result: Result) -> None:
        self._load()
        self.results[name] = result
        self._save()

    def forget(self, name: str) -> None:
        self._load()
        if self.results.pop(name, None):
            self._save()

    def refresh(self, namespace: Namespace, seed: int) -> None:
        """Mark the results whose answers have changed, and unmark those that were changed back."""
        self._load()
        judged = {name: _refreshed(result, namespace, seed) for name, result in self.results.items()}
        if judged != self.results:
            self.results = judged
            self._save()

    def summarize(self, exercises: dict[str, Exercise]) -> None:
        lines = []
        for name, exercise in exercises.items():
            result = self.results.get(name)
            points = exercise.points if result and result.counts else 0
            lines.append((name, points, exercise.points, _verdict(result)))
        print_points(lines)

    def _load(self) -> None:
        if self.folder is None:
            return
        try:
            self.results |= read_results(self.folder, self.lab)
        except (NewerFormat, OSError) as error:
            self._stop_saving(error)
        except ValueError:
            path = progress_path(self.folder, self.lab)
            self._say(f"{path.name} is damaged, so earlier results are lost. lab.check_all() restores them.")

    def _save(self) -> None:
        if self.folder is None:
            return
        path = progress_path(self.folder, self.lab)
        try:
            if path.exists() and not path.stat().st_mode & stat.S_IWUSR:
                raise PermissionError(f"{path} is read-only.")
            write_results(self.folder, self.lab, self.results)
        except OSError as error:
            self._stop_saving(error)
            return
        try:
            update_start_page(path.parent.parent)
        except OSError as error:
            self._say(f"Your results are saved, but the start page could not be written: {error}")

    def _stop_saving(self, reason: Exception) -> None:
        self._say(f"Your results will not outlast this kernel: {reason}")
        self.folder = None

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            print(message, file=sys.stderr)


def print_points(lines: list[tuple[str, int, int, str]]) -> None:
    """Each line has an exercise's name, its points, its possible points and a verdict."""
    earned = sum(line[1] for line in lines)
    total = ("total", earned, sum(line[2] for line in lines), "and the written answer, which a person marks")
    rows = [
        [name, f"{points:2} / {possible}", verdict] for name, points, possible, verdict in [*lines, total]
    ]
    print(table(rows, left=(0, 1, 2)))


def _verdict(result: Result | None) -> str:
    if result is None:
        return "unanswered, or not checked"
    if result.stale:
        return "stale: check it again, for it or something that it uses has changed"
    return "passed" if result.passed else "not yet"


def _refreshed(result: Result, namespace: Namespace, seed: int) -> Result:
    """A name that is not defined, as after a restart, changes nothing either way."""
    prints = dict(result.fingerprints)
    changed = result.seed != seed
    for name in prints.keys() & namespace.keys():
        now = fingerprint(name, namespace)
        if prints[name] == now or prints[name] == first_fingerprint(name, namespace):
            prints[name] = now
        else:
            changed = True
    may_still_differ = result.stale and not prints.keys() <= namespace.keys()
    return replace(result, fingerprints=prints, stale=changed or may_still_differ)
