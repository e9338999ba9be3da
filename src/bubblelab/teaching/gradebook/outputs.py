"""The files that grading writes, all named after the table, and how they take an earlier run's place."""

import itertools
from pathlib import Path

from ...course.digests import digest
from ...course.labs import PROJECT, LabId, lab_ids
from ...files import replacing


class Outputs:
    def __init__(self, table: Path) -> None:
        def beside(ending: str) -> Path:
            return table.with_name(f"{table.stem}-{ending}")

        self.table = table
        self.feedback = beside("feedback")
        self.sheet = beside("written.md")
        self.doubts = beside("doubts.csv")
        self.canvas = beside("canvas.csv")
        self.moodle = beside("moodle.csv")
        self.results = beside("results.json")
        self.journal = beside("unfinished.jsonl")
        self.kept = beside("kept")  # a folder for files that were edited, and then had to give way
        paths = list(vars(self).values())
        by_lab = [for_lab(main, lab) for main in (self.canvas, self.moodle) for lab in lab_ids()]
        self.imports = [self.canvas, self.moodle, *by_lab]
        self.paths = [*paths, *by_lab]


def for_lab(path: Path, lab: LabId) -> Path:
    return path.with_stem(f"{path.stem}-{lab if lab == PROJECT else f'lab{lab}'}")


def publish(
    texts: dict[Path, str], before: dict[str, str], outputs: Outputs
) -> tuple[dict[str, str], list[Path]]:
    """Write the files that have changed, and remove those of the last run that are no longer wanted.

    `before` has the digest of each file that the last run wrote, so any other content is a person's, and is
    moved to the folder `kept`. Returns the new digests, and the files that were moved.
    """
    folder = outputs.table.parent
    contents = {path: text.encode(errors="replace") for path, text in texts.items()}
    digests = {path.relative_to(folder).as_posix(): digest(data) for path, data in contents.items()}
    moved = []
    for path in dict.fromkeys([*contents, *outputs.imports, *(folder / name for name in before)]):
        name = path.relative_to(folder).as_posix()
        old, new = before.get(name), digests.get(name)
        if path.is_file():
            found = digest(path.read_bytes())
            if new and new in (old, found):
                continue
            if found != old:
                moved.append(_keep(path, outputs.kept))
        if new:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(contents[path])
        else:
            path.unlink(missing_ok=True)
    return digests, moved


def _keep(path: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    names = (folder / f"{path.stem}.{number}{path.suffix}" for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
