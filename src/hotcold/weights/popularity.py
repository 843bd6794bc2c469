"""Which experts the next tokens are likely to pick, from those that earlier ones picked."""

import numpy as np

# An expert's recent share of picks shrinks by this for each token. The hot set differs from one
# text to the next, and on Granite this predicted the next picks better than recency did.
_DECAY = 0.97
# The weight of its share in the long run. Most experts were not picked recently, and only this
# tells the rare among them from the very rare. With more weight, Granite missed more often.
_LASTING = 0.3
_EXPECTED_TOKENS = 256  # what was expected at the start counts as so many tokens
# A step counts as this many tokens at most, so that a long prompt cannot flush the hot set.
_MOST_TOKENS = 4


def times_picked(picks: np.ndarray, experts: int) -> np.ndarray:
    """How often each expert is in `picks`, (tokens, picks). A pick of -1 is left out."""
    return np.bincount(picks.ravel() + 1, minlength=experts + 1)[1:]


class Popularity:
    """All its arrays are (layers, experts). One thread at a time counts, and any may read."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.worth = np.zeros(shape)  # of having each expert in RAM
        self._recent, self._lasting = np.zeros(shape), np.zeros(shape)
        self._expected = np.zeros(shape)  # the part of `_lasting` that no step has counted
        self._elsewhere = np.zeros(shape)  # picks that never came to the cache
        self._tokens = [0] * shape[0]  # by layer, since a step may fail halfway

    def expect(self, shares: np.ndarray) -> None:
        """Before any step: the share of tokens that is expected to pick each expert."""
        self._recent[:] = shares
        self._lasting[:] = self._expected[:] = shares * _EXPECTED_TOKENS
        self.worth[:] = (1 + _LASTING) * shares

    def count(self, layer: int, times: np.ndarray, tokens: int) -> None:
        """`times` says how many of a step's tokens picked each expert of this layer."""
        counted = min(tokens, _MOST_TOKENS)
        kept, recent, lasting = _DECAY**counted, self._recent[layer], self._lasting[layer]
        recent *= kept
        recent += times * ((1 - kept) / tokens)
        lasting += times * (counted / tokens)
        self._tokens[layer] += counted
        weight = _LASTING / (self._tokens[layer] + _EXPECTED_TOKENS)
        self.worth[layer] = recent + lasting * weight

    def count_elsewhere(self, layer: int, picks: np.ndarray) -> None:
        """Those of a step's picks, (tokens, picks), that a GPU ran, with -1 for the others. They
        need no RAM now, but may at the next start."""
        times = times_picked(picks, self.worth.shape[1])
        self._elsewhere[layer] += times * (min(len(picks), _MOST_TOKENS) / len(picks))

    def seen(self) -> tuple[np.ndarray, int]:
        """The picks that steps have counted, and the tokens that made them."""
        return self._lasting - self._expected + self._elsewhere, max(self._tokens, default=0)
