"""Guesses at a sequence's next tokens, looked up in its prompt and its reply so far.

The idea is Saxena's prompt lookup decoding: where the last tokens have occurred before, what
followed them then is likely to follow again.
"""

from collections.abc import Sequence
from typing import NamedTuple

LONGEST_DRAFT = 15  # tokens: with the real one before them, they make a step of 16
_LONGEST_MATCH = 12  # tokens; a longer one says little more, and counts as this long
_LEAST_CHANCE = 0.15  # no step gets a further token for so small a share of its cost
_PRIOR_TRIALS = 4  # what the assumed chances weigh against the measured ones
_MEMORY = 0.95  # what is left of a trial's weight after the next one at its match length


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, and every guess before it


class _HitRate:
    """How often the token after a match of one length has been the right one, lately."""

    def __init__(self, length: int) -> None:
        self._assumed = self.chance = length / (length + 3)
        self._hits = self._trials = 0.0

    def add(self, hit: bool) -> None:
        self._hits = _MEMORY * self._hits + (1 if hit else 0)
        self._trials = _MEMORY * self._trials + 1
        self.chance = (self._hits + _PRIOR_TRIALS * self._assumed) / (self._trials + _PRIOR_TRIALS)


class Drafter:
    """Every token tells whether the guess at it was right, so it learns without drafting."""

    def __init__(self, prompt: Sequence[int]) -> None:
        # A character for each token, because `str.find` searches at the speed of memory.
        self._text = "".join(map(chr, prompt))
        self._rates = {length: _HitRate(length) for length in range(1, _LONGEST_MATCH + 1)}
        # The last `_length` tokens also stand just before the position `_source`.
        self._length = self._source = 0

    def push(self, token: int) -> None:
        """Takes the token that was really picked."""
        self._text += chr(token)
        if self._length:
            hit = self._text[self._source] == self._text[-1]
            self._rates[self._length].add(hit)
            if hit:
                self._length, self._source = min(self._length + 1, _LONGEST_MATCH), self._source + 1
                return
        self._search()

    def guesses(self, most: int) -> list[Guess]:
        """The next tokens, as far as they have a chance worth a thought."""
        found: list[Guess] = []
        if not self._length:
            return found
        # A match may be so recent that the guesses run into themselves, and repeat.
        following = self._text[self._source : self._source + LONGEST_DRAFT]
        chance = 1.0
        for index in range(min(most, LONGEST_DRAFT)):
            chance *= self._rates[min(self._length + index, _LONGEST_MATCH)].chance
            if chance < _LEAST_CHANCE:
                break
            found.append(Guess(ord(following[index % len(following)]), chance))
        return found

    def _search(self) -> None:
        """Finds the longest end of the text that has occurred before, at its latest place."""
        text, self._length = self._text, 0
        end = len(text) - 1
        while self._length < _LONGEST_MATCH:
            start = text.rfind(text[-self._length - 1 :], 0, end)
            if start < 0:
                return
            self._length += 1
            self._source = end = start + self._length  # a longer match cannot end later
