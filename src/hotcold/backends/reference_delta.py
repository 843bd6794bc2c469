"""The gated delta rule in NumPy (Yang, Kautz and Hatamizadeh, 2024): the specification.

Each value head keeps a matrix that maps keys to values. A token lets it decay, corrects what it
gives for the token's key towards the token's value, and reads it with the token's query.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hotcold.parts.delta import DeltaSpec

_UNIT_EPS = np.float32(1e-6)  # under the root that gives queries and keys a length of 1


class Snapshot(NamedTuple):
    """All that a layer knows of the tokens so far. It is never changed."""

    matrices: np.ndarray  # (value_heads, key_dim, value_dim)
    history: np.ndarray  # (taps - 1, channels): the convolution's last inputs, the oldest first


def recur(
    spec: DeltaSpec,
    vectors: Mapping[str, np.ndarray],
    x: np.ndarray,
    rates: np.ndarray,
    before: Snapshot | None,
    out: np.ndarray,
) -> Snapshot:
    """See `HostBackend.recur_from`."""
    tokens, heads = len(x), spec.value_heads
    matrices, history = before or Snapshot(
        np.zeros((heads, spec.key_dim, spec.value_dim), np.float32),
        np.zeros((spec.taps - 1, spec.channels), np.float32),
    )
    inputs = np.concatenate([history, x[:, : spec.channels]])
    mixed = np.zeros((tokens, spec.channels), np.float32)
    for tap, row in enumerate(vectors["delta.convolution"]):
        mixed += inputs[tap : tap + tokens] * row
    queries, keys, values = np.split(mixed * sigmoid(mixed), [spec.keys, 2 * spec.keys], axis=1)
    queries = _unit_heads(spec, queries) * np.float32(spec.key_dim**-0.5)
    keys, values = _unit_heads(spec, keys), values.reshape(tokens, heads, 1, -1)
    strengths = sigmoid(rates[:, :heads])
    steps = np.logaddexp(0, rates[:, heads:] + vectors["delta.decay_bias"])
    decays = np.exp(vectors["delta.decay_scale"] * steps)

    matrices, read = matrices.copy(), np.empty_like(values)
    for t in range(tokens):
        matrices *= decays[t, :, None, None]
        correction = (values[t] - keys[t] @ matrices) * strengths[t, :, None, None]
        matrices += keys[t].mT * correction
        read[t] = queries[t] @ matrices

    sizes = np.sqrt(np.mean(read * read, axis=3, keepdims=True) + spec.norm_eps)
    read *= vectors["delta.norm"] / sizes
    gates = x[:, spec.channels :]
    out[:] = read.reshape(tokens, -1) * (1 if spec.sigmoid_gates else gates) * sigmoid(gates)
    return Snapshot(matrices, inputs[tokens:].copy())


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def _unit_heads(spec: DeltaSpec, x: np.ndarray) -> np.ndarray:
    """(tokens, value_heads, 1, key_dim). Value heads that lie together share a key head."""
    heads = x.reshape(len(x), spec.key_heads, 1, spec.key_dim)
    heads = heads / np.sqrt(np.sum(heads * heads, axis=3, keepdims=True) + _UNIT_EPS)
    return np.repeat(heads, spec.value_heads // spec.key_heads, axis=1)
