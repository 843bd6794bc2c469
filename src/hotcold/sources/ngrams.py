"""A source's table of n-grams, whose rows may be spread over many tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from hotcold.parts.common.ngrams import NGramTable
from hotcold.rows.base import Rows
from hotcold.rows.plain import Plain
from hotcold.sources.ranges import Index, Sliced, float_rows


def in_shards(shards: Sequence[Any], rows: Index) -> Iterator[tuple[Any, Index]]:
    """Each matrix that has some of these rising rows of them all, with its own numbers for them."""
    first = 0
    for shard in shards:
        end = first + shard.shape[0]
        if isinstance(rows, slice):
            if rows.start < end and rows.stop > first:
                yield shard, slice(max(rows.start, first) - first, min(rows.stop, end) - first)
        elif len(own := rows[slice(*np.searchsorted(rows, [first, end]))]):
            yield shard, own - first
        first = end


def joined(table: NGramTable, shards: Sequence[Any], what: str) -> Rows:
    """Of what `Container.matrix` gives. Its rows are read when they are decoded. `what` names them
    in a message."""

    def read(rows: Index) -> np.ndarray:
        if isinstance(rows, slice):
            return np.concatenate([float_rows(*part, what) for part in in_shards(shards, rows)])
        rising, places = np.unique(rows, return_inverse=True)
        parts = [float_rows(*part, what) for part in in_shards(shards, rising)]
        return np.asarray(np.concatenate(parts)[places])

    return Plain(cast(np.ndarray, Sliced((table.count, table.length), read)))
