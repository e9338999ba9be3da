"""The serving explorer, and the answers that lesson 12 gives to its questions."""

import json

import pytest
from pages import block
from playwright.sync_api import expect

import bubblelab as bl
from bubblelab.view.live.catalog import open_app
from bubblelab.view.live.serving.app import ServingApp
from bubblelab.view.palette import BLUE, PINK
from bubblelab.view.plots.timeline import draw_timelines


def figures(**setting):
    return bl.explore_serving(**setting).figures


def test_the_gap_falls_with_the_chunk_size_but_the_first_token_is_soonest_in_the_middle():
    first_tokens, gaps, _ = zip(*(figures(chunk=2**power) for power in range(4, 11)))
    assert list(gaps) == sorted(gaps)
    assert min(first_tokens) < min(first_tokens[0], first_tokens[-1])


def test_on_one_stage_only_the_chats_gain_from_chunks():
    whole = figures(stages=1, chunk=1024)
    for chunk in [16, 128, 512]:
        chunked = figures(stages=1, chunk=chunk)
        assert chunked.first_token > whole.first_token and chunked.longest_gap < whole.longest_gap


def test_a_longer_prompt_widens_the_gap_at_the_same_chunk_size():
    assert figures(prompt=4096).longest_gap > 2 * figures(prompt=1024).longest_gap


def test_a_control_moves_the_figures_and_a_chunk_never_exceeds_the_prompt():
    widget = bl.explore_serving(chunk=512)
    widget.controls["prompt"].value = 256
    assert widget.controls["chunk"].value == 256
    assert widget.figures == figures(chunk=256, prompt=256)


@pytest.mark.parametrize("setting", [{"stages": 9}, {"chunk": 2048}, {"chats": 0}, {"prompt": 1.5}])
def test_a_setting_off_the_sliders_is_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        bl.explore_serving(**setting)


def test_the_app_opens_from_its_spec_and_notes_bad_input():
    app = open_app({"app": "serving"})
    app.handle("stages", 99)
    assert open_app(app.spec()).page() == app.page()
    assert app.values()["stages"] == 8
    app.handle("chunk", "many")
    assert "takes a number" in json.dumps(app.page())


def test_the_timeline_says_what_a_batch_holds_and_why_rank_0_waits():
    whole = block(bl.explore_serving(), "timeline")["panels"][1]
    widest = max(whole["boxes"], key=lambda box: box[3] - box[2])
    assert "(a decode of chat 4, tokens 1 to 1024 of the long prompt)" in whole["looks"][widest[0]]["says"]
    longest = max((gap for gap in whole["gaps"] if gap[0] == 0), key=lambda gap: gap[2] - gap[1])
    assert "needs the token" in longest[3]


def test_the_still_marks_the_arrival_and_tells_prefills_from_decodes():
    timeline = block(bl.explore_serving(stages=3, chats=2), "timeline")
    for panel, ax in zip(timeline["panels"], draw_timelines([timeline]).axes, strict=True):
        assert [line.get_xdata()[0] for line in ax.lines if line.get_gid() == "dashed"] == [8]
        assert "the long prompt arrives" in ax.get_title()
        fills = {("prompt" in look["says"], look["fill"].upper()) for look in panel["looks"]}
        assert fills == {(True, PINK), (False, BLUE)}


@pytest.mark.slow
def test_a_box_speaks_of_its_batch_and_not_of_activations(show):
    page = show(ServingApp())
    page.locator(".bl-timeline-picture").hover(position={"x": 200, "y": 31})
    expect(page.locator(".bl-page")).to_contain_text("of the long prompt) through stage 0")
    expect(page.locator(".bl-page")).not_to_contain_text("Activations")
