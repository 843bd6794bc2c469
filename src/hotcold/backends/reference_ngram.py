"""What n-gram embeddings add to the streams of the residual, in NumPy: the specification."""

from collections.abc import Mapping

import numpy as np

from hotcold.backends.reference_delta import sigmoid
from hotcold.parts.ngram import NGramSpec

_LEAST_AGREEMENT = np.float32(1e-6)  # under the root, unless it is 0


def recur(
    spec: NGramSpec,
    vectors: Mapping[str, np.ndarray],
    x: np.ndarray,
    residual: np.ndarray,
    before: np.ndarray | None,
    out: np.ndarray,
) -> np.ndarray:
    """See `HostBackend.recur_from`. A snapshot has the convolution's last inputs, oldest first."""
    tokens, by_stream = len(x), (spec.streams, spec.width)

    def normed(values: np.ndarray, name: str) -> np.ndarray:
        values = values.reshape(tokens, *by_stream)
        sizes = np.sqrt(np.mean(values * values, axis=2, keepdims=True) + spec.norm_eps)
        return np.asarray(values / sizes * vectors[f"ngram.{name}_norm"].reshape(by_stream))

    keys, queries = normed(x[:, : spec.channels], "key"), normed(residual, "query")
    agreements = np.sum(keys * queries, axis=2, keepdims=True) * np.float32(spec.width**-0.5)
    roots = np.sign(agreements) * np.sqrt(np.maximum(np.abs(agreements), _LEAST_AGREEMENT))
    taken = sigmoid(roots) * x[:, None, spec.channels :]

    if before is None:
        before = np.zeros(((spec.taps - 1) * spec.dilation, spec.channels), np.float32)
    inputs = np.concatenate([before, normed(taken, "convolution").reshape(tokens, -1)])
    mixed = np.zeros((tokens, spec.channels), np.float32)
    for tap, row in enumerate(vectors["ngram.convolution"]):
        mixed += inputs[tap * spec.dilation :][:tokens] * row
    out[:] = taken.reshape(tokens, -1) + mixed * sigmoid(mixed)
    return inputs[tokens:].copy()
