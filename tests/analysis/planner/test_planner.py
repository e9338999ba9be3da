import json
import pickle
import re
import shlex
from itertools import product

import pytest

import bubblelab as bl
from bubblelab.analysis.planner.presets import PRESETS
from bubblelab.cli import main

LLAMA = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt2", 0.124),
        ("gpt2-xl", 1.558),
        ("mistral-7b", 7.24),
        ("qwen2-7b", 7.62),
        ("llama3-8b", 8.03),
        ("llama3-70b", 70.6),
        ("gpt3-175b", 175),
        ("llama3-405b", 405),
        ("mixtral-8x7b", 46.7),
        ("mixtral-8x22b", 141),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3-235b-a22b", 235),
        ("deepseek-v3", 671),
    ],
)
def test_presets_have_their_published_sizes(name, billions):
    assert PRESETS[name].parameters == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(
    "gpus", [1, 7, 24, *(pytest.param(n, marks=pytest.mark.slow) for n in (2520, 16384))]
)
def test_layouts_are_ranked_use_every_gpu_and_fit(name, gpus):
    found = bl.plan(name, bl.Cluster(gpus))
    assert bool(found.layouts) != bool(found.reason)
    best = found.layouts[:8]
    assert best == sorted(best, key=lambda layout: layout.step_seconds)
    for layout in best:
        assert layout.tensor * layout.context * layout.stages * layout.data == gpus
        assert layout.data * layout.microbatches * layout.microbatch == found.batch.sequences
        assert 16 * found.parameters / gpus / 1e9 < layout.memory_gb <= 80 and layout.fits
        assert sum(layout.layers) == found.model.layers
        assert layout.zero < 3 or layout.stages == 1


@pytest.mark.parametrize("speed", [0.05, 1, 25])
def test_pruning_loses_no_better_layout(speed):
    found = bl.plan("llama3-8b", bl.Cluster(16, memory_gb=40, network_gb_s=speed), batch=64, sequence=4096)
    choices = product([1, 2, 4, 8], [1, 2, 4, 8, 16], [1, 2, 4], [1, 3], [False, "full"])
    every = [
        found.estimate(tensor, stages, chunks, zero, recompute)
        for tensor, stages, chunks, zero, recompute in choices
        if tensor * stages <= 16 and stages * chunks <= 32 and (chunks == 1 if stages == 1 else zero == 1)
    ]
    whole_rounds = [each for each in every if each.chunks == 1 or each.microbatches % each.stages == 0]
    assert found.layouts[0].step_seconds <= min(each.step_seconds for each in whole_rounds if each.fits)


def test_the_layouts_behave_as_a_list():
    found = bl.plan("gpt2", bl.Cluster(4))
    whole = list(bl.plan("gpt2", bl.Cluster(4)).layouts)
    assert (
        found.layouts[1] == whole[1] and found.layouts[-1] == whole[-1] and found.layouts[::-1] == whole[::-1]
    )
    assert found.layouts == whole == pickle.loads(pickle.dumps(found)).layouts
    with pytest.raises(IndexError):
        found.layouts[len(whole)]
    with pytest.raises(ValueError, match=f"has {len(whole)} layouts"):
        found.megatron_flags(len(whole))


def test_zero_3_is_level_on_a_fast_network_and_far_behind_on_a_slow_one():
    def behind(speed):
        layouts = bl.plan("llama3-70b", bl.Cluster(64, network_gb_s=speed)).layouts
        return next(each for each in layouts if each.zero == 3).step_seconds / layouts[0].step_seconds

    assert behind(50) < 1.1 and behind(0.5) > 1.5


def test_llama_3_gets_a_pipeline_and_at_128k_a_context_axis():
    cluster = bl.Cluster(16384, gpu="h100")
    short = bl.plan("llama3-405b", cluster, batch=2048)
    assert all(each.stages >= 8 and each.tensor == 8 for each in short.layouts[:3])
    assert short.estimate(tensor=8, stages=16, chunks=8, zero=2).fits
    long = bl.plan("llama3-405b", cluster, batch=128, sequence=131072)
    assert long.layouts[0].context >= 16 and long.estimate(8, 16, 8, zero=2).bubble > 0.9


