"""Tables of n-grams, which are packed a slice at a time, before the first layer.

A table is read once, and is never whole in memory or on disk. The rows that the calibration's
texts need lie all over it, so they are set aside as it passes.
"""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from hotcold.formats import ngram_table
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.resume import Resume
from hotcold.offline.steps import Step
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.ngrams import NGramTable
from hotcold.rows.base import Rows
from hotcold.rows.plain import Plain
from hotcold.sources.protocol import SourceModel
from hotcold.sources.ranges import Index, Sliced
from hotcold.system.workers import in_threads

COST = 0.15  # the time of a weight, beside one of a layer
_SLICE_VALUES = 1 << 20
_MOST_STEPS = 256  # since each ends with a checkpoint


def rows_needed(table: NGramTable, windows: Sequence[Window]) -> np.ndarray:
    """In rising order."""
    return np.unique(np.concatenate([table.numbers(window) for window in windows]))


class NGramPacking:
    """Of one layer's table."""

    def __init__(
        self, model: SourceModel, layer: int, bits: float, windows: Sequence[Window], resume: Resume
    ) -> None:
        table, source = model.config.layer_specs[layer].ngrams, model.weights(layer).ngrams
        assert table and source
        self._model, self._layer, self._resume = model, layer, resume
        self._table, self._source, self._format = table, source, ngram_table.format_name(bits)
        self._needed = rows_needed(table, windows)
        # A step has about as many weights as a layer.
        largest = max(spec.stored_weights for spec in model.config.layer_specs)
        size = max(largest // table.length, -(-table.count // _MOST_STEPS))
        self._parts = _cut(slice(0, table.count), size)

    def steps(self) -> list[Step]:
        inventory, length = self._model.inventory, self._table.length
        return [
            Step(
                partial(self._pack, part),
                inventory.ngram_rows(self._layer, part),
                COST * (part.stop - part.start) * length,
            )
            for part in self._parts
        ]

    def for_calibration(self) -> tuple[Rows, Rows]:
        """After the steps: the source's table and the packed one, with only the needed rows."""
        exact = np.concatenate([self._set_aside(part) for part in self._parts])
        rounded = np.empty_like(exact)
        for rows in _cut(slice(0, len(exact)), self._slice_rows):
            data = ngram_table.encode(self._format, exact[rows], self._needed[rows])
            rounded[rows] = ngram_table.decode(self._format, data, self._table.length)
        return self._sparse(exact), self._sparse(rounded)

    @property
    def _slice_rows(self) -> int:
        return max(1, _SLICE_VALUES // self._table.length)

    def _pack(self, part: slice, writer: PackedWriter) -> None:
        def encode(rows: slice) -> np.ndarray:
            numbers = np.arange(rows.start, rows.stop)
            return ngram_table.encode(self._format, self._source.data[rows], numbers)

        slices = _cut(part, self._slice_rows)
        for rows, data in zip(slices, in_threads(encode, slices), strict=True):
            writer.add_ngram_rows(self._layer, self._table, self._format, rows.start, data)
        self._set_aside(part)

    def _set_aside(self, part: slice) -> np.ndarray:
        """The needed rows among these. They are read from the source unless they were kept."""
        first, end = np.searchsorted(self._needed, [part.start, part.stop])
        if first == end:
            return np.empty((0, self._table.length), np.float32)
        name, numbers = f"ngrams-{self._layer}-{part.start}", self._needed[first:end]
        return self._resume.kept(name, lambda: {"rows": self._source.decode(numbers)})["rows"]

    def _sparse(self, values: np.ndarray) -> Rows:
        def rows(numbers: Index) -> np.ndarray:
            return np.asarray(values[np.searchsorted(self._needed, cast(np.ndarray, numbers))])

        return Plain(cast(np.ndarray, Sliced((self._table.count, self._table.length), rows)))


def _cut(rows: slice, size: int) -> list[slice]:
    return [slice(at, min(at + size, rows.stop)) for at in range(rows.start, rows.stop, size)]
