"""A small random model of each of Qwen4's types."""

import torch
import transformers
from families import SIZES, YARN
from recurrent_families import _AXES, _EXPERTS, _VISION, FULL, LINEAR
from tiny_transformers import randomize

END = 7  # at which n-grams end
_TEXT = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, LINEAR, FULL],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 20,
    "indexer_n_heads": 8,  # with few, many groups would tie at a score of 0
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "eos_token_id": END,
}
_NGRAMS = {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 500}
_NGRAMS |= {"ple_embed_dim": 160, "split_ngram_parts": 5}
# By model_type. The first is as the published model is, and the others have the other options.
QWEN4 = {
    "qwen4_exp": _TEXT | _EXPERTS | _NGRAMS,
    "qwen4_moe_text": {
        **_TEXT,
        **_EXPERTS,
        **_NGRAMS,
        "layer_types": [LINEAR, FULL, LINEAR],
        "ple_layer_ids": [1, 3],
        "ple_embed_dim": 48,
        "ple_conv_kernel_size": 3,
        "ngram_size": 4,
        "seed": 5,
        "eos_token_id": [END, 2],
        "norm_topk_prob": False,
        "output_gate_type": None,
    },
    "qwen4_text": {
        **_TEXT,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
        "attention_bias": True,
        "tie_word_embeddings": True,
        "hc_count": 3,
        "indexer_budget": 30,
        "indexer_compress_ratio": 3,
    },
}


def create_qwen4(kind, sizes=SIZES, **settings):
    values, maker = sizes | QWEN4[kind] | settings, transformers.AutoModelForCausalLM
    values["rope_parameters"] = values["rope_parameters"] | _AXES
    if "num_experts" in values:
        del values["intermediate_size"]
    if not kind.endswith("_text"):
        values = {"text_config": values, "vision_config": _VISION}
        maker = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(kind, **values)
    model, generator = randomize(maker.from_config(config), norm_offset=1), torch.Generator()
    generator.manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))
        elif name.endswith("linear_attn.norm.weight"):
            tensor.add_(1)
        elif tensor.ndim == 3:  # experts' matrices, and the convolutions
            tensor.normal_(0, tensor.shape[2] ** -0.5, generator=generator)
        elif name.endswith(("weight_down.weight", "inject_weight.weight")):
            tensor.mul_(4)  # which the model divides by its streams
        elif name.endswith("ngram_embedding.weight"):
            tensor.normal_(generator=generator)
        if tensor.is_floating_point():  # as in a published model, f16 loses nothing
            tensor.copy_(tensor.half())
    return model
