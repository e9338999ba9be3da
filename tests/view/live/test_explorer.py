"""The explorer, driven through its controls, and read from the page that it sends."""

import base64
import io
import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from pages import block, move, notes, offered, row
from PIL import Image

import bubblelab as bl
from bubblelab.schedules.catalog import CATALOG
from bubblelab.view.live.catalog import open_app
from bubblelab.view.live.explorer.app import PANELS, ExplorerApp
from bubblelab.view.live.explorer.setting import RANGES
from bubblelab.view.live.explorer.widget import Explorer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def with_run(run):
    return Explorer(ExplorerApp("1f1b", "interleaved", chunks=2, link=0.5, run=run))


def paced(schedule, pace):
    return replace(bl.simulate(schedule, pace), kind="paced")


def titles(explorer):
    return [panel["title"] for panel in block(explorer, "timeline")["panels"]]


def sliders(explorer):
    return [name for name in offered(explorer) if name in RANGES]


def forwards_first(stages, microbatches):
    return [[(rank, kind, m) for kind in "FB" for m in range(microbatches)] for rank in range(stages)]


def test_the_figures_and_the_pictures_move_together():
    explorer = bl.explore()
    move(explorer, stages=8, microbatches=32, chunks=2, compare="interleaved")
    assert row(explorer, "formula") == row(explorer, "bubble") == ["17.9%", "9.9%"]
    assert row(explorer, "makespan") == ["117", "106.5"]
    assert row(explorer, "transfers") == ["448", "960"]
    assert [held.split(",")[0] for held in row(explorer, "held")] == ["8", "23"]
    assert titles(explorer) == ["1F1B, S=8, M=32", "Interleaved, v=2, S=8, M=32"]
    _, memory, transfers = block(explorer, "charts")["charts"]
    assert [bar[2] for bar in memory["bars"][::8]] == [8, 11.5]
    assert sum(bar[2] for bar in transfers["bars"]) == 448 + 960
    assert (explorer.setting.stages, explorer.controls["compare"].value) == (8, "interleaved")


def test_the_costs_reach_the_simulation_and_not_the_formula():
    explorer = bl.explore("gpipe")
    move(explorer, backward=3, link=1)
    assert row(explorer, "makespan") == ["50"]
    assert (row(explorer, "formula"), row(explorer, "bubble")) == (["27.3%"], ["36.0%"])


@pytest.mark.parametrize("name", CATALOG)
def test_both_ends_of_every_slider(name):
    explorer = bl.explore(name, stages=2, microbatches=4)
    for slider, (_, low, high, _) in RANGES.items():
        for value in (high, low):
            move(explorer, **{slider: value})
            assert row(explorer, "bubble") or notes(explorer)


def test_the_largest_setting():
    explorer = bl.explore("interleaved", "naive", **{name: limits.high for name, limits in RANGES.items()})
    assert row(explorer, "transfers") == [str(2 * 64 * 63), str(2 * 64 * 15)]


def test_one_f_one_b_answers_to_v_by_interleaving():
    explorer = bl.explore()
    move(explorer, chunks=2)
    assert titles(explorer) == ["Interleaved 1F1B, v=2, S=4, M=8"]
    assert row(explorer, "formula") == row(explorer, "bubble") == ["15.8%"]


def test_every_slider_that_is_shown_changes_the_step():
    rng = random.Random(0)
    pairs = [(name, None) for name in CATALOG] + [rng.sample(list(CATALOG), 2) for _ in range(10)]
    own = [(forwards_first, "1f1b"), ("1f1b", bl.schedule("gpipe", 2, 4))]
    for pair in pairs + own:
        explorer = bl.explore(*pair, stages=2, microbatches=6)
        for name in sliders(explorer):
            before = row(explorer, "makespan")
            explorer.controls[name].value += 1
            assert row(explorer, "makespan") != before, (pair, name)


def test_a_v_that_cannot_be_used_has_no_slider_and_is_mentioned():
    explorer = bl.explore("gpipe", chunks=3)
    assert "chunks" not in sliders(explorer) and "GPipe keeps v=1" in notes(explorer)
    move(explorer, compare="interleaved")
    assert "chunks" in sliders(explorer) and notes(explorer) == ""


def test_the_formula_stays_the_lessons_below_its_range_and_says_so():
    explorer = bl.explore("interleaved", "1f1b", stages=4, microbatches=2, chunks=2)
    assert row(explorer, "formula") == ["42.9% (too low: the formula needs M ≥ S)", "60.0%"]
    assert row(explorer, "bubble") == ["55.6%", "60.0%"]


