"""Qwen3.5, dense or with experts, and Qwen3-Next. Most of their layers have a Gated DeltaNet, and
the others gated attention. Defaults are those of transformers' configs."""

from dataclasses import replace
from functools import partial

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.delta import DeltaSpec
from hotcold.sources import stored
from hotcold.sources.families import common, from_gguf, llama, mixtures, rotary
from hotcold.sources.families.common import Architecture, Family, only
from hotcold.sources.folds import ungrouped
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places, StoredLayer, Wanted, either, transposed

_LINEAR = "linear_attention"
_PLACES: Places = {
    "delta.qkv": ("linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight"),
    "delta.rates": ("linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"),
    "delta.convolution": stored.convolution("linear_attn.conv1d.weight"),
    "delta.decay_bias": "linear_attn.dt_bias",
    "delta.decay_scale": stored.negative_exponential("linear_attn.A_log"),
    "delta.norm": "linear_attn.norm.weight",  # without the others' offset
    "delta.out": "linear_attn.out_proj.weight",
}
_GROUPED = {  # Qwen3-Next's
    "delta.qkv": "linear_attn.in_proj_qkvz.weight",
    "delta.rates": "linear_attn.in_proj_ba.weight",
}
_GGUF_GROUPED = {"delta.qkv": "ssm_in.weight", "delta.rates": "ssm_ba.weight"}
_GGUF_QKV = "attn_qkv_gate.weight", ("attn_qkv.weight", "attn_gate.weight")
_GGUF_RATES = "ssm_beta_alpha.weight", ("ssm_beta.weight", "ssm_alpha.weight")
_GGUF_PLACES: Places = {
    **from_gguf.POST_ATTENTION_NORM,
    "delta.qkv": either(*_GGUF_QKV),
    "delta.rates": either(*_GGUF_RATES),
    "delta.convolution": transposed("ssm_conv1d.weight"),
    "delta.decay_bias": "ssm_dt.bias",
    "delta.decay_scale": "ssm_a",
    "delta.norm": "ssm_norm.weight",
    "delta.out": "ssm_out.weight",
}


def dense(settings: Settings) -> Layout:
    if settings.text("hidden_act", "silu") not in ("silu", "swish"):  # the convolution's too
        raise settings.unsupported("hidden_act", "silu")
    layout = _gated(llama.base(settings, biased=["attention_bias"], qk_norms="head"))
    # Text has the same position on each of the three axes that `mrope_section` shares out.
    layout = rotary.with_rope(layout, settings, partial=True)
    every = settings.count("full_attention_interval", 4)
    layers = common.typed_layers(settings, layout.layers, _LINEAR, lambda i: (i + 1) % every)
    spec = DeltaSpec(
        width=layout.config.width,
        key_heads=settings.count("linear_num_key_heads", 16),
        value_heads=settings.count("linear_num_value_heads", 32),
        key_dim=settings.count("linear_key_head_dim", 128),
        value_dim=settings.count("linear_value_head_dim", 128),
        taps=settings.count("linear_conv_kernel_dim", 4),
        norm_eps=layout.config.norm_eps,
    )
    return replace(
        layout.replacing(AttentionSpec, lambda attention: spec, layers).with_places(_PLACES),
        norm_offset=1,
        prefixes=("model.", "model.language_model."),
        unused=(r"^(model\.)?(visual|mtp)\.",),  # the vision tower, and the head that drafts tokens
    )


def _mixture(settings: Settings) -> Layout:
    return common.with_experts(
        dense(settings).with_places(mixtures.QWEN_PLACES),
        common.read_routing(settings, ("num_experts",), (256, 8)),
        neurons=settings.count("moe_intermediate_size"),
        shared=settings.count("shared_expert_intermediate_size"),
        shared_gate=True,
    )


def _next(settings: Settings) -> Layout:
    layout = dense(settings).with_places(_GROUPED).with_folds(partial(_ungroup, _GROUPED))
    return mixtures.with_qwen_experts(layout, settings, ("num_experts",), (512, 10), shared=True)


def read_gguf(keys: Keys, tiled: bool = True) -> Layout:
    layout = _gated(from_gguf.base(keys, qk_norms="head", partial=True))
    layout = rotary.rotating(layout, from_gguf.read_rope(keys, layout))
    layers, (heads, value_dim) = _recurrent_layers(keys, layout.layers), from_gguf.ssm_heads(keys)
    spec = DeltaSpec(
        width=layout.config.width,
        key_heads=keys.count("ssm.group_count"),
        value_heads=heads,
        key_dim=keys.count("ssm.state_size"),
        value_dim=value_dim,
        taps=keys.count("ssm.conv_kernel"),
        norm_eps=layout.config.norm_eps,
    )
    layout = layout.replacing(AttentionSpec, lambda attention: spec, layers)
    layout = mixtures.with_qwen_experts_gguf(layout, keys)
    layout = layout.with_places(_GGUF_PLACES).with_folds(partial(_check_rates, keys))
    if tiled:
        return layout.with_folds(_untile)
    places = {
        "delta.qkv": either(_GGUF_GROUPED["delta.qkv"], *_GGUF_QKV),
        "delta.rates": either(_GGUF_GROUPED["delta.rates"], *_GGUF_RATES),
    }
    return layout.with_places(places).with_folds(partial(_ungroup, _GGUF_GROUPED))


