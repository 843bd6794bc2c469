"""Llama, and the families that keep its names. Defaults are those of transformers' configs."""

from collections.abc import Collection
from dataclasses import replace

from hotcold.sources.families import common, rotary
from hotcold.sources.families.common import Family
from hotcold.sources.flat import HEAD_NORMS
from hotcold.sources.layout import Layout, norm, separate_qkv, site
from hotcold.sources.settings import Settings

LAYER = "layers.{}"
_ATTENTION, _MLP = f"{LAYER}.self_attn", f"{LAYER}.mlp"
_BIASES = {"attention_bias": ("qkv", "out"), "mlp_bias": ("gate_up", "down")}


def base(
    settings: Settings,
    activation: str | None = None,
    *,
    biased: Collection[str] = (),
    gated: bool = True,
    fused: bool = False,
    head_norms: bool = False,
    layer_norm: bool = False,
) -> Layout:
    """Without positions. `biased` names sites, or the settings that may give biases to some."""
    heads = settings.count("num_attention_heads")
    config = common.read_config(
        settings,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=settings.count("head_dim", settings.count("hidden_size") // heads),
        context=settings.count("max_position_embeddings", 2048),
        norm_eps=settings.number("norm_eps" if layer_norm else "rms_norm_eps", 1e-6),
        activation=activation or common.activation(settings, "hidden_act", "silu"),
        gated=gated,
    )
    chosen = [key for key in _BIASES if key in biased and settings.flag(key)]
    biased = {*biased, *(name for key in chosen for name in _BIASES[key])}
    halves = [f"{_MLP}.{name}_proj" for name in (("gate", "up") if gated else ("up",))]
    modules: dict[str, str | dict[str, int]] = {
        "qkv": f"{_ATTENTION}.qkv_proj" if fused else separate_qkv(config, _ATTENTION),
        "out": f"{_ATTENTION}.o_proj",
        "gate_up": f"{_MLP}.gate_up_proj" if fused else dict.fromkeys(halves, config.ffn_width),
        "down": f"{_MLP}.down_proj",
    }
    layer = norm("attention_norm", f"{LAYER}.input_layernorm", config.width, layer_norm)
    layer |= norm("ffn_norm", f"{LAYER}.post_attention_layernorm", config.width, layer_norm)
    for name, module in modules.items():
        layer |= site(config, name, module, name in biased)
    if head_norms:
        for ours, theirs in zip(HEAD_NORMS, ("q_norm", "k_norm"), strict=True):
            layer |= norm(ours, f"{_ATTENTION}.{theirs}", config.head_dim)
    final_norm = norm("final_norm", "norm", config.width, layer_norm)
    return Layout(config, ("model.",), "embed_tokens.weight", final_norm, layer)


def _llama(settings: Settings, activation: str | None = None) -> Layout:
    return rotary.with_rope(base(settings, activation, biased=_BIASES), settings)


def _prosparse(settings: Settings) -> Layout:
    if settings.text("hidden_act", "silu") != "fatrelu":
        return _llama(settings)
    layout, threshold = _llama(settings, "relu"), settings.number("hidden_act_param", zero=True)
    return replace(layout, config=replace(layout.config, relu_threshold=threshold))


def _mistral(settings: Settings, activation: str | None = None) -> Layout:
    layout = rotary.with_rope(base(settings, activation), settings)
    return common.with_windows(layout, settings, lambda layer: True)


def _ministral3(settings: Settings) -> Layout:
    """Its queries grow with the position, beyond the context that it was first trained for."""
    layout, rope = rotary.with_rope(base(settings), settings), rotary.section(settings)
    if growth := rope.number("llama_4_scaling_beta", 0, zero=True):
        span = rope.count("original_max_position_embeddings")
        layout = replace(
            layout, config=replace(layout.config, query_growth=growth, growth_span=span)
        )
    return common.with_window_everywhere(layout, settings)


def _bamboo(settings: Settings) -> Layout:
    if settings.text("hidden_act") != "relu":  # it applies to the up projection too
        raise settings.unsupported("hidden_act", "relu")
    predictor = (f"{_MLP}.predictor.fc1.weight", f"{_MLP}.predictor.fc2.weight")  # TurboSparse's
    return replace(_mistral(settings, "drelu"), predictor=predictor)


def _qwen(settings: Settings) -> Layout:
    third = settings.text("model_type") == "qwen3"
    layout = base(settings, biased=["attention_bias" if third else "qkv"], head_norms=third)
    layout = rotary.with_rope(layout, settings)
    first = settings.count("max_window_layers", 28, zero=True)
    return common.with_windows(layout, common.switched_window(settings), lambda i: i >= first)


def _smollm3(settings: Settings) -> Layout:
    layout = base(settings, biased=_BIASES)
    layers, every = range(layout.config.layers), settings.count("no_rope_layer_interval", 4)
    # Despite the key's name, 1 marks a layer that has rotary positions.
    flags = settings.several("no_rope_layers", int) or [(i + 1) % every for i in layers]
    if len(flags) < len(layers):
        raise settings.unsupported("no_rope_layers", "0 or 1 for each layer")
    without = tuple(layer for layer in layers if not flags[layer])
    layout = replace(layout, config=replace(layout.config, without_positions=without))
    layout = rotary.with_rope(layout, settings)
    sliding = without if settings.flag("use_sliding_window") else ()
    return common.with_windows(layout, settings, lambda layer: layer in sliding)


def _phi3(settings: Settings) -> Layout:
    rope = rotary.section(settings)
    if (rope.values.get("rope_type") or rope.values.get("type")) in ("su", "yarn"):  # old names
        rope = Settings(rope.values | {"rope_type": "longrope"}, rope.where)
    layout = rotary.with_rope(base(settings, fused=True), settings, partial=True, rope=rope)
    return common.with_window_everywhere(layout, settings)


def _nemotron(settings: Settings) -> Layout:
    layout = base(settings, biased=_BIASES, gated=False, layer_norm=True)
    return rotary.with_rope(replace(layout, norm_offset=1), settings, partial=True)


def _arcee(settings: Settings) -> Layout:
    return rotary.with_rope(base(settings, biased=_BIASES, gated=False), settings)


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
    "llama": Family(_llama),
    "sparsellama": Family(_prosparse),
    "mistral": Family(_mistral, _MISTRAL),
    "ministral": Family(_mistral, _MISTRAL),
    "ministral3": Family(_ministral3, _MINISTRAL3),
    "bamboo": Family(_bamboo, _MISTRAL),
    "qwen2": Family(_qwen, _QWEN),
    "qwen3": Family(_qwen, _QWEN | {"head_dim": 128}),
    "smollm3": Family(_smollm3, _SMOLLM3),
    "phi3": Family(_phi3, _PHI3),
    "nemotron": Family(_nemotron, _SQUARED | {"norm_eps": 1e-5, "partial_rotary_factor": 0.5}),
    "arcee": Family(_arcee, _SQUARED | {"rms_norm_eps": 1e-5}),
}
