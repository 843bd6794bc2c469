"""Rounding that makes up for itself: a row takes on the errors of earlier rows whose inputs move
with its own. The idea is GPTQ's."""

from collections.abc import Sequence

import numpy as np

from hotcold.rows.base import GROUP

_DAMPING = 0.1
_TOKENS = 2048  # at a time


def fit_feedback(
    inputs: Sequence[np.ndarray], centre: np.ndarray, order: np.ndarray
) -> np.ndarray | None:
    """For `quantized_rows`, from (tokens, channels) samples. None if they are too few to help."""
    count, tokens = len(order), sum(map(len, inputs))
    if tokens < count:
        return None
    products = np.zeros((count, count), np.float32)
    for x in inputs:
        for first in range(0, len(x), _TOKENS):
            part = (x[first : first + _TOKENS] - centre).take(order, axis=1)
            products += part.T @ part
    squares = products.diagonal()
    if not 0 < squares.sum() < np.inf:
        return None
    # The fewer the tokens, the more of their correlations are chance.
    damped = squares * (1 + _DAMPING + 2 * count / tokens) + 1e-4 * np.median(squares[squares > 0])
    np.fill_diagonal(products, damped)
    return _eliminate(products)


def _eliminate(products: np.ndarray) -> np.ndarray:
    """A block LDL factorization in place, from the last group to the first. Left of its own
    group, a row then says how much of each earlier input its own input can stand in for."""
    for first in reversed(range(0, len(products), GROUP)):
        end = first + GROUP
        rows = products[first:end, :end] - products[first:end, end:] @ products[end:, :end]
        products[:first, first:end] = rows[:, :first].T
        products[first:end, :first] = np.linalg.inv(rows[:, first:]) @ rows[:, :first]
    return products
