"""Small random checkpoints of any family, as transformers saves them."""

import re
from pathlib import Path

import torch
from tiny import DEFAULTS, save_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM


def save_pretrained_llama(folder, *, dtype="float32", shard=False, **config_overrides):
    """Overrides are any arguments of `LlamaConfig`."""
    model = LlamaForCausalLM(LlamaConfig(**DEFAULTS | config_overrides))
    return save_model(randomize(model), folder, dtype, shard)


def randomize(model, seed=0, norm_offset=0):
    """Uneven norms, and biases that matter. `norm_offset` is what the model adds to its norms."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.normal_(0, 0.2, generator=generator)
            elif weight.ndim == 1:
                weight.uniform_(0.5, 1.5, generator=generator).sub_(norm_offset)
            else:
                # Layers keep a vector's size; logits spread over about two nats, tied or not.
                gain = 1 if re.search(r"\.(layers|h)\.", name) else 2
                inputs = weight.shape[0 if ".c_" in name else 1]  # GPT-2's are transposed
                weight.normal_(0, gain * inputs**-0.5, generator=generator)
    return model.eval()


def save_model(model, folder, dtype="float32", shard=False):
    """Save any model of transformers, with a tokenizer that fits it."""
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="150KB" if shard else "10GB")
    save_tokenizer(Path(folder), model.config.get_text_config().vocab_size)
    return Path(folder)
