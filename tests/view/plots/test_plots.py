"""Plots draw what the trace holds, say how it was made, and need no pyplot."""

import base64
import io
from dataclasses import replace

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from matplotlib.collections import PathCollection, PolyCollection
from PIL import Image

import bubblelab as bl
from bubblelab.analysis.events import MemorySample
from bubblelab.view.figure import shade
from bubblelab.view.plots.timeline import plot_fault


def simulated(name="1f1b", stages=4, microbatches=8, chunks=1, forward=1):
    return bl.simulate(bl.schedule(name, stages, microbatches, chunks), bl.Costs(forward))


def drawn(ax, kind):
    return [artist for artist in ax.collections if isinstance(artist, kind)]


def outlined(fig):
    """The (rank, start) of each box marked as a fault."""
    paths = [
        p for artist in fig.axes[0].collections if artist.get_gid() == "faults" for p in artist.get_paths()
    ]
    return sorted((round(path.get_extents().intervaly.mean()), path.get_extents().x0) for path in paths)


def test_each_action_is_painted_at_its_time_and_idle_time_is_empty():
    trace = simulated("interleaved", 2, 2, 2)
    fig = bl.plot(trace)
    image = fig.pixels()

    def colour(time, rank):
        x, y = fig.axes[0].transData.transform((time, rank))
        return [part / 255 for part in image.getpixel((int(x), int(image.height - y)))]

    for rank, action, start, _ in trace.events:
        expected = shade(action.kind, action.stage // 2, 2)
        assert colour(start + 0.15, rank) == pytest.approx(expected, abs=0.01)
    assert colour(0.5, 1) == [1, 1, 1]


def test_boxes_are_one_artist_and_numbers_appear_when_they_fit():
    small, large = bl.plot(simulated()).axes[0], bl.plot(simulated(microbatches=200)).axes[0]
    assert [len(boxes.get_paths()) for boxes in drawn(large, PolyCollection)] == [1600]
    assert [len(labels.get_paths()) for labels in drawn(small, PathCollection)] == [64]
    assert not drawn(large, PathCollection)


@pytest.mark.parametrize("plot", [bl.plot, bl.plot_memory])
@pytest.mark.parametrize(
    ("kind", "words", "unit"),
    [
        ("simulated", "simulated", "time units"),
        ("measured", "measured", "seconds"),
        ("paced", "measured with paced compute", "seconds"),
    ],
)
def test_a_plot_says_how_its_trace_was_made(plot, kind, words, unit):
    fig = plot(replace(simulated(), kind=kind))
    assert words in fig.axes[0].get_title() and words in fig.alt
    assert unit in fig.axes[0].get_xlabel()


def test_traces_share_a_time_axis_only_when_their_units_agree():
    seconds = replace(simulated(forward=0.01), kind="paced")
    fig = bl.plot([simulated("naive"), simulated(), seconds])
    assert [ax.get_xlim()[1] for ax in fig.axes] == pytest.approx([96, 96, 0.33])


def test_faults_are_outlined():
    assert outlined(bl.plot(simulated(), faults=[(2, bl.Action(2, "F", 0))])) == [(2, 2)]


@pytest.mark.parametrize(
    ("text", "marked"),
    [
        ("0F0 0B0 0F1 0B1\n1F0 1F1 1B0 1B1", [(0, 1), (1, 2)]),
        ("0F0 0B0\n1F0", [(1, 2)]),
        ("0F999999999", [(0, 2)]),
        ("0F0 0B0\n2F0 2B0", []),
    ],
)
def test_a_schedule_that_cannot_run_is_drawn_with_its_faults(text, marked):
    schedule = bl.Schedule.from_csv(text)
    with pytest.raises(bl.ScheduleError) as caught:
        bl.validate(schedule)
    fig = plot_fault(schedule, caught.value)
    assert outlined(fig) == marked
    assert str(caught.value) in fig.alt


def test_memory_is_counted_when_simulated_and_in_bytes_when_measured():
    samples = (MemorySample(0, 1, 3000), MemorySample(1, 2, 1000), MemorySample(0, 5, 0))
    counted, measured = bl.plot_memory(simulated(), replace(simulated(stages=2), memory=samples)).axes
    assert [max(line.get_ydata()) for line in counted.lines] == [4, 3, 2, 1]
    assert [max(line.get_ydata()) for line in measured.lines] == [3000, 1000]


def test_the_bubble_has_a_curve_for_each_s_and_v():
    lines = bl.plot_bubble(stages=8, chunks=[1, 2], microbatches=[32]).axes[0].lines
    assert {line.get_label(): line.get_ydata()[0] for line in lines} == {
        "S=8, v=1": 7 / 39,
        "S=8, v=2": 7 / 71,
    }


def test_the_loss_has_a_curve_for_each_run():
    lines = bl.plot_loss({"a": [3, 2], "b": [3, 1]}).axes[0].lines
    assert {line.get_label(): list(line.get_ydata()) for line in lines} == {"a": [3, 2], "b": [3, 1]}


def test_placement_names_each_devices_layers():
    fig = bl.plot_placement(32, 4, 2)
    assert "device 0 holds layers 1–4 and 17–20" in fig.alt
    assert [text.get_text() for text in fig.axes[0].texts if text.get_position()[0] == 0] == [
        "device 0",
        "layers 1–4",
        "layers 17–20",
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: bl.plot(simulated(stages=1, microbatches=1, forward=0)),
        lambda: bl.plot(simulated(stages=40, microbatches=2)),
        lambda: bl.plot_memory(simulated(), simulated("gpipe"), simulated("naive")),
        lambda: bl.plot_bubble(),
        lambda: bl.plot_loss([2.0]),
        lambda: bl.plot_placement(128, 16, 2),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_a_figure_shows_itself_as_a_png_with_alt_text(make):
    InteractiveShell.instance()
    fig = make()
    try:
        with capture_output() as captured:
            fig._ipython_display_()
    finally:
        InteractiveShell.clear_instance()
    (output,) = captured.outputs
    image = Image.open(io.BytesIO(base64.b64decode(output.data["image/png"])))
    assert len(image.getcolors()) > 10
    assert output.data["text/plain"] == "<Figure>"
    assert output.metadata["image/png"]["alt"] == fig.alt != ""
    assert fig.canvas.manager is None  # pyplot would keep it alive


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bl.plot(), "got nothing"),
        (lambda: bl.plot(bl.schedule("1f1b", 2, 2)), "got Schedule"),
        (lambda: bl.plot_memory([simulated(), 3]), "got int"),
        (lambda: bl.plot_bubble(stages=0), "stages.*got 0"),
        (lambda: bl.plot_bubble(chunks=[]), "chunks is empty"),
        (lambda: bl.plot_loss([]), "list of losses"),
        (lambda: bl.plot_placement(4, 4, 2), "4 layers cannot fill 8"),
        (lambda: bl.figure(""), "alt text"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_one_microbatch_is_lit_with_an_arrow_for_each_of_its_messages():
    trace = bl.simulate(bl.schedule("interleaved", 3, 4, 2))
    figure = bl.plot(trace, microbatch=2)
    (ax,) = figure.axes
    arrows = [text for text in ax.texts if text.get_gid() == "message"]
    ends = {(arrow.xyann[0], round(arrow.xyann[1]), round(arrow.xy[1])) for arrow in arrows}
    assert ends == {(t.start, t.source, t.target) for t in trace.transfers if t.action.microbatch == 2}
    assert all(arrow.zorder < ax.collections[0].zorder for arrow in arrows)  # so none crosses a number
    plain = bl.plot(trace).axes[0].collections[0].get_facecolors()
    unfaded = (ax.collections[0].get_facecolors() == plain).all(axis=1)
    assert unfaded.tolist() == [event.action.microbatch == 2 for row in trace.rows for event in row]
    assert [width > 0 for width in ax.collections[0].get_linewidths()] == unfaded.tolist()
    assert "Micro-batch 2" in figure.alt
    with pytest.raises(ValueError, match="no micro-batch 4; choose from 0 to 3"):
        bl.plot(trace, microbatch=4)


@pytest.mark.parametrize("plot", [bl.plot, bl.plot_memory, bl.explore])
def test_a_name_with_dollar_signs_is_not_taken_for_mathematics(plot):
    schedule = bl.Schedule(bl.schedule("gpipe", 2, 2).rows, r"$\nonsense$")
    if plot is bl.explore:
        assert "image/png" in plot(schedule, compare="1f1b")._repr_mimebundle_()[0]
    else:
        assert plot(bl.simulate(schedule)).pixels().width > 0


def test_a_runs_name_is_shown_as_it_was_typed():
    fig = bl.plot_loss({"run_$LR_$SEED": [3, 2], "_base": [3, 1]})
    fig.savefig(io.BytesIO())
    assert [text.get_text() for text in fig.axes[0].get_legend().get_texts()] == ["run_$LR_$SEED", "_base"]