@pytest.mark.parametrize(("backward", "span"), [(1, "8.6%"), (2, "0.0%"), (3, "4.5%")])
def test_it_shows_the_span_bubble_that_lesson_6_asks_about(backward, span):
    assert row(bl.explore("zb_h2", backward=backward), "span") == [span]


def test_a_schedule_fixes_the_size_of_what_it_is_compared_with():
    explorer = bl.explore(bl.Schedule(forwards_first(2, 70)), "gpipe")
    assert sliders(explorer) == ["backward", "link"]
    assert titles(explorer) == ["Your schedule, S=2, M=70", "GPipe, S=2, M=70"]
    assert row(explorer, "makespan") == ["213", "213"]
    assert row(explorer, "formula") == ["no formula", "1.4%"]


def test_sliders_call_a_function_and_the_dropdown_keeps_it():
    explorer = bl.explore("1f1b", compare=forwards_first)
    move(explorer, stages=3, microbatches=5)
    assert row(explorer, "held") == ["3, 2, 1", "5, 5, 5"]
    key = offered(explorer)["compare"]["value"]
    explorer.handle("compare", "")
    explorer.handle("schedule", key)
    assert titles(explorer) == ["forwards_first, S=3, M=5"] and "chunks" not in sliders(explorer)


@pytest.mark.parametrize(
    ("function", "chunks"),
    [
        (lambda S, M, depth: bl.schedule("interleaved", S, M, depth), 3),
        (lambda S, M, *, chunks=1: bl.schedule("interleaved", S, M, chunks).rows, 3),
        (lambda S, M, name="zb_v": bl.schedule(name, S, M), 2),
    ],
)
def test_v_goes_only_to_a_function_that_asks_for_it(function, chunks):
    explorer = bl.explore(function, chunks=3)
    assert titles(explorer) == [f"Your schedule, v={chunks}, S=4, M=8"]
    assert ("chunks" in sliders(explorer)) == (chunks == 3)


def test_an_error_is_shown_with_its_line_and_the_next_move_recovers():
    def fussy(stages, microbatches):
        share = 1 / (microbatches - 8)
        return forwards_first(stages, microbatches) if share else []

    explorer = bl.explore(fussy)
    assert notes(explorer) == (
        "fussy at S=4, M=8: ZeroDivisionError: division by zero\n"
        f"Line {fussy.__code__.co_firstlineno + 1}, in fussy: share = 1 / (microbatches - 8)"
    )
    assert block(explorer, "timeline") is None and offered(explorer)["run"]["disabled"]
    assert "image/png" not in explorer._repr_mimebundle_()[0]
    move(explorer, microbatches=9)
    assert (notes(explorer), row(explorer, "bubble")) == ("", ["25.0%"])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda S, M: None, "must return a Schedule"),
        (lambda S, M: [["0F0", "junk"]], "junk"),
        (lambda S, M: [["0B0", "0F0"]], "0B0"),
        (lambda S, M: [], "Your schedule at S=4, M=8: "),
        (lambda S, M: sys.exit(3), "SystemExit: 3"),
        (lambda S, M: bl.schedule("2f2b", S, M), 'bl.schedule("2f2b", S, M)'),
        (lambda S, M: forwards_first(2, M), "asked for S=4, M=8, and gave S=2, M=8"),
        (bl.Schedule([["0F0", "0F1", "0B1"]]), "0B0 is missing"),
    ],
)
def test_a_wrong_schedule_is_a_note_beside_the_one_that_works(source, words):
    explorer = bl.explore("gpipe", source)
    assert words in notes(explorer)
    assert row(explorer, "bubble")[0].endswith("%")


@pytest.mark.parametrize(
    "event", [("stages", "4"), ("link", float("nan")), ("schedule", "2f2b"), ("schedule", [1]), ("pace", 1)]
)
def test_a_bad_event_is_a_note_and_changes_nothing(event):
    explorer = bl.explore()
    before = explorer.setting
    explorer.handle(*event)
    assert notes(explorer) and explorer.setting == before
    explorer.handle("stages", 99)
    assert (notes(explorer), explorer.setting.stages) == ("", 16)


