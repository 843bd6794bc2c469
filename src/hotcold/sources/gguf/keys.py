"""Which of the keys under an architecture's name count.

A key is followed or refused if it changes the arithmetic of that architecture in llama.cpp, or if
the converter copies it from a setting that does so in transformers. Any other is ignored.
"""

from typing import Any

from hotcold.sources.gguf.architectures import Architecture
from hotcold.sources.settings import Settings

YARN = {  # under rope.scaling, with transformers' names
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
DRAFTS = "nextn_predict_layers"
KV_HEADS = "attention.head_count_kv"
RECURRENT_LAYERS = "attention.recurrent_layers"
WINDOW_PATTERN, ROPE_PATTERN = "attention.sliding_window_pattern", "attention.rope_pattern"
ROPE_GAIN, YARN_GAIN = "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"
SLIDING_HEAD_SIZES = (
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
)

_COMMON = {
    *("context_length", "embedding_length", "feed_forward_length", "block_count", DRAFTS),
    *("attention.head_count", KV_HEADS, "attention.key_length", "attention.value_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear", ROPE_GAIN, YARN_GAIN),
    *(f"rope.scaling.{key}" for key in ("type", "factor", *YARN)),
}
_MULTIPLIERS = {
    *("embedding_scale", "attention.scale", "residual_scale", "logit_scale"),
    *("rope.scaling.finetuned", "expert_shared_feed_forward_length"),
}
_EXPERTS = {"expert_count", "expert_used_count", "expert_feed_forward_length"}
_SIGMOID_ROUTER = {
    *("expert_weights_norm", "expert_weights_scale"),
    *("expert_shared_count", "leading_dense_block_count"),
}
_WINDOWS = {"attention.sliding_window", WINDOW_PATTERN, "rope.freq_base_swa", *SLIDING_HEAD_SIZES}
_RECURRENT = {
    *(f"ssm.{key}" for key in ("conv_kernel", "state_size", "inner_size")),
    *("ssm.group_count", "ssm.time_step_rank", "full_attention_interval", RECURRENT_LAYERS),
}
# A file may give each of these once, or for every layer.
_BY_LAYER = (
    *("attention.head_count", KV_HEADS, "feed_forward_length"),
    *("expert_used_count", "expert_feed_forward_length"),
)
_SCALINGS = ("none", "linear", "yarn")


def own_keys(metadata: Settings, name: str, kind: Architecture) -> Settings:
    """Those under `name` that count, without it. The metadata may be partial."""
    prefix, values = f"{name}.", metadata.values
    own = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    _refuse_other_arithmetic(Settings(own, metadata.where), kind)
    followed = _followed(kind)
    own = {key: value for key, value in own.items() if key in followed}
    return Settings(own, metadata.where).under(dict(kind.defaults))


def with_single_sizes(keys: Settings) -> Settings:
    """One size in place of each list by layer. A layer that lacks the part has 0 in the list."""
    single = {}
    for key in _BY_LAYER:
        if isinstance(keys.values.get(key), list):
            sizes = set(keys.several(key, int)) - {0}
            if len(sizes) > 1:
                raise keys.unsupported(key, "the same in all layers")
            single[key] = max(sizes, default=None)
    return Settings(keys.values | single, keys.where)


def _followed(kind: Architecture) -> set[str]:
    followed = _COMMON | set(kind.keys)
    followed |= _EXPERTS if kind.experts else set()
    followed |= {"expert_shared_feed_forward_length"} if kind.shared_gate else set()
    followed |= _SIGMOID_ROUTER if kind.sigmoid_router else set()
    followed |= _MULTIPLIERS if kind.multipliers else set()
    followed |= _RECURRENT if kind.recurrent else set()
    followed |= _WINDOWS if kind.window_period else set()
    followed |= {ROPE_PATTERN} if kind.still_period else set()
    return followed


def _refuse_other_arithmetic(keys: Settings, kind: Architecture) -> None:
    allowed: dict[str, tuple[Any, ...]] = {
        "attention.causal": (True,),
        "classifier_free_guidance": (False,),
        "rope.section_order": ("tyxz",),
        "rope.scaling.type": _SCALINGS,
    }
    if kind.experts:
        allowed["expert_group_count"] = (0, 1)
    if kind.sigmoid_router:
        allowed["expert_gating_func"] = (0, 2)  # unset, or the sigmoid
    if kind.tiled_heads:
        allowed["ssm.v_head_reordered"] = (True,)  # Ollama's engine reads it
    if kind.local_base:  # we fold a gain into the queries of full layers only
        allowed[ROPE_GAIN] = (1,)
    if kind.gemma4:  # and here into none
        allowed["rope.scaling.type"] = ("none", "linear")
    for key, values in allowed.items():
        if key in keys and keys.values[key] not in values:
            raise keys.unsupported(key, ", ".join(map(str, values)))
    # Text has the same position on the first three axes, but always 0 on the fourth.
    if kind.rope_sections and any(keys.several("rope.dimension_sections", int)[3:]):
        raise keys.unsupported("rope.dimension_sections", "three sections")
