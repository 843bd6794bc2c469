"""Some of a matrix's rows, named but not yet copied."""

from dataclasses import dataclass, replace

import numpy as np

from hotcold.backends.gpu.layout import SCALE_ROWS, Layout
from hotcold.formats.rows import GROUP, Rows, encode_f16

Piece = tuple[np.ndarray, np.ndarray | slice]  # an array, and which of its rows


def take(rows: Rows, which: np.ndarray) -> Rows:
    """The rows numbered in `which`, which rises, as a matrix of their own."""
    if rows.format == "q4_0_t":  # a group's rows share their scales
        return encode_f16(rows.decode(which))
    if rows.format != "rotated":
        return replace(rows, data=rows.data[which])
    return rows.take(which)


@dataclass(frozen=True, eq=False)
class Chosen:
    """It stands for `take(rows, which)` on its way to a GPU."""

    rows: Rows
    which: np.ndarray

    @classmethod
    def of(cls, rows: "Rows | Chosen", which: np.ndarray | None = None) -> "Chosen":
        if isinstance(rows, Chosen):
            return rows
        if which is not None and rows.format == "q4_0_t":
            rows, which = take(rows, which), None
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
        if self.rows.format != "rotated":
            return Layout(self.rows.format, self.length, self.count, site=site)
        return Layout.of(self.rows, self.which, site)

    def planes(self) -> list[Piece]:
        """In the order in which they lie on a GPU."""
        rows, which, first = self.rows, self.which, 0
        pieces = [(rows.data, which)]
        if rows.format == "rotated":
            for plane in (rows.data[rows.count :], rows.thin6, rows.thin5):
                pieces.append(
                    (plane, which[(first <= which) & (which < first + len(plane))] - first)
                )
                first += len(plane)
        elif each := SCALE_ROWS.get(rows.format):
            groups = np.arange(each * (which[0] // GROUP), each * (which[-1] // GROUP + 1))
            pieces.append((rows.data, rows.count + groups))
        return [(plane, _run(places)) for plane, places in pieces if len(places)]


def _run(places: np.ndarray) -> np.ndarray | slice:
    """Neighbouring rows are copied faster than gathered ones."""
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last - first + 1 == len(places) else places
