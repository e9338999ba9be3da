"""The planner's widget shows what `bl.plan` finds for its controls."""

import base64
import html
import re

import pytest

import bubblelab as bl

CONFIG = {"model_type": "gpt2", "n_layer": 6, "n_embd": 768, "n_head": 12, "vocab_size": 50257}


def shown(widget, name):
    return re.findall(f'class="bl-value-{name}">(.*?)<', widget.figures.value)


def assert_shows(widget, found):
    layouts = found.layouts[:8]
    assert shown(widget, "step") == [f"{each.step_seconds:.2f}" for each in layouts]
    assert shown(widget, "memory") == [f"{each.memory_gb:.1f}" for each in layouts]
    assert shown(widget, "bubble") == [f"{each.bubble:.1%}" for each in layouts]
    assert found.reason in html.unescape(widget.message.value)


def test_every_control_reaches_the_planner():
    widget, cluster = bl.explore_plan(), {"gpus": 64}
    assert_shows(widget, bl.plan("llama3-70b", bl.Cluster(64)))
    assert "Estimated, not measured" in widget.figures.value
    moves = {"gpus": 16_384, "memory_gb": 24, "node_size": 4, "node_link_gb_s": 32, "network_gb_s": 1}
    for name, value in moves.items():
        before = widget.image.value
        widget.controls[name].value = cluster[name] = value
        assert_shows(widget, bl.plan("llama3-70b", bl.Cluster(**cluster)))
        assert widget.image.value != before
    widget.controls["model"].label = "Llama 3 8B"
    assert_shows(widget, bl.plan("llama3-8b", bl.Cluster(**cluster)))


def test_the_settings_are_those_of_the_chosen_row_until_the_ranking_changes():
    widget = bl.explore_plan()
    widget.choice.value = 3
    assert "\n".join(widget.plan.megatron_flags(2)) in widget.settings.value
    steps = widget.plan.layouts[2].microbatches
    assert f'"gradient_accumulation_steps": {steps},' in html.unescape(widget.settings.value)
    widget.controls["gpus"].value = 128
    assert widget.choice.value == 1
    assert "\n".join(widget.plan.megatron_flags(0)) in widget.settings.value


def test_the_flags_ask_for_the_estimated_rank_order_and_for_what_fsdp_requires():
    widget = bl.explore_plan()
    kinds = set()
    for row, layout in enumerate(widget.plan.layouts[:8], start=1):
        widget.choice.value = row
        flags = ("--use-tp-pp-dp-mapping", "--ckpt-format fsdp_dtensor")
        kinds.add(kind := (layout.stages > 1 and layout.data > 1, layout.zero == 3))
        assert tuple(flag in widget.settings.value for flag in flags) == kind
    assert {(True, False), (False, True)} <= kinds


def test_when_nothing_fits_the_reason_replaces_the_layouts():
    widget = bl.explore_plan("llama3-405b", gpus=8)
    assert "Nothing fits" in widget.message.value
    assert (widget.image.layout.display, widget.figures.value, widget.settings.value) == ("none", "", "")
    widget.controls["gpus"].value = 1024
    assert (widget.image.layout.display, widget.message.value) == (None, "")


def test_a_config_and_any_number_of_gpus_can_be_the_start():
    assert_shows(bl.explore_plan(CONFIG, gpus=24), bl.plan(CONFIG, bl.Cluster(24)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["model", "gpus", "memory_gb", "node_size", "node_link_gb_s", "network_gb_s"]
)
def test_every_stop_of_a_control_gives_layouts_or_a_reason(name):
    widget = bl.explore_plan()
    for _, value in widget.controls[name].options:
        widget.controls[name].value = value
        assert_shows(widget, widget.plan)
        assert bool(shown(widget, "step")) != ("Nothing fits" in widget.message.value)


def test_a_saved_notebook_shows_a_picture():
    data, metadata = bl.explore_plan()._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in data
    assert base64.b64decode(data["image/png"]).startswith(b"\x89PNG")
    assert "Estimated" in metadata["image/png"]["alt"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("llama9",), "no preset"),
        (({"model_type": "t5"},), "model_type 't5'"),
        (("gpt2", 0), "gpus"),
        (("gpt2", "64"), "gpus"),
        (("gpt2", 16_385), "up to 16,384"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        bl.explore_plan(*arguments)
