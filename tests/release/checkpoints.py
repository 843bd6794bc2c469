"""Saves the tiny random checkpoints that record.py packs, which says how to run this.

Together they use every field of that release's `ModelConfig` and `LayerWeights`. Windows and spans
are short, so that 16 tokens go beyond them.
"""

import sys
from pathlib import Path

import torch
from families import YARN, create, edit_json, edit_tensors, longrope
from mixture_families import create_mixture
from newer_families import create_newer, save_in_mxfp4
from recurrent_families import FULL, LINEAR, create_recurrent
from tiny_transformers import save_model

WIDTH, NEURONS = 32, 64
UNGROUPED = {
    "vocab_size": 259,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
SIZES = UNGROUPED | {"num_key_value_heads": 1, "intermediate_size": NEURONS}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 6, "head_dim": 16}
RECOMMENDED = {
    "temperature": 0.5,
    "top_k": 1,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.0,
}


def models():
    gemma = WINDOW | {"query_pre_attn_scalar": 10, "final_logit_softcapping": 5.0}
    bases = {"full_attention": 2e4, "sliding_attention": 50.0}
    growing = {"original_max_position_embeddings": 4, "factor": 16.0, "llama_4_scaling_beta": 0.5}
    return {
        "nope": create("smollm3", SIZES, no_rope_layer_interval=2),
        "sigmoid-router": create_mixture(
            "glm4_moe", SIZES, n_routed_experts=4, head_dim=16, **EXPERTS
        ),
        "deltanet": create_recurrent(
            "qwen3_next",
            SIZES | {"tie_word_embeddings": False},
            num_hidden_layers=2,
            layer_types=[LINEAR, FULL],
            head_dim=16,
            linear_num_value_heads=4,
            linear_value_head_dim=8,
            rms_norm_eps=0.01,
            num_experts=4,
            **EXPERTS,
        ),
        "gemma4": create_newer("gemma4", SIZES, intermediate_size=32, **WINDOW),
        "gemma4-experts": create_newer(
            "gemma4-experts",
            SIZES,
            num_hidden_layers=2,
            layer_types=["sliding_attention", "full_attention"],
            num_kv_shared_layers=0,
            num_key_value_heads=2,
            num_experts=3,
            top_k_experts=2,
            moe_intermediate_size=32,
            **WINDOW,
        ),
        "gemma2": create("gemma2", SIZES, attn_logit_softcapping=1.0, **gemma),
        "gemma3": create(
            "gemma3_text",
            SIZES,
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters={
                kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()
            },
            **gemma,
        ),
        "longrope": create("phi3", SIZES | longrope(8), original_max_position_embeddings=16),
        "query-growth": create_newer(
            "ministral3", SIZES, head_dim=16, rope_parameters=YARN | growing
        ),
        "whole-qk-norms": create_mixture(
            "olmoe", SIZES, num_experts=3, num_experts_per_tok=2, intermediate_size=32
        ),
        "parallel": create("falcon", UNGROUPED, ffn_hidden_size=NEURONS, bias=True),
        "post-norm": create("opt", UNGROUPED, ffn_dim=NEURONS, do_layer_norm_before=False),
    }


def save_sketched(folder):
    """Only a large vocabulary gets a sketch. Its rows repeat, so that the file compresses."""
    model = create("llama", SIZES, vocab_size=8192, num_hidden_layers=1)
    rows = model.model.embed_tokens.weight.data
    rows[259:] = rows[torch.arange(259, 8192) % 259] / 2
    save_model(model, folder)
    edit_json(folder / "generation_config.json", **RECOMMENDED)


def save_fatrelu(folder):
    """Its gates are of low rank and mostly shut, so that predictors pay."""
    model = create("llama", SIZES, intermediate_size=160, mlp_bias=True)
    for layer in model.model.layers:
        gate = layer.mlp.gate_proj
        gate.weight.data = torch.randn(160, 4) @ torch.randn(4, WIDTH) / (4 * WIDTH) ** 0.5
        gate.bias.data.normal_(-1, 0.8)
    save_model(model, folder)
    changes = {"model_type": "sparsellama", "hidden_act": "fatrelu", "hidden_act_param": 0.5}
    edit_json(folder / "config.json", **changes)


def save_masked(folder):
    """TurboSparse, which was trained with its predictors in place."""
    save_model(create("mistral", SIZES, hidden_act="relu"), folder)
    edit_json(folder / "config.json", model_type="bamboo", architectures=["BambooForCausalLM"])
    predictors = {}
    for layer in range(2):
        name = f"model.layers.{layer}.mlp.predictor"
        predictors[f"{name}.fc1.weight"] = torch.randn(32, WIDTH) / WIDTH**0.5
        predictors[f"{name}.fc2.weight"] = torch.randn(NEURONS, 32) / 32**0.5
    edit_tensors(folder / "model.safetensors", predictors)


def main(folder):
    torch.manual_seed(0)
    for name, model in models().items():
        save_model(model, folder / name)
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
    save_in_mxfp4(create_newer("gpt-oss", SIZES, **experts, **WINDOW), folder / "gpt-oss")
    save_sketched(folder / "sketch")
    save_fatrelu(folder / "fatrelu")
    save_masked(folder / "masked")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
