"""The Llama architecture as transformers stores it. Defaults are those of its `LlamaConfig`."""

import numpy as np

from hotcold.checkpoint.layout import Layout, Parts
from hotcold.checkpoint.settings import Settings
from hotcold.config import ACTIVATIONS, SITES, ModelConfig

_MAX_HEAD_DIM = 4096  # far above any real model's; keeps a wrong number from exhausting memory
_ROPE_TYPES = ("default", "linear", "llama3")
_ROPE_KEYS = {
    "type",
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
}
# Settings that relatives of Llama add to its config, each with the value that changes nothing.
_NEUTRAL = {
    "partial_rotary_factor": 1,
    "rotary_pct": 1,
    "rope_interleaved": False,
    "alibi": False,
    "is_causal": True,
    "use_qk_norm": False,
    "clip_qkv": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_multiplier": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}


def describe(settings: Settings) -> Layout:
    config = _config(settings)
    _refuse_variants(settings, config.context)
    return Layout(
        config,
        embedding="model.embed_tokens.weight",
        head="lm_head.weight",
        final_norm="model.norm.weight",
        layer=_layer(config, settings.flag("attention_bias"), settings.flag("mlp_bias")),
        unused=("rotary_emb.inv_freq",),  # old checkpoints store what the config implies
    )


def _config(settings: Settings) -> ModelConfig:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_dim = settings.count("head_dim", width // heads)
    if head_dim > _MAX_HEAD_DIM:
        raise settings.unsupported("head_dim", f"up to {_MAX_HEAD_DIM}")
    activation = settings.text("hidden_act", "silu")
    if activation not in ACTIVATIONS:
        raise settings.unsupported("hidden_act", ", ".join(ACTIVATIONS))
    context = settings.count("max_position_embeddings", 2048)
    return ModelConfig(
        vocab_size=settings.count("vocab_size"),
        width=width,
        ffn_width=settings.count("intermediate_size"),
        layers=settings.count("num_hidden_layers"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=head_dim,
        context=context,
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        activation=activation,
        rope_frequencies=tuple(_rope_frequencies(settings, head_dim, context).tolist()),
        tied_head=settings.flag("tie_word_embeddings"),
        end_tokens=tuple(settings.several("eos_token_id", int)),
    )


def _refuse_variants(settings: Settings, context: int) -> None:
    names = {name.lower() for name in settings.several("architectures", str)}  # also "LLaMA..."
    if names - {"llamaforcausallm"}:
        raise settings.unsupported("architectures", "LlamaForCausalLM")
    for key, neutral in _NEUTRAL.items():
        if settings.values.get(key) not in (None, neutral):
            raise settings.unsupported(key)
    windowed = settings.flag("use_sliding_window", True)
    if windowed and settings.count("sliding_window", context) < context:
        raise settings.unsupported("sliding_window", "attention to the whole context")


def _rope_frequencies(settings: Settings, head_dim: int, context: int) -> np.ndarray:
    """Radians per position, shape (head_dim / 2,), with any scaling of positions folded in."""
    old, new = settings.section("rope_scaling"), settings.section("rope_parameters")
    rope = old if old.values else new  # the same precedence as in transformers
    type_key = "rope_type" if rope.values.get("rope_type") else "type"
    kind = rope.text(type_key, "default")
    if kind not in _ROPE_TYPES:
        raise rope.unsupported(type_key, ", ".join(_ROPE_TYPES))
    for key, value in rope.values.items():
        if value is not None and key not in _ROPE_KEYS:
            raise rope.unsupported(key)
    if rope.number("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor")

    theta = rope.number("rope_theta", settings.number("rope_theta", 10_000))
    frequencies: np.ndarray = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        # Pairs that turn fewer than `low` times over the original context slow down by `factor`,
        # those that turn more than `high` times keep their speed, and the rest are blended.
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high < low:
            raise rope.unsupported("high_freq_factor", "low_freq_factor or more")
        key = "original_max_position_embeddings"
        turns = frequencies * settings.count(key, rope.count(key, context)) / (2 * np.pi)
        frequencies *= np.interp(turns, [low, high], [1 / rope.number("factor"), 1])
    return frequencies


def _layer(config: ModelConfig, attention_bias: bool, mlp_bias: bool) -> dict[str, Parts]:
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    attention, mlp = "model.layers.{}.self_attn", "model.layers.{}.mlp"
    sites = {  # the module, whether it has biases, and the outputs of each projection
        "qkv": (attention, attention_bias, {"q": queries, "k": keys, "v": keys}),
        "out": (attention, attention_bias, {"o": config.width}),
        "gate_up": (mlp, mlp_bias, {"gate": config.ffn_width, "up": config.ffn_width}),
        "down": (mlp, mlp_bias, {"down": config.width}),
    }
    layer: dict[str, Parts] = {
        "attention_norm": {"model.layers.{}.input_layernorm.weight": (config.width,)},
        "ffn_norm": {"model.layers.{}.post_attention_layernorm.weight": (config.width,)},
    }
    for site in SITES:
        module, biased, projections = sites[site]
        inputs, _ = config.site_shape(site)
        rows = {f"{module}.{name}_proj": outputs for name, outputs in projections.items()}
        layer[f"{site}.weight"] = {f"{name}.weight": (n, inputs) for name, n in rows.items()}
        if biased:
            layer[f"{site}.bias"] = {f"{name}.bias": (n,) for name, n in rows.items()}
    return layer
