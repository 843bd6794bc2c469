"""What a step of several tokens costs the CPU, from the same `Demand` that placement uses.

Each token keeps its own mask, so a batch computes every active (token, row) pair, but reads the
union of the active rows once. The scheduler only compares steps, so no probe is needed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import NeuronSpec
from hotcold.placement.demand import Demand, LayerDemand, Read


class Work(NamedTuple):
    """All that the cost of a step depends on."""

    sparse: int = 0  # tokens that skip rows
    dense: int = 0
    outputs: int = 0  # tokens that need logits
    positions: int = 0  # that all the tokens together attend to


class _Prices(NamedTuple):
    """Picoseconds for 4 bits of weights, measured on one Zen 3 core. Only their ratios matter."""

    read: float  # row by row: for a row in the union
    pair: float  # for each token that selects the row
    scan: float  # for each token, whatever it selects
    unpack: float  # as a dense product: once
    product: float  # for each token


_PRICES = {"axpy": _Prices(14, 13.5, 4.7, 120, 10.3), "dot": _Prices(14, 16, 2.7, 480, 12)}
_ATTENTION = 45  # for each element of a key or value that a query meets
_GROUPS = 16  # of a matrix's rows with similar chances


class _Matrices:
    """Each is a `Read`, and the chance that a prompt's token reads its rows."""

    def __init__(self, reads: Sequence[tuple[Read, np.ndarray | float]]) -> None:
        self._prices = np.array([_PRICES[read.operator] for read, _ in reads]).T
        self._nibbles = np.array([2.0 * read.copies * read.rows.nbytes for read, _ in reads])
        # The chance that a token meets the matrix at all, which is below 1 for an expert's.
        self._met = np.array([read.times / read.copies for read, _ in reads])
        # (matrices, groups): the chance that a token reads a row.
        self._sparse = self._met[:, None] * [_grouped(read.chance) for read, _ in reads]
        self._dense = self._met[:, None] * [_grouped(chance) for _, chance in reads]

    def cost(self, sparse: int, dense: int) -> float:
        """Each matrix runs row by row or as a dense product, whichever is cheaper."""
        read, pair, scan, unpack, product = self._prices
        union = 1 - np.mean((1 - self._sparse) ** sparse * (1 - self._dense) ** dense, axis=1)
        pairs = np.mean(sparse * self._sparse + dense * self._dense, axis=1)
        tokens, met = self._met * (sparse + dense), 1 - (1 - self._met) ** (sparse + dense)
        by_rows = read * union + pair * pairs + scan * tokens
        return float(self._nibbles @ np.minimum(by_rows, unpack * met + product * tokens))


class StepCost:
    def __init__(self, demand: Demand) -> None:
        self._layers = _Matrices([pair for layer in demand.layers for pair in _in_prompts(layer)])
        self._head = _Matrices([(read, 1.0) for read in demand.head()])
        mixers = [layer.spec.mixer for layer in demand.layers]
        queries = sum(m.heads * m.head_dim for m in mixers if isinstance(m, AttentionSpec))
        self._position = 2 * _ATTENTION * queries

    def estimate(self, work: Work) -> float:
        weights = self._layers.cost(work.sparse, work.dense) + self._head.cost(work.outputs, 0)
        return weights + self._position * work.positions


def _in_prompts(layer: LayerDemand) -> list[tuple[Read, np.ndarray | float]]:
    """A prompt runs no predictor and reads every row, except those behind a rectifier's zeros."""
    ffn, (first, *later) = layer.spec.ffn, layer.ffn
    after = layer.fired if isinstance(ffn, NeuronSpec) and ffn.rectified else 1.0
    whole = (*layer.attention, *layer.router, first)
    return [*((read, 1.0) for read in whole), *((read, after) for read in later)]


def _grouped(chance: np.ndarray | float) -> np.ndarray:
    """(groups,): the mean chances of equally many rows, rising."""
    rising = np.sort(np.atleast_1d(chance))
    if len(rising) < _GROUPS:
        return np.full(_GROUPS, rising.mean())
    return np.array([group.mean() for group in np.array_split(rising, _GROUPS)])
