"""A head, a slice of the vocabulary at a time, so that memory does not grow with the vocabulary."""

from dataclasses import replace

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.config import ModelConfig
from hotcold.model.head import Head
from hotcold.parts.common.weights import OuterWeights
from hotcold.rows.encode import exact_rows
from hotcold.rows.plain import Plain

SLICE_VALUES = 1 << 22  # of a slice's weights, and of its logits
_LEAST_ROWS = 256


def vocabulary_slices(config: ModelConfig, tokens: int, most: int = SLICE_VALUES) -> list[slice]:
    """For the logits of so many `tokens`. A slice has about `most` weights, or fewer."""
    rows = min(min(most, SLICE_VALUES) // config.width, SLICE_VALUES // max(1, tokens))
    rows, count = max(_LEAST_ROWS, rows - rows % _LEAST_ROWS), config.vocab_size
    return [slice(first, min(first + rows, count)) for first in range(0, count, rows)]


def with_head_rows(outer: OuterWeights, rows: slice) -> OuterWeights:
    """With a head that gives only the logits of these tokens. A source's is read now."""
    numbers, directions = np.arange(rows.start, rows.stop), outer.directions
    if isinstance(outer.head, Plain):
        return replace(outer, head=Plain(outer.head.decode(numbers)))
    if directions:
        directions = directions._replace(logits=exact_rows(directions.logits.decode()[:, rows]))
    return replace(outer, head=outer.head.take(numbers), directions=directions)


def head_of(config: ModelConfig, outer: OuterWeights) -> Head:
    """For one thread, since threads share out the slices."""
    backend = ReferenceBackend() if isinstance(outer.head, Plain) else CpuBackend(1)
    return Head(backend, config, outer)


def log_totals(logits: np.ndarray) -> np.ndarray:
    """(tokens,) float64: the logarithm of what each token's exponentials add up to."""
    peaks = logits.max(axis=1, keepdims=True)
    return np.asarray(peaks[:, 0] + np.log(np.exp(logits - peaks).sum(axis=1, dtype=float)))


def target_logits(logits: np.ndarray, targets: np.ndarray, rows: slice) -> np.ndarray:
    """(tokens,): each one's logit for its target, or 0 if that is in another slice."""
    places = targets - rows.start
    inside = (places >= 0) & (places < logits.shape[1])
    return np.where(inside, logits[np.arange(len(logits)), np.where(inside, places, 0)], 0)
