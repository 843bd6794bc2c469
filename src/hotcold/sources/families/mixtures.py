"""Mixtures of experts with Llama's attention, and Granite, dense or not.

Defaults are those of transformers' configs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hotcold.errors import ModelError
from hotcold.parts.common.specs import Routing
from hotcold.sources import folds
from hotcold.sources.families import common, llama, rotary
from hotcold.sources.families.common import Family
from hotcold.sources.flat import HEAD_NORMS, Mixture
from hotcold.sources.layout import ExpertNames, Layout, Parts, norm
from hotcold.sources.settings import Settings

# The keys for a layer's number of experts, in the families that take both.
EITHER_COUNT = ("num_local_experts", "num_experts")
_MOST_EXPERTS = 1 << 14  # far above any real model's
_MLP, _MOE = f"{llama.LAYER}.mlp", f"{llama.LAYER}.block_sparse_moe"


def read_routing(
    settings: Settings, keys: Sequence[str], usual: tuple[int, int], **way: object
) -> Routing:
    """`keys` spell the number of experts. `usual` is the family's number of experts and of picks,
    and `way` has other fields."""
    counts = {key: settings.count(key) for key in keys if key in settings}
    if len(set(counts.values())) > 1:
        raise ModelError(f"{settings.where}: {' and '.join(counts)} disagree")
    key, experts = counts.popitem() if counts else (keys[0], usual[0])
    if experts > _MOST_EXPERTS:
        raise settings.unsupported(key, f"up to {_MOST_EXPERTS}")
    picks = settings.count("num_experts_per_tok", usual[1])
    return settings.build(Routing, experts=experts, picks=picks, **way)


def with_experts(
    layout: Layout, settings: Settings, mixture: Mixture, names: tuple[ExpertNames, ...]
) -> Layout:
    config = settings.build(lambda: replace(layout.config, mixture=mixture))
    return replace(layout, config=config, experts=names)


def _usual_names(
    shared: dict[str, Parts] | None = None,
    shared_gate: str | None = None,
    preference: str | None = None,
) -> tuple[ExpertNames, ...]:
    """One by one, as most are published, or stacked, as transformers holds them."""
    each = f"{_MLP}.experts.*"
    separate = ExpertNames(
        router=f"{_MLP}.gate.weight",
        gate_up=(f"{each}.gate_proj.weight", f"{each}.up_proj.weight"),
        down=f"{each}.down_proj.weight",
        shared=shared or {},
        shared_gate=shared_gate,
        preference=preference,
    )
    return separate, _stacked(separate, _MLP)


def _stacked(names: ExpertNames, module: str) -> ExpertNames:
    experts = f"{module}.experts"
    return replace(names, gate_up=(f"{experts}.gate_up_proj",), down=f"{experts}.down_proj")


def shared_names(module: str, width: int, neurons: int) -> dict[str, Parts]:
    halves = {f"{module}.{half}_proj.weight": (neurons, width) for half in ("gate", "up")}
    down: Parts = {f"{module}.down_proj.weight": (width, neurons)}
    return {"gate_up.weight": dict(halves), "down.weight": down}


def _mixtral(settings: Settings) -> Layout:
    layout = rotary.with_rope(llama.base(settings), settings)
    layout = common.with_window_everywhere(layout, settings)
    each = f"{_MOE}.experts.*"
    published = ExpertNames(
        router=f"{_MOE}.gate.weight",
        gate_up=(f"{each}.w1.weight", f"{each}.w3.weight"),
        down=f"{each}.w2.weight",
    )
    names = (published, _stacked(published, _MOE), *_usual_names())
    mixture = Mixture(read_routing(settings, EITHER_COUNT, (8, 2)), layout.config.ffn_width)
    return with_experts(layout, settings, mixture, names)


def _olmoe(settings: Settings) -> Layout:
    settings.require("clip_qkv", None)
    layout = llama.base(settings, biased=["attention_bias"])
    config, layer = replace(layout.config, whole_qk_norms=True), dict(layout.layer)
    for ours, theirs in zip(HEAD_NORMS, ("q_norm", "k_norm"), strict=True):
        layer |= norm(ours, f"{llama.LAYER}.self_attn.{theirs}", config.norm_size(ours))
    layout = rotary.with_rope(replace(layout, config=config, layer=layer), settings)
    renormalize = settings.flag("norm_topk_prob")
    routing = read_routing(settings, EITHER_COUNT, (64, 8), renormalize=renormalize)
    return with_experts(layout, settings, Mixture(routing, config.ffn_width), _usual_names())


def qwen_mixture(
    settings: Settings, layers: int, keys: Sequence[str], usual: tuple[int, int]
) -> Mixture:
    """`keys` and `usual` are as in `read_routing`."""
    listed, step = (
        settings.several("mlp_only_layers", int),
        settings.count("decoder_sparse_step", 1),
    )
    return Mixture(
        read_routing(settings, keys, usual, renormalize=settings.flag("norm_topk_prob")),
        neurons=settings.count("moe_intermediate_size"),
        dense_layers=tuple(i for i in range(layers) if i in listed or (i + 1) % step),
    )


def _qwen3_moe(settings: Settings) -> Layout:
    layout = llama.base(settings, biased=["attention_bias"], head_norms=True)
    layout = rotary.with_rope(layout, settings)
    layout = common.with_window_everywhere(layout, common.switched_window(settings))
    mixture = qwen_mixture(settings, layout.config.layers, EITHER_COUNT, (128, 8))
    return with_experts(layout, settings, mixture, _usual_names())


def _qwen2_moe(settings: Settings) -> Layout:
    layout = llama.base(settings, biased=["qkv"] if settings.flag("qkv_bias", True) else [])
    layout = rotary.with_rope(layout, settings)
    end = settings.count("max_window_layers", 28, zero=True)
    layout = common.with_windows(
        layout, common.switched_window(settings), lambda layer: layer % 2 == 0 and layer < end
    )
    mixture = qwen_mixture(settings, layout.config.layers, ("num_experts",), (60, 4))
    return with_gated_shared_expert(layout, settings, mixture)


def with_gated_shared_expert(layout: Layout, settings: Settings, mixture: Mixture) -> Layout:
    """Qwen2-MoE's FFNs."""
    config, neurons = layout.config, settings.count("shared_expert_intermediate_size")
    mixture = replace(mixture, shared_neurons=neurons, shared_gate=True)
    shared = shared_names(f"{_MLP}.shared_expert", config.width, neurons)
    names = _usual_names(shared, shared_gate=f"{_MLP}.shared_expert_gate.weight")
    return with_experts(layout, settings, mixture, names)


