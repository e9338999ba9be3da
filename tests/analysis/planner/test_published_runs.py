"""The planner against the record, and the file in which a team gives it their own runs."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest

import bubblelab as bl
from bubblelab.analysis.planner.comparison import compare
from bubblelab.analysis.planner.presets import PRESETS
from bubblelab.analysis.planner.ranking import Ranking
from bubblelab.analysis.planner.runs import PUBLISHED, read_runs
from bubblelab.cli import main

RUNS = {run.id: run for run in bl.published_runs()}
OWN = (
    "id,layers,width,heads,kv_heads,hidden,gated,vocabulary,gpu,gpus,sequence,batch,tensor,stages,chunks\n"
    "ours,80,8192,64,8,28672,1,128256,h100,64,8192,128,8,4,5\n"
)
pytestmark = pytest.mark.xdist_group("published runs")


@pytest.fixture(scope="module")
def compared():
    return {name: compare(run) for name, run in RUNS.items()}


def runs_of(text, tmp_path, capsys, code=0, encoding="utf-8"):
    (tmp_path / "runs.csv").write_text(text, encoding=encoding)
    assert main(["plan", "--runs", str(tmp_path / "runs.csv"), "--json"]) == code
    printed = capsys.readouterr()
    return printed.err if code else json.loads(printed.out)


def test_steps_are_within_their_documented_error(compared):
    errors = {name: abs(each["step_error"]) for name, each in compared.items()}
    mixtures = [errors[name] for name, run in RUNS.items() if run.job.model.experts]
    dense = {name: errors[name] for name, run in RUNS.items() if not run.job.model.experts}
    assert median(mixtures) < 0.15 and max(mixtures) < 0.35
    assert median(dense.values()) < 0.08
    assert {name for name, error in dense.items() if error > 0.25} == {
        "titan-llama-8b-8",
        "titan-llama-8b-128",
    }


def test_runs_on_a100s_that_were_not_fitted_are_within_their_documented_error():
    runs = read_runs(Path(__file__).with_name("unfitted_runs.csv"))
    assert len(runs) == 13
    for run in runs:
        assert 0 < -compare(run)["step_error"] < (0.185 if run.job.batch.length <= 2048 else 0.425)


def test_every_layout_that_ran_fits_and_megatrons_peaks_are_near(compared):
    assert all(each["fits"] for each in compared.values())
    for name in ("megatron-test-7b-pp4", "dgxc-nemotron-15b-64", "bridge-qwen3-30b-16-overlap"):
        assert abs(compared[name]["memory_error"]) < 0.1


@pytest.mark.parametrize(
    "name",
    [
        "llama3-405b-8192",
        "llama3-405b-16384-128k",
        "dgxc-llama-70b-64",
        pytest.param("zoo-qwen3-235b-ep32-overlap", marks=pytest.mark.slow),
    ],
)
def test_a_tuned_layout_is_close_to_our_best(name, compared):
    job = RUNS[name].job
    best = Ranking(replace(job, batch=job.batch._replace(microbatch=None)))[0]
    assert compared[name]["step_seconds"] < 1.1 * best.step_seconds


def test_a_run_needs_no_measurement_and_gets_the_planners_own_estimate(tmp_path, capsys):
    (found,) = runs_of(OWN, tmp_path, capsys)
    layout = bl.plan("llama3-70b", bl.Cluster(64, gpu="h100"), batch=128).estimate(8, 4, 5, layers=[4] * 20)
    assert (found["id"], found["fits"], found["step_error"]) == ("ours", True, None)
    assert (found["step_seconds"], found["memory_gb"]) == (layout.step_seconds, layout.memory_gb)


def test_the_measured_columns_do_not_move_the_estimate(tmp_path, capsys):
    heading, first, *_ = PUBLISHED.read_text().splitlines()
    (real,) = runs_of(f"{heading}\n{first}", tmp_path, capsys)
    (other,) = runs_of(f"{heading}\n{first.replace('3.528', '7.056')}", tmp_path, capsys)
    assert real["step_seconds"] == other["step_seconds"]
    assert 1 + other["step_error"] == pytest.approx((1 + real["step_error"]) / 2)


def test_a_spreadsheets_way_of_saving_changes_nothing(tmp_path, capsys):
    saved = OWN.replace(",", ";").replace("h100;64", " H100 ;64,0").replace("kv_heads", "KV Heads") + ";;;\n"
    assert runs_of(saved, tmp_path, capsys, encoding="utf-16") == runs_of(OWN, tmp_path, capsys)


@pytest.mark.parametrize("above", ["sep=,", "Our runs, March\n", '"An unclosed title'])
def test_lines_above_the_headings_change_nothing(above, tmp_path, capsys):
    assert runs_of(f"{above}\n{OWN}", tmp_path, capsys) == runs_of(OWN, tmp_path, capsys)


@pytest.mark.parametrize(
    ("name", "preset"),
    [("Meta-Llama-3-70B", "llama3-70b"), ("deepseek_v3", "deepseek-v3"), ("mixtral-8x7b", "mixtral-8x7b")],
)
def test_a_presets_name_fills_the_empty_cells(name, preset, tmp_path):
    model = PRESETS[preset]
    (tmp_path / "runs.csv").write_text(
        "model,layers,width,heads,kv_heads,vocabulary,sequence,gpu,gpus,batch,tensor,stages\n"
        f"{name},{model.layers},{model.hidden},{model.heads},,{model.vocab},{model.sequence},h100,64,128,8,4"
    )
    assert read_runs(tmp_path / "runs.csv")[0].job.model == replace(model, name=name)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("width", "size", "no column width"),
        ("h100", "b200", "row 2: There is no GPU called 'b200'"),
        (",80,", ",,", "layers is empty"),
        (",80,", ",eighty,", "layers must be a number"),
        ("128256", "32.000", "vocabulary must be a whole number"),
        (",8,4,5", ",8,3,5", "do not divide 64"),
        (",8,4,5", ",8,4", "it has 14 cells"),
        ("chunks", "chunk", "is it chunks?"),
        ("chunks", "stages", "two columns called stages"),
    ],
)
def test_a_fault_in_the_file_is_named(old, new, words, tmp_path, capsys):
    assert words in runs_of(OWN.replace(old, new), tmp_path, capsys, code=2)


def test_what_was_not_read_and_what_was_chosen_are_said(tmp_path, capsys):
    (tmp_path / "runs.csv").write_text(OWN.replace("chunks", "vpp"))
    assert main(["plan", "--runs", str(tmp_path / "runs.csv")]) == 0
    printed = capsys.readouterr()
    assert "not used: vpp." in printed.err and "recompute none" in printed.out
    assert not any(run.unread for run in RUNS.values())
