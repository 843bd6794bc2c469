"""Falcon: attention and the FFN side by side, behind one norm (7B) or one each (40B)."""

from hotcold.sources import folds
from hotcold.sources.families import common, rotary
from hotcold.sources.layout import Layout, norm, site
from hotcold.sources.settings import Settings

_SITES = {
    "qkv": "self_attention.query_key_value",
    "out": "self_attention.dense",
    "gate_up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}


def _describe(settings: Settings) -> Layout:
    settings.require("alibi", False)
    new, parallel = settings.flag("new_decoder_architecture"), settings.flag("parallel_attn")
    if new and not parallel:
        raise settings.unsupported("parallel_attn", "true, with new_decoder_architecture")
    count = settings.count("num_ln_in_parallel_attn", 1 + new)
    if parallel and count > 1 + new:
        raise settings.unsupported("num_ln_in_parallel_attn", f"up to {1 + new}")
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
        ffn_width=settings.count("ffn_hidden_size", 4 * width),
        kv_heads=kv_heads,
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        activation=common.activation(settings, key, "gelu"),
        gated=False,
        block="parallel" if parallel else "serial",
    )
    first, second = "input_layernorm", "post_attention_layernorm"
    if parallel:
        first, second = ("ln_attn", "ln_mlp") if count == 2 else (first, first)
    layer = norm("attention_norm", "h.{}." + first, width, biased=True)
    layer |= norm("ffn_norm", "h.{}." + second, width, biased=True)
    for ours, theirs in _SITES.items():
        layer |= site(config, ours, "h.{}." + theirs, settings.flag("bias"))
    layout = Layout(
        config,
        prefixes=("transformer.",),
        embedding="word_embeddings.weight",
        final_norm=norm("final_norm", "ln_f", width, biased=True),
        layer=layer,
        folds=(folds.ungroup_qkv(config),) if kv_heads > 1 else (),
    )
    return rotary.with_rope(layout, settings)


_DEFAULTS = {
    "multi_query": True,
    "parallel_attn": True,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "eos_token_id": 11,
}
FAMILIES = {"falcon": common.Family(_describe, _DEFAULTS)}
