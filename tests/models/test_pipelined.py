"""Transformers models on real processes, against their own forward in one."""

import copy
import gc
import re

import peft
import pytest
import torch
import transformers
from helpers import ROOT
from safetensors.torch import load_file
from tiny_models import collated, through, tiny
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import bubblelab as bl
from bubblelab.models.pretrained import writing
from bubblelab.models.splitting import split_model


def grads_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_step_matches(model, schedule, **options):
    batch = collated()
    result = bl.run_step(model, batch, schedule=schedule, **options)
    loss = model(**batch).loss
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_close(result.grads, grads_of(model), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_loader_of_padded_batches_trains_as_in_one_process():
    def optimizer(parameters):
        named = list(parameters.named_parameters())
        slow = [p for name, p in named if name.startswith("model.layers.1.")]
        rest = [p for name, p in named if not name.startswith("model.layers.1.")]
        return torch.optim.SGD([{"params": slow, "lr": 0.01}, {"params": rest}], lr=0.1, momentum=0.9)

    model = tiny("gemma2")
    alone = copy.deepcopy(model)
    own_optimizer = optimizer(alone)
    rows = [{name: value[n] for name, value in collated(seed=n).items()} for n in [0, 1, 2, 3, 4, 5, 0, 3]]
    rows[1]["labels"][:] = rows[2]["labels"][:] = -100  # a micro-batch with nothing to learn
    loader = DataLoader(rows, batch_size=3, collate_fn=transformers.default_data_collator)
    expected = []
    for batch in loader:
        loss = alone(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
        own_optimizer.step()
        own_optimizer.zero_grad()
        expected.append(loss.item())
    with bl.Pipeline(model, schedule=bl.schedule("1f1b", 2, 3), optimizer=optimizer, clip=0.5) as pipeline:
        assert pipeline.fit(loader, progress=False) == pytest.approx(expected, rel=1e-5)
        assert_close(pipeline.state_dict(), alone.state_dict())
        assert set(pipeline.optimizer_state()) == set(dict(model.named_parameters()))
        output = alone(**collated())
        assert pipeline.evaluate(collated()).loss == pytest.approx(output.loss.item(), rel=1e-5)
        assert_close(pipeline.predict(collated()), output.logits)
        with pytest.warns(UserWarning, match="without the training"):
            assert_close(model.state_dict(), tiny("gemma2").state_dict())
        model.resize_token_embeddings(70, mean_resizing=False)
        with pytest.raises(bl.MismatchError, match="new Pipeline"):
            pipeline.step(collated())


@pytest.mark.slow
def test_the_routers_loss_travels_down_the_pipeline_also_in_a_microbatch_without_labels():
    model, batch = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), collated()
    batch["labels"][2:4] = -100
    result = bl.run_step(model, batch, schedule=bl.schedule("zb_v", 2, 3), per_microbatch=True)
    outputs = [model(**{name: rows[m : m + 2] for name, rows in batch.items()}) for m in (0, 2, 4)]
    loss = (outputs[0].loss + 0.5 * outputs[1].aux_loss + outputs[2].loss) / 3
    loss.backward()
    assert min(output.aux_loss for output in outputs) > 1
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_close(result.grads, grads_of(model), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [{}, {"reduction": "mean"}, {"loss_weight": len}])
def test_a_microbatch_without_labels_adds_nothing_to_a_loss_of_ones_own(weights):
    model, (inputs, targets) = nn.Sequential(*bl.gpt(blocks=1, width=8)), bl.text_batch(4, 8)
    targets[:2] = -100
    result = bl.run_step(
        list(model), inputs, targets, bl.gpt_loss, bl.schedule("1f1b", 2, 2), per_microbatch=True, **weights
    )
    loss = bl.gpt_loss(model(inputs[2:]), targets[2:]) / 2
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_close(result.grads, grads_of(model), rtol=1e-4, atol=1e-6)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=["norm"]),
    "dora": lambda: peft.LoraConfig(use_dora=True),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("kind", ["dora", "ia3", "prompt"])
def test_the_layers_train_an_adapter_and_it_is_written_alone(kind, tmp_path):
    model, batch = peft.get_peft_model(tiny(), ADAPTERS[kind]()), collated()
    alone = copy.deepcopy(model)
    alone(**batch).loss.backward()
    torch.optim.SGD(alone.parameters(), lr=1).step()
    layers = split_model(model, with_own_loss=True).layers
    assert_close(through(layers, batch), model(**batch).loss)
    nn.Sequential(*layers)(batch).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    writing.write_adapter(model, tmp_path, writing.only(writing.names_to_save(model, []), model.state_dict()))
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), peft.get_peft_model_state_dict(alone))
    assert_close(peft.PeftModel.from_pretrained(tiny(), tmp_path)(**batch).logits, alone(**batch).logits)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_an_adapter_trains_as_in_one_process_and_comes_back_alone(kind, tmp_path):
    model, batch = peft.get_peft_model(tiny(), ADAPTERS[kind]()), collated()
    (tmp_path / "README.md").write_text("mine")
    with bl.Pipeline(model, None, bl.schedule("1f1b", 2, 3), lambda p: torch.optim.SGD(p, lr=1)) as pipeline:
        loss = pipeline.step(batch).loss
        pipeline.save_pretrained(tmp_path)
    expected = model(**batch).loss
    expected.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model))
    assert_close(peft.PeftModel.from_pretrained(tiny(), tmp_path)(**batch).logits, model(**batch).logits)
    assert (tmp_path / "README.md").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 3
    if kind == "lora":
        saved = (tmp_path / "adapter_model.safetensors").read_bytes()
        model.load_state_dict({name: 2 * value for name, value in pipeline.state_dict().items()})
        with pytest.raises(ValueError, match="other weights since the pipeline closed"):
            pipeline.save_pretrained(tmp_path)
        model.load_state_dict(pipeline.state_dict())
        pipeline.save_pretrained(tmp_path)
        model.merge_and_unload()
        with pytest.raises(ValueError, match="no longer describes"):
            pipeline.save_pretrained(tmp_path)
        assert (tmp_path / "adapter_model.safetensors").read_bytes() == saved


