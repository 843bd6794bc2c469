"""Synthetic chat models whose sequences take much memory. All but one have tiny weights."""

import json
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.common.shapes import dense
from benchmarks.common.synthetic_mixtures import SyntheticMixture, mixture_config, with_layers
from benchmarks.common.synthetic_relu import byte_tokenizer
from hotcold.config import ModelConfig
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed_writer import PackedWriter
from hotcold.parts.common.weights import SETTINGS
from hotcold.parts.delta import DeltaSpec

_END = "<|end|>"  # token 256, after the bytes
_TEMPLATE = "{% for message in messages %}{{ message.content + '<|end|>' }}{% endfor %}"
_SIZES = {"heads": 8, "kv_heads": 8, "head_dim": 128, "vocab_size": 288, "context": 32768}

# A token's keys and values take 32 KiB, and a snapshot of the recurrent layers 3.3 MiB.
_DENSE = replace(dense(layers=8, width=32, neurons=32, **_SIZES), end_tokens=(256,))
_DELTA = DeltaSpec(width=32, key_heads=1, value_heads=4, key_dim=256, value_dim=256, taps=4)
_ATTENTION, _FFN = _DENSE.layer_specs[0].parts
_MIXERS = {
    "dense": [_ATTENTION] * 8,
    "sliding": [replace(_ATTENTION, window=32)] * 7 + [_ATTENTION],
    "recurrent": [_DELTA] * 3 + [_ATTENTION],
}
MODELS = {
    name: with_layers(_DENSE, [(mixer, _FFN) for mixer in mixers])
    for name, mixers in _MIXERS.items()
}
# Its experts take 0.3 GB, so they borrow all the memory that its sequences leave.
_MIXTURE = mixture_config(layers=8, width=256, experts=96, picks=2, neurons=768, **_SIZES)
MODELS["mixture"] = replace(_MIXTURE, end_tokens=(256,))


def save(config: ModelConfig, path: Path) -> Path:
    model = SyntheticMixture(config)
    tokenizer = Tokenizer.from_buffer(byte_tokenizer()["tokenizer.json"])
    tokenizer.add_special_tokens([_END])
    files = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps({"chat_template": _TEMPLATE}).encode(),
    }
    with path.open("w+b") as file:
        writer = PackedWriter(file, config.layers)
        writer.add_tokenizer(files)
        writer.add_outer(model.outer())
        for index in range(config.layers):
            writer.add_layer(index, model.layer(index))
        shares = tuple(SETTINGS.tolist())
        writer.finish(Manifest("synthetic", "", model.recipe, config, shares=shares))
    return path
