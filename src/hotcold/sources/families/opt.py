"""OPT. The 350m model has its norms after each branch, and narrower tables than layers."""

from hotcold.sources.families import common
from hotcold.sources.layout import Layout, norm, separate_qkv, site
from hotcold.sources.settings import Settings


def _describe(settings: Settings) -> Layout:
    if not settings.flag("layer_norm_elementwise_affine", True):
        raise settings.unsupported("layer_norm_elementwise_affine")
    before, biased = settings.flag("do_layer_norm_before", True), settings.flag("enable_bias", True)
    config = common.read_config(
        settings,
        {"ffn_width": "ffn_dim"},
        norm_eps=1e-5,
        activation=common.activation(settings, "activation_function", "relu"),
        gated=False,
        block="serial" if before else "post_norm",
    )
    width, narrow = config.width, settings.count("word_embed_proj_dim", config.width)
    last = before and not settings.flag("_remove_final_layer_norm")
    return Layout(
        config,
        prefixes=("model.decoder.", "decoder."),
        embedding="embed_tokens.weight",
        final_norm=norm("final_norm", "final_layer_norm", width, biased=True) if last else {},
        layer={
            **norm("attention_norm", "layers.{}.self_attn_layer_norm", width, biased=True),
            **norm("ffn_norm", "layers.{}.final_layer_norm", width, biased=True),
            **site(config, "qkv", separate_qkv(config, "layers.{}.self_attn"), biased),
            **site(config, "out", "layers.{}.self_attn.out_proj", biased),
            **site(config, "gate_up", "layers.{}.fc1", biased),
            **site(config, "down", "layers.{}.fc2", biased),
        },
        positions="embed_positions.weight",
        position_offset=2,
        table_width=narrow,
        projections=() if narrow == width else ("project_in.weight", "project_out.weight"),
        unused=r"decoder\.version$",
    )


_DEFAULTS = {"max_position_embeddings": 2048, "tie_word_embeddings": True, "eos_token_id": 2}
FAMILIES = {"opt": common.Family(_describe, _DEFAULTS)}
