"""The time and memory of `prepare` on synthetic checkpoints of Llama-3-8B's shape, with a few of
its layers and with all 32. Needs 22 GB of disk."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from benchmarks.common.processes import watch

WIDTH, FFN, KEYS, VOCABULARY = 4096, 14336, 1024, 128256
MATRICES = {
    "self_attn.q": (WIDTH, WIDTH),
    "self_attn.k": (KEYS, WIDTH),
    "self_attn.v": (KEYS, WIDTH),
    "self_attn.o": (WIDTH, WIDTH),
    "mlp.gate": (FFN, WIDTH),
    "mlp.up": (FFN, WIDTH),
    "mlp.down": (WIDTH, FFN),
}


def write_checkpoint(folder: Path, layers: int) -> int:
    """Returns the number of parameters."""
    random = np.random.default_rng(0)
    values = (random.standard_normal(1 << 24, np.float32) / 64).astype(ml_dtypes.bfloat16)
    ones, where, total = np.ones(WIDTH, ml_dtypes.bfloat16), {}, 0
    for index in range(layers + 1):
        prefix = f"model.layers.{index}"
        shapes = {f"{prefix}.{name}_proj": shape for name, shape in MATRICES.items()}
        norms = [f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"]
        if index == layers:
            shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))
            norms = ["model.norm"]
        shard = {f"{name}.weight": ones for name in norms}
        for name, shape in shapes.items():
            shard[f"{name}.weight"] = np.resize(values[random.integers(1 << 20) :], shape)
        save_file(shard, folder / f"model-{index}.safetensors")
        where |= dict.fromkeys(shard, f"model-{index}.safetensors")
        total += sum(tensor.size for tensor in shard.values())
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"), folder)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 32])
    parser.add_argument("--threads", default="2")
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for layers in options.layers:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            billions = write_checkpoint(Path(folder), layers) / 1e9
            run = watch(["prepare", folder, "-o", f"{folder}/out.hotcold", "-t", options.threads])
        figures = {
            "billion_parameters": billions,
            "seconds": run.seconds,
            "cpu_seconds": run.cpu_seconds,
            "cpu_seconds_a_billion": run.cpu_seconds / billions,
            "mb_beyond_page_cache": run.anonymous / 1e6,
        }
        print(json.dumps(figures), flush=True)
