"""The Mamba-2 recurrence in NumPy (Dao and Gu, 2024): the specification.

Each head keeps a matrix that maps keys, the paper's B, to values. A token lets it decay, adds its
own key times its value, and reads it with its query, the paper's C. The token's step, the paper's
delta, sets how much decays and how much is added.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hotcold.backends.reference_delta import sigmoid
from hotcold.parts.mamba import MambaSpec


class Snapshot(NamedTuple):
    """All that a layer knows of the tokens so far. It is never changed."""

    matrices: np.ndarray  # (heads, head_dim, state_size)
    history: np.ndarray  # (taps - 1, channels): the convolution's last inputs, the oldest first


def recur(
    spec: MambaSpec,
    vectors: Mapping[str, np.ndarray],
    x: np.ndarray,
    rates: np.ndarray,
    before: Snapshot | None,
    out: np.ndarray,
) -> Snapshot:
    """Runs some tokens of one sequence from `before`, which is None at its start.

    x is (tokens, channels + values): the convolution's inputs, and then the gates. `rates` is
    (tokens, heads), and `out` (tokens, values).
    """
    tokens = len(x)
    matrices, history = before or Snapshot(
        np.zeros((spec.heads, spec.head_dim, spec.state_size), np.float32),
        np.zeros((spec.taps - 1, spec.channels), np.float32),
    )
    inputs = np.concatenate([history, x[:, : spec.channels]])
    mixed = np.tile(vectors["mamba.convolution_bias"], (tokens, 1))
    for tap, row in enumerate(vectors["mamba.convolution"]):
        mixed += inputs[tap : tap + tokens] * row
    mixed *= sigmoid(mixed)
    values = mixed[:, : spec.values].reshape(tokens, spec.heads, spec.head_dim, 1)
    keys, queries = (_by_head(spec, half) for half in np.split(mixed[:, spec.values :], 2, axis=1))
    steps = np.logaddexp(0, rates + vectors["mamba.step_bias"])
    steps = steps.clip(spec.least_step, spec.most_step or np.inf)
    decays = np.exp(vectors["mamba.decay_scale"] * steps)

    matrices, read = matrices.copy(), values * vectors["mamba.skip"][:, None, None]
    for t in range(tokens):
        matrices *= decays[t, :, None, None]
        matrices += steps[t, :, None, None] * values[t] * keys[t].mT
        read[t] += matrices @ queries[t]

    gates = x[:, spec.channels :]
    gated = (read.reshape(tokens, -1) * gates * sigmoid(gates)).reshape(tokens, spec.groups, -1)
    gated /= np.sqrt(np.mean(gated * gated, axis=2, keepdims=True) + spec.norm_eps)
    out[:] = gated.reshape(tokens, -1) * vectors["mamba.norm"]
    return Snapshot(matrices, inputs[tokens:].copy())


def _by_head(spec: MambaSpec, x: np.ndarray) -> np.ndarray:
    """(tokens, heads, state_size, 1). Heads that lie together are of one group."""
    groups = x.reshape(len(x), spec.groups, spec.state_size, 1)
    return np.repeat(groups, spec.heads // spec.groups, axis=1)
