"""The zip that Gradescope builds an autograder from. It holds the hidden seed, so it is not for students."""

import json
import stat
import sys
import tempfile
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

from ...course.labs import LabId
from ...files import read_json, read_text, replacing
from ..marking.grade import Rules
from ..release import pins
from ..release.project import write_project

TEMPLATES = Path(__file__).parent / "templates"
SCRIPTS = ("setup.sh", "run_autograder")
UNIX = 3  # the zip format's number for the system whose file modes an entry holds


@dataclass(frozen=True, kw_only=True)
class Settings(Rules):
    """settings.json. It is only ever read by the copy of this package that lies beside it in the zip."""

    labs: list[LabId]
    minutes: float


def read_settings(source: Path) -> Settings:
    return Settings(**read_json(source / "settings.json"))


def write_autograder(path: Path, settings: Settings) -> None:
    build = "+cpu" if pins.pin("torch") else ""
    texts = {
        "settings.json": json.dumps(asdict(settings)),
        "python-version": f"3.{sys.version_info.minor}\n",
        "requirements.txt": f"{pins.requirement('torch')}{build}\n",
        **{script: read_text(TEMPLATES / script) for script in SCRIPTS},
    }
    with tempfile.TemporaryDirectory() as scratch, replacing(path) as draft:
        write_project(Path(scratch), settings.labs, settings.seed, settings.per_student)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for file in sorted(Path(scratch).rglob("*")):
                archive.write(file, file.relative_to(scratch))
            # Straight into the zip, since a file on Windows has no mode, and line ends that bash misreads.
            for name, text in texts.items():
                entry = zipfile.ZipInfo(name)
                entry.create_system = UNIX
                entry.external_attr = (stat.S_IFREG | (0o755 if name in SCRIPTS else 0o644)) << 16
                archive.writestr(entry, text)
