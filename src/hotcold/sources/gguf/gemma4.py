"""What only Gemma 4's GGUF files have: sizes that differ by layer, and per-layer embeddings."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from hotcold.parts.common.weights import Norm
from hotcold.rows.base import Rows
from hotcold.sources.flat import LayerInputWeights, ModelConfig
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.keys import KV_HEADS, SLIDING_HEAD_SIZES, WINDOW_PATTERN
from hotcold.sources.gguf.tensors import stack
from hotcold.sources.layer_inputs import FoldedTable, Tokens, layer_input
from hotcold.sources.settings import Settings

_NEURONS = "feed_forward_length"


def with_sizes_by_kind(keys: Settings) -> Settings:
    """In place of lists by layer: the first layer's FFN, and the heads of the last, a full one."""
    single = {
        _NEURONS: (keys.several(_NEURONS, int) or [None])[0],
        KV_HEADS: (keys.several(KV_HEADS, int) or [None])[-1],
    }
    return Settings(keys.values | single, keys.where)


def with_layers(file: GgufFile, keys: Settings, config: ModelConfig) -> ModelConfig:
    """`keys` still has its lists, and `config` the frequencies of its full layers."""
    size = keys.count("attention.key_length_swa")
    for key in SLIDING_HEAD_SIZES:
        if keys.count(key, size) != size or size > config.width * config.heads:
            raise keys.unsupported(key, f"the head size, {size}")
    if not any(config.windows) or config.windows[-1]:
        raise keys.unsupported(WINDOW_PATTERN, "some sliding layers, and a full one last")
    heads, neurons = (keys.several(key, int) for key in (KV_HEADS, _NEURONS))
    sliding = [count for count, window in zip(heads, config.windows, strict=False) if window]
    frequencies = keys.number("rope.freq_base_swa", 1e4) ** (-np.arange(0, size, 2) / size)
    borrowers = keys.count("attention.shared_kv_layers", 0, zero=True)
    full = f"blk.{config.windows.index(0)}"
    if f"{full}.attn_qkv.weight" in file:
        rows = file.tensor(f"{full}.attn_qkv.weight", None, config.width).shape[0]
        has_values = rows > (config.heads + config.kv_heads) * config.head_dim
    else:
        has_values = f"{full}.attn_v.weight" in file
    mixture = config.mixture and replace(config.mixture, shared_neurons=config.ffn_width)
    # Any other difference between layers shows in the shapes of their tensors.
    return keys.build(
        partial(replace, config),
        window_kv_heads=sliding[0] if sliding else config.kv_heads,
        window_frequencies=tuple(frequencies.tolist()),
        value_norms=True,
        keys_as_values=not has_values,
        borrowers=borrowers or None,
        borrower_ffn_width=neurons[-1] if neurons[-1] != neurons[0] else None,
        layer_input_size=keys.count("embedding_length_per_layer_input", 0, zero=True) or None,
        mixture=mixture,
    )


class LayerInputs:
    """Making one checks the names and shapes of all layers' tensors."""

    def __init__(self, file: GgufFile, config: ModelConfig) -> None:
        assert config.layer_input_size
        self._config, self._size, width = config, config.layer_input_size, config.width
        size, total = self._size, config.layers * self._size
        self._table = file.tensor("per_layer_token_embd.weight", config.vocab_size, total)
        self._projection = file.tensor("per_layer_model_proj.weight", total, width)
        self._norm = file.tensor("per_layer_proj_norm.weight", size).vector()
        shapes = {"inp_gate": (size, width), "proj": (width, size), "post_norm": (width,)}
        self._layers = [
            [file.tensor(f"blk.{index}.{name}.weight", *shape) for name, shape in shapes.items()]
            for index in range(config.layers)
        ]

    def read(self, index: int, embedding: Rows) -> LayerInputWeights:
        part = slice(index * self._size, (index + 1) * self._size)
        own, projection = partial(self._columns, part), stack([self._projection.take(part)])
        table = FoldedTable(self._config, own, embedding.data, projection, self._norm)
        gate, outward, norm = self._layers[index]
        return layer_input(table, stack([gate]), stack([outward]), Norm(norm.vector()))

    def _columns(self, part: slice, tokens: Tokens) -> np.ndarray:
        """Only the blocks that hold them are converted."""
        values, size = gguf.GGML_QUANT_SIZES[self._table.kind]
        first, end = part.start // values, -(-part.stop // values)
        data = np.ascontiguousarray(self._table.data[tokens, first * size : end * size])
        blocks = replace(self._table, shape=(len(data), (end - first) * values), data=data)
        return blocks[:][:, part.start - first * values :][:, : self._size]
