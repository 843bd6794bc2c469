"""Gemma 4's text models. Defaults are those of transformers' config.

Sliding and full layers have heads of different sizes. The last layers may borrow earlier layers'
keys and values, and each layer may have its own embeddings, or experts beside its FFN.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from hotcold.parts.common.specs import Routing
from hotcold.sources.families import common, llama, mixtures, rotary
from hotcold.sources.families.common import FULL, SLIDING, Family
from hotcold.sources.flat import Mixture, ModelConfig
from hotcold.sources.layout import Arrays, ExpertNames, Layout, Parts, norm
from hotcold.sources.settings import Settings

_LAYER, _ATTENTION, _MLP = llama.LAYER, f"{llama.LAYER}.self_attn", f"{llama.LAYER}.mlp"
_NORMS = {
    "attention_norm": "input_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_output_norm": "post_feedforward_layernorm",
}
_MIXTURE_NORMS = {
    "shared_output_norm": "post_feedforward_layernorm_1",
    "experts_output_norm": "post_feedforward_layernorm_2",
}
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _gemma4(settings: Settings, unified: bool = False) -> Layout:
    """The `unified` models have neither per-layer embeddings nor experts."""
    settings.require("use_bidirectional_attention", "vision")
    activation = common.activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    layout = llama.base(settings, activation)
    config = _with_attention(layout.config, settings)
    borrowers = settings.count("num_kv_shared_layers", 0, zero=True)
    doubled = borrowers and settings.flag("use_double_wide_mlp")
    input_size = 0 if unified else settings.count("hidden_size_per_layer_input", 0, zero=True)
    config = settings.build(
        partial(replace, config),
        embedding_scale=config.width**0.5,
        logit_cap=settings.number("final_logit_softcapping", 0),
        borrowers=borrowers or None,
        borrower_ffn_width=2 * config.ffn_width if doubled else None,
        layer_input_size=input_size or None,
    )
    layout = replace(layout, config=config, folds=(_unscale_scores,))
    if not unified and settings.flag("enable_moe_block"):
        layout = _with_experts(layout, settings)
    # Checkpoints keep the keys' and values' weights of the layers that borrow them.
    borrowing = "|".join(map(str, range(config.layers - borrowers, config.layers)))
    return replace(
        layout,
        of_layer=partial(_modules, layout.config, settings.flag("attention_bias")),
        layer_inputs=(
            "embed_tokens_per_layer.weight",
            "per_layer_model_projection.weight",
            "per_layer_projection_norm.weight",
        ),
        unused=rf"{layout.unused}|\.layers\.({borrowing})\.self_attn\.[kv]_",
    )


def _with_attention(config: ModelConfig, settings: Settings) -> ModelConfig:
    kinds = settings.several("layer_types", str) or [
        SLIDING if (layer + 1) % 6 else FULL for layer in range(config.layers)
    ]
    if len(kinds) != config.layers or set(kinds) - {FULL, SLIDING}:
        raise settings.unsupported("layer_types", f"{FULL} or {SLIDING} for each layer")
    kinds = [*kinds[:-1], FULL]  # as transformers insists
    window = min(settings.count("sliding_window"), config.context)
    full = _full_layers(settings, kinds)
    head_dim = full.count("head_dim", config.head_dim)
    if head_dim > common.LIMITS["head_dim"]:
        raise full.unsupported("head_dim")
    rope = settings.section("rope_parameters")
    return settings.build(
        partial(replace, config),
        head_dim=head_dim,
        kv_heads=full.count("num_key_value_heads", config.kv_heads),
        rope_frequencies=_frequencies(rope.section(FULL), config, head_dim),
        windows=tuple(window if kind == SLIDING else 0 for kind in kinds),
        window_kv_heads=config.kv_heads,
        window_frequencies=_frequencies(rope.section(SLIDING), config, config.head_dim),
        value_norms=True,
        keys_as_values=settings.flag("attention_k_eq_v"),
    )


def _full_layers(settings: Settings, kinds: list[str]) -> Settings:
    """The sizes in which they differ, which transformers now saves for each layer."""
    if "per_layer_config" not in settings:
        sizes = {"head_dim": settings.count("global_head_dim", 512)}
        if settings.flag("attention_k_eq_v") and "num_global_key_value_heads" in settings:
            sizes["num_key_value_heads"] = settings.count("num_global_key_value_heads")
        return Settings(sizes, settings.where)
    listed = settings.section("per_layer_config")
    found = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    last = found.get(str(len(kinds) - 1), {})
    expected = {str(layer): last for layer, kind in enumerate(kinds) if kind == FULL and last}
    if found != expected or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise settings.unsupported("per_layer_config", "one shape of heads for all full layers")
    return Settings(last, listed.where)


def _frequencies(rope: Settings, config: ModelConfig, head_dim: int) -> tuple[float, ...]:
    """ "proportional" stops the slowest pairs, and leaves the others' speeds as they were."""
    kind, share = rope.text("rope_type"), rope.number("partial_rotary_factor", 1)
    if kind not in ("default", "proportional"):
        raise rope.unsupported("rope_type", "default, proportional")
    plain = {"rope_theta": rope.number("rope_theta")}
    found = rotary.read(
        Settings({}, rope.where), Settings(plain, rope.where), config, turned=head_dim
    )
    frequencies = found.frequencies
    if kind == "proportional":
        frequencies = frequencies / rope.number("factor", 1)
        frequencies[int(min(share, 1) * head_dim // 2) :] = 0
    return tuple(frequencies.tolist())


def _with_experts(layout: Layout, settings: Settings) -> Layout:
    """The FFN, the router and the experts each scale the normed residual in their own way. Those
    scales fold into their matrices, and the FFN is then a shared expert."""
    config = layout.config
    if config.borrower_ffn_width:
        raise settings.unsupported("use_double_wide_mlp", "without experts")
    experts, picks = settings.count("num_experts"), settings.count("top_k_experts")
    routing = settings.build(Routing, experts=experts, picks=picks)
    neurons = settings.count("moe_intermediate_size")
    names = ExpertNames(
        router=f"{_LAYER}.router.proj.weight",
        gate_up=(f"{_LAYER}.experts.gate_up_proj",),
        down=f"{_LAYER}.experts.down_proj",
        shared=mixtures.shared_names(_MLP, config.width, config.ffn_width),
        scales=(
            f"{_LAYER}.router.scale",
            f"{_LAYER}.pre_feedforward_layernorm_2.weight",
            f"{_LAYER}.router.per_expert_scale",
        ),
    )
    mixture = Mixture(routing, neurons, shared_neurons=config.ffn_width)
    layout = replace(layout, folds=(*layout.folds, _fold_ffn_norm))
    return mixtures.with_experts(layout, settings, mixture, (names,))


def _unscale_scores(arrays: Arrays, layer: int) -> None:
    """Its scores are not divided by the root of the head's size."""
    if (weight := arrays.get("query_norm.weight")) is not None:
        weight *= len(weight) ** 0.5


def _fold_ffn_norm(arrays: Arrays, layer: int) -> None:
    if (weight := arrays.get("ffn_norm.weight")) is not None:
        if "gate_up.weight" in arrays:
            arrays["gate_up.weight"] *= weight
        arrays["ffn_norm.weight"] = np.ones_like(weight)


def _modules(config: ModelConfig, biased: bool, index: int) -> dict[str, Parts]:
    spec, width = config.attention(index), config.width
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    modules = norm("query_norm", f"{_ATTENTION}.q_norm", spec.head_dim)
    outputs = {"q": queries}
    if spec.lender is None:
        modules |= norm("key_norm", f"{_ATTENTION}.k_norm", spec.head_dim)
        outputs |= dict.fromkeys("k" if spec.keys_as_values else "kv", keys)
    modules["qkv.weight"] = {
        f"{_ATTENTION}.{n}_proj.weight": (k, width) for n, k in outputs.items()
    }
    modules["out.weight"] = {f"{_ATTENTION}.o_proj.weight": (width, queries)}
    if biased:
        modules["qkv.bias"] = {f"{_ATTENTION}.{n}_proj.bias": (k,) for n, k in outputs.items()}
        modules["out.bias"] = {f"{_ATTENTION}.o_proj.bias": (width,)}
    modules |= mixtures.shared_names(_MLP, width, config.ffn_neurons(index))
    for ours, theirs in (_NORMS | (_MIXTURE_NORMS if config.mixture else {})).items():
        modules |= norm(ours, f"{_LAYER}.{theirs}", width)
    modules["output_scale"] = {f"{_LAYER}.layer_scalar": (1,)}
    if size := config.layer_input_size:
        modules["input.gate"] = {f"{_LAYER}.per_layer_input_gate.weight": (size, width)}
        modules["input.projection"] = {f"{_LAYER}.per_layer_projection.weight": (width, size)}
        modules |= norm("input_norm", f"{_LAYER}.post_per_layer_input_norm", width)
    return modules


_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "rope_parameters": _ROPE,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
FAMILIES = {
    "gemma4_text": Family(
        _gemma4,
        _DEFAULTS | {"hidden_size_per_layer_input": 256},
        has_experts=True,
        layers_differ=True,
    ),
    "gemma4_unified_text": Family(
        partial(_gemma4, unified=True),
        _DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144},
        layers_differ=True,
    ),
}
