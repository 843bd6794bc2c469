"""What every part knows about the tokens of the current step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hotcold.parts.common.operators import Array, Handle
from hotcold.rows.base import Rows

LayerStates = Iterable[Handle]  # what one layer keeps of each of a batch's sequences


class Span(NamedTuple):
    """Where one sequence lies in a batch of hidden states."""

    rows: slice
    start: int  # the position of its first token


@dataclass(frozen=True)
class Batch:
    """A step's tokens, one sequence after another."""

    sparse: Array  # (tokens,) bool, where the layer's backend reads it: the tokens that skip rows
    spans: Sequence[Span] = ()
    wanted: list[int] = field(default_factory=list)  # the tokens whose results the step returns
    tokens: Sequence[int] = ()
    earlier: Sequence[Sequence[int]] = ()  # for each span, its sequence's tokens before it

    def rows_of(self, table: Rows) -> Array:
        """Each token's row of a table that lies on the host."""
        return table.decode(np.array(self.tokens))

    def made_by(self, make: Callable[["Batch"], np.ndarray], width: int) -> Array:
        """What the host makes of the step's token ids alone, (tokens, width)."""
        return make(self)
