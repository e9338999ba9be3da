"""The results of a learner's checks, kept in a file beside the labs. No grader reads it.

There is one file for each lab, so that two open labs never write over each other's results.
"""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from ..files import read_json, replacing
from .labs import LabId, added, exercises

VERSION = 1


@dataclass(frozen=True)
class Result:
    """The latest check of one exercise."""

    passed: bool
    seed: int
    fingerprints: dict[str, str]  # of the answer and of each thing of the learner's that it uses, by name
    stale: bool = False  # one of those, or the seed, has changed since

    @property
    def counts(self) -> bool:
        return self.passed and not self.stale


@dataclass(frozen=True)
class Progress:
    earned: int
    possible: int
    next_exercise: str | None  # the first that has not earned its points
    problem: str = ""  # why the saved results could not be read


class NewerFormat(ValueError):
    """A later release wrote the file, so this one must leave it alone."""


def read_progress(folder: Path, lab: LabId, checked: Collection[str] = ()) -> Progress:
    """How far the learner whose labs are in `folder` has come. A file that cannot be read earns nothing.

    `checked` has the names that the notebook checks. Without it, those of the results stand in.
    """
    try:
        results, problem = read_results(folder, lab), ""
    except (ValueError, OSError) as error:
        results, problem = {}, str(error)
    points = {name: exercise.points for name, exercise in exercises(lab, checked or results).items()}
    done = [name for name in points if name in results and results[name].counts]
    next_exercise = next((name for name in points if name not in done), None)
    return Progress(sum(points[name] for name in done), sum(points.values()), next_exercise, problem)


def progress_path(folder: Path, lab: LabId) -> Path:
    return folder / f".progress-{lab}.json"


def read_results(folder: Path, lab: LabId) -> dict[str, Result]:
    path = progress_path(folder, lab)
    if not path.exists():
        return {}
    match read_json(path):
        case {"version": int(version)} if version > VERSION:
            raise NewerFormat(f"{path} comes from a newer bubblelab; upgrade this one.")
        case {"version": int(), "results": dict(entries)}:
            results = {name: _result(entry, path) for name, entry in entries.items()}
            for name, check in added.digests(lab).items():
                if entries.get(name, {}).get("check", check) != check:  # it has been corrected since
                    del results[name]
            return results
    raise ValueError(f"{path} is damaged.")


def write_results(folder: Path, lab: LabId, results: dict[str, Result]) -> None:
    entries = {name: asdict(result) for name, result in results.items()}
    for name, check in added.digests(lab).items():
        if name in entries:
            entries[name]["check"] = check
    document = {"kind": "bubblelab progress", "version": VERSION, "lab": lab, "results": entries}
    with replacing(progress_path(folder, lab)) as draft:
        draft.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _result(entry: object, path: Path) -> Result:
    match entry:
        case {"passed": bool(passed), "seed": int(seed), "fingerprints": dict(prints), "stale": bool(stale)}:
            return Result(passed, seed, prints, stale)
    raise ValueError(f"{path} is damaged.")
