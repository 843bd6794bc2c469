"""Falcon: attention and the FFN side by side, behind one norm (7B) or one each (40B)."""

from functools import partial

import numpy as np

from hotcold.parts.attention import AttentionSpec
from hotcold.sources import folds
from hotcold.sources.families import common, from_gguf, rotary
from hotcold.sources.families.common import Architecture, Family
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import StoredLayer, either

_SITES = {
    "qkv": "self_attention.query_key_value.weight",
    "out": "self_attention.dense.weight",
    "gate_up": "mlp.dense_h_to_4h.weight",
    "down": "mlp.dense_4h_to_h.weight",
}


def _describe(settings: Settings) -> Layout:
    settings.require("alibi", False)
    new, parallel = settings.flag("new_decoder_architecture"), settings.flag("parallel_attn")
    if new and not parallel:
        raise settings.unsupported("parallel_attn", "true, with new_decoder_architecture")
    most = 2 if new else 1
    count = settings.count("num_ln_in_parallel_attn", most)
    if parallel and count > most:
        raise settings.unsupported("num_ln_in_parallel_attn", f"up to {most}")
    width = settings.count("n_embed" if "n_embed" in settings else "hidden_size")
    kv_heads = settings.count("num_attention_heads")
    if new:
        kv_heads = settings.count("num_kv_heads", kv_heads)
    elif settings.flag("multi_query"):
        kv_heads = 1
    # transformers has no `hidden_act` here, but ReluFalcon names its ReLU so.
    key = "activation" if "activation" in settings else "hidden_act"
    config = common.read_config(
        settings,
        width=width,
        neurons=settings.count("ffn_hidden_size", 4 * width),
        kv_heads=kv_heads,
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        activation=common.activation(settings, key, "gelu"),
        gated=False,
        block="parallel" if parallel else "serial",
    )
    first, second = "input_layernorm", "post_attention_layernorm"
    if parallel:
        first, second = ("ln_attn", "ln_mlp") if count == 2 else (first, first)
    layout = Layout(
        config,
        _SITES | {"attention_norm": f"{first}.weight", "ffn_norm": f"{second}.weight"},
        biased=_SITES if settings.flag("bias") else (),
        layer_norms=True,
        folds=(_ungroup,) if kv_heads > 1 else (),
        prefixes=("transformer.",),
        layer="h.{}.",
        embedding="word_embeddings.weight",
        final_norm="ln_f.weight",
    )
    return rotary.with_rope(layout, settings)


def _ungroup(layer: StoredLayer) -> None:
    """Each key and value head follows the queries that share them."""
    if spec := layer.part(AttentionSpec):
        parts = folds.ungrouped(spec.kv_heads, (spec.queries, spec.keys, spec.keys))
        layer.reorder("qkv", np.concatenate(parts))


def _gguf(keys: Keys, activation: str = "gelu") -> Layout:
    """A layer's second norm, if it has one, is attention's."""
    layout = from_gguf.decoder(keys, activation, gated=False, layer_norms=True, block="parallel")
    first = "attn_norm.weight"
    return layout.with_places(
        {"attention_norm": either("attn_norm_2.weight", first), "ffn_norm": first}
    )


_DEFAULTS = {
    "multi_query": True,
    "parallel_attn": True,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "eos_token_id": 11,
}
_ARCHITECTURES = [
    Architecture("falcon", _gguf, pre="falcon"),
    Architecture("falcon", partial(_gguf, activation="relu"), is_powerinfer=True, pre="falcon"),
]
FAMILIES = {"falcon": Family(_describe, _DEFAULTS, _ARCHITECTURES)}
