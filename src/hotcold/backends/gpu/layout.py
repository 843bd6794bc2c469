"""How things lie in a GPU's memory. A matrix is one block: its vectors, then its planes.

Placement counts bytes by this, so it imports no PyTorch.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hotcold.backends.gpu import aligned, tiles_of
from hotcold.parts.common.specs import KvSpec
from hotcold.rows.base import Rows
from hotcold.rows.rotated import Rotated


def pool_planes(spec: KvSpec) -> int:
    """A slot of the KV cache has `head_dim` elements in each: the keys and then the values, or only
    a latent. Those of an index follow, as `kernels/index.py` explains."""
    if spec.latent:
        return 1
    index = tiles_of(2 * spec.indexer.head_dim, spec.head_dim) if spec.indexer else 0
    return 2 * spec.kv_heads + index


class Layout(NamedTuple):
    kind: type[Rows]
    length: int
    count: int  # type: ignore[assignment]  # of rows; no one calls tuple.count
    row_bytes: int  # of a row in the first plane, which has 4 bits of a rotated one
    plane_bytes: int
    ends: tuple[int, ...]  # of the eight kinds of rotated row; other rows count as even ones of 4
    site: bool  # whether it has a site's vectors, or only what rotated rows need

    @classmethod
    def of(cls, rows: Rows, which: np.ndarray | None = None, site: bool = False) -> "Layout":
        """Of the rows numbered in `which`, which rises, or of all."""
        count, size = rows.count, rows.nbytes
        kinds: tuple[int, ...] = 0, 0, 0, count, 0, 0, 0, 0
        if isinstance(rows, Rotated):
            kinds = rows.wide, rows.six, rows.five, rows.even - rows.refined, *rows.coded
        ends = tuple(accumulate(kinds))
        if which is not None:
            planes, count = rows.tensors(), len(which)
            size = sum(planes[name].shape[1] * len(places) for name, places in rows.pieces(which))
            ends = tuple(which.searchsorted(ends).tolist())
        return cls(type(rows), rows.length, count, rows.data.shape[1], size, ends, site)

    @property
    def rotated(self) -> bool:
        return self.kind.transformed

    @property
    def padded(self) -> int:
        """The length of a stored row."""
        return self.kind.padded(self.length)

    @property
    def vectors(self) -> tuple[int, int]:
        """How many floats it has for each row, and for each column."""
        if self.site:
            return 4, 2
        return (1, 1) if self.rotated else (0, 0)

    @property
    def offsets(self) -> tuple[int, int]:
        """In bytes: of the vectors by column, and of the planes. Those by row come first."""
        by_row, by_column = self.vectors
        columns = aligned(4 * by_row * self.count)
        return columns, columns + aligned(4 * by_column * self.padded)

    @property
    def nbytes(self) -> int:
        return self.offsets[1] + aligned(self.plane_bytes)
