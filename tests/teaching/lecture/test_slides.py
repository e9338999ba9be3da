"""Slides hold what the lessons hold, in their order, with each answer after its question."""

import re
from html import unescape

import nbformat
import pytest
from helpers import ROOT
from nbformat.v4 import new_markdown_cell, new_notebook

from bubblelab.cli import main
from bubblelab.course.handout.materials import learners_copy
from bubblelab.teaching.lecture.slides import deck

LESSONS = sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))


@pytest.fixture(scope="module", params=LESSONS, ids=lambda path: path.stem)
def lesson(request):
    """Its cells, and its slides."""
    cells = nbformat.read(request.param, 4).cells
    return cells, re.findall(r"<section.*?</section>", deck(request.param), re.DOTALL)


def test_each_prediction_ends_a_slide_and_the_next_has_the_replies(lesson):
    cells, slides = lesson
    prompts = [cell.source for cell in cells if "**Predict" in cell.source]
    asking = [i for i, slide in enumerate(slides) if 'class="predict"' in slide]
    assert len(asking) == len(prompts) > 0
    for i, prompt in zip(asking, prompts):
        choices = re.findall(r"<summary>(.*?)</summary>", prompt)
        assert "".join(f"<li>{choice}</li>" for choice in choices) + "</ul></div>\n</div>" in slides[i]
        assert "Right." not in slides[i] and "No.<" not in slides[i]
        (right,) = re.findall(r"<summary>(.*?)</summary>\s*\*\*Right", prompt)
        assert re.findall(r'<li class="right">(.*?)<p>', slides[i + 1]) == [right]


def test_every_word_and_picture_is_there_in_order(lesson):
    cells, slides = lesson
    shown = iter(re.findall(r"[A-Za-z]+", unescape(re.sub(r"<[^>]*>", " ", "".join(slides)))))
    for cell in cells:
        if cell.cell_type == "markdown":
            text = re.sub(r"\$\$.*?\$\$|\$.*?\$|\]\(.*?\)|</?\w+>|```\w*", " ", cell.source, flags=re.DOTALL)
            assert all(word in shown for word in re.findall(r"[A-Za-z]+", text)), cell.source

    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    pictures = re.findall(r'<img alt="[^"]+" src="data:image/png;base64,([^"]+)"', "".join(slides))
    saved = [data["image/png"].strip() for data in outputs if "image/png" in data]
    assert list(dict.fromkeys(pictures)) == list(dict.fromkeys(saved))


def test_a_slide_that_speaks_of_a_picture_shows_one(lesson):
    _, slides = lesson
    for slide in slides:
        prose = re.sub(r"<pre.*?</pre>", "", slide, flags=re.DOTALL)
        if re.search(r"\b[Tt]he (\w+ )?(picture|timeline)\b", prose) and not re.search(
            'class="replies"|<h3>', slide
        ):
            assert "<img" in slide, prose


def test_no_maths_is_left_as_source_and_no_link_is_dead(lesson):
    _, slides = lesson
    prose = re.sub(r"<(pre|code).*?</\1>", "", "".join(slides), flags=re.DOTALL)
    assert "<math" in prose
    assert not re.findall(r"\$|\\[a-z]+|<details", prose)
    assert not re.findall(r'href="(?!https?:)', prose)


def test_what_follows_a_question_in_the_prose_is_not_on_its_slide(tmp_path):
    cells = [new_markdown_cell("# Title\n\nFirst.\n\nIs it free?\n\nNever.")]
    nbformat.write(new_notebook(cells=cells), tmp_path / "lesson.ipynb")
    _, asking, answering = deck(tmp_path / "lesson.ipynb").split("<section")
    assert "First." in asking and "Is it free?" in asking and "Never." in answering


def test_the_command_writes_the_core_and_keeps_a_deck_that_was_edited(tmp_path, capsys):
    assert main(["slides", str(tmp_path), "--no-code"]) == 0
    decks = sorted(tmp_path.iterdir())
    assert [path.stem for path in decks] == [path.stem for path in LESSONS[:5]]
    text = decks[2].read_text(encoding="utf-8")
    assert '<pre class="output">' in text and '<pre class="code">' not in text

    decks[2].write_text("mine")
    assert main(["slides", str(tmp_path), "--lessons", "2"]) == 2
    assert "02_gpipe.html exists" in capsys.readouterr().err
    assert decks[2].read_text() == "mine"


def test_a_lesson_that_does_not_exist_is_refused(tmp_path, capsys):
    assert main(["slides", str(tmp_path / "slides"), "--lessons", "1", "99"]) == 2
    assert "no lesson 99" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("path", LESSONS[:5], ids=lambda path: path.stem)
def test_a_deck_fits_its_slides_and_turns_with_no_network(chromium, tmp_path, path):
    file = tmp_path / "deck.html"
    file.write_text(deck(path), encoding="utf-8")
    with chromium.new_page(offline=True) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        overflowing = page.eval_on_selector_all(
            ".body, h2",
            """boxes => boxes
                .filter(b => b.scrollHeight > b.clientHeight + 1 || b.scrollWidth > b.clientWidth + 1)
                .map(b => b.parentElement.ariaLabel)""",
        )
        assert not overflowing

        for key, number in [("ArrowLeft", 1), ("Space", 2), ("PageDown", 3), ("ArrowLeft", 2)]:
            page.keyboard.press(key)
            assert page.locator("section:visible").get_attribute("aria-label") == f"Slide {number}"
        page.reload()
        assert page.locator("section:visible").get_attribute("aria-label") == "Slide 2"


def test_a_lesson_that_was_saved_without_its_results_is_refused(tmp_path):
    path = tmp_path / "lesson.ipynb"
    path.write_bytes(learners_copy(ROOT / "notebooks" / "02_gpipe.ipynb"))
    with pytest.raises(ValueError, match="no saved results"):
        deck(path)
