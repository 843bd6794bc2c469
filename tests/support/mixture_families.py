"""A small random mixture of experts of each family, as a checkpoint and as a GGUF file."""

import gguf
import numpy as np
import torch
from families import SIZES, WINDOW, YARN, create
from gguf_files import metadata_of, write

MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
_EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 72}
_QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
# By model_type, with every option on.
MIXTURES = {
    "granitemoe": _EIGHT | MULTIPLIERS | {"attention_bias": True, "tie_word_embeddings": True},
    "granitemoeshared": _EIGHT | MULTIPLIERS | {"shared_intermediate_size": 40},
    "mixtral": _EIGHT | {"sliding_window": WINDOW, "head_dim": 32},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 72},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 40, "decoder_sparse_step": 2},
    "qwen3_moe": _QWEN
    | {"norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 32, "rope_parameters": YARN}
    | {"use_sliding_window": True, "sliding_window": WINDOW, "attention_bias": True},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
    | {"routed_scaling_factor": 1.5, "use_qk_norm": True, "attention_bias": True, "head_dim": 32},
}


def create_mixture(kind, sizes=SIZES, **settings):
    model = create(kind, sizes, **MIXTURES[kind] | settings)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.2, generator=generator)
        elif tensor.ndim == 3:  # (experts, outputs, inputs)
            tensor.normal_(0, tensor.shape[2] ** -0.5, generator=generator)
    return model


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
            parts = _ffn_tensors(rest, values, experts)
            tensors |= {f"blk.{layer}.ffn_{part}.weight": array for part, array in parts.items()}
    config = model.config
    sizes = {"context_length": 2048, "feed_forward_length": config.intermediate_size}
    sizes["rope.freq_base"] = config.rope_parameters["rope_theta"]
    write(path, metadata_of(architecture, **sizes | keys), tensors | (changes or {}))
    return path


def _ffn_tensors(name, values, experts):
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
