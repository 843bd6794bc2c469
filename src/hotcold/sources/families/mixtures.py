"""Mixtures of experts with Llama's attention, and Granite, dense or not.

Defaults are those of transformers' configs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import Routing
from hotcold.sources import folds
from hotcold.sources.families import common, from_gguf, llama, rotary
from hotcold.sources.families.common import Architecture, Family, only, read_routing
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layers, Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places, StoredLayer, either

# The keys for a layer's number of experts, in the families that take both.
EITHER_COUNT = ("num_local_experts", "num_experts")
_SHARED_NEURONS = "expert_shared_feed_forward_length"

# Experts are stacked, as transformers holds them, or one by one, as most are published.
_GATE_UP = (
    "mlp.experts.gate_up_proj",
    ("mlp.experts.*.gate_proj.weight", "mlp.experts.*.up_proj.weight"),
)
_DOWN = "mlp.experts.down_proj", "mlp.experts.*.down_proj.weight"
_PLACES: Places = {
    "router": "mlp.gate.weight",
    "router.preference": "mlp.gate.e_score_correction_bias",
    "experts.gate_up": either(*_GATE_UP),
    "experts.down": either(*_DOWN),
    "shared_gate": "mlp.shared_expert_gate.weight",
}
_MOE = "block_sparse_moe"
_HELD_GATE_UP, _HELD_DOWN = f"{_MOE}.experts.gate_up_proj", f"{_MOE}.experts.down_proj"
_MIXTRAL: Places = {
    "router": either("mlp.gate.weight", f"{_MOE}.gate.weight"),
    "experts.gate_up": either(
        *_GATE_UP, _HELD_GATE_UP, (f"{_MOE}.experts.*.w1.weight", f"{_MOE}.experts.*.w3.weight")
    ),
    "experts.down": either(*_DOWN, _HELD_DOWN, f"{_MOE}.experts.*.w2.weight"),
}
_GRANITE: Places = {
    "router": either(f"{_MOE}.router.weight", f"{_MOE}.router.layer.weight"),
    "experts.gate_up": either(_HELD_GATE_UP, f"{_MOE}.input_linear.weight"),
    "experts.down": either(_HELD_DOWN, f"{_MOE}.output_linear.weight"),
    "mixture.gate_up": "shared_mlp.input_linear.weight",
    "mixture.down": "shared_mlp.output_linear.weight",
}


def _with_shared(module: str) -> Places:
    gate, up, down = (f"mlp.{module}.{name}_proj.weight" for name in ("gate", "up", "down"))
    return {**_PLACES, "mixture.gate_up": (gate, up), "mixture.down": down}


QWEN_PLACES = _with_shared("shared_expert")


def _mixtral(settings: Settings) -> Layout:
    layout = rotary.with_rope(llama.base(settings), settings).with_places(_MIXTRAL)
    layout = common.with_window(layout, settings)
    return common.with_experts(layout, read_routing(settings, EITHER_COUNT, (8, 2)))


def _olmoe(settings: Settings) -> Layout:
    settings.require("clip_qkv", None)
    layout = llama.base(settings, biased=["attention_bias"], qk_norms="whole").with_places(_PLACES)
    renormalize = settings.flag("norm_topk_prob")
    routing = read_routing(settings, EITHER_COUNT, (64, 8), renormalize=renormalize)
    return common.with_experts(rotary.with_rope(layout, settings), routing)


def _olmoe_gguf(keys: Keys) -> Layout:
    layout = from_gguf.decoder(keys, qk_norms="whole")
    return from_gguf.with_experts(layout, keys, renormalize=False)


def with_qwen_experts(
    layout: Layout, settings: Settings, keys: Sequence[str], usual: tuple[int, int], shared: bool
) -> Layout:
    """`keys` and `usual` are as in `read_routing`. Any shared expert has a gate."""
    dense, step = settings.several("mlp_only_layers", int), settings.count("decoder_sparse_step", 1)
    return common.with_experts(
        layout.with_places(QWEN_PLACES),
        read_routing(settings, keys, usual, renormalize=settings.flag("norm_topk_prob")),
        neurons=settings.count("moe_intermediate_size"),
        shared=settings.count("shared_expert_intermediate_size") if shared else 0,
        layers=[i for i in layout.layers if i not in dense and (i + 1) % step == 0],
        shared_gate=shared,
    )


def with_qwen_experts_gguf(layout: Layout, keys: Keys, renormalize: bool = True) -> Layout:
    """If the file has any, they have a shared one with a gate."""
    shared = keys.count(_SHARED_NEURONS, 0, zero=True) or layout.config.ffn_units
    return from_gguf.with_experts(layout, keys, renormalize, shared=shared, shared_gate=True)


def _qwen3_moe(settings: Settings) -> Layout:
    layout = llama.base(settings, biased=["attention_bias"], qk_norms="head")
    layout = rotary.with_rope(layout, settings)
    layout = common.with_window(layout, common.switched_window(settings))
    return with_qwen_experts(layout, settings, EITHER_COUNT, (128, 8), shared=False)


def _qwen3_moe_gguf(keys: Keys) -> Layout:
    layout = from_gguf.with_window(from_gguf.decoder(keys, qk_norms="head"), keys)
    return from_gguf.with_experts(layout, keys)


def _qwen2_moe(settings: Settings) -> Layout:
    layout = llama.base(settings, biased=["qkv"] if settings.flag("qkv_bias", True) else [])
    layout = rotary.with_rope(layout, settings)
    end = settings.count("max_window_layers", 28, zero=True)
    switched = common.switched_window(settings)
    layout = common.with_windows(layout, switched, lambda layer: layer % 2 == 0 and layer < end)
    return with_qwen_experts(layout, settings, ("num_experts",), (60, 4), shared=True)


def _qwen2_moe_gguf(keys: Keys) -> Layout:
    return with_qwen_experts_gguf(from_gguf.decoder(keys), keys, renormalize=False)


def sigmoid_routing(settings: Settings, usual: tuple[int, int]) -> Routing:
    """DeepSeek-V3's, which others have taken over. `usual` is as in `read_routing`."""
    routing = read_routing(
        settings,
        ("num_local_experts", "n_routed_experts"),
        usual,
        scoring="sigmoid",
        renormalize=settings.flag("norm_topk_prob", "norm_topk_prob" not in settings.values),
        scale=settings.number("routed_scaling_factor", 1),
    )
    return common.in_groups(routing, settings.count("n_group", 1), settings.count("topk_group", 1))


