"""A small random checkpoint of each family, with the true logits to compare against.

`FAMILIES[name](folder)` saves one and returns a function from token ids to float32 logits. They
come from transformers, with the FFN written out for the families that it has no class for.
"""

import copy
import json
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import DEFAULTS
from tiny_transformers import randomize, save_model
from torch.nn.functional import relu

WINDOW = 48
SIZES = DEFAULTS | {"pad_token_id": None}
BIASES = {"attention_bias": True, "mlp_bias": True}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
LINEAR = {"rope_type": "linear", "rope_theta": 2e4, "factor": 4.0}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 3e4,
    "factor": 8.0,
    "original_max_position_embeddings": 256,
}
OWN_CODE = {"AutoModelForCausalLM": "modeling_own.Model"}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes, rename=lambda name: name):
    """Replace or add tensors; None removes one."""
    tensors = {rename(name): tensor for name, tensor in load_file(path).items()} | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    del tensors  # they map the file that is about to be replaced
    save_file(kept, path)


def truth_of(model):
    @torch.no_grad()
    def logits(tokens):
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()

    return logits


def create(kind, sizes=SIZES, **settings):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | settings))
    # Only eager attention applies Gemma 2's cap.
    attention = "eager" if kind == "gemma2" else "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return randomize(model, norm_offset=int(kind.startswith(("gemma", "nemotron"))))


def saved(kind, sizes=SIZES, **settings):
    def build(folder, **more):
        model = create(kind, sizes, **settings | more)
        save_model(model, folder)
        return truth_of(model)

    return build


def _without(*keys):
    return {key: value for key, value in SIZES.items() if key not in keys}


def _gpt2_as_published(folder):
    """No prefix, and the causal masks stored as tensors."""
    logits = _gpt2()(folder)
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}
    edit_tensors(folder / "model.safetensors", masks, lambda n: n.removeprefix("transformer."))
    return logits


def _opt_350m(folder):
    logits = _opt(do_layer_norm_before=False, word_embed_proj_dim=48)(folder)
    edit_tensors(folder / "model.safetensors", {}, lambda name: name.removeprefix("model."))
    return logits


def _prosparse(folder, threshold=0.3):
    model = create("llama")
    save_model(model, folder)
    edit_json(
        folder / "config.json",
        model_type="sparsellama",
        architectures=["SparseLlamaForCausalLM"],
        auto_map=OWN_CODE,
        hidden_act="fatrelu",
        hidden_act_param=threshold,
    )
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.Threshold(threshold, 0)
    return truth_of(model)


def _bamboo(folder, predictor_widths=()):
    model = create("mistral", sliding_window=WINDOW, hidden_act="relu")
    save_model(model, folder)
    changes = {"model_type": "bamboo", "architectures": ["BambooForCausalLM"], "auto_map": OWN_CODE}
    edit_json(folder / "config.json", **changes)
    random, stored = partial(torch.randn, generator=torch.Generator().manual_seed(1)), {}
    for index, layer in enumerate(model.model.layers):
        predictor = None
        if predictor_widths:
            width, name = predictor_widths[index], f"model.layers.{index}.mlp.predictor"
            predictor = random(width, 96) / 96**0.5, random(200, width) / width**0.5
            stored |= {f"{name}.fc1.weight": predictor[0], f"{name}.fc2.weight": predictor[1]}
        _write_out_bamboo(layer, predictor)
    edit_tensors(folder / "model.safetensors", stored)
    return truth_of(model)


def _write_out_bamboo(layer, predictor):
    mlp, residuals = layer.mlp, []
    layer.post_attention_layernorm.register_forward_pre_hook(lambda _, x: residuals.extend(x))

    def forward(x):
        values, residual = relu(mlp.gate_proj(x)) * relu(mlp.up_proj(x)), residuals.pop()
        if predictor:
            values *= torch.sigmoid(relu(residual @ predictor[0].T) @ predictor[1].T).round()
        return mlp.down_proj(values)

    mlp.forward = forward


