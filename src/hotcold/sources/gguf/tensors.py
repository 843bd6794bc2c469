"""The tensors of a GGUF file, as floats or as rows that the engine can run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import gguf
import numpy as np

from hotcold.errors import ModelError
from hotcold.rows.base import Rows
from hotcold.rows.encode import exact_rows, quantized_rows
from hotcold.rows.plain import Plain
from hotcold.rows.published import from_gguf
from hotcold.rows.widths import Widths
from hotcold.sources.gguf.header import Header
from hotcold.sources.ranges import AnyArray, Index, Sliced, StoredArray, finite_values, slices
from hotcold.system.workers import for_each

FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, eq=False)
class Tensor:
    """Slicing gives rows as float32. A vector is one row."""

    where: str  # begins every message
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    data: AnyArray  # (rows, bytes) uint8

    @classmethod
    def at(cls, header: Header, name: str) -> "Tensor":
        """Still unread, once its type and extent are checked."""
        (shape, number, offset), where = header.entries[name], f"{header.path}: {name!r}"
        kind = readable_type(where, number)
        values, size = gguf.GGML_QUANT_SIZES[kind]  # of a block
        if not shape or 0 in shape or shape[-1] % values:
            raise ModelError(f"{where} cannot have the shape {shape} in {kind.name}")
        start, count = header.data_start + offset, math.prod(shape) // values * size
        if start + count > header.file.size:
            raise ModelError(
                f"{header.path} is cut short: it has {header.file.size:,} bytes, "
                f"and {name!r} ends at {start + count:,}"
            )
        rows = math.prod(shape[:-1])
        data = StoredArray(header.file, start, np.dtype(np.uint8), (rows, count // rows))
        return cls(where, kind, shape, data)

    def __getitem__(self, rows: Index | tuple[Index, slice]) -> np.ndarray:
        return self._columns(*rows) if isinstance(rows, tuple) else self._values(rows, rows)

    def take(self, rows: Index) -> "Tensor":
        """Some rows of a matrix, still in their type."""
        data = self.data[rows]
        return replace(self, shape=(len(data), self.shape[-1]), data=data)

    def entry(self, index: int | None) -> "Tensor":
        """One along its first axis, such as an expert's matrix, or with None all of it."""
        if index is None:
            return self
        rows, size = self.data.shape
        data = self.data.reshape(self.shape[0], rows // self.shape[0], size)[index]
        return replace(self, shape=self.shape[1:], data=data)

    def table(self) -> Rows:
        """`Plain` rows, which are read when they are decoded."""
        return Plain(cast(np.ndarray, Sliced(self.shape, self.__getitem__)))

    def rows(self) -> Rows:
        """Q4_0 as it is, floats as f16, and any other type in our own 8 bits."""
        if self.kind.name == "Q4_0":
            return stack_kept([self])
        if self.kind.name in FLOATS:
            return exact_rows(self.halves())
        matrix = cast(np.ndarray, self)  # only slices are taken of it
        return quantized_rows(matrix, Widths(eight=self.shape[0]))

    def halves(self) -> np.ndarray:
        """The matrix in float16."""
        values = np.empty(self.shape, np.float16)
        with np.errstate(over="ignore"):
            for rows in self.slices():
                values[rows] = self[rows]
        bits = values.view(np.uint16)  # NumPy's own float16 arithmetic is slow
        if any((bits[rows] & 0x7FFF).max() >= 0x7C00 for rows in self.slices()):
            raise self._not_finite()
        return values

    def slices(self) -> Iterator[slice]:
        return slices((len(self.data), self.shape[-1]))

    def _columns(self, rows: Index, columns: slice) -> np.ndarray:
        """Only the blocks that hold them are converted."""
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        first, end = columns.start // values, -(-columns.stop // values)
        blocks = self._values(rows, (rows, slice(first * size, end * size)))
        return blocks[:, columns.start - first * values : columns.stop - first * values]

    def _values(self, rows: Index, part: Index | tuple[Index, slice]) -> np.ndarray:
        """`part` has the bytes of these rows, or of some of their blocks."""

        def read() -> np.ndarray:
            return gguf.dequantize(np.ascontiguousarray(self.data[part]), self.kind)

        with np.errstate(all="ignore"):
            values = finite_values(read, self.data, rows)
        if values is None:
            raise self._not_finite()
        return values

    def _not_finite(self) -> ModelError:
        return ModelError(f"{self.where} holds NaN, infinity or a value too large for 16 bits")


def readable_type(where: str, number: int) -> gguf.GGMLQuantizationType:
    """The type with this number, if the gguf package can dequantize it."""
    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        raise ModelError(f"{where} has the unknown type {number}") from None
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise ModelError(f"{where} has the unsupported type {kind.name}") from None
    return kind


def stack(parts: Sequence[Tensor]) -> np.ndarray:
    """Several tensors, joined along their first axis, in one new float32 array."""
    whole = np.empty((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), np.float32)
    rest, pieces = whole.reshape(-1), []
    for part in parts:
        own, rest = np.split(rest, [math.prod(part.shape)])
        pieces += [(own.reshape(len(part.data), -1)[rows], part, rows) for rows in part.slices()]

    def convert(out: np.ndarray, part: Tensor, rows: slice) -> None:
        out[:] = part[rows]

    for_each(lambda piece: convert(*piece), pieces)
    return whole


def stack_kept(parts: Sequence[Tensor]) -> Rows:
    """The rows of several matrices of one type, Q4_0 or MXFP4, with their values as they are."""
    first = parts[0]
    blocks = [(part.where, np.asarray(part.data)) for part in parts]
    return from_gguf(first.kind.name, first.shape[1], blocks)


def by_input(parts: Sequence[Tensor]) -> Rows:
    """Several (outputs, inputs) matrices with a row for each input, in the formats of `rows`."""
    kinds, inputs = {part.kind.name for part in parts}, parts[0].shape[1]
    if kinds == {"Q4_0"}:
        return stack_kept(parts).transposed()
    if kinds.issubset(FLOATS):
        return exact_rows(np.concatenate([part.halves() for part in parts]).T)
    return quantized_rows(stack(parts).T, Widths(eight=inputs))
