"""Our own format: Hadamard-transformed rows, in even levels or a trellis code, of 2 to 8 bits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

import numpy as np

from hotcold.rows import rounding, trellis
from hotcold.rows.base import GROUP, Piece, ReadPiece, Rows, Shapes
from hotcold.rows.hadamard import hadamard
from hotcold.rows.packing import pad, unpack
from hotcold.rows.trellis import plane_bytes

_DECODED = 128  # trellis rows at a time, since their windows take 24 bytes a weight

# A plane's bits, itself, flags for those of some rows that it belongs to, and their places in it.
_Found = tuple[int, np.ndarray, np.ndarray, np.ndarray]


def _no_rows() -> np.ndarray:
    return np.empty((0, 0), np.uint8)


@dataclass(frozen=True, eq=False)
class Rotated(Rows):
    """Even rows of 8, 6, 5 and 4 bits, then trellis rows of 5, 4, 3 and 2, in that order.

    `data` has the high 4 bits of each even row, and then the low 4 of the 8-bit rows. The low bits
    of the others are in two thin planes. Only files of versions 1 and 2 have even rows of 5 or 4.
    """

    name = "rotated"
    cpu_operators = ("axpy", "dot")
    gpu_kernel = 3
    transformed = True
    multiple = 64

    scales: np.ndarray  # (count,)
    columns: np.ndarray  # (padded length,)
    thin6: np.ndarray = field(default_factory=_no_rows)  # (6-bit rows, bytes): their low 2 bits
    thin5: np.ndarray = field(default_factory=_no_rows)  # (5-bit rows, bytes): their low bit
    trellis5: np.ndarray = field(default_factory=_no_rows)  # these four: (rows, bytes)
    trellis4: np.ndarray = field(default_factory=_no_rows)
    trellis3: np.ndarray = field(default_factory=_no_rows)
    trellis2: np.ndarray = field(default_factory=_no_rows)

    @property
    def count(self) -> int:
        return len(self.scales)

    @property
    def kernel_rows(self) -> int:
        return self.count + self.wide

    @property
    def coded(self) -> tuple[int, ...]:
        """The numbers of trellis rows with 5, 4, 3 and 2 bits."""
        return tuple(map(len, self._trellises))

    @property
    def even(self) -> int:
        """The number of leading rows that have even levels."""
        return self.count - sum(self.coded)

    @property
    def wide(self) -> int:
        """The number of leading rows that have 8 bits."""
        return len(self.data) - self.even

    @property
    def six(self) -> int:
        return len(self.thin6)

    @property
    def five(self) -> int:
        return len(self.thin5)

    @property
    def refined(self) -> int:
        return self.wide + self.six + self.five

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in (self.data, self.thin6, self.thin5, *self._trellises))

    @property
    def row_scales(self) -> np.ndarray:
        return self.scales

    @property
    def column_scales(self) -> np.ndarray:
        return self.columns

    @property
    def _trellises(self) -> tuple[np.ndarray, ...]:
        return self.trellis5, self.trellis4, self.trellis3, self.trellis2

    def bits(self) -> np.ndarray:
        """(count,): the width of each row."""
        return self._by_kind([8, 6, 5, 4, *trellis.BITS])

    def _by_kind(self, values: Sequence[int]) -> np.ndarray:
        """(count,): from a value for each of the eight kinds of row."""
        even = self.wide, self.six, self.five, self.even - self.refined
        return np.repeat(values, [*even, *self.coded])

    def row_bytes(self) -> np.ndarray:
        sizes = self._by_kind([plane_bytes(self.length, b) for b in (4, 4, 4, 4, *trellis.BITS)])
        sizes[: self.refined] += self.low_bytes()
        return sizes

    def low_bytes(self) -> np.ndarray:
        sizes = [plane_bytes(self.length, bits) for bits in (4, 2, 1)]
        return np.repeat(sizes, [self.wide, self.six, self.five])

    def taken_bytes(self) -> np.ndarray:
        return np.asarray(self.row_bytes() + self.scales.itemsize)

    def pieces(self, which: np.ndarray) -> list[Piece]:
        low8, low6, low5 = (places for *_, places in self._low_planes(which))
        pieces = [
            ("rows", which[which < self.even]),
            ("rows", self.even + low8),
            ("thin6", low6),
            ("thin5", low5),
            *((f"trellis{bits}", places) for bits, _, _, places in self._trellis_planes(which)),
        ]
        return [(name, places) for name, places in pieces if len(places)]

    def take(self, which: np.ndarray, read: ReadPiece | None = None) -> "Rotated":
        places: dict[str, np.ndarray] = {}
        for name, more in self.pieces(which):
            places[name] = np.concatenate([places[name], more]) if name in places else more
        stored = self.tensors()
        planes = {name: read(name, at) if read else stored[name][at] for name, at in places.items()}
        scales = {"scales": self.scales[which], "columns": self.columns}
        return self.of_tensors(self.length, scales | planes)

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        which = np.arange(self.count) if which is None else which
        values = hadamard(self.levels(which)) * self.scales[which, None] * self.columns
        return np.ascontiguousarray(values[:, : self.length])

    def axpy(self, x: np.ndarray, coarse: np.ndarray | None = None) -> np.ndarray:
        kinds = [*rounding.EVEN_KINDS, *(rounding.Kind(trellis.CENTRES[b]) for b in trellis.BITS)]
        each = self._by_kind(range(len(kinds)))[::GROUP]  # the kind of each group
        numbers = np.arange(len(each))
        spans = np.where(GROUP * numbers < self.even, -numbers, numbers // rounding.SPAN + each)
        kind = rounding.Kind(*np.array(kinds)[each].T)
        multipliers = rounding.round_multipliers(x * self.scales, kind, spans)
        sums = multipliers @ self.levels(np.arange(self.count))
        if coarse is not None:
            sums -= (multipliers * coarse)[:, : self.refined] @ self.low_levels()
        return np.ascontiguousarray((hadamard(sums) * self.columns)[:, : self.length])

    def dot(self, x: np.ndarray) -> np.ndarray:
        # An even row's low bits get a sum of their own. All trellis rows count as the widest.
        kind = rounding.NIBBLES if self.even == self.count else rounding.Kind(trellis.CENTRES[5])
        rotated = rounding.round_multipliers(hadamard(pad(x, 64) * self.columns), kind)
        return np.asarray(rotated @ self.levels(np.arange(self.count)).T * self.scales)

    def levels(self, which: np.ndarray) -> np.ndarray:
        """Rows in units of their scales: from +-0.5, in steps of 1."""
        levels = np.empty((len(which), len(self.columns)), np.float32)
        if (even := which < self.even).any():
            levels[even] = unpack(self.data[which[even]], 32) - np.float32(7.5)
            for bits, plane, chosen, places in self._low_planes(which):
                if len(places):
                    low = self._low_levels(plane[places], bits)
                    levels[chosen] = 2**bits * levels[chosen] + low
        for bits, plane, chosen, places in self._trellis_planes(which):
            targets = np.flatnonzero(chosen)
            for first in range(0, len(places), _DECODED):
                part = slice(first, first + _DECODED)
                levels[targets[part]] = trellis.levels(plane[places[part]], bits, len(self.columns))
        return levels

    def low_levels(self) -> np.ndarray:
        """(refined, padded length): the part of `levels` that comes from the low bits."""
        planes = self._low_planes(np.arange(self.refined))
        parts = [self._low_levels(plane, bits) for bits, plane, _, _ in planes if len(plane)]
        return np.concatenate([np.empty((0, len(self.columns)), np.float32), *parts])

    def _low_planes(self, which: np.ndarray) -> Iterator[_Found]:
        planes = self.data[self.even :], self.thin6, self.thin5
        return _find(which, 0, (4, 2, 1), planes)

    def _trellis_planes(self, which: np.ndarray) -> Iterator[_Found]:
        """Only those that have any of the rows."""
        planes = {
            b: plane for b, plane in zip(trellis.BITS, self._trellises, strict=True) if len(plane)
        }
        found = _find(which, self.even, list(planes), list(planes.values()))
        return (each for each in found if len(each[-1]))

    def _low_levels(self, plane: np.ndarray, bits: int) -> np.ndarray:
        middle = np.float32((2**bits - 1) / 2)
        levels: np.ndarray = unpack(plane, 32, bits)[:, : len(self.columns)] - middle
        return levels

    def tensors(self) -> dict[str, np.ndarray]:
        planes = {"rows": self.data, "thin6": self.thin6, "thin5": self.thin5}
        planes |= {f"trellis{b}": p for b, p in zip(trellis.BITS, self._trellises, strict=True)}
        stored = {name: plane for name, plane in planes.items() if len(plane)}
        return {"scales": self.scales, "columns": self.columns} | stored

    @classmethod
    def of_tensors(cls, length: int, tensors: Mapping[str, np.ndarray]) -> Self:
        no_even_rows = np.empty((0, plane_bytes(length, 4)), np.uint8)
        return super().of_tensors(length, {"rows": no_even_rows, **tensors})

    @classmethod
    def shapes(
        cls,
        count: int,
        length: int,
        wide: int = 0,
        six: int = 0,
        five: int = 0,
        coded: Sequence[int] = (0, 0, 0, 0),
    ) -> Shapes:
        """Rows that the arguments leave over have 4 even bits."""
        planes = {"rows": (count - sum(coded) + wide, 4), "thin6": (six, 2), "thin5": (five, 1)}
        planes |= {f"trellis{b}": (rows, b) for b, rows in zip(trellis.BITS, coded, strict=True)}
        stored = {name: (n, plane_bytes(length, bits)) for name, (n, bits) in planes.items() if n}
        return {"scales": (count,), "columns": (cls.padded(length),), **stored}

    def well_formed(self) -> bool:
        kinds = self.wide, self.six, self.five, self.even - self.refined, *self.coded
        shapes = self.shapes(self.count, self.length, self.wide, self.six, self.five, self.coded)
        whole = min(kinds) >= 0 and between_groups(list(accumulate(kinds)), self.count)
        return whole and self.has_shapes(shapes)


def between_groups(ends: Sequence[int], count: int) -> bool:
    """Whether the rows of each width end with a whole group, or with the matrix."""
    return all(end == count or (0 <= end < count and end % GROUP == 0) for end in ends)


def _find(
    which: np.ndarray, first: int, bits: Sequence[int], planes: Sequence[np.ndarray]
) -> Iterator[_Found]:
    """The rows of `which` in each of some planes that follow one another from row `first`."""
    for width, plane in zip(bits, planes, strict=True):
        chosen = (first <= which) & (which < first + len(plane))
        yield width, plane, chosen, which[chosen] - first
        first += len(plane)