def with_sigmoid_experts(
    layout: Layout, settings: Settings, usual: tuple[int, int], layers: Layers
) -> Layout:
    routing, neurons = sigmoid_routing(settings, usual), settings.count("moe_intermediate_size")
    shared = neurons * settings.count("n_shared_experts", 1)
    layout = common.with_experts(layout, routing, neurons, shared, layers, preference=True)
    return layout.with_places(_with_shared("shared_experts"))


def _glm4_moe(settings: Settings) -> Layout:
    biased = ["qkv"] if settings.flag("attention_bias") else []
    qk_norms = "head" if settings.flag("use_qk_norm") else None
    layout = llama.base(settings, biased=biased, qk_norms=qk_norms)
    layout = rotary.with_rope(layout, settings, partial=True)
    layers = layout.layers[settings.count("first_k_dense_replace", 1, zero=True) :]
    # One more layer drafts tokens, and has no part in the logits.
    layout = layout.passing_over(rf"^model\.layers\.{layout.config.layers}\.")
    return with_sigmoid_experts(layout, settings, (128, 8), layers)


def _glm4_moe_gguf(keys: Keys) -> Layout:
    layout = from_gguf.decoder(keys, partial=True).with_places(from_gguf.POST_ATTENTION_NORM)
    normed = [i for i in layout.layers if f"blk.{i}.attn_q_norm.weight" in keys.file]
    layout = layout.with_parts(AttentionSpec, normed, qk_norms="head")
    if not (routing := from_gguf.sigmoid_routing(keys)):
        return layout
    neurons = keys.size("expert_feed_forward_length", layout.config.ffn_units)
    shared = neurons * keys.count("expert_shared_count", zero=True)
    layers = layout.layers[keys.count("leading_dense_block_count", 0, zero=True) :]
    return common.with_experts(layout, routing, neurons, shared, layers, preference=True)


