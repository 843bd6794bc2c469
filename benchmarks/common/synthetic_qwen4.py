"""Qwen3.8-Flash-Next's shape, and the tensors that it has beyond Qwen3.5's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from hotcold.parts.common.ngrams import NGramTable

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

FLASH_NEXT: Config = {
    "model_type": "qwen4_exp_text",
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "eos_token_id": 248044,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 20_000_000,
}
_SHARD_ROWS, _TAPS = 2_500_000, 4


def connection(config: Config, name: str, writes: bool = True) -> Shapes:
    streams, rank = config["hc_count"], config["hc_lowrank"]
    size = streams * config["hidden_size"]
    yield f"{name}.hc_norm.weight", (size,)
    yield f"{name}.input_mix_weight_down.weight", (rank, size)
    yield f"{name}.input_mix_weight_up.weight", (size, rank)
    if writes:
        yield f"{name}.block_inject_weight.weight", (streams, size)


def index(config: Config) -> Shapes:
    size, name = config["indexer_head_dim"], "self_attn.indexer"
    rows = (config["indexer_n_heads"] + 1) * size
    yield f"{name}.index_qk_proj.weight", (rows, config["hidden_size"])
    yield f"{name}.q_layernorm.weight", (size,)
    yield f"{name}.k_layernorm.weight", (size,)


def beside_table(config: Config) -> Shapes:
    width = config["hidden_size"]
    size = config["hc_count"] * width
    yield "ple.key_proj.weight", (size, width)
    yield "ple.value_proj.weight", (width, width)
    yield "ple.conv1d.weight", (size, 1, _TAPS)
    for name in ("key", "query", "conv"):
        yield f"ple.norm_{name}.weight", (size,)


def write_table(folder: Path, layer: int, table: NGramTable) -> dict[str, str]:
    """In FP8 with one scale, and with the same rows in each shard. Returns each tensor's file."""
    shape = min(table.count, _SHARD_ROWS), table.length
    some = np.random.default_rng(0).standard_normal(1 << 20).astype(ml_dtypes.float8_e4m3fn)
    rows, where = np.resize(some, shape), {}
    name = f"model.layers.{layer}.ple.ple_embedding.ngram_embedding"
    for number, first in enumerate(range(0, table.count, len(rows))):
        tensors = {f"{name}.shard_{number}.weight": rows[: table.count - first]}
        if not number:
            tensors[f"{name}.weight_scale"] = np.ones(1, np.float32)
        save_file(tensors, folder / (file := f"ngrams-{layer}-{number}.safetensors"))
        where |= dict.fromkeys(tensors, file)
    return where
