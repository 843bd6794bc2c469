"""Llama, and the families that keep its names. Defaults are those of transformers' configs."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from hotcold.parts.attention import AttentionSpec
from hotcold.sources.families import common, from_gguf, rotary
from hotcold.sources.families.common import Architecture, Family
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places, either

PLACES: Places = {
    "attention_norm": "input_layernorm.weight",
    "qkv": tuple(f"self_attn.{name}_proj.weight" for name in "qkv"),
    "query_norm": "self_attn.q_norm.weight",
    "key_norm": "self_attn.k_norm.weight",
    "out": "self_attn.o_proj.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "gate_up": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
    "down": "mlp.down_proj.weight",
}
BIASES = {"attention_bias": ("qkv", "out"), "mlp_bias": ("gate_up", "down")}


def base(
    settings: Settings,
    activation: str | None = None,
    *,
    biased: Collection[str] = (),
    layer_norms: bool = False,
    **layer: Any,
) -> Layout:
    """Without positions. `biased` names sites, or the settings that may give biases to some.
    `layer` has options of `decoder_layer`."""
    heads = settings.count("num_attention_heads")
    config = common.read_config(
        settings,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=settings.count("head_dim", settings.count("hidden_size") // heads),
        context=settings.count("max_position_embeddings", 2048),
        norm_eps=settings.number("norm_eps" if layer_norms else "rms_norm_eps", 1e-6),
        activation=activation or common.activation(settings, "hidden_act", "silu"),
        **layer,
    )
    chosen = [key for key in BIASES if key in biased and settings.flag(key)]
    biased = {*biased, *(name for key in chosen for name in BIASES[key])}
    return Layout(config, PLACES, biased, layer_norms=layer_norms)


def _llama(settings: Settings, activation: str | None = None, gated: bool = True) -> Layout:
    return rotary.with_rope(base(settings, activation, biased=BIASES, gated=gated), settings)


def _llama_gguf(keys: Keys) -> Layout:
    """Mistral's and Mixtral's files have this architecture too. Early ones of Mixtral store their
    experts one by one."""
    layout = from_gguf.with_window(from_gguf.decoder(keys, paired=True), keys)
    places = {
        "experts.gate_up": either(("ffn_gate.*.weight", "ffn_up.*.weight"), *from_gguf.GATE_UP),
        "experts.down": either("ffn_down.*.weight", "ffn_down_exps.weight"),
    }
    return from_gguf.with_experts(layout, keys).with_places(places)


def _prosparse(settings: Settings) -> Layout:
    if settings.text("hidden_act", "silu") != "fatrelu":
        return _llama(settings)
    layout, threshold = _llama(settings, "relu"), settings.number("hidden_act_param", zero=True)
    return common.with_neurons(layout, relu_threshold=threshold)


def _mistral(settings: Settings, activation: str | None = None) -> Layout:
    layout = rotary.with_rope(base(settings, activation), settings)
    return common.with_windows(layout, settings, lambda layer: True)


def _ministral3(settings: Settings) -> Layout:
    """Its queries grow with the position, beyond the context that it was first trained for."""
    layout, rope = rotary.with_rope(base(settings), settings), rotary.section(settings)
    if growth := rope.number("llama_4_scaling_beta", 0, zero=True):
        span = rope.count("original_max_position_embeddings")
        layout = layout.with_parts(AttentionSpec, growth=growth, growth_span=span)
    return common.with_window(layout, settings)


def _ministral3_gguf(keys: Keys) -> Layout:
    layout = from_gguf.base(keys).with_folds(from_gguf.unpair)
    if growth := keys.number("attention.temperature_scale", 0, zero=True):
        span = keys.count("rope.scaling.original_context_length", layout.config.context)
        layout = layout.with_parts(AttentionSpec, growth=growth, growth_span=span)
    divisor = keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
    rope = from_gguf.read_rope(keys, layout, mscale_all_dim=divisor)
    return from_gguf.with_window(rotary.rotating(layout, rope), keys)


def _bamboo(settings: Settings) -> Layout:
    if settings.text("hidden_act") != "relu":  # it applies to the up projection too
        raise settings.unsupported("hidden_act", "relu")
    predictor = ("mlp.predictor.fc1.weight", "mlp.predictor.fc2.weight")  # TurboSparse's
    return replace(_mistral(settings, "drelu"), predictor=predictor)


def _qwen(settings: Settings, **options: Any) -> Layout:
    layout = rotary.with_rope(base(settings, **options), settings)
    first = settings.count("max_window_layers", 28, zero=True)
    return common.with_windows(layout, common.switched_window(settings), lambda i: i >= first)


def _smollm3(settings: Settings) -> Layout:
    layout, every = base(settings, biased=BIASES), settings.count("no_rope_layer_interval", 4)
    # Despite the key's name, 1 marks a layer that has rotary positions.
    flags = settings.several("no_rope_layers", int) or [(i + 1) % every for i in layout.layers]
    if len(flags) < layout.config.layers:
        raise settings.unsupported("no_rope_layers", "0 or 1 for each layer")
    layout = rotary.with_rope(layout, settings, layers=[i for i in layout.layers if flags[i]])
    slides = settings.flag("use_sliding_window")
    return common.with_windows(layout, settings, lambda layer: slides and not flags[layer])


def _smollm3_gguf(keys: Keys) -> Layout:
    layout = from_gguf.base(keys).with_folds(from_gguf.unpair)
    layers = keys.flagged("attention.rope_pattern", 4, layout.config.layers)
    return rotary.rotating(layout, from_gguf.read_rope(keys, layout), layers)


def _phi3(settings: Settings) -> Layout:
    layout, rope = base(settings), rotary.section(settings)
    if (rope.values.get("rope_type") or rope.values.get("type")) in ("su", "yarn"):  # old names
        rope = rope.over({"rope_type": "longrope"})
    head_dim, context = layout.attention.head_dim, layout.config.context
    layout = rotary.rotating(layout, rotary.read(settings, rope, head_dim, context, partial=True))
    fused = {"qkv": "self_attn.qkv_proj.weight", "gate_up": "mlp.gate_up_proj.weight"}
    return common.with_window(layout, settings).with_places(fused)


def _phi3_gguf(keys: Keys) -> Layout:
    layout = from_gguf.with_window(from_gguf.decoder(keys, partial=True), keys)
    return layout.with_places({"gate_up": "ffn_up.weight"})


def _nemotron(settings: Settings) -> Layout:
    layout = base(settings, biased=BIASES, gated=False, layer_norms=True)
    return rotary.with_rope(replace(layout, norm_offset=1), settings, partial=True)


def _gguf(name: str, is_powerinfer: bool = False, pre: str = "", **options: Any) -> Architecture:
    describe = partial(from_gguf.decoder, **options)
    return Architecture(name, describe, is_powerinfer=is_powerinfer, pre=pre)


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MINISTRAL3 = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_SQUARED = {"hidden_act": "relu2", "max_position_embeddings": 4096}
_PHI3 = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_SMOLLM3 = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": Family(
        _llama,
        architectures=[
            Architecture("llama", _llama_gguf, has_experts=True),
            _gguf("llama", is_powerinfer=True, activation="relu", paired=True),
        ],
    ),
    "sparsellama": Family(_prosparse),
    "mistral": Family(_mistral, _MISTRAL),
    "ministral": Family(_mistral, _MISTRAL),
    "ministral3": Family(
        _ministral3, _MINISTRAL3, [Architecture("mistral3", _ministral3_gguf, pre="tekken")]
    ),
    "bamboo": Family(
        _bamboo, _MISTRAL, [_gguf("bamboo", is_powerinfer=True, activation="drelu", paired=True)]
    ),
    "qwen2": Family(partial(_qwen, biased=["qkv"]), _QWEN, [_gguf("qwen2", pre="qwen2")]),
    "qwen3": Family(
        partial(_qwen, biased=["attention_bias"], qk_norms="head"),
        _QWEN | {"head_dim": 128},
        [_gguf("qwen3", pre="qwen2", qk_norms="head")],
    ),
    "smollm3": Family(_smollm3, _SMOLLM3, [Architecture("smollm3", _smollm3_gguf)]),
    "phi3": Family(_phi3, _PHI3, [Architecture("phi3", _phi3_gguf, strips_after_controls=True)]),
    "nemotron": Family(
        _nemotron,
        _SQUARED | {"norm_eps": 1e-5, "partial_rotary_factor": 0.5},
        [_gguf("nemotron", activation="relu2", gated=False, layer_norms=True, partial=True)],
    ),
    "arcee": Family(
        partial(_llama, gated=False),
        _SQUARED | {"rms_norm_eps": 1e-5},
        [_gguf("arcee", activation="relu2", gated=False, paired=True)],
    ),
}
