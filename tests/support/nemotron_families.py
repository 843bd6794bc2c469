"""Small random models of Nemotron-H: with FFNs, with experts, and with latent experts."""

import copy
import json

import torch
import transformers
from families import SIZES
from safetensors.torch import load_file, save_file
from tiny_transformers import randomize, save_model

# llama.cpp's converter insists that Mamba's values are a multiple of 64.
_MAMBA = {"head_dim": 24, "mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2}
_MAMBA |= {"ssm_state_size": 16, "chunk_size": 32}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
_EXPERTS |= {"moe_shared_expert_intermediate_size": 40, "routed_scaling_factor": 2.5}
# With only such settings as a GGUF file can hold.
NEMOTRON = {
    "dense": _MAMBA | {"hybrid_override_pattern": "M-M*-", "mlp_bias": True},
    "experts": _MAMBA | _EXPERTS | {"hybrid_override_pattern": "ME*EM", "conv_kernel": 3},
    "latent": _MAMBA
    | _EXPERTS
    | {"hybrid_override_pattern": "EM*E", "moe_latent_size": 48, "norm_topk_prob": False},
}


def create_nemotron(name, sizes=SIZES, **settings):
    values = copy.deepcopy(sizes | NEMOTRON[name] | settings)
    del values["num_hidden_layers"]  # the pattern gives it
    config = transformers.AutoConfig.for_model("nemotron_h", **values)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    generator = torch.Generator().manual_seed(1)
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # some heads forget in a token, and others in hundreds
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))
        elif key.endswith("dt_bias"):
            tensor.normal_(-1, 1, generator=generator)
        elif key.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.2, generator=generator)
        elif tensor.ndim == 3:  # experts' matrices, and the convolution
            tensor.normal_(0, tensor.shape[2] ** -0.5, generator=generator)
        tensor.copy_(tensor.half())  # as in a published model, f16 loses nothing
    return model


def save_as_held(model, folder):
    """With the names that transformers has in memory, and its experts stacked."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, save_model(model, folder) / "model.safetensors")
    return folder


def save_as_published(model, folder):
    """As NVIDIA does: "backbone.", an expert at a time, a pattern of letters, a bare Infinity, and
    no keys about experts in a model that has none."""
    path = save_model(model, folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name.replace("model.", "backbone."): t for name, t in tensors.items()}, path)
    config, pattern = (
        json.loads((folder / "config.json").read_text()),
        model.config.hybrid_override_pattern,
    )
    words = ("layers_block_type",) + (() if "E" in pattern else ("moe", "expert", "topk", "routed"))
    config = {key: value for key, value in config.items() if not any(w in key for w in words)}
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    config["time_step_limit"] = model.config.time_step_limit
    (folder / "config.json").write_text(json.dumps(config))
    return folder
