"""Qwen3.5, dense or with experts, and Qwen3-Next. Most of their layers have a Gated DeltaNet, and
the others gated attention. Defaults are those of transformers' configs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from hotcold.sources.families import llama, mixtures, rotary
from hotcold.sources.families.common import FULL, Family
from hotcold.sources.flat import DeltaSpec, Mixture, ModelConfig, Recurrence
from hotcold.sources.layout import Arrays, Fold, Layout, Parts
from hotcold.sources.recurrent import next_qkv_order, next_rates_order, ungrouped
from hotcold.sources.settings import Settings

_LINEAR = "linear_attention"
_MODULE = f"{llama.LAYER}.linear_attn"


def _dense(settings: Settings) -> Layout:
    if settings.text("hidden_act", "silu") not in ("silu", "swish"):  # the convolution's too
        raise settings.unsupported("hidden_act", "silu")
    layout = _gated(llama.base(settings, biased=["attention_bias"], head_norms=True))
    # Text has the same position on each of the three axes that `mrope_section` shares out.
    layout = rotary.with_rope(layout, settings, partial=True)
    return replace(
        _with_recurrence(layout, settings),
        norm_offset=1,
        prefixes=("model.", "model.language_model."),
        unused=r"^(model\.)?(visual|mtp)\.",  # the vision tower, and the head that drafts tokens
    )


def _gated(layout: Layout) -> Layout:
    """In the file, each head's gates follow its queries."""
    config, layer = replace(layout.config, gated_attention=True), dict(layout.layer)
    for name in layer.keys() & {"qkv.weight", "qkv.bias"}:
        (first, (rows, *inputs)), *others = layer[name].items()
        layer[name] = {first: (2 * rows, *inputs), **dict(others)}
    return replace(
        layout, config=config, layer=layer, folds=(_reorder("qkv.", partial(_gates_last, config)),)
    )


def _gates_last(config: ModelConfig) -> np.ndarray:
    size, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    queries, gates = ungrouped(config.heads, (size, size))
    return np.concatenate([queries, 2 * size + np.arange(2 * keys), gates])


def _reorder(prefix: str, order: Callable[[], np.ndarray]) -> Fold:
    """Of the rows of the arrays whose names begin so. The order is made only when it is used, by
    which time the files have vouched for the config's sizes."""

    def fold(arrays: Arrays, layer: int) -> None:
        for name in arrays:
            if name.startswith(prefix):
                arrays[name] = arrays[name][order()]

    return fold


def _with_recurrence(layout: Layout, settings: Settings) -> Layout:
    config, every = layout.config, settings.count("full_attention_interval", 4)
    kinds = settings.several("layer_types", str) or [
        _LINEAR if (layer + 1) % every else FULL for layer in range(config.layers)
    ]
    if len(kinds) != config.layers or set(kinds) - {FULL, _LINEAR}:
        raise settings.unsupported("layer_types", f"{FULL} or {_LINEAR} for each layer")
    spec = settings.build(
        DeltaSpec,
        width=config.width,
        key_heads=settings.count("linear_num_key_heads", 16),
        value_heads=settings.count("linear_num_value_heads", 32),
        key_dim=settings.count("linear_key_head_dim", 128),
        value_dim=settings.count("linear_value_head_dim", 128),
        taps=settings.count("linear_conv_kernel_dim", 4),
        norm_eps=config.norm_eps,
    )
    layers = tuple(layer for layer, kind in enumerate(kinds) if kind == _LINEAR)
    config = replace(config, recurrence=Recurrence(spec, layers) if layers else None)
    if settings.text("model_type") != "qwen3_next":
        qkv = _inward(spec, qkv=spec.channels, z=spec.values)
        rates = _inward(spec, b=spec.value_heads, a=spec.value_heads)
        return replace(layout, config=config, recurrent=_modules(spec, qkv, rates))
    qkv = _inward(spec, qkvz=spec.channels + spec.values)
    modules = _modules(spec, qkv, _inward(spec, ba=2 * spec.value_heads))
    folds = (
        _reorder("qkv.", partial(next_qkv_order, spec)),
        _reorder("delta.rates", partial(next_rates_order, spec)),
    )
    return replace(layout, config=config, recurrent=modules, recurrent_folds=folds)


def _inward(spec: DeltaSpec, **outputs: int) -> Parts:
    return {f"{_MODULE}.in_proj_{name}.weight": (n, spec.width) for name, n in outputs.items()}


def _modules(spec: DeltaSpec, qkv: Parts, rates: Parts) -> dict[str, Parts]:
    return {
        "qkv.weight": qkv,
        "out.weight": {f"{_MODULE}.out_proj.weight": (spec.width, spec.values)},
        "delta.rates": rates,
        "delta.convolution": {f"{_MODULE}.conv1d.weight": (spec.channels, 1, spec.taps)},
        "delta.decay_bias": {f"{_MODULE}.dt_bias": (spec.value_heads,)},
        "delta.log_decay_scale": {f"{_MODULE}.A_log": (spec.value_heads,)},
        "delta.norm": {f"{_MODULE}.norm.weight": (spec.value_dim,)},  # without the others' offset
    }


def _mixture(settings: Settings) -> Layout:
    routing = mixtures.read_routing(settings, ("num_experts",), (256, 8))
    mixture = Mixture(routing, neurons=settings.count("moe_intermediate_size"))
    return mixtures.with_gated_shared_expert(_dense(settings), settings, mixture)


def _next(settings: Settings) -> Layout:
    layout = _dense(settings)
    mixture = mixtures.qwen_mixture(settings, layout.config.layers, ("num_experts",), (512, 10))
    return mixtures.with_gated_shared_expert(layout, settings, mixture)


_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_MIXTURE = _DEFAULTS | {
    "num_key_value_heads": 2,
    "intermediate_size": 5632,  # of layers without experts
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
FAMILIES = {
    "qwen3_5_text": Family(_dense, _DEFAULTS),
    "qwen3_5_moe_text": Family(_mixture, _MIXTURE, has_experts=True),
    "qwen3_next": Family(_next, _MIXTURE, has_experts=True),
}
