"""Paths that are written in strings, where a move breaks them with no import error."""

import re
import runpy
import sys
import tomllib
from importlib.metadata import EntryPoint

import pytest
from helpers import ROOT

from bubblelab import cli, locations
from bubblelab.teaching.gradescope import autograder
from bubblelab.teaching.release.project import PYPROJECT

PACKAGE = ROOT / "src" / "bubblelab"


def test_the_locations_are_the_checkouts():
    assert locations.PACKAGE.samefile(PACKAGE)
    assert locations.MATERIALS.samefile(ROOT)


def test_a_wheel_puts_the_materials_where_they_are_looked_for(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    included = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    for target in included.values():
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / target).touch()
    installed = {"__file__": str(tmp_path / "bubblelab" / "locations.py")}
    exec((PACKAGE / "locations.py").read_text(), installed)
    assert {path.name for path in installed["MATERIALS"].iterdir()} == {
        "notebooks",
        "labs",
        "docs",
        "LICENSE",
    }


@pytest.mark.parametrize(
    "text",
    [(ROOT / "pyproject.toml").read_text(), PYPROJECT.format(version="1", python="3.11", dependencies="[]")],
    ids=["checkout", "edition"],
)
def test_the_command_points_at_main(text):
    target = tomllib.loads(text)["project"]["scripts"]["bubblelab"]
    assert EntryPoint("bubblelab", target, "console_scripts").load() is cli.main


def test_the_autograders_script_names_a_module_that_writes_results(tmp_path, monkeypatch):
    (module,) = re.findall(r"python -m (\S+)", (autograder.TEMPLATES / "run_autograder").read_text())
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "settings.json").write_text(
        '{"labs": [0], "seed": 0, "hidden_seed": 1, "timeout": 9, '
        '"part_marks": false, "per_student": false, "minutes": 10}'
    )
    monkeypatch.setattr(sys, "argv", [module, str(tmp_path)])
    monkeypatch.delitem(sys.modules, module, raising=False)
    runpy.run_module(module, run_name="__main__")
    assert "No notebook for lab 0" in (tmp_path / "results" / "results.json").read_text()
