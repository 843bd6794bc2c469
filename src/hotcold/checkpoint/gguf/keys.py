"""The keys under an architecture's name that are followed. Any other might change the arithmetic,
and is refused."""

from hotcold.checkpoint.gguf.architectures import Architecture
from hotcold.checkpoint.settings import Settings

YARN = {  # under rope.scaling, with transformers' names
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
DRAFTS = "nextn_predict_layers"
RECURRENT_LAYERS = "attention.recurrent_layers"
WINDOW_PATTERN, ROPE_PATTERN = "attention.sliding_window_pattern", "attention.rope_pattern"

_COMMON = {
    *("vocab_size", "context_length", "embedding_length", "feed_forward_length", "block_count"),
    *("attention.head_count", "attention.head_count_kv", "attention.sliding_window"),
    *("attention.key_length", "attention.value_length", "tensor_data_layout", DRAFTS),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear"),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "finetuned", *YARN)),
}
_MULTIPLIERS = {"embedding_scale", "attention.scale", "residual_scale", "logit_scale"}
_EXPERTS = {  # `refuse_variants` checks those of the last two lines
    *("expert_count", "expert_used_count"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("expert_gating_func", "expert_weights_norm", "expert_weights_scale"),
    *("expert_group_count", "expert_group_used_count"),
}
_RECURRENT = {
    *(f"ssm.{key}" for key in ("conv_kernel", "state_size", "inner_size")),
    *("ssm.group_count", "ssm.time_step_rank", "full_attention_interval", RECURRENT_LAYERS),
    "rope.dimension_sections",  # text has the same position on all the axes
}
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_SCALINGS = ("none", "linear", "yarn")


def own_keys(metadata: Settings, name: str, kind: Architecture) -> Settings:
    """Those under `name`, without it. None is required here, so the metadata may be partial."""
    prefix, values = f"{name}.", metadata.values
    own = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    keys = Settings(own, metadata.where)
    known = _COMMON | set(kind.keys) | (_EXPERTS if kind.experts else set())
    known |= _MULTIPLIERS if kind.multipliers else set()
    known |= _RECURRENT if kind.recurrent else set()
    known |= {WINDOW_PATTERN, "rope.freq_base_swa"} if kind.window_period else set()
    known |= {ROPE_PATTERN} if kind.still_period else set()
    for key, value in own.items():
        if key not in known and value != _NEUTRAL.get(key):
            raise keys.unsupported(key)
    if keys.text("rope.scaling.type", "none") not in _SCALINGS:
        raise keys.unsupported("rope.scaling.type", ", ".join(_SCALINGS))
    return keys
