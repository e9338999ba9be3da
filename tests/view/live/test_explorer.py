"""The explorer, driven through its widgets as a browser would drive it."""

import base64
import gc
import io
import random
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

import bubblelab as bl
from bubblelab.schedules.catalog import CATALOG, NamedSchedule
from bubblelab.view.figure import Figure
from bubblelab.view.live.explorer import PANELS, Explorer
from bubblelab.view.live.setting import RANGES, Setting

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def values(explorer, name):
    return re.findall(f'class="bl-value-{name}">(.*?)<', explorer.figures.value)


def text(widget):
    return re.sub("<.*?>", "", widget.value)


def move(explorer, **positions):
    for name, value in positions.items():
        explorer.controls[name].value = value


def picture(explorer):
    return Image.open(io.BytesIO(explorer.image.value))


def with_run(run):
    return Explorer(Setting("1f1b", "interleaved", 4, 8, 2, 2.0, 0.5), PANELS, run)


def test_the_figures_and_the_picture_move_together():
    explorer = bl.explore()
    before = explorer.image.value
    move(explorer, stages=8, microbatches=32, chunks=2, compare="interleaved")
    assert values(explorer, "formula") == values(explorer, "bubble") == ["17.9%", "9.9%"]
    assert values(explorer, "makespan") == ["117", "106.5"]
    assert values(explorer, "transfers") == ["448", "960"]
    assert [held.split(",")[0] for held in values(explorer, "held")] == ["8", "23"]
    assert explorer.image.value != before


def test_the_costs_reach_the_simulation_and_not_the_formula():
    explorer = bl.explore("gpipe")
    move(explorer, backward=3, link=1)
    assert values(explorer, "makespan") == ["50"]
    assert (values(explorer, "formula"), values(explorer, "bubble")) == (["27.3%"], ["36.0%"])


@pytest.mark.parametrize("name", CATALOG)
def test_both_ends_of_every_slider(name):
    explorer = bl.explore(name, stages=2, microbatches=4)
    for slider, (_, low, high, _) in RANGES.items():
        for value in (high, low):
            move(explorer, **{slider: value})
            assert values(explorer, "bubble") or text(explorer.message)


def test_the_largest_setting():
    explorer = bl.explore("interleaved", "naive", **{name: limits.high for name, limits in RANGES.items()})
    assert values(explorer, "transfers") == [str(2 * 64 * 63), str(2 * 64 * 15)]


