"""What every row format answers. docs/format.md has their layouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

GROUP = 32  # rows whose int8 multipliers share a scale; rows of one width come in whole groups
_ZERO = np.uint8(0)

Shapes = dict[str, tuple[int, ...]]  # by the tensors' names
Piece = tuple[str, np.ndarray]  # a tensor's name, and the numbers of some of its rows
ReadPiece = Callable[[str, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Rows(ABC):
    """A matrix of `count` rows of `length` values. The defaults suit a format that keeps each row
    in one row of `data`, and whose products round nothing."""

    name: ClassVar[str]  # in packed files, and of its kernels in csrc/
    cpu_operators: ClassVar[tuple[str, ...]] = ()  # those that have a kernel, of "axpy" and "dot"
    gpu_kernel: ClassVar[int | None] = None  # the Triton kernels' FORMAT, if they read it
    published: ClassVar[bool] = False  # whether its source quantized it, so that it is kept as is
    separable: ClassVar[bool] = True  # whether `take` keeps the format
    transformed: ClassVar[bool] = False  # whether a product has a transform as a step of its own
    multiple: ClassVar[int] = 32  # of columns, to which rows are padded

    length: int
    data: np.ndarray  # (stored rows, bytes) uint8: the tensor "rows"

    @abstractmethod
    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        """The rows numbered in `which`, or all of them, as float32."""

    def axpy(self, x: np.ndarray, coarse: np.ndarray | None = None) -> np.ndarray:
        """The sum of the rows, each times its value in x, rounded as the CPU's kernels round.

        `coarse`, shaped as x, flags the values that do not meet the low bits of their row.
        """
        return np.asarray(x @ self.decode())

    def dot(self, x: np.ndarray) -> np.ndarray:
        """Each row's product with each of x, rounded as the CPU's kernels round."""
        return np.asarray(x @ self.decode().T)

    @property
    def count(self) -> int:
        return len(self.data)

    @property
    def kernel_rows(self) -> int:
        """As kernels count them, which may sum one row as two."""
        return self.count

    @property
    def refined(self) -> int:
        """The number of leading rows that have low bits, which a small input may leave unread."""
        return 0

    @property
    def nbytes(self) -> int:
        """Without the row and column scales."""
        return self.data.nbytes

    @property
    def row_scales(self) -> np.ndarray | None:
        """(count,) float32."""
        return None

    @property
    def column_scales(self) -> np.ndarray | None:
        """(padded length,) float32."""
        return None

    def row_bytes(self) -> np.ndarray:
        """(count,): each row's part of `nbytes`."""
        return np.full(self.count, self.nbytes // self.count)

    def low_bytes(self) -> np.ndarray:
        """(refined,): the size of each row's low bits."""
        return np.zeros(0, np.int64)

    def taken_bytes(self) -> np.ndarray:
        """(count,): the size of each row after `take`, with any scale."""
        return self.row_bytes()

    def pieces(self, which: np.ndarray) -> list[Piece]:
        """Where the bits lie of the rows numbered in `which`, which rises."""
        return [("rows", which)]

    def take(self, which: np.ndarray, read: ReadPiece | None = None) -> "Rows":
        """The rows numbered in `which`, which rises, as a matrix of their own. `read` fetches
        their pieces, if those are not in memory."""
        return replace(self, data=read("rows", which) if read else self.data[which])

    def transposed(self) -> "Rows":
        """The same values with a row for each column, so that an input can skip its weights."""
        raise TypeError(f"{self.name} rows have no transposed form")

    def tensors(self) -> dict[str, np.ndarray]:
        """What is stored, in order: any scales in float32, then the bits in uint8."""
        return {"rows": self.data}

    @classmethod
    def of_tensors(cls, length: int, tensors: Mapping[str, np.ndarray]) -> Self:
        others = dict(tensors)
        return cls(length, others.pop("rows"), **others)

    @classmethod
    def shapes(cls, count: int, length: int) -> Shapes:
        """Of the tensors of a matrix of this size."""
        raise TypeError(f"{cls.name} rows are never stored")

    def well_formed(self) -> bool:
        return self.has_shapes(self.shapes(self.count, self.length))

    def has_shapes(self, shapes: Shapes) -> bool:
        return {name: tensor.shape for name, tensor in self.tensors().items()} == shapes

    @classmethod
    def blank(cls, count: int, length: int, **widths: Any) -> Self:
        """A matrix with the sizes of a real one, and no memory behind its bits."""
        tensors = {  # vectors are scales, and the others bits
            name: np.ones(shape, np.float32) if len(shape) == 1 else np.broadcast_to(_ZERO, shape)
            for name, shape in cls.shapes(count, length, **widths).items()
        }
        return cls.of_tensors(length, tensors)

    @classmethod
    def padded(cls, length: int) -> int:
        return length + -length % cls.multiple
