"""What a recurrent layer remembers of one sequence.

Attention's cache can be cut at any token, but a recurrent state cannot. So the layer keeps its
state at a few positions: the last one, the one before the last step, and the checkpoints. Such a
snapshot is never changed. A step that fails therefore harms none, and forks share them.
"""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import NamedTuple

from hotcold.parts.common.operators import Handle

# A step of at most this many tokens keeps its inputs, and can be taken back token by token, as a
# rejected draft needs.
REPLAYABLE = 32

# Takes a snapshot, or None at position 0, and some of a step's tokens. Returns the one after them.
Recur = Callable[[Handle | None, slice], Handle]


def is_replayable(count: int) -> bool:
    """Whether a step of so many tokens should keep its inputs."""
    return 1 < count <= REPLAYABLE


class _Step(NamedTuple):
    start: int
    end: int
    replay: Recur


class Snapshots:
    def __init__(self) -> None:
        self.held: dict[int, Handle] = {}  # by the number of tokens that each has seen
        self.checkpoints: Collection[int] = ()  # the sequence's, which every layer follows
        self._last: _Step | None = None

    def reach(self, length: int) -> int:
        """The last position up to `length` from which a step could start."""
        if self._last and self._last.start <= length <= self._last.end:
            return length
        return max((position for position in self.held if position <= length), default=0)

    def at(self, position: int) -> Handle | None:
        """The snapshot at a position that it can reach."""
        if position == 0 or position in self.held:
            return self.held.get(position)
        if self._last is None or self.reach(position) != position:
            raise LookupError(f"a recurrent layer has no state for position {position}")
        start, _, replay = self._last
        return replay(self.held.get(start), slice(0, position - start))

    def advance(self, start: int, count: int, recur: Recur, replay: Recur | None) -> None:
        """Runs a step's tokens, stopping at each checkpoint. `replay` can later run them again."""
        self.settle(start)
        end = start + count
        stops = sorted(position for position in self.checkpoints if start < position < end)
        for first, last in pairwise([start, *stops, end]):
            self.held[last] = recur(self.held.get(first), slice(first - start, last - start))
        self._last = _Step(start, end, replay) if replay else None

    def settle(self, length: int) -> None:
        """Keeps only the snapshot at `length`, which it can reach, and the checkpoints before."""
        if length:
            self.held[length] = self.at(length)
        self._last = None
        self.prune(length)

    def prune(self, length: int) -> None:
        """As `settle`, but it computes nothing, and the last step can still be taken back."""
        if self._last and length <= self._last.start:
            self._last = None
        needed = (length, self._last.start if self._last else length)
        self.held = {
            position: snapshot
            for position, snapshot in self.held.items()
            if position in needed or (position < length and position in self.checkpoints)
        }

    def resume(self, length: int, snapshot: Handle) -> None:
        """Jumps ahead, to a snapshot that was made elsewhere."""
        self.held[length], self._last = snapshot, None
        self.prune(length)

    def share(self, other: "Snapshots", length: int) -> None:
        """Gives a new state what this one has of the first `length` tokens."""
        other.held = self.held | ({length: self.at(length)} if length else {})
        other.prune(length)
