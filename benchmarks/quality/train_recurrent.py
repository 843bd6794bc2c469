"""Trains a small decoder of Qwen3.5's architecture for some minutes, and reports what thresholds
cost it: by level, by kind of site, and by how many tokens they have applied to.

The text is the source of Python's standard library. Every twentieth file is kept for evaluation.
"""

import argparse
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

import hotcold
from benchmarks.quality.train_relu import VOCABULARY, library_texts, train
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline.quality.score import log_softmax
from hotcold.offline.text.corpus import cut
from hotcold.text.tokenizer import Tokenizer

WINDOW, PROMPT = 512, 32
PARTS = 4  # of the generated tokens, each with a KL of its own
SITE_SETTING = 0.3
SITES = ("DeltaNet qkv", "DeltaNet out", "attention qkv", "attention out", "gate_up", "down")


def untrained() -> Qwen3_5ForCausalLM:
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    model = Qwen3_5ForCausalLM(
        Qwen3_5TextConfig(
            vocab_size=VOCABULARY,
            max_position_embeddings=WINDOW,
            eos_token_id=0,
            rope_parameters=rope,
            use_cache=False,
            **sizes,
        )
    )
    # As transformers starts them, all heads forget in a few tokens, and so short a training does
    # not change that. No error could then build up. These remember for 3 to 300 tokens.
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, -1.4, len(tensor)))
    return model


def logits(model: Transformer, windows: list[list[int]]) -> np.ndarray:
    """(windows, generated tokens, vocabulary)."""
    chunks = (Chunk(model.new_state(WINDOW), w, PROMPT, WINDOW - PROMPT) for w in windows)
    return np.array([model.step([chunk]) for chunk in chunks])


def with_thresholds(packed: PackedFile, setting: float, sites: Collection[str]) -> Transformer:
    """The other sites are dense."""
    layers = []
    for spec, layer in zip(packed.config.layer_specs, packed.layers(), strict=True):
        mixer, kept = "attention" if spec.kv else "DeltaNet", dict(layer.sites)
        for name, site in layer.sites.items():
            if name not in sites and f"{mixer} {name}" not in sites:
                kept[name] = replace(site, thresholds=np.zeros_like(site.thresholds), fine=None)
        layers.append(replace(layer, sites=kept))
    return Transformer(CpuBackend(1), packed.config, packed.outer(), layers, setting)


def measure(folder: Path, seen: Path, unseen: str, count: int) -> dict[str, object]:
    default, exact = (
        PackedFile(hotcold.prepare(folder, folder / f"{weights}.hotcold", weights, text=seen))
        for weights in ("auto", "f16")
    )
    tokenizer = Tokenizer({"tokenizer.json": (folder / "tokenizer.json").read_bytes()})
    windows = cut(tokenizer.encode_plain(unseen), WINDOW, [])[:count]
    with torch.no_grad():
        original = Qwen3_5ForCausalLM.from_pretrained(folder)
        runs = [original(batch, labels=batch) for batch in torch.tensor(windows).split(1)]
    truth = log_softmax(np.array([run.logits[0, PROMPT:].numpy() for run in runs]))

    def cost(packed: PackedFile, setting: float, sites: Collection[str]) -> dict[str, object]:
        model = with_thresholds(packed, setting, sites)
        kl = (np.exp(truth) * (truth - log_softmax(logits(model, windows)))).sum(axis=-1)
        skipped = sum(tally.skipped for tally in model.tallies()) / kl.size
        return {
            "skipped": skipped / packed.config.block_weights,
            "kl": float(kl.mean()),
            "kl_in_each_quarter": [float(part.mean()) for part in np.split(kl, PARTS, axis=1)],
        }

    return {
        "parameters": default.config.parameters,
        "perplexity": float(np.exp(np.mean([run.loss for run in runs]))),
        "windows": len(windows),
        "f16": cost(exact, 0, ()),
        "by_level": {level: cost(default, level, SITES) for level in (0, 0.1, 0.2, 0.3, 0.4)},
        "f16_by_site": {site: cost(exact, SITE_SETTING, [site]) for site in SITES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    texts, folder = library_texts(), options.work / f"recurrent-{options.steps}"
    training = [text for index, text in enumerate(texts) if index % 20]
    if not (folder / "model.safetensors").exists():
        train(untrained, training, folder, options.steps, batch=2, window=WINDOW)
    (seen := folder.with_suffix(".seen")).write_text("\n".join(training), "utf-8")
    unseen = "\n".join(text[:4000] for text in texts[::20])
    print(json.dumps(measure(folder, seen, unseen, options.windows), indent=2))
