"""A table with rows for runs of tokens, and how a token finds its rows there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.specs import check_fields

MOST_HEADS, LONGEST_NGRAM, MOST_ROWS = 1024, 16, 1 << 40


@dataclass(frozen=True)
class NGramTable:
    """Each head hashes the token and a few before it to one of its own rows. The first heads take
    two tokens, as many others take three, and so on.

    Such a table can be larger than the rest of its model, so it is never in memory.
    """

    # For the token, and for each one further back. The hash is the XOR of their products.
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]  # each head's rows, which follow those of the head before
    length: int  # of a row
    end_token: int = 0  # it stands for any token before the start, or before another end token

    def __post_init__(self) -> None:
        check_fields(self)
        if not 2 <= self.longest <= LONGEST_NGRAM or min(self.multipliers) < 0:
            raise ModelError(f"n-grams need 2 to {LONGEST_NGRAM} multipliers, none below 0")
        if not 0 < self.heads <= MOST_HEADS or self.heads % (self.longest - 1):
            raise ModelError(f"{self.heads} heads do not fit n-grams of {self.longest} tokens")
        if min(self.sizes) < 1 or self.count > MOST_ROWS:
            raise ModelError(f"the heads of a table of n-grams cannot have {self.sizes!s:.60} rows")

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def heads(self) -> int:
        return len(self.sizes)

    @cached_property
    def count(self) -> int:
        return sum(self.sizes)

    @property
    def weights(self) -> int:
        return self.count * self.length

    def numbers(self, tokens: Sequence[int], earlier: Sequence[int] = ()) -> np.ndarray:
        """(tokens, heads): the rows for these tokens, which follow the `earlier` ones."""
        back = self.longest - 1
        before = [*[self.end_token] * back, *earlier[-back:]][-back:]
        ids = np.array([*before, *tokens], np.int64)
        hashes, ended = [ids[back:] * self.multipliers[0]], np.zeros(len(tokens), bool)
        for distance, multiplier in enumerate(self.multipliers[1:], 1):
            shifted = ids[back - distance : len(ids) - distance]
            ended |= shifted == self.end_token
            hashes.append(hashes[-1] ^ np.where(ended, self.end_token, shifted) * multiplier)
        sizes = np.array(self.sizes)
        by_head = np.repeat(np.stack(hashes[1:], axis=1), self.heads // back, axis=1)
        return np.asarray(by_head % sizes + (np.cumsum(sizes) - sizes))

    def numbers_in(self, batch: Batch) -> np.ndarray:
        """The same for all of a step's tokens."""
        sequences = zip(batch.spans, batch.earlier, strict=True)
        return np.concatenate([self.numbers(batch.tokens[s.rows], old) for s, old in sequences])
