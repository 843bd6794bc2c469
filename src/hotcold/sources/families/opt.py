"""OPT. The 350m model has its norms after each branch, and narrower tables than layers."""

from hotcold.sources.families import common, from_gguf
from hotcold.sources.families.common import Architecture, Family
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places

_PLACES: Places = {
    "attention_norm": "self_attn_layer_norm.weight",
    "qkv": tuple(f"self_attn.{name}_proj.weight" for name in "qkv"),
    "out": "self_attn.out_proj.weight",
    "ffn_norm": "final_layer_norm.weight",
    "gate_up": "fc1.weight",
    "down": "fc2.weight",
}
_OFFSET = 2  # rows at the start of the table of positions that none uses


def _describe(settings: Settings) -> Layout:
    if not settings.flag("layer_norm_elementwise_affine", True):
        raise settings.unsupported("layer_norm_elementwise_affine")
    before, biased = settings.flag("do_layer_norm_before", True), settings.flag("enable_bias", True)
    config = common.read_config(
        settings,
        {"neurons": "ffn_dim"},
        norm_eps=1e-5,
        activation=common.activation(settings, "activation_function", "relu"),
        gated=False,
        block="serial" if before else "post_norm",
    )
    width, narrow = config.width, settings.count("word_embed_proj_dim", config.width)
    last = before and not settings.flag("_remove_final_layer_norm")
    return Layout(
        config,
        _PLACES,
        biased=_PLACES if biased else (),
        layer_norms=True,
        prefixes=("model.decoder.", "decoder."),
        final_norm="final_layer_norm.weight" if last else None,
        positions="embed_positions.weight",
        position_offset=_OFFSET,
        table_width=narrow,
        projections=() if narrow == width else ("project_in.weight", "project_out.weight"),
        unused=(r"decoder\.version$",),
    )


def _gguf(keys: Keys) -> Layout:
    layout = from_gguf.base(keys, "relu", gated=False, layer_norms=True)
    return from_gguf.with_learned_positions(layout, keys, _OFFSET)


_DEFAULTS = {"max_position_embeddings": 2048, "tie_word_embeddings": True, "eos_token_id": 2}
_STARTS = {"tokenizer.ggml.add_bos_token": True}
_OPT = Architecture("opt", _gguf, is_powerinfer=True, pre="gpt-2", tokenizer_defaults=_STARTS)
FAMILIES = {"opt": Family(_describe, _DEFAULTS, [_OPT])}