def _recurrent_layers(keys: Keys, layers: range) -> list[int]:
    if flags := keys.several(key := "attention.recurrent_layers", bool):
        if len(flags) != (blocks := keys.count("block_count")):
            raise keys.unsupported(key, f"a flag for each of the {blocks} blocks")
        return [layer for layer in layers if flags[layer]]
    if 0 in keys.several(from_gguf.KV_HEADS, int):
        heads = keys.sizes(from_gguf.KV_HEADS, len(layers))
        return [layer for layer in layers if not heads[layer]]
    every = keys.count("full_attention_interval", 4)
    return [layer for layer in layers if (layer + 1) % every]


def _gated(layout: Layout) -> Layout:
    """In the files, each head's gates follow its queries."""

    def fold(layer: StoredLayer) -> None:
        if spec := layer.part(AttentionSpec):
            queries, gates = ungrouped(spec.heads, (spec.queries, spec.queries))
            keys_and_values = 2 * spec.queries + np.arange(2 * spec.keys)
            layer.reorder("qkv", np.concatenate([queries, keys_and_values, gates]))

    return layout.with_parts(AttentionSpec, gated=True).with_folds(fold)


def _ungroup(names: dict[str, str], layer: StoredLayer) -> None:
    """Qwen3-Next's tensors of these names keep together all rows that belong to one key head."""
    if not (spec := layer.part(DeltaSpec)):
        return
    if names["delta.qkv"] in layer:  # of GGUF files, only the early ones have it
        sizes = spec.keys, spec.keys, spec.values, spec.values
        layer.reorder("qkv", np.concatenate(ungrouped(spec.key_heads, sizes)))
    if names["delta.rates"] in layer:
        rates = ungrouped(spec.key_heads, (spec.value_heads, spec.value_heads))
        layer.reorder("delta.rates", np.concatenate(rates))


def _untile(layer: StoredLayer) -> None:
    """Qwen3.5's GGUF files have each key head's first value head, then each one's second, and so
    on. Ours that share a key head lie together."""
    if not (spec := layer.part(DeltaSpec)):
        return
    heads = np.arange(spec.value_heads).reshape(-1, spec.key_heads).T.ravel()
    values = np.arange(spec.values).reshape(spec.value_heads, -1)[heads].ravel()
    channels = np.concatenate([np.arange(2 * spec.keys), 2 * spec.keys + values])
    layer.reorder("qkv", np.concatenate([channels, spec.channels + values]))
    layer.reorder("delta.rates", np.concatenate([heads, spec.value_heads + heads]))
    layer.reorder("delta.decay_bias", heads)
    layer.reorder("delta.decay_scale", heads)
    layer.change("delta.convolution", lambda taps: taps[:, channels])
    layer.change("out", lambda matrix: matrix.take(values, axis=1))


def _check_rates(keys: Keys, layer: StoredLayer) -> None:
    if not (spec := layer.part(DeltaSpec)):
        return
    from_gguf.require_decay(keys, layer, "delta.decay_scale")
    bias = Wanted(layer, "delta.rates.bias", (spec.rates,), is_bias=True, is_optional=True)
    if bias.find(either(_GGUF_GROUPED["delta.rates"], *_GGUF_RATES))().any():
        rates = f"the rates of {layer.prefix[:-1]}"
        raise ModelError(f"{keys.where}: {rates} have a bias, which is unsupported")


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
# Ollama's engine reads the first key.
_CHECKS = only("ssm.v_head_reordered", True), from_gguf.three_sections
_QWEN35 = Architecture("qwen35", read_gguf, checks=_CHECKS, pre="qwen35")
QWEN35_MOE = replace(_QWEN35, name="qwen35moe", has_experts=True)
_QWEN3_NEXT = Architecture(
    "qwen3next", partial(read_gguf, tiled=False), has_experts=True, pre="qwen2"
)
FAMILIES = {
    "qwen3_5_text": Family(dense, _DEFAULTS, [_QWEN35]),
    "qwen3_5_moe_text": Family(_mixture, _MIXTURE, [QWEN35_MOE], has_experts=True),
    "qwen3_next": Family(_next, _MIXTURE, [_QWEN3_NEXT], has_experts=True),
}
