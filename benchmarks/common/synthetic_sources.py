"""Source models of published shapes with random weights, as `prepare` reads them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from benchmarks.common import synthetic_qwen4 as qwen4
from benchmarks.common.synthetic_gguf import write_twin
from benchmarks.common.synthetic_mixtures import SyntheticMixture
from benchmarks.common.synthetic_qwen4 import Config, Shapes
from benchmarks.common.synthetic_relu import byte_tokenizer
from hotcold.sources import families
from hotcold.sources.settings import Settings

LEAST_VOCABULARY = 512  # with a tokenizer of bytes
_TOKENIZER, _TOKENIZER_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
CONFIGS: dict[str, Config] = {
    "llama-3-8b": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128256,
    },
    "qwen3.5-27b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "vocab_size": 248320,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "qwen3.8-flash-next": qwen4.FLASH_NEXT,
}


def write_source(folder: Path, shape: str, layers: int, gguf: bool = False, **changes: Any) -> Path:
    """A checkpoint in bfloat16 with a shard for each layer, or one file in Q4_K_M's types, which
    only the Qwens have. `changes` are to its `config.json`. Returns what `prepare` takes."""
    config = CONFIGS[shape] | {"num_hidden_layers": layers, "max_position_embeddings": 8192}
    config |= {"tie_word_embeddings": False} | changes
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "config.json").write_text(json.dumps(config))
    if not gguf:
        _write_shards(folder, config)
        _write_tokenizer(folder, config["vocab_size"])
        return folder
    described = replace(families.describe(Settings.read(path)).config, end_tokens=())
    path.unlink()
    return write_twin(SyntheticMixture(described), folder / f"{shape}-Q4_K_M.gguf")


def _write_tokenizer(folder: Path, vocabulary: int) -> None:
    if vocabulary >= _TOKENIZER_SIZE:
        shutil.copy(hf_hub_download(_TOKENIZER, "tokenizer.json"), folder)
    else:
        (folder / "tokenizer.json").write_bytes(byte_tokenizer()["tokenizer.json"])


def _write_shards(folder: Path, config: Config) -> None:
    random, where = np.random.default_rng(0), {}
    values = (random.standard_normal(1 << 24, np.float32) / 64).astype(ml_dtypes.bfloat16)
    norm = 0 if "linear_num_key_heads" in config else 1  # Qwen3.5 adds 1 to most of its own

    def tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("norm.weight"):
            return np.full(shape, 1 if "linear_attn" in name else norm, values.dtype)
        # A copy, since `resize` gives a view of all the values.
        return np.resize(values[random.integers(1 << 23) :][: np.prod(shape)], shape).copy()

    table = config["vocab_size"], config["hidden_size"]
    shards = [{"model.embed_tokens.weight": table}]
    for index in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{n}": shape for n, shape in _layer(config, index)})
    last = {"model.norm.weight": table[1:]}
    if "hc_count" in config:
        last = dict(qwen4.connection(config, "model.hyper_connection_mixer", writes=False))
        specs = families.describe(Settings(config, "config")).config.layer_specs
        tables = (spec.ngrams for spec in specs if spec.ngrams)
        for number, ngrams in zip(config["ple_layer_ids"], tables, strict=True):
            where |= qwen4.write_table(folder, number - 1, ngrams)
    shards.append(last | {"lm_head.weight": table})
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensor(name, shape) for name, shape in shapes.items()}, folder / file)
        where |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))


def _layer(config: Config, index: int) -> Shapes:
    width = config["hidden_size"]
    if "hc_count" in config:
        yield from qwen4.connection(config, "attn_hyper_connection")
        yield from qwen4.connection(config, "mlp_hyper_connection")
        yield from qwen4.beside_table(config) if index + 1 in config["ple_layer_ids"] else ()
        yield from _ffn("mlp.shared_expert", width, config["shared_expert_intermediate_size"])
        yield "mlp.shared_expert_gate.weight", (1, width)
    else:
        yield "input_layernorm.weight", (width,)
        yield "post_attention_layernorm.weight", (width,)
    recurrent = "linear_num_key_heads" in config and (index + 1) % 4
    yield from _delta_net(config) if recurrent else _attention(config)
    if experts := config.get("num_experts"):
        yield "mlp.gate.weight", (experts, width)
        for number in range(experts):
            yield from _ffn(f"mlp.experts.{number}", width, config["moe_intermediate_size"])
    else:
        yield from _ffn("mlp", width, config["intermediate_size"])


def _attention(config: Config) -> Shapes:
    width, size, kind = config["hidden_size"], config["head_dim"], config["model_type"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    is_gated = "linear_num_key_heads" in config
    yield from qwen4.index(config) if "indexer_budget" in config else ()
    yield "self_attn.q_proj.weight", (2 * queries if is_gated else queries, width)
    yield "self_attn.k_proj.weight", (keys, width)
    yield "self_attn.v_proj.weight", (keys, width)
    yield "self_attn.o_proj.weight", (width, queries)
    if kind != "llama":
        yield "self_attn.q_norm.weight", (size,)
        yield "self_attn.k_norm.weight", (size,)


def _delta_net(config: Config, size: int = 128, taps: int = 4) -> Shapes:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    channels = size * (2 * config["linear_num_key_heads"] + heads)
    yield "linear_attn.in_proj_qkv.weight", (channels, width)
    yield "linear_attn.in_proj_z.weight", (size * heads, width)
    yield "linear_attn.in_proj_b.weight", (heads, width)
    yield "linear_attn.in_proj_a.weight", (heads, width)
    yield "linear_attn.conv1d.weight", (channels, 1, taps)
    yield "linear_attn.dt_bias", (heads,)
    yield "linear_attn.A_log", (heads,)
    yield "linear_attn.norm.weight", (size,)
    yield "linear_attn.out_proj.weight", (width, size * heads)


def _ffn(name: str, width: int, neurons: int) -> Shapes:
    yield f"{name}.gate_proj.weight", (neurons, width)
    yield f"{name}.up_proj.weight", (neurons, width)
    yield f"{name}.down_proj.weight", (width, neurons)
