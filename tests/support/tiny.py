"""A small random Llama, which needs neither the network nor PyTorch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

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


def save_llama(folder, *, seed=0, **config_overrides):
    """With its tokenizer, in transformers' layout. Overrides are keys of config.json that add no
    tensors, such as sizes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _llama_config(DEFAULTS | config_overrides)
    _save_json(folder / "config.json", config)
    special = {name: config[name] for name in ("bos_token_id", "eos_token_id")}
    _save_json(folder / "generation_config.json", special)
    save_file(_llama_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    save_tokenizer(folder, config["vocab_size"])
    return folder


def _llama_config(given):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "head_dim": given["hidden_size"] // given["num_attention_heads"],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
        "tie_word_embeddings": False,
    } | given


def _llama_weights(config, seed):
    """Norms are uneven, layers keep a vector's size, and logits spread over about two nats."""
    rng = np.random.default_rng(seed)
    width, neurons = config["hidden_size"], config["intermediate_size"]
    queries = config["head_dim"] * config["num_attention_heads"]
    keys = config["head_dim"] * config["num_key_value_heads"]

    def matrix(outputs, inputs, gain=1):
        return rng.normal(0, gain * inputs**-0.5, (outputs, inputs))

    def norm():
        return rng.uniform(0.5, 1.5, width)

    weights = {"model.embed_tokens": matrix(config["vocab_size"], width, 2), "model.norm": norm()}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(queries, width),
            "self_attn.k_proj": matrix(keys, width),
            "self_attn.v_proj": matrix(keys, width),
            "self_attn.o_proj": matrix(width, queries),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(neurons, width),
            "mlp.up_proj": matrix(neurons, width),
            "mlp.down_proj": matrix(width, neurons),
        }
        weights |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    if not config["tie_word_embeddings"]:
        weights["lm_head"] = matrix(config["vocab_size"], width, 2)
    return {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}


def save_tokenizer(folder, vocab_size):
    byte_pair_tokenizer(vocab_size).save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
    }
    _save_json(folder / "tokenizer_config.json", config)
    (folder / "chat_template.jinja").write_bytes(CHATML.encode())


def byte_pair_tokenizer(vocab_size):
    """Byte-level BPE: the control tokens, all 256 bytes, then merges while there is room."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("$A", "$A $B:1")
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    return tokenizer


def _save_json(path, value):
    path.write_text(json.dumps(value, indent=2))
