"""What a step will cost, and by which kernel, from the profile. Each token keeps its own mask, so
a batch computes every active (token, row) pair but reads the union of the active rows once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotcold.config import ModelConfig
from hotcold.engine.scheduler import Work


class Prices(NamedTuple):
    """Picoseconds a weight, measured on one Zen 3 core with 4-bit rows. Only ratios matter."""

    read: float  # sparse kernel: for a row in the union
    pair: float  # for each token that selects the row
    scan: float  # for each token, whatever it selects
    unpack: float  # dense kernel: once
    product: float  # for each token


_AXPY = Prices(14, 13.5, 4.7, 120, 10.3)
_DOT = Prices(14, 16, 2.7, 480, 12)
_ATTENTION = 45  # for each element of a key or value that a query meets
_OVERSELECTION = 2  # predictors select about twice the neurons that fire
_UNPROFILED = 0.15  # the firing rate to assume without counts
_GROUPS = 32  # of neurons with similar rates
_ALWAYS = np.ones(1)


class _Matrices(NamedTuple):
    """Weights that one operator serves, with the chance that a token selects each group of rows."""

    prices: Prices
    weights: int
    sparse: np.ndarray
    dense: np.ndarray

    def costs(self, sparse: int, dense: int) -> tuple[float, float]:
        """By the sparse kernel, and by the dense one."""
        if not (tokens := sparse + dense):
            return 0, 0
        union = 1 - np.mean((1 - self.sparse) ** sparse * (1 - self.dense) ** dense)
        pairs = sparse * self.sparse.mean() + dense * self.dense.mean()
        read, pair, scan, unpack, product = self.prices
        by_rows = float(read * union + pair * pairs + scan * tokens)
        return self.weights * by_rows, self.weights * (unpack + product * tokens)


def firing_rates(counts: Sequence[np.ndarray], tokens: int) -> np.ndarray:
    """The mean rates of equal groups of neurons. `tokens` is 0 if it is not known."""
    if not len(counts):
        return np.array([_UNPROFILED])
    rising = np.sort(np.concatenate(counts)).astype(np.float64)
    rising /= max(tokens, rising[-1], 1)
    return np.array([group.mean() for group in np.array_split(rising, min(_GROUPS, len(rising)))])


class StepCost:
    def __init__(self, config: ModelConfig, sparsity: float | None, fired: np.ndarray | None):
        """`fired` comes from `firing_rates`, for a model whose FFNs are stored by neuron.
        `sparsity` is None if only predictors skip."""
        rest = total = config.layers * config.layer_weights
        self._blocks = []
        if fired is not None:
            size = config.layers * config.ffn_width * config.width
            predicted = _ALWAYS if sparsity == 0 else 1 - (1 - fired) ** _OVERSELECTION
            # A ReLU's zeros are skipped in prompts too.
            later = (fired, fired) if config.rectified else (predicted, _ALWAYS)
            self._blocks = [
                _Matrices(_DOT, size, predicted, _ALWAYS),
                _Matrices(_AXPY, size, *later),
            ]
            self._blocks += [_Matrices(_DOT, size, *later)] * config.gated
            rest -= size * len(self._blocks)
        by_neuron = sum(block.weights * (1 - block.sparse.mean()) for block in self._blocks)
        skipped = np.clip(((sparsity or 0) * total - by_neuron) / rest, 0, 1)
        self._blocks.append(_Matrices(_AXPY, rest, np.array([1 - skipped]), _ALWAYS))
        # The head has 8 bits, which cost as much as two weights.
        self._head = _Matrices(_DOT, 2 * config.vocab_size * config.width, _ALWAYS, _ALWAYS)
        self._position = _ATTENTION * config.layers * 2 * config.heads * config.head_dim

    def estimate(self, work: Work) -> float:
        costs = [block.costs(work.sparse, work.dense) for block in self._blocks]
        costs.append(self._head.costs(0, work.outputs))
        return sum(map(min, costs)) + self._position * work.positions
