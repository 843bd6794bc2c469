"""A small ReLU Llama whose gates are of low rank and mostly shut, so that predictors pay."""

import torch
from safetensors.torch import load_file, save_file
from tiny_transformers import save_pretrained_llama

NEURONS = 512


def save_planted(folder):
    settings = {"hidden_act": "relu", "mlp_bias": True, "intermediate_size": NEURONS}
    path = save_pretrained_llama(folder, **settings) / "model.safetensors"
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        if name.endswith("gate_proj.weight"):
            left, right = (torch.randn(n, 8, generator=generator) for n in weight.shape)
            tensors[name] = 0.1 * weight + left @ right.T / (8 * weight.shape[1]) ** 0.5
        elif name.endswith("gate_proj.bias"):
            weight.normal_(-1.8, 0.8, generator=generator)
    save_file(tensors, path, {"format": "pt"})
    return folder
