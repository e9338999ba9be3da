"""The start page in JupyterLab."""

import pytest
from playwright.sync_api import expect

from bubblelab.course import labs
from bubblelab.course.progress import Result
from bubblelab.course.study.scorecard import Scorecard

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]


def test_reloading_the_open_page_shows_a_new_result(lab, course, open_notebook):
    open_notebook("start.ipynb")
    row = lab.locator(".jp-RenderedMarkdown tr:visible", has_text="lab 7")
    expect(row).to_contain_text("0 / 20")
    first, *_ = labs.exercises(7).values()
    Scorecard(7, course / "labs").record(first.name, Result(True, 0, {}))
    lab.click(".lm-MenuBar-itemLabel:text-is('File')")
    lab.get_by_role("menuitem", name="Reload Notebook from Disk").click()
    expect(row).to_contain_text(f"{first.points} / 20")
