import json
import math
import random
from fractions import Fraction

import pytest
import torch

import bubblelab as bl
from bubblelab.schedules.stalls import stalls
from bubblelab.view.live.catalog import open_app
from bubblelab.view.live.editor.app import EditorApp, PuzzleApp


def blocks(app):
    return {block["id"]: block for block in json.loads(json.dumps(app.page(), allow_nan=False))["blocks"]}


def notes(app):
    return blocks(app)["notes"]["notes"]


def move(app, action, place):
    app.handle("move", {"action": action, "place": place})


def names(editor):
    (panel,) = editor["timeline"]["panels"]
    return ["{stage}{kind}".format(**panel["looks"][look]) + str(m) for look, m, *_ in panel["boxes"]]


def test_the_figures_follow_a_move():
    app = EditorApp(bl.schedule("naive", 2, 2))
    move(app, "0F1", 1)
    now, start = blocks(app)["figures"]["rows"]
    assert now["cells"] == ["9", "33.3%", "9", "2"]
    assert start["cells"] == ["12", "50.0%", "12", "1"]
    assert app.schedule == bl.schedule("1f1b", 2, 2)
    assert app.schedule.name == "Naive (edited)"


def test_undo_redo_and_reset():
    start = bl.schedule("naive", 2, 2)
    app = EditorApp(start)
    move(app, "0F1", 2)  # where it is already
    assert blocks(app)["editor"]["can"] == {"undo": False, "redo": False, "reset": False}
    move(app, "0F1", 1)
    moved = app.schedule
    app.handle("split", "1B0")
    split = app.schedule
    for event, expected in [
        ("reset", start),
        ("undo", split),
        ("undo", moved),
        ("undo", start),
        ("undo", start),
        ("redo", moved),
    ]:
        app.handle(event, None)
        assert app.schedule == expected
    app.handle("split", "0B0")
    assert not blocks(app)["editor"]["can"]["redo"]


@pytest.mark.parametrize("half", ["0I0", "0W0"])
def test_a_joined_backward_stands_where_its_input_half_did(half):
    app = EditorApp(bl.schedule("gpipe", 1, 2))
    app.handle("split", "0B0")
    move(app, "0W0", 4)
    assert app.schedule.to_csv() == "0F0,0F1,0I0,0B1,0W0\n"
    app.handle("join", half)
    assert app.schedule.to_csv() == "0F0,0F1,0B0,0B1\n"


def test_a_deadlock_is_a_closed_ring_of_arrows_among_actions_that_never_run():
    app = EditorApp(bl.schedule("naive", 2, 2))
    move(app, "1F1", 1)
    editor = blocks(app)["editor"]
    name = names(editor)
    links = {name[first]: name[then] for first, then in editor["links"]}
    assert links == {"0B0": "0F1", "0F1": "1F1", "1F1": "1B0", "1B0": "0B0"}
    starts = [start for _, _, start, _ in editor["timeline"]["panels"][0]["boxes"]]
    assert [each for each, start in zip(name, starts) if start < editor["stop"]] == ["0F0", "1F0"]
    assert notes(app) == [
        "Deadlock. Rank 0 is at 0B0 and waits for 1B0, which rank 1 has behind 1F1. "
        "Rank 1 is at 1F1 and waits for 0F1, which rank 0 has behind 0B0."
    ]
    assert blocks(app)["figures"]["rows"][0]["cells"][0] == "never ends"


def test_a_misplaced_action_is_marked():
    app = EditorApp(bl.schedule("gpipe", 2, 2))
    move(app, "1B1", 1)
    editor = blocks(app)["editor"]
    assert [names(editor)[box] for box in editor["timeline"]["panels"][0]["faults"]] == ["1B1"]
    assert notes(app) == ["On rank 1, 1B1 is misplaced: it comes before 1F1, which it needs."]


def test_the_forward_that_passes_the_cap_is_marked():
    app = EditorApp(bl.schedule("1f1b", 3, 5), cap=2)
    assert notes(app) == ["0F2 takes rank 0 over the cap of 2."]
    move(app, "0F2", 3)
    move(app, "0F3", 5)
    move(app, "0F4", 7)
    assert notes(app) == []


@pytest.mark.parametrize("seed", range(12))
def test_after_any_edits_the_editor_agrees_with_the_validator_and_shows_every_action(seed):
    rng = random.Random(seed)
    name = rng.choice(["naive", "1f1b", "interleaved", "zb_h1", "zb_v"])
    chunks = 2 if name == "interleaved" else 1
    costs = bl.Costs(forward=rng.choice([0, 1]), comm=rng.choice([0, 0.5]))
    app = EditorApp(bl.schedule(name, rng.randint(1, 3), 3, chunks), costs)
    for _ in range(25):
        row = rng.choice(app.schedule.rows)
        place = rng.randrange(len(row))
        event = rng.choice(["move", "move", "split", "join", "undo"])
        target = {"action": str(row[place]), "place": max(0, place + rng.randint(-2, 2))}
        app.handle(event, target if event == "move" else target["action"])
        assert names(blocks(app)["editor"]) == [str(action) for row in app.schedule.rows for action in row]
        if stalls(app.schedule):
            with pytest.raises(bl.ScheduleError, match="deadlock|misplaced"):
                bl.validate(app.schedule)
        else:
            bl.validate(app.schedule)


