"""The GGUF files of DeepSeek's models and of GLM-4.7-Flash, which have one architecture."""

from dataclasses import replace

from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.sources.families import common, from_gguf, latents
from hotcold.sources.families.common import Architecture, only
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout

_JOINED = "attn_kv_b.weight"
# DeepSeek-V3's width and experts, and its groups, which most of its published files leave out.
_V3_SHAPE, _V3_GROUPS = (7168, 256), {"expert_group_count": 8, "expert_group_used_count": 4}


def _gguf(keys: Keys) -> Layout:
    """Newer files give the cache's sizes as the heads', and the heads' under other keys."""
    size = keys.count(from_gguf.ROTATED, most=latents.LARGEST)
    lengths = "attention.key_length", "attention.value_length"
    key_size, value_size = (
        keys.count(f"{key}_mla" if f"{key}_mla" in keys else key, most=latents.LARGEST)
        for key in lengths
    )
    if size % 8 or size >= key_size:
        raise keys.unsupported(from_gguf.ROTATED, f"a multiple of 8 below {key_size}")
    layout = from_gguf.base(keys.over(dict.fromkeys(lengths, size) | {from_gguf.KV_HEADS: None}))
    # The converter keeps only `mscale_all_dim`. Published models have the same `mscale`.
    mscale = 10 * keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
    rope = from_gguf.read_rope(keys, layout, mscale_all_dim=1 if mscale else 0)
    if rope.short_context:
        raise keys.unsupported(from_gguf.SCALING, "a scaling that does not depend on the context")
    spec = LatentAttentionSpec(
        width=layout.config.width,
        heads=layout.attention.heads,
        rank=keys.count("attention.kv_lora_rank", most=latents.LARGEST),
        still_dim=key_size - size,
        value_dim=value_size,
        frequencies=tuple(rope.frequencies.tolist()),
        norm_eps=layout.config.norm_eps,
        query_rank=keys.count("attention.q_lora_rank", 0, zero=True),
    )
    scores = latents.score_factor(keys.number("rope.scaling.factor", 1, zero=True), mscale)
    layout = latents.with_latents(layout, spec, rope, scores, paired=True)
    return _with_experts(_with_places(layout, keys, spec), keys)


def _with_places(layout: Layout, keys: Keys, spec: LatentAttentionSpec) -> Layout:
    layout = layout.with_places(
        {
            "qkv": (f"attn_q{'_a' if spec.query_rank else ''}.weight", "attn_kv_a_mqa.weight"),
            "latent.queries": "attn_q_b.weight",
            "latent.query_norm": "attn_q_a_norm.weight",
            "latent.norm": "attn_kv_a_norm.weight",
        }
    )
    if f"blk.0.{_JOINED}" in keys.file:  # some have its halves as well
        return layout.with_places(latents.joined(_JOINED, spec)).passing_over(
            r"\.attn_[kv]_b\.weight$"
        )
    return layout.with_places(
        {
            "latent.keys": lambda wanted: wanted.find(
                "attn_k_b.weight",
                (spec.heads, spec.rank, spec.still_dim),
                lambda heads: heads.swapaxes(1, 2).reshape(wanted.shape),
            ),
            "latent.values": lambda wanted: wanted.find(
                "attn_v_b.weight",
                (spec.heads, spec.value_dim, spec.rank),
                lambda heads: heads.reshape(wanted.shape),
            ),
        }
    )


def _with_experts(layout: Layout, keys: Keys) -> Layout:
    layers = layout.layers[keys.count("leading_dense_block_count", 0, zero=True) :]
    if (layout.config.width, keys.values.get("expert_count")) == _V3_SHAPE:
        keys = keys.under(_V3_GROUPS)
    if not layers or not (routing := from_gguf.sigmoid_routing(keys)):
        return layout
    # Files that name no function are DeepSeek-V2's, or have preferences as later models do.
    preference = f"blk.{layers[0]}.exp_probs_b.bias" in keys.file
    if (keys.count("expert_gating_func", 0, zero=True) or 1 + preference) == 1:
        if routing.grouped:  # DeepSeek-V2 judges a group by its best expert alone
            raise keys.unsupported("expert_group_count", "with a sigmoid router")
        routing = replace(routing, scoring="softmax")
    neurons = keys.size("expert_feed_forward_length")
    shared = neurons * keys.count("expert_shared_count", zero=True)
    return common.with_experts(layout, routing, neurons, shared, layers, preference=preference)


_CHECKS = only("expert_gating_func", 0, 1, 2), only("attention.temperature_scale", 0)
ARCHITECTURE = Architecture("deepseek2", _gguf, has_experts=True, has_groups=True, checks=_CHECKS)