def _glm4_moe(settings: Settings) -> Layout:
    if settings.count("topk_group", 1) < settings.count("n_group", 1):
        raise settings.unsupported("n_group", "routing among all experts")
    biased = ["qkv"] if settings.flag("attention_bias") else []
    layout = llama.base(settings, biased=biased, head_norms=settings.flag("use_qk_norm"))
    layout = rotary.with_rope(layout, settings, partial=True)
    config, neurons = layout.config, settings.count("moe_intermediate_size")
    routing = read_routing(
        settings,
        ("num_local_experts", "n_routed_experts"),
        (128, 8),
        scoring="sigmoid",
        renormalize=settings.flag("norm_topk_prob", True),
        scale=settings.number("routed_scaling_factor", 1),
    )
    dense = min(settings.count("first_k_dense_replace", 1, zero=True), config.layers)
    shared_neurons = neurons * settings.count("n_shared_experts", 1)
    mixture = Mixture(routing, neurons, shared_neurons, dense_layers=tuple(range(dense)))
    shared = shared_names(f"{_MLP}.shared_experts", config.width, shared_neurons)
    names = _usual_names(shared, preference=f"{_MLP}.gate.e_score_correction_bias")
    # One more layer drafts tokens, and has no part in the logits.
    layout = replace(layout, unused=rf"{layout.unused}|^model\.layers\.{config.layers}\.")
    return with_experts(layout, settings, mixture, names)


def _granite(settings: Settings, biased: Sequence[str] = ("attention_bias", "mlp_bias")) -> Layout:
    """Llama, with four multipliers that fold into the weights."""
    layout = llama.base(settings, biased=biased)
    layout = rotary.with_rope(layout, settings)
    config = replace(layout.config, embedding_scale=settings.number("embedding_multiplier", 1))
    scores = settings.number("attention_multiplier", 1) * config.head_dim**0.5
    more = (
        folds.scale_scores(config, lambda layer: scores),
        folds.scale_outputs(settings.number("residual_multiplier", 1)),
    )
    logit_scale = 1 / settings.number("logits_scaling", 1)
    return replace(layout, config=config, folds=(*layout.folds, *more), logit_scale=logit_scale)


def _granite_moe_shared(settings: Settings) -> Layout:
    return _granite_moe(settings, settings.count("shared_intermediate_size", 0, zero=True))


def _granite_moe(settings: Settings, neurons: int = 0) -> Layout:
    """`neurons` are the shared expert's."""
    layout = _granite(settings, biased=["attention_bias"])
    width = layout.config.width
    module = f"{llama.LAYER}.shared_mlp"
    shared: dict[str, Parts] = {
        "gate_up.weight": {f"{module}.input_linear.weight": (2 * neurons, width)},
        "down.weight": {f"{module}.output_linear.weight": (width, neurons)},
    }
    published = ExpertNames(
        router=f"{_MOE}.router.layer.weight",
        gate_up=(f"{_MOE}.input_linear.weight",),
        down=f"{_MOE}.output_linear.weight",
        shared=shared if neurons else {},
    )
    held = replace(_stacked(published, _MOE), router=f"{_MOE}.router.weight")
    routing = read_routing(settings, ("num_local_experts",), (8, 2))
    mixture = Mixture(routing, layout.config.ffn_width, neurons)
    return with_experts(layout, settings, mixture, (published, held))


def _family(describe: Callable[[Settings], Layout], **defaults: object) -> Family:
    return Family(describe, defaults, has_experts=True)


FAMILIES = {
    "granite": Family(_granite),
    "granitemoe": _family(_granite_moe),
    "granitemoeshared": _family(_granite_moe_shared),
    "mixtral": _family(
        _mixtral,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
    ),
    "olmoe": _family(_olmoe, max_position_embeddings=4096, rms_norm_eps=1e-5),
    "qwen2_moe": _family(
        _qwen2_moe,
        num_key_value_heads=16,
        max_position_embeddings=32768,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
        sliding_window=4096,
    ),
    "qwen3_moe": _family(
        _qwen3_moe,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        moe_intermediate_size=768,
        sliding_window=4096,
    ),
    "glm4_moe": _family(
        _glm4_moe,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        moe_intermediate_size=1408,
        partial_rotary_factor=0.5,
    ),
}