@pytest.mark.parametrize("how", ["plain", "safe", "a copy"])
def test_saving_a_merge_of_the_untrained_adapter_is_told_and_keeps_the_run(how, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = peft.get_peft_model(tiny(), ADAPTERS["lora"]())
    with bl.Pipeline(model, None, bl.schedule("1f1b", 2, 3), torch.optim.AdamW) as pipeline:
        pipeline.step(collated())
    model = copy.deepcopy(model) if how == "a copy" else model
    with pytest.warns(UserWarning, match="without the training"):
        model.merge_and_unload(safe_merge=how == "safe").save_pretrained(tmp_path / "merged")
    del pipeline, model
    gc.collect()
    assert len(list(tmp_path.glob("bubblelab-weights-*/weights-*.pt"))) == 2


@pytest.mark.slow
def test_a_models_own_adapter_on_its_experts_comes_back_alone(tmp_path):
    model, batch = tiny("mixtral"), collated()
    model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    with bl.Pipeline(model, None, bl.schedule("zb_h1", 2, 3), lambda p: torch.optim.SGD(p, lr=1)) as pipeline:
        pipeline.step(batch)
        pipeline.save_pretrained(tmp_path / "piped")
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(tmp_path / "alone")
    piped, alone = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("piped", "alone"))
    assert any("experts" in name for name in piped)
    assert_close(piped, alone)


@pytest.mark.slow
def test_gpt2_with_frozen_parameters_and_replicas():
    model = tiny("gpt2")
    model.transformer.wpe.requires_grad_(False)
    model.transformer.h[0].requires_grad_(False)
    assert_step_matches(model, bl.schedule("zb_v", 2, 3), replicas=2)


@pytest.mark.slow
def test_llama_that_has_recorded_its_hidden_states_with_recomputation():
    model = tiny(attn_implementation="eager")
    model(collated().input_ids, output_hidden_states=True)  # leaves Transformers' hooks on the blocks
    assert_step_matches(model, bl.schedule("1f1b", 2, 3), recompute=True, cuts=[0, 1, 6])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_qwen3_with_its_own_checkpointing_and_split_backwards():
    model = tiny("qwen3").train()
    model.gradient_checkpointing_enable()
    assert_step_matches(model, bl.schedule("zb_h1", 2, 4))


@pytest.mark.slow
def test_a_whole_model_inside_a_loss_still_records_its_routers_and_hidden_states():
    teacher = tiny("mixtral", output_router_logits=True).eval().requires_grad_(False)

    def distilled(out, ids):
        found = teacher(ids, labels=ids, output_hidden_states=True)
        return (out - found.hidden_states[1]).square().mean() + found.aux_loss

    width, ids = teacher.config.hidden_size, collated().input_ids
    student = nn.Sequential(nn.Embedding(50, width), nn.Linear(width, width))
    result = bl.run_step(student, ids, ids, distilled, bl.schedule("1f1b", 2, 1))
    assert result.loss == pytest.approx(distilled(student(ids), ids).item())


@pytest.mark.slow
def test_a_loss_and_an_attention_that_were_put_into_transformers_reach_the_workers(monkeypatch):
    sdpa = transformers.AttentionInterface()["sdpa"]

    def sharper(module, query, *others, **options):
        return sdpa(module, 50 * query, *others, **options)

    def smoothed(logits, labels, *_, **options):
        return nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny(attn_implementation="sharper").eval()

        def forward(self, batch):
            return self.model(**batch).loss

    masks = transformers.AttentionMaskInterface
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sharper", sharper)
    monkeypatch.setitem(masks._global_mapping, "sharper", masks()["sdpa"])
    monkeypatch.setattr("transformers.loss.loss_utils.fixed_cross_entropy", smoothed)
    model, batch = nn.Sequential(Whole(), nn.Identity()), dict(collated())
    batch["attention_mask"] = batch["attention_mask"].flip(1)  # so that a causal mask does not hide the pads
    result = bl.run_step(model, batch, batch["labels"], lambda loss, _: loss, bl.schedule("1f1b", 2, 1))
    model(batch).backward()
    assert_close(result.grads, grads_of(model))


@pytest.mark.slow
def test_an_attention_that_is_registered_between_calls_reaches_the_workers(monkeypatch):
    sdpa = transformers.AttentionInterface()["sdpa"]

    def sharper(module, query, *others, **options):
        return sdpa(module, 50 * query, *others, **options)

    model, batch = tiny(attn_implementation="sdpa").eval(), dict(collated())
    with bl.Pipeline(model, schedule=bl.schedule("1f1b", 2, 2)) as pipeline:
        before = pipeline.evaluate(batch).loss
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", sharper)
        after = pipeline.evaluate(batch).loss
    assert after == pytest.approx(model(**batch).loss.item()) != before


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/models.md").read_text(), re.DOTALL
    ):
        exec(code, names)
    assert names["losses"][-1] < names["losses"][0]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
