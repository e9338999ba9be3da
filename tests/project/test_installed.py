"""The project as others get it: installed outside the checkout."""

import csv
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    (path,) = folder.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        assert not any(b"BEGIN SOLUTION" in archive.read(name) for name in archive.namelist())
        assert {"bubblelab/__init__.pyi", "bubblelab/py.typed"} <= set(archive.namelist())
    return path


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_demo_a_lesson_and_the_grader(source, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/bubblelab"
    run(python, "-m", "pip", "install", "--no-deps", source(tmp_path), cwd=tmp_path)
    # Dependencies are borrowed, to save gigabytes. A folder named in a .pth file brings no editable install.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import bubblelab; print(bubblelab.__file__)", cwd=tmp_path)

    assert "Interleaved" in run(command, "demo", "--steps", "2", cwd=tmp_path)
    assert (tmp_path / "bubblelab-demo.png").exists()
    run(command, "init", "course", cwd=tmp_path)
    assert (tmp_path / "course" / "labs" / "project.ipynb").exists()
    for folder in ("notebooks", "labs"):
        assert len(list(tmp_path.glob(f"course/{folder}/*.ipynb"))) == len(
            list(ROOT.glob(f"{folder}/*.ipynb"))
        )
    run(
        python,
        "-m",
        "pytest",
        "--nbval",
        "--nbval-current-env",
        "course/notebooks/01_naive.ipynb",
        cwd=tmp_path,
    )
    shutil.copy(ROOT / "solutions" / "01_naive.ipynb", tmp_path / "solved.ipynb")
    run(command, "grade", "solved.ipynb", "course/labs/01_naive.ipynb", "--csv", "grades.csv", cwd=tmp_path)
    assert [row["total"] for row in csv.DictReader((tmp_path / "grades.csv").read_text().splitlines())] == [
        "20",
        "0",
    ]
    run(command, "release", "edition", "--labs", "1", cwd=tmp_path)
    assert (tmp_path / "edition" / "labs" / "01_naive.ipynb").exists()
