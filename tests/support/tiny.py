"""Small random checkpoints, saved by transformers, that need no network."""

import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
DEFAULTS = {
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TRAINING_TEXT = (
    "The user asks and the assistant answers. A few neurons are hot and most of them are cold, "
    "so the engine reads only the rows that the next token needs and then it reads them again."
)


def save_llama(folder, *, seed=0, dtype="float32", shard=False, **config_overrides):
    """Save a random Llama and its tokenizer. Overrides are arguments of `LlamaConfig`."""
    model = LlamaForCausalLM(LlamaConfig(**DEFAULTS | config_overrides))
    return save_model(randomize(model, seed), folder, dtype, shard)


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
    byte_pair_tokenizer(model.config.get_text_config().vocab_size).save_pretrained(folder)
    return Path(folder)


def byte_pair_tokenizer(vocab_size):
    """Byte-level BPE: the control tokens, all 256 bytes, then merges while there is room."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    )
