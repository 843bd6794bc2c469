"""A small random model of each family that has Gated DeltaNets."""

import torch
import transformers
from families import SIZES, YARN
from tiny_transformers import randomize

LINEAR, FULL = "linear_attention", "full_attention"
_TEXT = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "attention_bias": True,
    "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_AXES = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN3_5 = _TEXT | {"rope_parameters": _TEXT["rope_parameters"] | _AXES}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
_EXPERTS |= {"shared_expert_intermediate_size": 40}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_VISION |= {"out_hidden_size": 16, "num_position_embeddings": 4}
# By model_type, with every option on. The last two wrap the first two.
RECURRENT = {
    "qwen3_5_text": _QWEN3_5 | {"linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS,
    "qwen3_next": _TEXT | _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5": _QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS,
}


def create_recurrent(kind, sizes=SIZES, **settings):
    values = sizes | RECURRENT[kind] | settings
    values["rope_parameters"] = dict(values["rope_parameters"])  # transformers adds to it
    maker = transformers.AutoModelForCausalLM
    if kind.startswith("qwen3_5_moe"):
        values.pop("intermediate_size", None)
    if f"{kind}_text" in RECURRENT:
        tied = values.get("tie_word_embeddings", False)
        values = {"text_config": values, "vision_config": _VISION, "tie_word_embeddings": tied}
        maker = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(kind, **values)
    model, generator = randomize(maker.from_config(config), norm_offset=1), torch.Generator()
    generator.manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # some heads forget in a token, and others in hundreds
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))
        elif name.endswith("linear_attn.norm.weight"):
            tensor.add_(1)
        elif tensor.ndim == 3:  # experts' matrices, and the convolution
            tensor.normal_(0, tensor.shape[2] ** -0.5, generator=generator)
        # As in a published model, f16 loses nothing. A head's norm would magnify the rounding at
        # the few tokens for which the head reads next to nothing.
        tensor.copy_(tensor.half())
    return model
