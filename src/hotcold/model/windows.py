"""Gives back the memory of keys and values that have slid out of their layers' window.

A sequence can then go back only to where the window before it is still held: a little way from its
end, or to a checkpoint. So this follows a sequence as a recurrent layer's snapshots do.
"""

from collections.abc import Collection, Sequence

import numpy as np

from hotcold.backends.cpu import PAGE, release_pages

WINDOW_CHECKPOINTS = 4  # of one sequence; each holds a window
RECENT = 256  # tokens that can always be taken back, as a rejected draft or a stop string needs
_NEAR = 4  # pages of keys and values, which together take at least Apple's page of 16 KB


def most_held(window: int) -> int:
    """The positions that one sequence holds between steps, however long it is."""
    return (WINDOW_CHECKPOINTS + 1) * (window + 3 * PAGE) + RECENT


class Windows:
    def __init__(
        self,
        layers: Sequence[np.ndarray],
        sliding: Sequence[int],
        capacity: int,
        window: int,
        checkpoints: Collection[int],
    ) -> None:
        """`layers` has the states of a sequence on the CPU. `sliding` says which are windows."""
        self._layers, self._sliding = layers, sliding
        self._window, self._checkpoints = window, checkpoints
        self.lost = np.zeros(-(-capacity // PAGE), bool)  # by page
        self._trimmed = 0  # the page on which the sequence ended then

    def reach(self, length: int) -> int:
        """The last position up to `length` from which a step could start."""
        while True:
            pages = self._seen_from(length, length)
            if not len(lost := np.flatnonzero(self.lost[pages])):
                return length
            length = (pages.start + int(lost[0])) * PAGE

    def cut(self, length: int, end: int) -> None:
        """For a sequence that goes back from `end`. Its later pages will be written again."""
        first, last = -(-length // PAGE), -(-end // PAGE)
        if first < last:  # or they would be held beside the next windows
            beyond = np.arange(len(self.lost)) >= first
            for cache in self._caches:
                release_pages(cache, beyond)
        self.lost[first:] = False

    def inherit(self, other: "Windows", length: int) -> None:
        """For a fork of another sequence's first `length` tokens."""
        pages = -(-length // PAGE)
        self.lost[:pages] = other.lost[:pages]

    def jump(self, length: int, filled: int) -> None:
        """For a sequence of `length` tokens, whose pages were filled from position `filled` on."""
        self.lost[length // PAGE : filled // PAGE] = True
        self.lost[filled // PAGE :] = False

    def release_unused(self, length: int) -> None:
        """Of pages that were filled ahead of the sequence, those that it has not come to hold."""
        beyond = np.arange(len(self.lost)) >= -(-length // PAGE)
        for cache in self._caches:
            release_pages(cache, self.lost | beyond)

    def has_lost_pages(self, layer: int) -> bool:
        return layer in self._sliding and bool(self.lost.any())

    def copy_held(self, layer: int, target: np.ndarray, length: int) -> None:
        """Copies a layer's first `length` tokens, but no lost page, which would take memory."""
        for page in np.flatnonzero(~self.lost[: -(-length // PAGE)]):
            target[page] = self._layers[layer][page]

    def trim(self, length: int) -> None:
        if length // PAGE == self._trimmed:
            return
        self._trimmed, unneeded = length // PAGE, np.ones(len(self.lost), bool)
        unneeded[self._seen_from(length - RECENT, length).start :] = False
        for position in self._checkpoints:  # with a few more, such as a prompt's last token
            unneeded[self._seen_from(position, position + PAGE)] = False
        newly = unneeded & ~self.lost
        self.lost |= newly
        # A page of memory is freed only whole, and may lie across several of ours.
        near = np.convolve(newly, np.ones(2 * _NEAR + 1, bool))[_NEAR:-_NEAR]
        for cache in self._caches:
            release_pages(cache, self.lost & near)

    @property
    def _caches(self) -> list[np.ndarray]:
        return [self._layers[index] for index in self._sliding]

    def _seen_from(self, first: int, last: int) -> slice:
        """The earlier pages that tokens from position `first` to `last` attend to."""
        return slice(max(0, first - self._window + 1) // PAGE, -(-last // PAGE))
