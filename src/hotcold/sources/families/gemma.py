"""Gemma 2, and Gemma 3's text models: Llama's names, with a norm after each branch too."""

from dataclasses import replace

from hotcold.sources import folds
from hotcold.sources.families import common, llama, rotary
from hotcold.sources.families.common import FULL, SLIDING, Family
from hotcold.sources.layout import Layout, norm
from hotcold.sources.settings import Settings

_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_output_norm": "post_feedforward_layernorm",
}
# Complete, because Gemma 3's `text_config` lists only what differs from them.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}


def _base(settings: Settings, head_norms: bool) -> Layout:
    settings.require("use_bidirectional_attention", False)
    activation = common.activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    layout = llama.base(settings, activation, biased=["attention_bias"], head_norms=head_norms)
    config = replace(
        layout.config,
        embedding_scale=layout.config.width**0.5,
        logit_cap=settings.number("final_logit_softcapping", 0),
    )
    layer = dict(layout.layer)
    for ours, theirs in _NORMS.items():
        layer |= norm(ours, f"{llama.LAYER}.{theirs}", config.width)
    scale = (config.head_dim / settings.count("query_pre_attn_scalar")) ** 0.5
    fold = folds.scale_scores(config, lambda layer: scale)
    return replace(layout, config=config, layer=layer, folds=(fold,), norm_offset=1)


def _gemma2(settings: Settings) -> Layout:
    layout = rotary.with_rope(_base(settings, head_norms=False), settings)
    cap = settings.number("attn_logit_softcapping", 0)
    layout = replace(layout, config=replace(layout.config, attention_cap=cap))
    return common.with_windows(layout, settings, lambda layer: layer % 2 == 0)


def _gemma3(settings: Settings) -> Layout:
    layout = _base(settings, head_norms=True)
    both, old = settings.section("rope_parameters"), settings.section("rope_scaling")
    full = both.section(FULL)
    full = Settings(full.values | old.values, old.where if old.values else full.where)
    sliding = both.section(SLIDING)
    sliding = sliding.under({"rope_theta": settings.number("rope_local_base_freq", 10_000)})
    far, near = (rotary.read(settings, rope, layout.config) for rope in (full, sliding))
    if far.short_context or near.short_context:
        raise settings.unsupported("rope_scaling" if old.values else "rope_parameters")
    config = replace(
        layout.config,
        rope_frequencies=tuple(far.frequencies.tolist()),
        window_frequencies=tuple(near.frequencies.tolist()),
    )
    period = settings.count("sliding_window_pattern", 6)
    layout = replace(layout, config=config)
    layout = common.with_windows(layout, settings, lambda layer: (layer + 1) % period > 0)
    windows = layout.config.windows or (0,) * config.layers
    fold = folds.scale_scores(config, lambda layer: (near if windows[layer] else far).gain ** 2)
    return replace(layout, folds=(*layout.folds, fold))


FAMILIES = {
    "gemma2": Family(
        _gemma2,
        _DEFAULTS | _CAPS | {"vocab_size": 256000, "max_position_embeddings": 8192},
    ),
    "gemma3_text": Family(
        _gemma3,
        _DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
    ),
}
