"""Gemma 2, and Gemma 3's text models: Llama's names, with a norm after each branch too."""

from dataclasses import replace
from functools import partial
from typing import Any

from hotcold.parts.common.part import Part
from hotcold.sources import folds
from hotcold.sources.families import common, from_gguf, llama, rotary
from hotcold.sources.families.common import FULL, SLIDING, Architecture, Family, only
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings

_NORMS = {
    "attention_output_norm": "post_attention_layernorm.weight",
    "ffn_norm": "pre_feedforward_layernorm.weight",
    "ffn_output_norm": "post_feedforward_layernorm.weight",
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


def base(settings: Settings, **attention: Any) -> Layout:
    """What every Gemma has. It is without positions."""
    activation = common.activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    layout = llama.base(settings, activation, biased=["attention_bias"], **attention)
    return _gemma(layout, settings.number("final_logit_softcapping", 0)).with_places(_NORMS)


def gguf_base(keys: Keys, **attention: Any) -> Layout:
    layout = from_gguf.base(keys, "gelu_tanh", **attention)
    return _gemma(layout, keys.number("final_logit_softcapping", 0, zero=True))


def _gemma(layout: Layout, logit_cap: float) -> Layout:
    layout = layout.with_parts(Part, normed_output=True)
    return layout.with_config(embedding_scale=layout.config.width**0.5, logit_cap=logit_cap)


def _checkpoint(settings: Settings, **attention: Any) -> Layout:
    settings.require("use_bidirectional_attention", False)
    layout = replace(base(settings, **attention), norm_offset=1)
    return _dividing_scores(layout, settings.count("query_pre_attn_scalar"))


def _file(keys: Keys, largest: int, **attention: Any) -> Layout:
    """No key says that the model with `largest` layers scales its scores in its own way."""
    layout = gguf_base(keys, **attention)
    if layout.config.layers != largest:
        return layout
    return _dividing_scores(layout, layout.config.width / layout.attention.heads)


def _dividing_scores(layout: Layout, size: float) -> Layout:
    """By the root of this, in place of that of the head's size."""
    factor = (layout.attention.head_dim / size) ** 0.5
    return layout.with_folds(partial(folds.scale_scores, factor=factor))


def _gemma2(settings: Settings) -> Layout:
    layout = _checkpoint(settings, cap=settings.number("attn_logit_softcapping", 0))
    layout = rotary.with_rope(layout, settings)
    return common.with_windows(layout, settings, lambda layer: layer % 2 == 0)


def _gemma2_gguf(keys: Keys) -> Layout:
    keys = keys.under(_CAPS | {from_gguf.WINDOW: 4096})  # which early files lack
    layout = _file(keys, largest=46, cap=keys.number("attn_logit_softcapping", 0, zero=True))
    return from_gguf.with_sliding_layers(layout, keys, period=2)


def _gemma3(settings: Settings) -> Layout:
    layout = _checkpoint(settings, qk_norms="head")
    both, old = settings.section("rope_parameters"), settings.section("rope_scaling")
    full = old.under(both.section(FULL).values) if old.values else both.section(FULL)
    local_theta = settings.number("rope_local_base_freq", 10_000)
    near = both.section(SLIDING).under({"rope_theta": local_theta})
    period, context = settings.count("sliding_window_pattern", 6), layout.config.context
    sliding = common.typed_layers(settings, layout.layers, SLIDING, lambda i: (i + 1) % period)
    for section, layers in ((full, set(layout.layers).difference(sliding)), (near, set(sliding))):
        rope = rotary.read(settings, section, layout.attention.head_dim, context)
        if rope.short_context:
            raise settings.unsupported("rope_scaling" if old.values else "rope_parameters")
        layout = rotary.rotating(layout, rope._replace(context=0), layers)
    return common.with_window(layout, settings, sliding)


def _gemma3_gguf(keys: Keys) -> Layout:
    """It scales the positions of full layers only."""
    layout = _file(keys, largest=62, qk_norms="head")
    local = rotary.unscaled(keys, keys.number("rope.freq_base_swa", 1e4), layout.attention.head_dim)
    return from_gguf.with_sliding_layers(layout, keys, period=6, local=local)


# No Gemma puts a space before text, which Ollama's files do not say.
architecture = partial(Architecture, tokenizer_defaults={"tokenizer.ggml.add_space_prefix": False})
NO_GAIN = only(from_gguf.ROPE_GAIN, 1)  # it would apply to sliding layers too
FAMILIES = {
    "gemma2": Family(
        _gemma2,
        _DEFAULTS | _CAPS | {"vocab_size": 256000, "max_position_embeddings": 8192},
        [architecture("gemma2", _gemma2_gguf)],
    ),
    "gemma3_text": Family(
        _gemma3,
        _DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
        [architecture("gemma3", _gemma3_gguf, checks=(NO_GAIN,))],
    ),
}
