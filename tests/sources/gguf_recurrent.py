"""GGUF files of Qwen3.5 and Qwen3-Next. test_llama_cpp_files.py reads those of
llama.cpp's own converter."""

import numpy as np
from gguf_files import metadata_of, write
from gguf_mixtures import ffn_tensors

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
}
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_FUSED = {  # as newer files may have them
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    **{f"attn_qkv.{end}": [f"attn_{p}.{end}" for p in "qkv"] for end in ("weight", "bias")},
}


def write_recurrent(path, model, other=False, keys=None, changes=None):
    """With `other`, in the less usual layout: Qwen3.5's fused one, or Qwen3-Next's early one."""
    config, tensors = model.config, {}
    for name, parameter in model.named_parameters():
        values, block = parameter.detach().numpy(), ""
        if "linear_attn" in name:
            continue
        if name.startswith("model.layers."):
            _, _, layer, name = name.split(".", 3)
            block = f"blk.{layer}."
        module, _, end = name.rpartition(".")
        if module in _NAMES:
            tensors[f"{block}{_NAMES[module]}.{end}"] = values + module.endswith("norm")
        else:
            parts = ffn_tensors(name, values, "stacked")
            tensors |= {f"{block}ffn_{part}.weight": array for part, array in parts.items()}
    for index, layer in enumerate(model.model.layers):
        if hasattr(layer, "linear_attn"):
            own = _delta_tensors(config, layer.linear_attn.state_dict(), early=other)
            tensors |= {f"blk.{index}.{name}": values for name, values in own.items()}
        for fused, parts in _FUSED.items() if other else ():
            names = [f"blk.{index}.{part}" for part in parts]
            if all(name in tensors for name in names):
                tensors[f"blk.{index}.{fused}"] = np.concatenate([tensors.pop(n) for n in names])
    tensors[f"blk.{config.num_hidden_layers}.nextn.enorm.weight"] = np.ones(config.hidden_size)
    metadata = metadata_of(ARCHITECTURES[config.model_type], **_keys(config) | (keys or {}))
    write(path, metadata, tensors | (changes or {}))
    return path


def _delta_tensors(config, state, early):
    held = {name.removesuffix(".weight"): tensor.numpy() for name, tensor in state.items()}
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim

    def tile(rows, first=0):
        if config.model_type == "qwen3_next":
            return rows
        by_head = rows[first:].reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1)
        return np.concatenate([rows[:first], by_head.reshape(rows[first:].shape)])

    tensors = {
        "ssm_conv1d.weight": tile(held["conv1d"][:, 0], 2 * keys),
        "ssm_dt.bias": tile(held["dt_bias"]),
        "ssm_a": tile(-np.exp(held["A_log"])),
        "ssm_norm.weight": held["norm"],
        "ssm_out.weight": tile(held["out_proj"].T).T,
    }
    if config.model_type != "qwen3_next":
        names = {"attn_gate": "z", "ssm_beta": "b", "ssm_alpha": "a"}
        tensors |= {f"{name}.weight": tile(held[f"in_proj_{own}"]) for name, own in names.items()}
        return tensors | {"attn_qkv.weight": tile(held["in_proj_qkv"], 2 * keys)}
    tensors["ssm_ba.weight"] = held["in_proj_ba"]
    if early:
        return tensors | {"ssm_in.weight": held["in_proj_qkvz"]}
    groups = held["in_proj_qkvz"].reshape(key_heads, -1, config.hidden_size)
    cuts = np.cumsum([keys, keys, values]) // key_heads
    *qkv, gates = (np.concatenate(part) for part in np.split(groups, cuts, axis=1))
    return tensors | {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": gates}


def _keys(config):
    rope, heads = config.rope_parameters, config.linear_num_value_heads
    own = {
        "block_count": config.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [kind != "full_attention" for kind in config.layer_types]
        + [False],
        "context_length": 2048,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.key_length": config.head_dim,
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": rope.get("mrope_section"),
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.linear_value_head_dim,
    }
    if config.model_type == "qwen3_5_text":
        return own
    return own | {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
    }
