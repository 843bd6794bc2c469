"""A family's quirks, folded into a layer's weights so that the transformer needs no branch."""

from collections.abc import Callable

import numpy as np

from hotcold.sources.flat import ModelConfig
from hotcold.sources.layout import Arrays, Fold


def transpose(arrays: Arrays, layer: int) -> None:
    """For matrices stored as (inputs, outputs)."""
    for name, array in arrays.items():
        arrays[name] = array.T


def ungroup_qkv(config: ModelConfig) -> Fold:
    """For a matrix in which each key and value head follows the queries that share them."""

    def fold(arrays: Arrays, layer: int) -> None:
        for name in arrays.keys() & {"qkv.weight", "qkv.bias"}:
            shape = arrays[name].shape
            groups = arrays[name].reshape(config.kv_heads, -1, config.head_dim, *shape[1:])
            parts = groups[:, :-2], groups[:, -2], groups[:, -1]
            arrays[name] = np.concatenate([part.reshape(-1, *shape[1:]) for part in parts])

    return fold


def scale_scores(
    config: ModelConfig, factor: Callable[[int], float], leading: int | None = None
) -> Fold:
    """Multiplies attention scores by a factor of the layer, or only what a head's leading
    dimensions add to them. Queries take all of it, because keys are cached as float16."""

    def fold(arrays: Arrays, layer: int) -> None:
        if (scale := factor(layer)) == 1:
            return
        if "query_norm.weight" in arrays:  # it would undo a scale in the matrix
            arrays["query_norm.weight"].reshape(-1, config.head_dim)[:, :leading] *= scale
            return
        for heads in _heads(arrays, config, config.heads):
            heads[:, :leading] *= scale

    return fold


def scale_outputs(factor: float) -> Fold:
    """Multiplies what attention and the FFN add to the residual."""

    def fold(arrays: Arrays, layer: int) -> None:
        for name in arrays.keys() & {"out.weight", "out.bias", "down.weight", "down.bias"}:
            arrays[name] *= factor

    return fold


def rotary_order(head_dim: int, turned: int) -> np.ndarray:
    """For heads in which only the first `turned` dimensions turn, half with the other half.

    The transformer pairs j with j + head_dim / 2, so the partners move there. The same
    permutation of queries and keys leaves their products as they were.
    """
    still = np.arange(turned, head_dim).reshape(2, -1)
    return np.hstack([np.arange(turned).reshape(2, -1), still]).ravel()


def spread_rotary(config: ModelConfig, turned: int) -> Fold:
    """Puts each head of queries and keys in `rotary_order`."""
    order = rotary_order(config.head_dim, turned)

    def fold(arrays: Arrays, layer: int) -> None:
        for heads in _heads(arrays, config, config.heads + config.kv_heads):
            for head in heads:
                head[:] = head[order]
        for name in arrays.keys() & {"query_norm.weight", "key_norm.weight"}:
            arrays[name] = arrays[name][order]

    return fold


def _heads(arrays: Arrays, config: ModelConfig, count: int) -> list[np.ndarray]:
    """Views, (count, head_dim, ...), of the first heads in the QKV matrix and in its bias."""
    found = [arrays[name] for name in arrays.keys() & {"qkv.weight", "qkv.bias"}]
    return [array.reshape(-1, config.head_dim, *array.shape[1:])[:count] for array in found]
