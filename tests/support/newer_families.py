"""A small random model of Gemma 4, gpt-oss and Ministral 3, each with every option on."""

import copy

import numpy as np
import torch
import transformers
from families import SIZES, WINDOW, YARN, edit_json, edit_tensors
from tiny_transformers import randomize, save_model

from hotcold.rows.mxfp4 import Mxfp4

SLIDING, FULL = "sliding_attention", "full_attention"
_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 8.0,
    "num_kv_shared_layers": 2,
}
_SMALL_GEMMA = _GEMMA | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
_EXPERTS |= {"moe_intermediate_size": 72, "hidden_size_per_layer_input": 0}
_GROWING = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
_MINISTRAL = {"head_dim": 32, "rope_parameters": _GROWING}
_GPT_OSS = {"head_dim": 16, "sliding_window": WINDOW, "intermediate_size": 96}
_GPT_OSS |= {"num_local_experts": 8, "num_experts_per_tok": 3}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_VISION |= {"num_attention_heads": 2, "patch_size": 2}
# By name: the model's type, its settings, and the type of any wrapper.
NEWER = {
    "gemma4": ("gemma4_text", _SMALL_GEMMA, None),
    "gemma4-experts": ("gemma4_text", _GEMMA | _KEYS_AS_VALUES | _EXPERTS, None),
    "gemma4-vision": ("gemma4_text", _SMALL_GEMMA | {"attention_bias": True}, "gemma4"),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA | _KEYS_AS_VALUES, None),
    "gpt-oss": ("gpt_oss", _GPT_OSS | {"rope_parameters": YARN | {"truncate": False}}, None),
    "ministral3": ("ministral3", _MINISTRAL, None),
    "ministral3-vision": ("ministral3", _MINISTRAL, "mistral3"),
}


def create_newer(name, sizes=SIZES, **more):
    kind, settings, wrapper = NEWER[name]
    values, maker = copy.deepcopy(sizes | settings | more), transformers.AutoModelForCausalLM
    if kind == "gemma4_text":
        values["vocab_size_per_layer_input"] = values["vocab_size"]
    if wrapper:
        values = {
            "text_config": values | {"model_type": kind, "pad_token_id": 0},
            "vision_config": dict(_VISION),
        }
        maker = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(wrapper or kind, **values)
    model = randomize(maker.from_config(config, attn_implementation="eager"))
    generator = torch.Generator().manual_seed(1)
    for key, tensor in model.state_dict().items():
        if key.endswith("layer_scalar"):
            tensor.uniform_(0.7, 1.2, generator=generator)
        elif key.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores
            tensor.mul_(0.3)
        elif key.endswith("sinks"):
            tensor.normal_(2, 2, generator=generator)
        elif tensor.ndim == 3 and "experts" in key:
            gain = 3 if kind == "gpt_oss" and "gate_up" in key else 0.7  # to reach the clamps
            tensor.normal_(0, gain * 0.1, generator=generator)
            tensor.mul_(0.2 if kind == "gpt_oss" and "down" in key else 1)
        if tensor.is_floating_point():
            tensor.copy_(tensor.half())
    return model


def with_mxfp4_experts(model):
    """Gives a gpt-oss random experts in MXFP4, and returns their tensors as they are published."""
    random, tensors = np.random.default_rng(0), {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            shape, top = (experts, outputs, inputs // 32), 125 if "gate_up" in name else 120
            nibbles = random.integers(0, 16, (*shape, 32), np.uint8)
            exponents = random.integers(top - 3, top + 1, shape, np.uint8)
            values = [Mxfp4.of(*parts).decode().T for parts in zip(nibbles, exponents, strict=True)]
            tensor.copy_(torch.tensor(np.array(values)))
            tensors[name] = None
            tensors[f"{name}_blocks"] = torch.tensor(nibbles[..., ::2] | nibbles[..., 1::2] << 4)
            tensors[f"{name}_scales"] = torch.tensor(exponents)
    return tensors


def save_in_mxfp4(model, folder):
    tensors = with_mxfp4_experts(model)
    save_model(model, folder)
    edit_tensors(folder / "model.safetensors", tensors)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder
