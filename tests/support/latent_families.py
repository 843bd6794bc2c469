"""Small random models with latent attention."""

import torch
from families import SIZES, YARN, create

_SIZES = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 20, "v_head_dim": 12}
_SIZES |= {"num_key_value_heads": 4, "q_lora_rank": 40, "moe_intermediate_size": 40}
_SIZES |= {"n_routed_experts": 8, "num_experts_per_tok": 3}
_DEEPSEEK = {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
# A model_type and its settings. The first two are as published. GGUF can hold the first three.
LATENT = {
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", {"first_k_dense_replace": 1, "n_shared_experts": 2}),
    "plain queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_parameters": YARN, "norm_topk_prob": False}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    ),
    "other options": (
        "glm4_moe_lite",
        {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.1}
        | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}
        | {"mlp_layer_types": ["sparse", "dense"], "n_group": 2, "topk_group": 1},
    ),
    "biased plain queries": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": None, "attention_bias": True},
    ),
}


def create_latent(name, sizes=SIZES, **more):
    kind, settings = LATENT[name]
    model, generator = create(kind, sizes, **_SIZES | settings | more), torch.Generator()
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 3:  # (experts, outputs, inputs)
            tensor.normal_(0, tensor.shape[2] ** -0.5, generator=generator)
        elif key.endswith("correction_bias"):
            tensor.normal_(0, 0.1, generator=generator)
    return model