@pytest.mark.parametrize("panel", PANELS)
def test_show_picks_the_panels(panel):
    explorer = bl.explore(show=panel)
    for name, shown in {"bubble": "formula", "memory": "held", "transfers": "transfers"}.items():
        assert bool(row(explorer, shown)) == (name == panel)
    if panel in ("timeline", "scrubber"):
        assert block(explorer, "timeline")["playable"] == (panel == "scrubber")
    else:
        assert block(explorer, "timeline") is None and len(block(explorer, "charts")["charts"]) == 1


def test_the_output_carries_a_still_picture_stable_text_and_the_spec():
    explorer = bl.explore(link=0.5, show=["timeline", "memory"])
    data, metadata = explorer._repr_mimebundle_()
    assert Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).format == "PNG"
    assert "1F1B, S=4, M=8: simulated" in metadata["image/png"]["alt"]
    assert "application/vnd.jupyter.widget-view+json" in data
    assert data["text/plain"] == "<Explorer: run this cell in JupyterLab to use it>"
    assert open_app(json.loads(json.dumps(metadata["bubblelab"]))).page() == explorer.app.page()


def test_the_button_adds_a_measurement_at_a_pace_of_a_few_seconds():
    paces, said = [], []

    def run(schedule, pace):
        paces.append(pace)
        said.append(notes(explorer))
        return paced(schedule, pace)

    explorer = with_run(run)
    explorer.handle("run")
    assert row(explorer, "measured") == row(explorer, "bubble")
    assert paces[1] == paces[0].per_chunk(2)
    assert 1 < paces[0].forward * sum(map(float, row(explorer, "makespan"))) < 5
    assert said[1].startswith("Running Interleaved, v=2") and notes(explorer) == ""
    assert len(titles(explorer)) == 4


def test_a_refused_schedule_is_not_mistaken_for_its_comparison_even_during_a_run():
    def backwards_first(stages, microbatches):
        return [[(rank, kind, m) for kind in "BF" for m in range(microbatches)] for rank in range(stages)]

    said = []
    app = ExplorerApp(backwards_first, "1f1b", run=paced)
    app.redraw = lambda: said.append(str(app.page()))
    app.set("run", None)
    assert "Running 1F1B" in said[0]
    for page in [said[0], str(app.page())]:
        assert "0B0 is misplaced" in page and "Only 1F1B is shown." in page


def test_a_move_after_a_run_keeps_the_measurement_and_says_where_it_is():
    explorer = with_run(paced)
    explorer.handle("run")
    measured = row(explorer, "measured")
    move(explorer, microbatches=9)
    assert row(explorer, "measured") == []
    assert f"1F1B at {measured[0]}" in notes(explorer) and "go back to M = 8." in notes(explorer)
    move(explorer, microbatches=8)
    assert (row(explorer, "measured"), notes(explorer)) == (measured, "")


def test_without_the_runtime_the_button_says_what_it_needs():
    explorer = Explorer(ExplorerApp(forwards_first))
    explorer.handle("run")
    assert "need the installed course" in notes(explorer)


@pytest.mark.parametrize("error", [ValueError, RuntimeError, KeyboardInterrupt])
def test_a_failed_run_is_a_sentence(error):
    def run(schedule, pace):
        raise error("The run was interrupted.")

    explorer = with_run(run)
    explorer.handle("run")
    assert (notes(explorer), offered(explorer)["run"]["disabled"]) == ("The run was interrupted.", False)


@pytest.mark.parametrize("error", [TypeError, KeyboardInterrupt])
def test_an_event_that_fails_is_answered_so_that_the_browser_sends_the_next(error, monkeypatch):
    def fail(*_):
        raise error

    explorer = bl.explore()
    monkeypatch.setattr(ExplorerApp, "page", fail)
    with pytest.raises(error):
        explorer._receive(explorer, {"type": "event", "name": "stages", "value": 2}, [])
    assert error.__name__ in block(explorer, "failure")["notes"][0]


def test_a_run_that_would_take_minutes_is_refused():
    explorer = bl.explore("naive", stages=16, microbatches=64, backward=4)
    explorer.handle("run")
    assert "would take 51 s" in notes(explorer)


def test_the_button_runs_real_processes():
    explorer = bl.explore(stages=2, microbatches=2)
    explorer.handle("run")
    assert notes(explorer) == ""
    (measured,) = row(explorer, "measured")
    assert 0 < float(measured.rstrip("%")) < 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"schedule": "2f2b"}, "no schedule called"),
        ({"compare": "2f2b"}, "no schedule called"),
        ({"schedule": 3}, "a Schedule, or a function"),
        ({"schedule": lambda rank: []}, r"must take .* it takes \(rank\)"),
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