def _multiplied(
    layout: Layout, *, embedding: float, scores: float, residual: float, logits: float
) -> Layout:
    """Granite's four factors. `scores` replaces the usual one, and `logits` divides."""
    factor = scores * layout.attention.head_dim**0.5

    def fold(layer: StoredLayer) -> None:
        folds.scale_scores(layer, factor)
        for name in ("out", "down", "experts.down"):
            layer.scale(name, residual)

    layout = layout.with_config(embedding_scale=embedding).with_folds(fold)
    return replace(layout, logit_scale=1 / logits)


def _granite(settings: Settings, biased: Sequence[str] = tuple(llama.BIASES)) -> Layout:
    return _multiplied(
        rotary.with_rope(llama.base(settings, biased=biased), settings),
        embedding=settings.number("embedding_multiplier", 1),
        scores=settings.number("attention_multiplier", 1),
        residual=settings.number("residual_multiplier", 1),
        logits=settings.number("logits_scaling", 1),
    )


def _granite_moe(settings: Settings, has_shared: bool = False) -> Layout:
    layout = _granite(settings, biased=["attention_bias"]).with_places(_GRANITE)
    routing = read_routing(settings, ("num_local_experts",), (8, 2))
    shared = settings.count("shared_intermediate_size", 0, zero=True) if has_shared else 0
    return common.with_experts(layout, routing, shared=shared)


def _granite_gguf(keys: Keys) -> Layout:
    if not keys.flag("rope.scaling.finetuned", True):  # its mark for having no positions
        raise keys.unsupported("rope.scaling.finetuned")
    layout = from_gguf.decoder(keys, paired=True)
    return _multiplied(
        from_gguf.with_experts(layout, keys, shared=keys.count(_SHARED_NEURONS, 0, zero=True)),
        embedding=keys.number("embedding_scale", 1),
        scores=keys.number("attention.scale", layout.attention.head_dim**-0.5),
        residual=keys.number("residual_scale", 1),
        logits=keys.number("logit_scale"),
    )


def _family(
    describe: Callable[[Settings], Layout], *architectures: Architecture, **defaults: object
) -> Family:
    return Family(describe, defaults, architectures, has_experts=True)


_gguf = partial(Architecture, has_experts=True)
# The gating function is unset, or the sigmoid.
_GLM_CHECKS = only("expert_gating_func", 0, 2), from_gguf.three_sections
FAMILIES = {
    "granite": Family(_granite, architectures=[_gguf("granite", _granite_gguf)]),
    "granitemoe": _family(_granite_moe, _gguf("granitemoe", _granite_gguf)),
    "granitemoeshared": _family(partial(_granite_moe, has_shared=True)),
    "mixtral": _family(
        _mixtral,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
    ),
    "olmoe": _family(
        _olmoe, _gguf("olmoe", _olmoe_gguf), max_position_embeddings=4096, rms_norm_eps=1e-5
    ),
    "qwen2_moe": _family(
        _qwen2_moe,
        _gguf("qwen2moe", _qwen2_moe_gguf, pre="qwen2"),
        num_key_value_heads=16,
        max_position_embeddings=32768,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
        sliding_window=4096,
    ),
    "qwen3_moe": _family(
        _qwen3_moe,
        _gguf("qwen3moe", _qwen3_moe_gguf, pre="qwen2"),
        num_key_value_heads=4,
        max_position_embeddings=32768,
        moe_intermediate_size=768,
        sliding_window=4096,
    ),
    "glm4_moe": _family(
        _glm4_moe,
        _gguf("glm4moe", _glm4_moe_gguf, has_groups=True, checks=_GLM_CHECKS),
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        moe_intermediate_size=1408,
        partial_rotary_factor=0.5,
    ),
}
