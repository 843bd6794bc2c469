"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and a mixture with shared experts.

Defaults are those of transformers' configs.
"""

import numpy as np

from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.sources.families import deepseek_gguf, latents, llama, mixtures, rotary
from hotcold.sources.families.common import LIMITS, Family
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places

_LATENT = "self_attn.kv_a_proj_with_mqa.weight"


def _attention(settings: Settings) -> Layout:
    size = settings.count("qk_rope_head_dim", most=latents.LARGEST)
    if size % 8:
        raise settings.unsupported("qk_rope_head_dim", "a multiple of 8")
    scaling = rotary.section(settings)
    settings.require("head_dim", size)
    for owner in (settings, scaling):
        owner.require("partial_rotary_factor", 1)
    plain = settings.over({"head_dim": size, "num_key_value_heads": None})
    layout = llama.base(plain, biased=["attention_bias"])
    rope = rotary.read(settings, scaling, size, layout.config.context)
    kind = "rope_type" if "rope_type" in scaling else "type"
    if rope.short_context:
        raise scaling.unsupported(kind, "a scaling that does not depend on the context")
    scores = 1.0
    if scaling.text(kind, "default") != "default" and (
        mscale := scaling.number("mscale_all_dim", 0, zero=True)
    ):
        scores = latents.score_factor(scaling.number("factor"), mscale)
    spec = LatentAttentionSpec(
        width=layout.config.width,
        heads=layout.attention.heads,
        rank=settings.count("kv_lora_rank", most=latents.LARGEST),
        still_dim=settings.count("qk_nope_head_dim", most=latents.LARGEST),
        value_dim=settings.count("v_head_dim", most=latents.LARGEST),
        frequencies=tuple(rope.frequencies.tolist()),
        norm_eps=1e-6,  # transformers' for the latents, whatever `rms_norm_eps` is
        query_rank=settings.count("q_lora_rank", 0),
    )
    layout = latents.with_latents(
        layout, spec, rope, scores, paired=settings.flag("rope_interleave")
    )
    return layout.with_places(_places(spec))


def _places(spec: LatentAttentionSpec) -> Places:
    places: Places = {
        "qkv": ("self_attn.q_a_proj.weight", _LATENT),
        "latent.queries": "self_attn.q_b_proj.weight",
        "latent.query_norm": "self_attn.q_a_layernorm.weight",
        "latent.norm": "self_attn.kv_a_layernorm.weight",
        **latents.joined("self_attn.kv_b_proj.weight", spec),
    }
    if spec.query_rank:
        return places
    return {
        **places,
        "qkv": ("self_attn.q_proj.weight", _LATENT),
        "qkv.bias": lambda wanted: wanted.find(  # such queries never have one
            _LATENT, (spec.cached,), lambda bias: np.pad(bias, (spec.queries, 0))
        ),
    }


def _with_experts(
    layout: Layout, settings: Settings, usual: tuple[int, int], layers: list[int]
) -> Layout:
    """`usual` is the family's number of experts and of picks."""
    # Only the makers' own code reads these, and transformers has only these values.
    settings.require("scoring_func", "sigmoid")
    settings.require("topk_method", "noaux_tc")
    settings.require("moe_layer_freq", 1)
    # Further layers draft tokens, and have no part in the logits.
    drafts = settings.count("num_nextn_predict_layers", 1, zero=True, most=LIMITS["layers"]) or 1
    numbers = "|".join(str(layout.config.layers + draft) for draft in range(drafts))
    layout = layout.passing_over(rf"^model\.layers\.({numbers})\.")
    return mixtures.with_sigmoid_experts(layout, settings, usual, layers) if layers else layout


def _deepseek_v3(settings: Settings) -> Layout:
    layout, dense = _attention(settings), settings.count("first_k_dense_replace", zero=True)
    return _with_experts(layout, settings, (256, 8), list(layout.layers[dense:]))


def _glm4_moe_lite(settings: Settings) -> Layout:
    layout = _attention(settings)
    count = layout.config.layers
    kinds = settings.several("mlp_layer_types", str) or ["dense", *["sparse"] * (count - 1)]
    if len(kinds) != count or set(kinds) - {"dense", "sparse"}:
        raise settings.unsupported("mlp_layer_types", "dense or sparse for each layer")
    sparse = [layer for layer in layout.layers if kinds[layer] == "sparse"]
    return _with_experts(layout, settings, (64, 4), sparse)


_SHARED = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True}
_DEEPSEEK = _SHARED | {
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 4096,
}
_GLM = _SHARED | {
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
}
FAMILIES = {
    "deepseek_v3": Family(_deepseek_v3, _DEEPSEEK, [deepseek_gguf.ARCHITECTURE], has_experts=True),
    "glm4_moe_lite": Family(_glm4_moe_lite, _GLM, has_experts=True),
}
