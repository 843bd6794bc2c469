"""Our own format: Hadamard-transformed rows in even levels, of 8, 6, 5 and 4 bits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from hotcold.rows import rounding
from hotcold.rows.base import GROUP, Piece, ReadPiece, Rows, Shapes
from hotcold.rows.hadamard import hadamard
from hotcold.rows.packing import pack, pad, unpack

# By bits, in units of the RMS: the step of the even levels that fit a Gaussian best.
_STEPS = {4: 0.335, 5: 0.188, 6: 0.104}
# The same for rows whose low bits often go unread: a smaller range suits their high 4 bits.
_CLIPPED_STEPS = {4: 0.335, 5: 0.182, 6: 0.096}
_CLIP = 3.3  # of the RMS: a third less squared error at 4 bits, for a few times the tiny one at 8
_CHUNK = 1 << 18  # elements encoded at a time, to stay in the cache


def _no_rows() -> np.ndarray:
    return np.empty((0, 0), np.uint8)


@dataclass(frozen=True, eq=False)
class Rotated(Rows):
    """Rows have 8, 6, 5 and 4 bits, in that order. `data` has the high 4 bits of each, and then
    the low 4 of the 8-bit rows. The low bits of the others are in two thin planes."""

    name = "rotated"
    cpu_operators = ("axpy", "dot")
    gpu_kernel = 3
    transformed = True
    multiple = 64

    scales: np.ndarray  # (count,)
    columns: np.ndarray  # (padded length,)
    thin6: np.ndarray = field(default_factory=_no_rows)  # (6-bit rows, bytes): their low 2 bits
    thin5: np.ndarray = field(default_factory=_no_rows)  # (5-bit rows, bytes): their low bit

    @property
    def count(self) -> int:
        return len(self.scales)

    @property
    def kernel_rows(self) -> int:
        return len(self.data)

    @property
    def wide(self) -> int:
        """The number of leading rows that have 8 bits."""
        return len(self.data) - self.count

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
        return self.data.nbytes + self.thin6.nbytes + self.thin5.nbytes

    @property
    def row_scales(self) -> np.ndarray:
        return self.scales

    @property
    def column_scales(self) -> np.ndarray:
        return self.columns

    def bits(self) -> np.ndarray:
        """(count,): the width of each row."""
        return np.repeat([8, 6, 5, 4], [self.wide, self.six, self.five, self.count - self.refined])

    def row_bytes(self) -> np.ndarray:
        sizes = np.full(self.count, self.data.shape[1])
        sizes[: self.refined] += self.low_bytes()
        return sizes

    def low_bytes(self) -> np.ndarray:
        sizes = [plane.shape[1] for plane in (self.data, self.thin6, self.thin5)]
        return np.repeat(sizes, [self.wide, self.six, self.five])

    def taken_bytes(self) -> np.ndarray:
        return np.asarray(self.row_bytes() + self.scales.itemsize)

    def pieces(self, which: np.ndarray) -> list[Piece]:
        low8, low6, low5 = (places for *_, places in self._low_planes(which))
        pieces = ("rows", self.count + low8), ("thin6", low6), ("thin5", low5)
        return [("rows", which), *((name, places) for name, places in pieces if len(places))]

    def take(self, which: np.ndarray, read: ReadPiece | None = None) -> "Rotated":
        places: dict[str, np.ndarray] = {}
        for name, more in self.pieces(which):
            places[name] = np.concatenate([places[name], more]) if name in places else more
        stored = self.tensors()
        planes = {name: read(name, at) if read else stored[name][at] for name, at in places.items()}
        scales = {"scales": self.scales[which], "columns": self.columns}
        return self.of_tensors(self.length, scales | planes)

    @property
    def has_planes(self) -> bool:
        return self.wide == self.count

    def planes(self) -> tuple["Rotated", "Rotated"]:
        high = replace(self, data=self.data[: self.count], scales=16 * self.scales)
        return high, replace(self, data=self.data[self.count :])

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        which = np.arange(self.count) if which is None else which
        values = hadamard(self.levels(which)) * self.scales[which, None] * self.columns
        return np.ascontiguousarray(values[:, : self.length])

    def axpy(self, x: np.ndarray, coarse: np.ndarray | None = None) -> np.ndarray:
        multipliers = rounding.round_multipliers(x * self.scales, self.bits())
        sums = multipliers @ self.levels(np.arange(self.count))
        if coarse is not None:
            sums -= (multipliers * coarse)[:, : self.refined] @ self.low_levels()
        return np.ascontiguousarray((hadamard(sums) * self.columns)[:, : self.length])

    def dot(self, x: np.ndarray) -> np.ndarray:
        rotated = rounding.round_multipliers(hadamard(pad(x, 64) * self.columns))
        return np.asarray(rotated @ self.levels(np.arange(self.count)).T * self.scales)

    def levels(self, which: np.ndarray) -> np.ndarray:
        """Rows in units of their scales: +-0.5 to +-7.5, or to +-127.5 for 8 bits."""
        levels: np.ndarray = unpack(self.data[which], 32) - np.float32(7.5)
        for bits, plane, chosen, places in self._low_planes(which):
            if len(places):
                low = self._low_levels(plane[places], bits)
                levels[chosen] = 2**bits * levels[chosen] + low
        return levels

    def low_levels(self) -> np.ndarray:
        """(refined, padded length): the part of `levels` that comes from the low bits."""
        planes = self._low_planes(np.arange(self.refined))
        parts = [self._low_levels(plane, bits) for bits, plane, _, _ in planes if len(plane)]
        return np.concatenate([np.empty((0, len(self.columns)), np.float32), *parts])

    def _low_planes(
        self, which: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """For each plane of low bits: its bits, itself, flags for the rows in `which` that it
        belongs to, and their places in it."""
        first = 0
        for bits, plane in ((4, self.data[self.count :]), (2, self.thin6), (1, self.thin5)):
            chosen = (first <= which) & (which < first + len(plane))
            yield bits, plane, chosen, which[chosen] - first
            first += len(plane)

    def _low_levels(self, plane: np.ndarray, bits: int) -> np.ndarray:
        middle = np.float32((2**bits - 1) / 2)
        levels: np.ndarray = unpack(plane, 32, bits)[:, : len(self.columns)] - middle
        return levels

    def tensors(self) -> dict[str, np.ndarray]:
        thin = {"thin6": self.thin6, "thin5": self.thin5}
        always = {"scales": self.scales, "columns": self.columns, "rows": self.data}
        return always | {name: plane for name, plane in thin.items() if len(plane)}

    @classmethod
    def shapes(cls, count: int, length: int, wide: int = 0, six: int = 0, five: int = 0) -> Shapes:
        padded = cls.padded(length)
        always = {"scales": (count,), "columns": (padded,), "rows": (count + wide, padded // 2)}
        thin = {"thin6": (six, _plane_bytes(length, 2)), "thin5": (five, _plane_bytes(length, 1))}
        return always | {name: shape for name, shape in thin.items() if shape[0]}

    def well_formed(self) -> bool:
        shapes = self.shapes(self.count, self.length, self.wide, self.six, self.five)
        ends = [self.wide, self.wide + self.six, self.refined]
        return _between_groups(ends, self.count) and self.has_shapes(shapes)

    @classmethod
    def encode(
        cls,
        matrix: np.ndarray,
        wide: int,
        *,
        six: int = 0,
        five: int = 0,
        inputs: np.ndarray | None = None,
        clipped_from: int | None = None,
        sizes: np.ndarray | None = None,
        feedback: np.ndarray | None = None,
    ) -> "Rotated":
        """`wide` rows of 8 bits, `six` of 6, `five` of 5, and the others of 4.

        For `dot`, `inputs` is the RMS of what meets each column: more of it gives finer steps.
        Rows from `clipped_from` on give up their largest values, which suits their high 4 bits.
        `sizes` take the place of the columns' RMS, and so set the size of each one's error.
        With `feedback`, (count, count), row r also carries `feedback[r, s]` times the error of
        each row s of an earlier group.
        """
        count, length = matrix.shape
        ends = [wide, wide + six, wide + six + five]
        if not _between_groups(ends, count):
            raise ValueError(f"{count} rows cannot change their width at rows {ends}")
        step = max(1, _CHUNK // length) if feedback is None else GROUP
        sizes = _column_sizes(matrix, step) if sizes is None else pad(sizes[None], 64)[0]
        # Random signs keep a row that resembles a Hadamard row from collapsing into one value.
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(sizes))
        if inputs is not None:  # this balance makes the products' squared error least
            sizes[:length] = np.sqrt(sizes[:length] / (inputs + 0.01 * inputs.mean() + 1e-20))
        columns = signs * sizes
        inverse = np.divide(1, columns, out=np.zeros_like(columns), where=columns != 0)

        data = np.empty((count + wide, len(columns) // 2), np.uint8)
        thin6 = np.empty((six, _plane_bytes(length, 2)), np.uint8)
        thin5 = np.empty((five, _plane_bytes(length, 1)), np.uint8)
        scales = np.empty(count, np.float32)
        errors = np.empty((0 if feedback is None else count, len(columns)), np.float32)
        clipped_from = count if clipped_from is None else clipped_from
        low_planes = {8: data[count:], 6: thin6, 5: thin5}
        for bits, start, stop in zip((8, 6, 5, 4), [0, *ends], [*ends, count], strict=True):
            middle = min(max(clipped_from, start), stop)
            cuts = [*range(start, middle, step), *range(middle, stop, step), stop]
            for first, end in pairwise(cuts):
                rows = slice(first, end)
                values = hadamard(pad(matrix[rows], 64) * inverse)
                if feedback is not None:
                    errors[rows] = values
                    values += feedback[rows, :first] @ errors[:first]
                codes, scales[rows] = _round(values, bits, clipped=first >= clipped_from)
                if feedback is not None:
                    errors[rows] -= (codes - np.float32(2**bits - 1) / 2) * scales[rows, None]
                if low := bits - 4:
                    low_planes[bits][first - start : end - start] = pack(codes & (2**low - 1), low)
                    codes >>= low
                data[rows] = pack(codes, 4)
        return cls(length, data, scales, columns, thin6, thin5)


def _between_groups(ends: list[int], count: int) -> bool:
    """Whether the rows of each width end with a whole group, or with the matrix."""
    return all(end == count or (0 <= end < count and end % GROUP == 0) for end in ends)


def _plane_bytes(length: int, bits: int) -> int:
    """Of one row's part in a plane of 4, 2 or 1 bits: whole runs of 32 bytes."""
    return 32 * -(-length * bits // 256)


def _column_sizes(matrix: np.ndarray, step: int) -> np.ndarray:
    """The RMS of each, padded. The matrix may be one that gives only slices."""
    parts = (pad(matrix[first : first + step], 64) for first in range(0, matrix.shape[0], step))
    return np.asarray(np.sqrt(sum(np.einsum("rc,rc->c", p, p) for p in parts) / matrix.shape[0]))


def _round(values: np.ndarray, bits: int, clipped: bool) -> tuple[np.ndarray, np.ndarray]:
    """Codes of `bits`, and one scale a row. Unless clipped, 8-bit codes cover every value."""
    levels = 2**bits
    rms = np.sqrt(np.einsum("rc,rc->r", values, values) / values.shape[1])
    if bits < 8:
        scales = (_CLIPPED_STEPS if clipped else _STEPS)[bits] * rms
    else:
        peaks = np.abs(values).max(axis=1)
        scales = (np.minimum(peaks, _CLIP * rms) if clipped else peaks) / (levels / 2)
    values /= np.where(scales > 0, scales, 1)[:, None]
    values += levels / 2
    return np.clip(values, 0, levels - 1, out=values).astype(np.uint8), scales