def longrope(pairs, **more):
    short, long = (torch.linspace(1, top, pairs).tolist() for top in (1.5, 9))
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": long}
    return {"rope_parameters": rope | more, "original_max_position_embeddings": 256}


def _gemma3_with_vision(folder):
    vision = {"hidden_size": 16, "intermediate_size": 16, "image_size": 28, "patch_size": 14}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"text_config": SIZES | _GEMMA3, "vision_config": vision, "mm_tokens_per_image": 4}
    return saved("gemma3", sizes)(folder)


_UNGROUPED = _without("num_key_value_heads", "intermediate_size")
_gpt2 = partial(saved, "gpt2", _UNGROUPED)
_opt = partial(saved, "opt", _UNGROUPED, ffn_dim=200)
_falcon = partial(saved, "falcon", _UNGROUPED, ffn_hidden_size=200)
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": WINDOW}
_GEMMA3 = _GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}

FAMILIES = {
    "gpt2": _gpt2_as_published,
    "gpt2-scaled": _gpt2(
        n_inner=200,
        scale_attn_weights=False,
        scale_attn_by_inverse_layer_idx=True,
        activation_function="relu",
        tie_word_embeddings=False,
    ),
    "opt": _opt(),
    "opt-350m": _opt_350m,
    "opt-unbiased": _opt(enable_bias=False, activation_function="gelu"),
    "relullama": saved("llama", hidden_act="relu"),
    "prosparse": _prosparse,
    "bamboo": _bamboo,
    "turbosparse": partial(_bamboo, predictor_widths=(32, 64)),
    "falcon-7b": _falcon(),
    "falcon-40b": _falcon(
        new_decoder_architecture=True, num_kv_heads=2, bias=True, activation="relu"
    ),
    "falcon-11b": _falcon(new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1),
    "falcon-serial": _falcon(parallel_attn=False, multi_query=False, bias=True),
    "nemotron": saved("nemotron", head_dim=32, **BIASES),
    "arcee": saved("arcee", rope_parameters=YARN, **BIASES),
    "llama2": saved("llama", num_key_value_heads=4, rope_parameters=LINEAR),
    "llama3": saved("llama", rope_parameters=LLAMA3, tie_word_embeddings=True, **BIASES),
    "smollm3": saved(
        "smollm3", no_rope_layer_interval=2, tie_word_embeddings=True, rope_parameters=YARN
    ),
    "smollm3-sliding": saved(
        "smollm3", no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=WINDOW, **BIASES
    ),
    "mistral": saved("mistral", sliding_window=WINDOW, head_dim=32),
    "ministral": saved(
        "ministral",
        sliding_window=WINDOW,
        head_dim=32,
        layer_types=["full_attention", "sliding_attention"],
    ),
    "qwen2": saved("qwen2", rope_parameters=YARN, tie_word_embeddings=True, **_SLIDING),
    "qwen3": saved("qwen3", head_dim=32, attention_bias=True, rope_parameters=YARN, **_SLIDING),
    "phi3": saved("phi3", sliding_window=WINDOW),
    # The truth changes frequencies above 256 tokens; hotcold changes them with its context.
    "phi4-mini": saved("phi3", tie_word_embeddings=True, **longrope(9, partial_rotary_factor=0.75)),
    "gemma2": saved(
        "gemma2",
        attention_bias=True,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=5.0,
        **_GEMMA,
    ),
    "gemma3": saved("gemma3_text", attention_bias=True, final_logit_softcapping=8.0, **_GEMMA3),
    "gemma3-vision": _gemma3_with_vision,
}

# Those whose neurons are exactly zero when they do not fire.
RECTIFIED = (
    "gpt2-scaled",
    "opt",
    "opt-350m",
    "relullama",
    "prosparse",
    "bamboo",
    "turbosparse",
    "falcon-40b",
    "nemotron",
    "arcee",
)
