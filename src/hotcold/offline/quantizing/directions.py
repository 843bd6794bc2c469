"""Finds the main directions of the last hidden state, along which the head is kept exactly."""

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.parts.common.weights import Directions, OuterWeights
from hotcold.rows.base import Rows
from hotcold.rows.encode import exact_rows

DIRECTIONS = 16
_STEP = 4096  # tokens of the vocabulary at a time


def fit_directions(
    cpu: CpuBackend, outer: OuterWeights, source: Rows, eps: float, hidden: np.ndarray
) -> Directions | None:
    """`source` is the head before it was quantized. `hidden`, (tokens, width), comes from the last
    layer. A few directions hold most of its energy, and so cause most of the head's error."""
    head = outer.head
    if head.column_scales is None or head.length < 4 * DIRECTIONS:
        return None
    x = cpu.norm(hidden, outer.final_norm, eps) if outer.final_norm else hidden
    if not np.isfinite(x).all():
        return None  # the logits will say so
    # The size of each column's rounding error, kept within what float16 can invert.
    sizes = np.abs(head.column_scales[: head.length])
    sizes = np.clip(sizes / (sizes.mean() + 1e-30), 1 / 16, 16)
    weighted = x * sizes
    # From any start, a few products converge on the leading directions.
    basis = np.random.default_rng(0).standard_normal((head.length, DIRECTIONS), np.float32)
    for _ in range(8):
        basis = np.linalg.qr(weighted.T @ (weighted @ basis)).Q
    vectors = exact_rows(basis.T / sizes)
    return Directions(exact_rows(basis.T * sizes), vectors, logits_along(vectors, source))


def logits_along(vectors: Rows, source: Rows) -> Rows:
    """`Directions.logits`, for these rows of the head before it was quantized."""
    parts = np.array_split(np.arange(source.count), -(-source.count // _STEP))
    logits = np.concatenate([source.decode(tokens) @ vectors.decode().T for tokens in parts])
    return exact_rows(logits.T)
