"""Read a model's shape from a Hugging Face config.json."""

from collections.abc import Mapping
from dataclasses import replace

from ...arguments import require_count
from .model import Model, gpt2_shaped

FAMILIES = ("gpt2", "llama", "mistral", "qwen2")
LONGEST_DEFAULT = 8192  # a config gives the longest context, which is far above the usual training length
CANNOT_MODEL = {
    "a mixture of experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "an encoder and a decoder": ("is_encoder_decoder", "add_cross_attention"),
    "a vision tower": ("vision_config",),
}


def from_config(config: object, name: str = "config.json") -> Model:
    if not isinstance(config, Mapping):
        raise ValueError(f"{name} must hold one JSON object, a model's config; got {config!r:.40}.")
    for what, keys in CANNOT_MODEL.items():
        for key in keys:
            if config.get(key):
                raise ValueError(f"{name} has {what} ({key}), and the planner models only dense decoders.")
    family = str(config.get("model_type") or _family_of(config.get("architectures"))).strip().lower()
    if family not in FAMILIES:
        what = "no model_type" if family == "none" else f"model_type {family!r}"
        raise ValueError(f"{name} has {what}, and the planner reads {', '.join(FAMILIES)}.")

    def size(*keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if config.get(key) is not None), None)
        if key is None and default is None:
            raise ValueError(f"{name} has no {keys[0]}.")
        value = config[key] if key else default
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        return require_count(f"{key or keys[0]} in {name}", whole)

    def flag(key: str, default: bool = False) -> bool:
        if not isinstance(config.get(key), int | None):
            raise ValueError(f"{key} in {name} must be true or false; got {config[key]!r}.")
        return default if config.get(key) is None else bool(config[key])

    layers = size("num_hidden_layers", "n_layer")
    hidden = size("hidden_size", "n_embd")
    heads = size("num_attention_heads", "n_head")
    vocab = size("vocab_size")
    context = size("max_position_embeddings", "n_positions", default=1024 if family == "gpt2" else 4096)
    if hidden % heads and not config.get("head_dim"):
        raise ValueError(f"{name} has a hidden size of {hidden}, which {heads} heads do not divide.")
    if family == "gpt2":
        model = gpt2_shaped(name, layers, hidden, heads, vocab, context, size("n_inner", default=4 * hidden))
    else:
        kv_heads = size("num_key_value_heads", default=heads)
        head_size = size("head_dim", default=hidden // heads)
        mlp = size("intermediate_size")
        qkv = (heads + 2 * kv_heads) * head_size
        biases = qkv if family == "qwen2" else 0
        if family == "llama" and flag("attention_bias"):
            biases += qkv + hidden
        if family == "llama" and flag("mlp_bias"):
            biases += 2 * mlp + hidden
        sequence = min(context, LONGEST_DEFAULT)
        model = Model(name, layers, hidden, heads, kv_heads, head_size, mlp, vocab, sequence, biases=biases)

    notes = []
    if config.get("sliding_window") and flag("use_sliding_window", family == "mistral"):
        notes.append("Sliding-window attention is counted as full attention.")
    if config.get("quantization_config"):
        notes.append("Quantization is left out: the plan is for training in 16 bits.")
    return replace(model, tied=flag("tie_word_embeddings", family == "gpt2"), notes=tuple(notes))


def _family_of(architectures: object) -> str | None:
    first = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    return first.removesuffix("ForCausalLM").removesuffix("LMHeadModel") or None
