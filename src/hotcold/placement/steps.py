"""The CPU's time for a step, from what it reads and a set of prices.

Each token keeps its own mask, so a batch computes every active (token, row) pair, but reads the
union of the active rows once.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hotcold.parts.common.layer import LayerSpec
from hotcold.placement.demand import Demand, Read

_GROUPS = 16  # of a matrix's rows with similar chances


class Work(NamedTuple):
    """All that the cost of a step depends on."""

    sparse: int = 0  # tokens that skip rows
    dense: int = 0
    outputs: int = 0  # tokens that need logits
    positions: int = 0  # that all the tokens together attend to


class Price(NamedTuple):
    """Of one matrix, in seconds. It runs row by row, or for several tokens as a dense product."""

    read: float  # row by row: for a byte that any token selects, with one token's arithmetic
    unpack: float  # as a product: for a byte
    product: float = 0  # as a product: for a byte and a token
    again: float = 0  # for a byte and each further token that selects it
    scan: float = 0  # for a byte and each further token, whatever it selects
    gap: float = 0  # to start reading after a skipped row, which the prefetcher did not foresee
    call: float = 0  # whatever it reads


class Prices(NamedTuple):
    matrix: Callable[[Read], Price]
    state: float = 0  # seconds for a byte of a sequence's state
    query: float = 0  # for each element of a query, and each position that it meets
    part: float = 0  # for a part's norm, and its rotation or activation


# Of one of two busy Zen 3 cores. They serve where only ratios matter: the scheduler then needs no
# probe, and a model gets the same level on every machine.
_AXPY = Price(
    read=88e-12, unpack=120e-12, product=21e-12, again=13e-12, scan=24e-12, gap=131e-9, call=26.4e-6
)
_DOT = _AXPY._replace(read=96e-12, unpack=960e-12, product=24e-12, again=32e-12, scan=5.4e-12)
FIXED = Prices(lambda read: _DOT if read.operator == "dot" else _AXPY, query=115e-12)


def at_peak(bandwidth: float) -> Prices:
    """Every byte moves at so many GB/s, and arithmetic is free."""
    byte = 1e-9 / bandwidth
    return Prices(lambda _: Price(read=byte, unpack=byte), state=byte)


class Matrices:
    """Reads and their prices as arrays: the scheduler weighs many steps for each that it runs."""

    def __init__(self, reads: Sequence[Read], prices: Prices) -> None:
        self._price = Price(*np.reshape([*map(prices.matrix, reads)], (-1, len(Price._fields))).T)
        self._rows = np.array([read.copies * read.rows.count for read in reads])
        self._bytes = np.array([read.copies * read.rows.nbytes for read in reads])
        # The chance that a token meets the matrix at all, which is below 1 for an expert's.
        self._met = np.array([read.times / read.copies for read in reads])
        # (groups, matrices): the chance that a token that meets it reads a row.
        self._sparse = np.reshape([_grouped(read.chance) for read in reads], (-1, _GROUPS)).T
        self._dense = np.reshape([_grouped(read.in_prompts) for read in reads], (-1, _GROUPS)).T
        # The bytes that a sparse token reads of a row, over those of the average row.
        self._depth = np.array([_depth(read) for read in reads])

    def seconds(self, sparse: int, dense: int = 0) -> float:
        price, met = self._price, self._met
        tokens = sparse + np.where(self._dense.any(axis=0), dense, 0)  # a prompt runs no predictor
        # Shares: of its copies that any token meets, and of all rows, as a union and as a sum.
        touched = 1 - (1 - met) ** tokens
        unread = (1 - met * self._sparse) ** sparse * (1 - met * self._dense) ** dense
        union = 1 - unread.mean(axis=0)
        pairs = met * (sparse * self._sparse + dense * self._dense).mean(axis=0)
        by_byte = price.read * union + price.again * (pairs - union)
        by_byte = by_byte * (1 if dense else self._depth) + price.scan * (met * tokens - touched)
        # A row that is read follows one that is not, within a copy that is met.
        gaps = self._rows * union * (1 - union / np.where(touched, touched, 1))
        by_rows = self._bytes * by_byte + price.gap * gaps
        as_product = self._bytes * (price.unpack * touched + price.product * met * tokens)
        cheaper = np.minimum(by_rows, as_product) if sparse + dense > 1 else by_rows
        return float(np.sum(cheaper + price.call, where=tokens > 0))


class StepCost:
    def __init__(self, demand: Demand, prices: Prices = FIXED) -> None:
        reads = [read for layer in demand.layers for read in layer.resident + layer.units]
        self._layers, self._head = Matrices(reads, prices), Matrices(demand.head, prices)
        self._specs, self._prices = Counter(layer.spec for layer in demand.layers), prices

    def estimate(self, work: Work) -> float:
        seconds = self._layers.seconds(work.sparse, work.dense) + self._head.seconds(work.outputs)
        prices, tokens = self._prices, work.sparse + work.dense
        for spec, count in self._specs.items():
            # Query heads that share keys multiply the arithmetic, and not the bytes.
            products = spec.kv.queries * spec.kv.seen(work.positions, tokens) if spec.kv else 0
            mixing = max(prices.state * state_bytes(spec, work), prices.query * products)
            seconds += count * (mixing + prices.part * len(spec.parts))
        return seconds


def state_bytes(spec: LayerSpec, work: Work) -> int:
    """What a layer reads of its KV cache, or reads and writes of its snapshots."""
    if spec.kv:
        return spec.kv.bytes_read(work.positions, work.sparse + work.dense)
    return 2 * spec.snapshot_bytes * (work.sparse + work.dense)


def _depth(read: Read) -> float:
    return read.cpu_bytes / (read.times * read.share * read.rows.nbytes or 1)


def _grouped(chance: np.ndarray | float) -> np.ndarray:
    """(groups,): the mean chances of equally many rows, rising."""
    if not isinstance(chance, np.ndarray):
        return np.full(_GROUPS, chance)
    edges = np.linspace(0, len(chance), _GROUPS + 1)
    sums = np.interp(edges, np.arange(len(chance) + 1), np.append(0, np.cumsum(np.sort(chance))))
    return np.asarray(np.diff(sums) / np.diff(edges))
