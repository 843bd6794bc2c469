"""Stand-ins for activations. What a part does with them is noted as a program's operators."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from hotcold.parts.common.batch import Batch
from hotcold.parts.common.tally import Tally
from hotcold.rows.base import Rows

ALL_TOKENS = slice(None)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Floats, (tokens, width), which get their memory when the program runs."""

    width: int
    wanted: bool  # whether it has only the tokens that go on to the head


class Operator(NamedTuple):
    # A method of `_native.Program`, or a function that ends the native list. That one gets the
    # step's batch, and then the arguments, with arrays in place of their symbols.
    action: str | Callable[..., None]
    arguments: tuple[Any, ...]
    tally: Tally | None  # of its layer
    layer: int | None = None  # whose state it needs


@dataclass
class Recording:
    operators: list[Operator] = field(default_factory=list)
    tables: dict[Matrix, Rows] = field(default_factory=dict)  # whose rows a step starts with
    made: dict[Matrix, Callable[[Batch], np.ndarray]] = field(default_factory=dict)  # likewise
    tally: Tally | None = None  # of the layer that is being recorded
    narrowed: bool = False  # to the tokens that go on to the head

    def new(self, width: int) -> "Symbol":
        return Symbol(self, Matrix(width, self.narrowed), 0, width)

    def add(
        self, action: str | Callable[..., None], *arguments: Any, layer: int | None = None
    ) -> None:
        self.operators.append(Operator(action, arguments, self.tally, layer))


@dataclass(frozen=True, eq=False)
class Symbol:
    """Some columns of a matrix. It has those operations of an array that parts use, and passes for
    one token, which stands for any number. A flag is the float 0 or 1."""

    recording: Recording
    matrix: Matrix
    first: int
    size: int

    def whole(self) -> "Symbol":
        """Itself, or if other columns lie between its rows, a copy."""
        if self.size == self.matrix.width:
            return self
        copy = self.recording.new(self.size)
        copy[:] = self
        return copy

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.size

    def __len__(self) -> int:
        return 1

    def __getitem__(self, key: slice | tuple[slice, slice]) -> "Symbol":
        tokens, columns = key if isinstance(key, tuple) else (key, slice(None))
        first, end, step = columns.indices(self.size)
        if tokens != ALL_TOKENS or step != 1:
            raise IndexError("a program takes all tokens, and neighbouring columns")
        return Symbol(self.recording, self.matrix, self.first + first, end - first)

    def __setitem__(self, key: slice | tuple[slice, slice], value: "Symbol") -> None:
        self.recording.add("copy", value, self[key])

    def __iadd__(self, other: "Symbol") -> Self:
        self._combine("add", other, self)
        return self

    def __imul__(self, other: "Symbol | float") -> Self:
        self._combine("multiply", other, self)
        return self

    def __mul__(self, other: "Symbol") -> "Symbol":
        return self._combine("multiply", other)

    def __sub__(self, other: "Symbol") -> "Symbol":
        return self._combine("subtract", other)

    def __lt__(self, other: float) -> "Symbol":
        return self._combine("less", other)

    def __gt__(self, other: float) -> "Symbol":
        return self._combine("greater", other)

    def __and__(self, other: "Symbol") -> "Symbol":
        return self._combine("multiply", other)

    def __invert__(self) -> "Symbol":
        return self < 0.5

    def _combine(self, kind: str, other: "Symbol | float", out: "Symbol | None" = None) -> "Symbol":
        out = self.recording.new(self.size) if out is None else out
        operands = (other, 0.0) if isinstance(other, Symbol) else (None, other)
        self.recording.add("combine", kind, self, *operands, out)
        return out


@dataclass(frozen=True)
class SparseFlags:
    """Stands for `Batch.sparse`. Steps with and without sparse tokens have a program each."""

    recording: Recording
    has_any: bool

    def any(self) -> bool:
        return self.has_any

    def __getitem__(self, key: object) -> Symbol:
        """As a column."""
        flags = self.recording.new(1)
        self.recording.add("flag_sparse", flags)
        return flags
