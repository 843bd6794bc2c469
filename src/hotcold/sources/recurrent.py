"""From the ways in which files store recurrent layers and gated attention to our own.

The orders of rows here serve checkpoints and GGUF files alike. Each gives the file's row for each
of ours.
"""

from collections.abc import Sequence

import numpy as np

from hotcold.rows.plain import Plain
from hotcold.sources.flat import DeltaSpec, DeltaWeights
from hotcold.sources.layout import Arrays


def delta_weights(arrays: Arrays) -> DeltaWeights:
    """From a checkpoint's arrays, once they are folded."""
    rates = arrays["delta.rates"]
    return DeltaWeights(
        rates=Plain(rates),
        convolution=np.ascontiguousarray(arrays["delta.convolution"][:, 0].T),
        decay_bias=arrays["delta.decay_bias"],
        decay_scale=-np.exp(arrays["delta.log_decay_scale"]),
        norm=arrays["delta.norm"],
    )


def ungrouped(groups: int, sizes: Sequence[int]) -> list[np.ndarray]:
    """The rows of each of several parts, in a matrix that has a share of every part in each of
    its groups. `sizes` are the whole parts'."""
    rows = np.arange(sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]) // groups, axis=1)]


def next_qkv_order(spec: DeltaSpec) -> np.ndarray:
    """Qwen3-Next keeps each key head's queries, keys, values and gates together."""
    sizes = spec.keys, spec.keys, spec.values, spec.values
    return np.concatenate(ungrouped(spec.key_heads, sizes))


def next_rates_order(spec: DeltaSpec) -> np.ndarray:
    return np.concatenate(ungrouped(spec.key_heads, (spec.value_heads, spec.value_heads)))