@pytest.mark.parametrize(
    ("event", "value", "words"),
    [
        ("move", {"action": "0F9", "place": 0}, "no 0F9"),
        ("move", {"action": "0F0", "place": -1}, "whole number"),
        ("move", None, "cannot 'move'"),
        ("split", "0F0", "Only a B"),
        ("join", "0B0", "Only a B"),
        ("paste", "hello", "not an action"),
        ("paste", "0F0,0B0", "other stages"),
        ("paste", "0F0,0B0,0F1\n1F0,1B0,1F1,1B1", "0B1 is missing"),
        ("fly", None, "cannot 'fly'"),
    ],
)
def test_a_bad_event_is_a_note_and_changes_nothing(event, value, words):
    app = EditorApp(bl.schedule("naive", 2, 2))
    app.handle(event, value)
    assert words in notes(app)[0]
    assert app.schedule == app.start


@pytest.mark.parametrize("event", [("split", "0B0"), ("paste", bl.schedule("zb_h1", 3, 3).to_csv())])
def test_a_puzzle_may_keep_its_backwards_whole(event):
    app = PuzzleApp(1)
    app.handle(*event)
    assert "stays whole" in notes(app)[0] and app.schedule == app.start


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["1f1b"], "Expected a Schedule"),
        ([bl.Schedule([["0F0"]])], "0B0 is missing"),
        ([bl.Schedule([["0F0", "0B0", "0B0"]])], "repeated"),
        ([bl.schedule("1f1b", 16, 64)], "up to 2,000"),
        ([bl.schedule("1f1b", 2, 2), 3], "Expected costs"),
        ([bl.schedule("1f1b", 2, 2), bl.Costs([1, 2, 3])], "3 costs for 2"),
        ([bl.schedule("1f1b", 2, 2), None, 0], "max_activations"),
    ],
)
def test_what_no_edit_could_mend_is_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        bl.edit(*arguments)


def test_a_spec_opens_the_same_page():
    costs = bl.Costs(forward=[Fraction(1, 2), 1], bandwidth=math.inf)
    for app in [EditorApp(bl.schedule("naive", 2, 3), costs, 2), PuzzleApp(1)]:
        move(app, "0F1", 1)
        assert blocks(open_app(json.loads(json.dumps(app.spec(), allow_nan=False)))) == blocks(app)


@pytest.mark.slow
def test_an_edited_schedule_trains_as_one_process_does():
    editor = bl.edit(bl.schedule("naive", 2, 2))
    editor.handle("move", {"action": "0F1", "place": 1})
    editor.handle("split", "1B0")
    editor.handle("move", {"action": "1W0", "place": 4})
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    inputs, targets = torch.randn(2, 4, 3)
    result = bl.run_step(list(model), inputs, targets, torch.nn.functional.mse_loss, editor.schedule)
    assert result.trace.schedule.to_csv() == "0F0,0F1,0B0,0B1\n1F0,1I0,1F1,1B1,1W0\n"
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    torch.testing.assert_close(result.grads, {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize("number", [1, 4])
def test_a_puzzles_still_carries_its_goal(number):
    widget = bl.puzzle(number)
    _, metadata = widget._repr_mimebundle_()
    assert widget.app.puzzle.goal in metadata["image/png"]["alt"]
    assert metadata["bubblelab"] == {"app": "puzzle", "arguments": {"number": number}}


def test_an_edit_parts_only_the_pair_that_it_touches():
    start, costs = bl.schedule("interleaved_overlap", 2, 4, 2), bl.Costs(overlapped=2)
    editor = EditorApp(start, costs)
    editor.handle("split", "0B3")
    assert editor.schedule.pairs == start.pairs
    assert editor.trace.makespan == bl.simulate(start, costs).makespan
    forward, backward = next(iter(start.pairs.items()))
    editor.handle("split", str(backward))
    assert editor.schedule.pairs.keys() == start.pairs.keys() - {forward}
    assert EditorApp(start, costs, edited=editor.schedule.to_csv()).schedule.pairs == editor.schedule.pairs


def test_a_move_that_only_a_pair_deadlocks_is_refused():
    start = bl.schedule("interleaved_overlap", 2, 4, 2)
    editor = EditorApp(start, bl.Costs(overlapped=2))
    editor.handle("move", {"action": "2B0", "place": 9})
    assert "the pair of 1F3 and 1B0 never gets both inputs" in notes(editor)[0]
    assert editor.schedule is start and not editor.past
