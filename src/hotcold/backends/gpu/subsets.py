"""Some of a matrix's rows, named but not yet copied."""

from dataclasses import dataclass

import numpy as np

from hotcold.backends.gpu.layout import Layout
from hotcold.rows.base import Rows

Piece = tuple[np.ndarray, np.ndarray | slice]  # an array, and which of its rows


@dataclass(frozen=True, eq=False)
class Chosen:
    """It stands for `rows.take(which)` on its way to a GPU."""

    rows: Rows
    which: np.ndarray

    @classmethod
    def of(cls, rows: "Rows | Chosen", which: np.ndarray | None = None) -> "Chosen":
        if isinstance(rows, Chosen):
            return rows
        if which is not None and not rows.separable:
            rows, which = rows.take(which), None
        return cls(rows, np.arange(rows.count) if which is None else which)

    @property
    def count(self) -> int:
        return len(self.which)

    @property
    def length(self) -> int:
        return self.rows.length

    def part(self, span: slice) -> "Chosen":
        """Where rows share scales, the span must hold whole groups."""
        return Chosen(self.rows, self.which[span])

    def layout(self, site: bool = False) -> Layout:
        return Layout.of(self.rows, self.which, site)

    def planes(self) -> list[Piece]:
        """In the order in which they lie on a GPU."""
        planes, pieces = self.rows.tensors(), self.rows.pieces(self.which)
        return [(planes[name], _run(places)) for name, places in pieces if len(places)]


def _run(places: np.ndarray) -> np.ndarray | slice:
    """Neighbouring rows are copied faster than gathered ones."""
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last - first + 1 == len(places) else places