@pytest.mark.parametrize("moves", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_random_moves_keep_one_picture_and_leave_no_figures(moves):
    def figures():
        gc.collect()
        return sum(type(each) is Figure for each in gc.get_objects())

    rng, explorer = random.Random(0), bl.explore()
    children, before = explorer.children, figures()
    for _ in range(moves):
        name = rng.choice(list(explorer.controls))
        span = RANGES.get(name)
        move(explorer, **{name: rng.uniform(span.low, span.high) if span else rng.choice(list(CATALOG))})
        assert picture(explorer).width > 1000
    assert explorer.children == children
    assert figures() <= before


def test_a_slider_that_has_no_effect_says_so():
    assert "1F1B keeps v=1" in text(bl.explore(chunks=3).message)
    assert text(bl.explore(compare="interleaved", chunks=3).message) == ""


def test_a_refusal_is_a_sentence_and_the_next_move_recovers(monkeypatch):
    def fussy(rank, stages, microbatches, chunks):
        if microbatches < 2 * stages:
            raise bl.ScheduleError("Fussy refuses M < 2S.")
        return CATALOG["interleaved"].generate(rank, stages, microbatches, chunks)

    monkeypatch.setitem(CATALOG, "fussy", NamedSchedule("Fussy", fussy, usual_chunks=2))
    explorer = bl.explore("fussy", microbatches=7)
    assert "Fussy refuses M &lt; 2S." in explorer.message.value
    assert (explorer.image.layout.display, explorer.button.disabled) == ("none", True)
    move(explorer, compare="gpipe")
    assert values(explorer, "bubble") == ["30.0%"]
    move(explorer, microbatches=8)
    assert values(explorer, "formula") == ["no formula", "27.3%"]
    assert (explorer.message.value, explorer.image.layout.display) == ("", None)


def test_the_scrubber_says_where_each_microbatch_is():
    explorer = bl.explore("gpipe", stages=2, microbatches=4, backward=1, link=1)  # the step takes 12
    before = explorer.image.value
    explorer.time.value = 20
    assert "time 2.4rank 0: F2rank 1: F0Micro-batches not begun: 3; on a link: 1." in text(explorer.where)
    assert explorer.image.value != before
    explorer.time.value = 100
    assert "rank 0: idlerank 1: idleMicro-batches done: 0–3." in text(explorer.where)


@pytest.mark.parametrize("panel", PANELS)
def test_show_picks_the_panels(panel):
    explorer = bl.explore(show=panel)
    for name, row in {"bubble": "formula", "memory": "held", "transfers": "transfers"}.items():
        assert bool(values(explorer, row)) == (name == panel)
    assert (explorer.time in explorer.children[1].children) == (panel == "scrubber")
    assert 200 < picture(explorer).height < 400


def test_the_output_carries_a_still_picture_and_stable_text():
    data, metadata = bl.explore()._repr_mimebundle_()
    assert Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).format == "PNG"
    assert "1F1B, S=4, M=8: simulated; the bubble is 27.3%" in metadata["image/png"]["alt"]
    assert "application/vnd.jupyter.widget-view+json" in data
    assert data["text/plain"] == bl.explore("gpipe")._repr_mimebundle_()[0]["text/plain"]


def test_the_button_adds_a_measurement_that_lasts_until_the_setting_changes():
    paces = []

    def run(schedule, pace):
        paces.append(pace)
        return replace(bl.simulate(schedule, pace), kind="paced")

    explorer = with_run(run)
    height = picture(explorer).height
    explorer.button.click()
    assert values(explorer, "measured") == values(explorer, "bubble")
    assert paces[1] == paces[0].per_chunk(2)
    assert 1 < paces[0].forward * sum(map(float, values(explorer, "makespan"))) < 5
    assert picture(explorer).height > height
    move(explorer, microbatches=9)
    assert (values(explorer, "measured"), picture(explorer).height) == ([], height)


@pytest.mark.parametrize("error", [ValueError, RuntimeError, KeyboardInterrupt])
def test_a_failed_run_is_a_sentence(error):
    def run(schedule, pace):
        raise error("The run was interrupted.")

    explorer = with_run(run)
    explorer.button.click()
    assert (text(explorer.message), explorer.button.disabled) == ("The run was interrupted.", False)


def test_a_run_that_would_take_minutes_is_refused():
    explorer = bl.explore("naive", stages=16, microbatches=64, backward=4)
    explorer.button.click()
    assert "would take 51 s" in text(explorer.message)


def test_the_button_runs_real_processes():
    explorer = bl.explore(stages=2, microbatches=2)
    explorer.button.click()
    assert text(explorer.message) == ""
    (measured,) = values(explorer, "measured")
    assert 0 < float(measured.rstrip("%")) < 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"schedule": "2f2b"}, "no schedule called"),
        ({"compare": "2f2b"}, "no schedule called"),
        ({"stages": 0}, "stages.*got 0"),
        ({"microbatches": 1000}, "microbatches from 1 to 64"),
        ({"link": float("nan")}, "link from 0 to 4"),
        ({"backward": "2"}, "backward.*got '2'"),
        ({"show": ["timeline", "loss"]}, "show takes"),
        ({"show": []}, "show takes"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        bl.explore(**arguments)


def test_opening_the_explorer_loads_neither_torch_nor_pyplot():
    code = (
        "import sys, bubblelab as bl; bl.explore();"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
