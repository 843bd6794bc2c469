"""A small random mixture of experts of each family."""

import torch
from families import SIZES, WINDOW, YARN, create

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
