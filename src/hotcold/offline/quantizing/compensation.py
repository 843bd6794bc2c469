"""Rounding that makes up for itself: a row takes on the errors of earlier rows whose inputs move
with its own. The idea is GPTQ's.

The inputs' covariance is taken as a diagonal plus a few common factors. Few tokens suffice to find
those, and the work is then in proportion to the weights, however many rows there are.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from hotcold.rows.base import GROUP
from hotcold.rows.encode import Feedback
from hotcold.rows.plain import product

_TOKENS_A_FACTOR = 4  # at least
_DAMPING = 0.1
_POWERS = 2
_GAUSSIAN_KURTOSIS = 3
_TOKENS = 2048  # at a time


def fit_feedback(
    inputs: Sequence[np.ndarray], centre: np.ndarray, order: np.ndarray, most_factors: int
) -> Feedback | None:
    """For `quantized_rows`, from (tokens, channels) samples. None if they cannot help."""
    count, tokens = len(order), sum(map(len, inputs))
    rank = min(most_factors, count, tokens // _TOKENS_A_FACTOR)

    def centred() -> Iterator[np.ndarray]:
        return (x[at : at + _TOKENS] - centre for x in inputs for at in range(0, len(x), _TOKENS))

    squares = np.sum([np.einsum("tr,tr->r", x, x) for x in centred()], axis=0)
    if rank == 0 or count <= GROUP or not 0 < squares.sum() < np.inf:
        return None
    sizes = np.sqrt(squares + 1e-4 * np.median(squares[squares > 0]))[:, None]
    # From any start, a few products with the correlations converge on their leading directions.
    products = np.random.default_rng(0).standard_normal((count, rank), np.float32)
    for _ in range(_POWERS):
        basis = _whitened(products, products)
        products = sum(product(x.T, product(x, basis / sizes)) for x in centred()) / sizes
    loadings = _above_noise(_whitened(products, basis))  # by Nystrom's approximation
    # The fewer the tokens, the more of their correlations are chance. A channel whose energy is
    # in a few of them, as after an activation, counts only those: `rare` is 1 over their number.
    fourths = sum(np.square(np.square(x / sizes.T)).sum(axis=0) for x in centred())
    rare = np.maximum(fourths / _GAUSSIAN_KURTOSIS, 1 / tokens)
    unexplained = np.maximum(1 - np.einsum("rk,rk->r", loadings, loadings), 0)
    own = unexplained + _DAMPING + count * rare
    loadings, own, sizes = loadings[order], own[order], sizes[order]
    return Feedback(loadings * sizes, _gains(loadings, own) / sizes)


def _whitened(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a over the root of `a.T @ b`, which is symmetric. Far faster than a QR factorization."""
    values, vectors = np.linalg.eigh(product(a.T, b).astype(float))
    roots = np.sqrt(np.maximum(values, 1e-6 * values[-1]))
    return product(a, (vectors / roots).astype(np.float32))


def _above_noise(loadings: np.ndarray) -> np.ndarray:
    """Takes from each factor the variance that every other direction has too."""
    count, rank = loadings.shape
    values, vectors = np.linalg.eigh(product(loadings.T, loadings).astype(float))
    noise = max(count - values.sum(), 1e-6) / max(count - rank, 1)
    shares = np.sqrt(1 - noise / np.maximum(values, noise))
    return product(loadings, (vectors * shares).astype(np.float32))


def _gains(loadings: np.ndarray, own: np.ndarray) -> np.ndarray:
    """(rows, rank): how much of each factor's error a row takes on, when it shares that with its
    own group and all later ones. Woodbury's identity adds one group at a time, from the last."""
    gains, inverse = np.empty_like(loadings), np.eye(loadings.shape[1])
    for first in reversed(range(0, len(loadings), GROUP)):
        group = slice(first, first + GROUP)
        products = loadings[group] @ inverse
        gains[group] = gain = np.linalg.solve(
            np.diagflat(own[group]) + products @ loadings[group].T, products
        )
        inverse -= products.T @ gain
    return gains
