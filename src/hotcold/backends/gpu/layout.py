"""How a matrix lies in a GPU's memory: its vectors, then its planes, in one block.

Placement counts bytes by this, so it imports no PyTorch.
"""

from typing import NamedTuple

import numpy as np

from hotcold.backends.gpu import aligned
from hotcold.formats.rows import GROUP, Rows, plane_bytes

SCALE_ROWS = {"q4_0_t": 4, "mxfp4_t": 2}  # the room that a group's scales take, after all rows


class Layout(NamedTuple):
    format: str
    length: int
    count: int  # type: ignore[assignment]  # of rows; no one calls tuple.count
    wide: int = 0  # the leading rows that have 8 bits, which those of 6 and of 5 bits follow
    six: int = 0
    five: int = 0
    site: bool = False  # whether it has a site's vectors, or only what rotated rows need

    @classmethod
    def of(cls, rows: Rows, which: np.ndarray | None = None, site: bool = False) -> "Layout":
        """Of the rows numbered in `which`, which rises, or of all."""
        if which is None:
            return cls(rows.format, rows.length, rows.count, rows.wide, rows.six, rows.five, site)
        if rows.format == "q4_0_t":  # its rows share scales, so a choice of them is held in f16
            return cls("f16", rows.length, len(which), site=site)
        ends = which.searchsorted([0, rows.wide, rows.wide + rows.six, rows.refined])
        wide, six, five = np.diff(ends).tolist()
        return cls(rows.format, rows.length, len(which), wide, six, five, site)

    @property
    def rotated(self) -> bool:
        return self.format == "rotated"

    @property
    def padded(self) -> int:
        """The length of a stored row."""
        return self.length + -self.length % (32 if self.format in ("f16", "q4_0") else 64)

    @property
    def row_bytes(self) -> int:
        """Of a row in the first plane."""
        padded = self.padded
        return {"f16": 2 * padded, "q4_0": padded // 32 * 18}.get(self.format, padded // 2)

    @property
    def plane_bytes(self) -> int:
        if scales := SCALE_ROWS.get(self.format):
            return self.count // GROUP * (GROUP + scales) * self.row_bytes
        thin = self.six * plane_bytes(self.length, 2) + self.five * plane_bytes(self.length, 1)
        return (self.count + self.wide) * self.row_bytes + thin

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