@pytest.mark.parametrize(
    "name", ["gpt2", pytest.param("llama3-70b", marks=pytest.mark.slow), "qwen3-30b-a3b"]
)
def test_the_settings_meet_what_the_frameworks_assert(name):
    found = bl.plan(name, bl.Cluster(64))
    for n, layout in enumerate(found.layouts):
        flags = shlex.split(" ".join(found.megatron_flags(n)))
        overlaps = "--overlap-moe-expert-parallel-comm" in flags
        assert overlaps == (layout.schedule == "interleaved_overlap")
        assert not overlaps or (layout.experts > 1 and "full" not in flags and "moe" not in flags)
        one_connection = found.megatron_environment(n).get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        assert one_connection == (layout.tensor * layout.context > 1 and layout.zero != 3 and not overlaps)
        assert {"--grad-reduce-in-bf16", "--use-precision-aware-optimizer"} <= set(flags)
        assert "--use-tp-pp-dp-mapping" not in flags  # the estimates have Megatron-LM's own order
        if "--pipeline-model-parallel-layout" in flags:
            cuts = flags[flags.index("--pipeline-model-parallel-layout") + 1]
            spelt = re.sub(r"t\*(\d+)", lambda run: "t" * int(run[1]), cuts)
            assert tuple(stage.count("t") for stage in spelt.split("|")) == layout.layers
            assert "--num-virtual-stages-per-pipeline-rank" not in flags

        settings = found.deepspeed_settings(n)
        config = settings["json"]
        a_replica = config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"]
        assert a_replica * layout.data == config["train_batch_size"]
        compile(settings["code"], "settings", "exec")
        assert ("mpu=" in settings["code"]) == (layout.tensor * layout.context > 1 and layout.stages == 1)
        assert ("topology=ranks" in settings["code"]) == (layout.stages > 1)


def test_deepspeeds_step_is_said_to_need_20_bytes_a_parameter_on_one_gpu():
    found = bl.plan("gpt2-xl", bl.Cluster(1, memory_gb=31))
    assert f"{20 * found.parameters / 1e9:.1f} GB a GPU" in found.deepspeed_settings()["notes"][-1]


def test_the_tensor_size_divides_the_sequence_that_it_splits():
    assert {layout.tensor for layout in bl.plan("llama3-8b", bl.Cluster(64), sequence=1026).layouts} == {1, 2}


def test_when_nothing_fits_it_says_why():
    assert "more GPUs" in bl.plan("llama3-405b", bl.Cluster(8)).reason
    assert "shorter sequences" in bl.plan("llama3-8b", bl.Cluster(64), sequence=10**7 + 1).reason
    assert "do not factor" in bl.plan("gpt2", bl.Cluster(17), batch=4).reason


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_a_config_however_it_was_saved(encoding, tmp_path, capsys):
    (tmp_path / "config.json").write_bytes(json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode(encoding))
    assert main(["plan", "--model", str(tmp_path / "config.json"), "--gpus", "24", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["parameters"] == 70_553_706_496
    assert (
        answer["layouts"][0]["step_seconds"] == bl.plan("llama3-70b", bl.Cluster(24)).layouts[0].step_seconds
    )
    assert main(["plan", "--model", str(tmp_path), "--gpus", "24", "--network-gb-s", "1"]) == 0
    printed = capsys.readouterr().out
    assert "PipelineModule(layers, num_stages=" in printed
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in printed


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({**LLAMA, "num_local_experts": 8}, "mixture of experts"),
        ({**LLAMA, "model_type": "bert"}, "'bert'"),
        ({"architectures": ["LlamaForCausalLM"]}, "no model_type"),
        ({**LLAMA, "vocab_size": None}, "no vocab_size"),
        ({**LLAMA, "hidden_size": "big"}, "hidden_size in config.json"),
        ({**LLAMA, "num_key_value_heads": 7}, "cannot share"),
        ({**LLAMA, "tie_word_embeddings": "no"}, "true or false"),
        ({"model_type": "gemma3"}, "no text_config"),
        ({"model_type": "llava", "vision_config": {"hidden_size": 8}}, "vision tower"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "dense layers among its experts"),
        ([LLAMA], "one JSON object"),
        ('{"model_type": ', "not valid JSON"),
    ],
)
def test_it_names_what_it_cannot_model(config, words, tmp_path, capsys):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    assert main(["plan", "--model", str(tmp_path / "config.json"), "--gpus", "8"]) == 2
    assert words in capsys.readouterr().err
