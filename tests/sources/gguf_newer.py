"""GGUF files of Gemma 4, gpt-oss and Ministral 3, arranged as llama.cpp's converter does."""

import gguf
import numpy as np
from gguf_files import metadata_of, write
from newer_families import SLIDING

_YARN = {"rope.freq_base": 3e4, "rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}
_YARN |= {"rope.scaling.original_context_length": 256}
_ARCHITECTURES = {"gemma4_text": "gemma4", "gpt_oss": "gpt-oss", "ministral3": "mistral3"}
_GEMMA_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def write_newer(path, model, mxfp4=False, keys=None):
    config = model.config
    architecture = _ARCHITECTURES[config.model_type]
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for name, tensor in model.state_dict().items():
        values, (*_, layer, own) = tensor.numpy(), name.split(".", 3)
        if own.startswith("mlp.experts."):
            tensors |= _oss_experts(f"blk.{layer}", own, values)
        elif own in _GEMMA_NAMES:
            tensors[f"blk.{layer}.{_GEMMA_NAMES[own]}"] = values
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            if architecture == "mistral3" and ("q_proj" in name or "k_proj" in name):
                halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            tensors[names.get_name(name, (".weight", ".bias"))] = values
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.array([1.0] * 4 + [1e30] * 12)
    sizes = {"context_length": 2048, "block_count": config.num_hidden_layers}
    sizes |= {"feed_forward_length": config.intermediate_size}
    metadata = metadata_of(architecture, **sizes | _keys(architecture, config) | (keys or {}))
    write(path, metadata, tensors, lambda n: "MXFP4" if mxfp4 and "_exps.w" in n else "F32")
    return path


def _oss_experts(layer, name, values):
    kind = "bias" if name.endswith("_bias") else "weight"
    values = values if kind == "bias" else values.swapaxes(1, 2)
    if "down" in name:
        return {f"{layer}.ffn_down_exps.{kind}": values}
    return {
        f"{layer}.ffn_{half}_exps.{kind}": values[:, i::2] for i, half in enumerate(("gate", "up"))
    }


def _keys(architecture, config):
    if architecture == "mistral3":
        own = {"attention.temperature_scale": 0.3, "rope.scaling.yarn_log_multiplier": 0.5}
        return _YARN | own | {"attention.key_length": 32}
    keys = {"attention.sliding_window": config.sliding_window}
    if architecture == "gpt-oss":
        return keys | _YARN | {"expert_count": 8, "expert_used_count": 3}
    slides = [kind == SLIDING for kind in config.layer_types]
    keys |= {
        "attention.sliding_window_pattern": slides,
        "attention.key_length": 32,
        "attention.key_length_swa": 16,
        "attention.shared_kv_layers": 2,
        "rope.freq_base": 1e6,
        "final_logit_softcapping": 8.0,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
    }
    if not config.enable_moe_block:
        return keys | {"feed_forward_length": [200, 200, 400, 400]}
    keys |= {"attention.head_count_kv": [2 if flag else 1 for flag in slides]}
    return keys | {"expert_count": 8, "expert_used_count": 3, "expert_feed_forward_length": 72}
