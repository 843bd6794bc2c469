"""GGUF files of small mixtures of experts."""

import gguf
import numpy as np
from gguf_files import metadata_of, write


def write_mixture(path, model, architecture, keys, experts="stacked", changes=None):
    """As llama.cpp's converter does. `experts` is "stacked", "fused" or "separate"."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2), {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if architecture.startswith(("llama", "granite")) and ("q_proj" in name or "k_proj" in name):
            size = model.model.layers[0].self_attn.head_dim
            halves = values.reshape(len(values) // size, 2, size // 2, -1)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if known := names.get_name(name, (".weight", ".bias")):
            tensors[known] = values
        else:
            _, _, layer, rest = name.split(".", 3)
            parts = ffn_tensors(rest, values, experts)
            tensors |= {f"blk.{layer}.ffn_{part}.weight": array for part, array in parts.items()}
    for name, preference in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            tensors[f"blk.{name.split('.')[2]}.exp_probs_b.bias"] = preference.numpy()
    if architecture == "glm4moe":
        tensors = {n.replace("ffn_norm", "post_attention_norm"): v for n, v in tensors.items()}
    config = model.config
    sizes = {"context_length": 2048, "feed_forward_length": config.intermediate_size}
    sizes["rope.freq_base"] = config.rope_parameters["rope_theta"]
    write(path, metadata_of(architecture, **sizes | keys), tensors | (changes or {}))
    return path


def ffn_tensors(name, values, experts):
    if name.endswith("shared_expert_gate.weight"):
        return {"gate_inp_shexp": values[0]}
    if name.endswith((".gate.weight", ".router.weight")):
        return {"gate_inp": values}
    part = name.removesuffix(".weight").rpartition(".")[2].removesuffix("_proj")
    part = {"input_linear": "gate_up", "output_linear": "down"}.get(part, part)
    parts = {part: values}
    if part == "gate_up" and (experts != "fused" or values.ndim == 2):
        parts = dict(zip(("gate", "up"), np.split(values, 2, axis=-2), strict=True))
    if values.ndim == 2:
        return {f"{part}_shexp": array for part, array in parts.items()}
    if experts == "separate":
        return {f"{part}.{n}": one for part, all_ in parts.items() for n, one in enumerate(all_)}
    return {f"{part}_exps": array for part, array in parts.items()}
