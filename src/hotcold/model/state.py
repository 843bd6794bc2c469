"""What a model remembers of one sequence."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from hotcold.errors import InputError
from hotcold.model.checkpoints import Checkpoints
from hotcold.model.layer import Layer
from hotcold.model.transfer import Cache, HostCache, Read, pages_of, read_floats
from hotcold.model.windows import Windows
from hotcold.parts.common.operators import Handle
from hotcold.parts.common.snapshots import Snapshots


class CacheFull(InputError):
    """All sequences together hold more tokens than a GPU has room for."""


class SequenceState:
    """The tokens that have run, and what each layer keeps of them."""

    def __init__(self, owners: Sequence[Layer], capacity: int) -> None:
        self.owners, self.capacity = owners, capacity
        self.layers: list[Handle] = [owner.new_state(capacity) for owner in owners]
        self._caching: dict[int, int] = {}  # the layers with a KV cache of their own: their windows
        for index, owner in enumerate(owners):
            if kv := owner.spec.kv:
                if kv.source is None:
                    self._caching[index] = kv.window
                else:
                    self.layers[index] = self.layers[kv.source]
        self.window = max(self._caching.values(), default=0)  # the longest on the CPU, or 0
        self.tokens: list[int] = []
        self.checkpoints = Checkpoints()
        self._recurrent: list[Snapshots] = []
        self.track(self.layers)
        self._windows = self._new_windows(capacity)

    def plan(self, tokens: Sequence[int], prompt_length: int) -> None:
        """Before a step. Windows slide on only under a rule, which says where to stop instead."""
        self.checkpoints.plan(len(self.tokens), tokens, prompt_length)
        self._trim()

    def track(self, layers: Iterable[Handle]) -> None:
        """Has the recurrent ones among these layers' states follow the sequence."""
        for layer in layers:
            if isinstance(layer, Snapshots):
                layer.checkpoints = self.checkpoints.positions
                self._recurrent.append(layer)

    def reach(self, length: int) -> int:
        """How many of the first `length` tokens `rewind` or `fork` would keep. Attention can go
        back to any position, but a recurrent layer only to a checkpoint or into a short last step.
        A sliding window is like that too.
        """
        length = min(length, len(self.tokens))
        if self._windows:
            length = self._windows.reach(length)
        # After a step that was interrupted, the layers can differ.
        while (least := min((s.reach(length) for s in self._recurrent), default=length)) < length:
            length = least
        return length

    def rewind(self, length: int) -> int:
        """Forgets the tokens from `length` on. Returns how many remain, which is where the next
        step starts: see `reach`."""
        end = len(self.tokens)
        del self.tokens[self.reach(length) :]
        self.checkpoints.cut(len(self.tokens))
        if self._windows:
            self._windows.cut(len(self.tokens), end)
        self._prune()
        return len(self.tokens)

    def fork(self, length: int, capacity: int | None = None) -> "SequenceState":
        """An independent state with the first `length` tokens, by default of the same capacity."""
        other = self._blank(capacity or self.capacity)
        other.tokens = self.tokens[: self.reach(length)]
        other.checkpoints.rule = self.checkpoints.rule
        other.checkpoints.positions.update(self.checkpoints.positions)
        other.checkpoints.cut(len(other.tokens))
        if self._windows and other._windows:
            other._windows.inherit(self._windows, len(other.tokens))
        for index, target in enumerate(other.layers):
            self._copy_layer(index, target, len(other.tokens))
        return other

    def grow(self, capacity: int) -> None:
        """Moves to larger caches a layer at a time, so that only one layer is ever held twice."""
        for index in self._caching:
            old, new = self.layers[index], self.owners[index].new_state(capacity)
            self._copy_layer(index, new, len(self.tokens))
            # Later layers may share it.
            self.layers[:] = [new if held is old else held for held in self.layers]
        windows = self._new_windows(capacity)
        if windows and self._windows:
            windows.inherit(self._windows, len(self.tokens))
        self._windows, self.capacity = windows, capacity

    def mark(self, position: int) -> None:
        """Asks for a checkpoint at a position that the sequence has yet to leave."""
        if (self._recurrent or self._windows) and position >= len(self.tokens):
            self.checkpoints.mark(position)
            self.checkpoints.partings.add(position)

    def settle(self) -> None:
        """Frees what only serves to take the last step back."""
        for layer in self._recurrent:
            layer.settle(len(self.tokens))
        self._trim()

    def shed(self) -> None:
        """Gives up the least useful checkpoint."""
        self.checkpoints.shed(len(self.tokens))
        self._prune()

    def snapshots(self) -> set[int]:
        """A number for each position that takes memory. Forks that share one have the same."""
        return {id(held) for layer in self._recurrent[:1] for held in layer.held.values()}

    def checkpoint_snapshots(self) -> set[Hashable]:
        """As `snapshots`, for the checkpoints alone, with those that it has yet to reach."""
        held = self._recurrent[0].held if self._recurrent else {}
        return {
            id(held[position]) if position in held else (id(self), position)
            for position in self.checkpoints.positions
        }

    def caches(self, sliding: bool) -> list[Cache]:
        """Of the layers that see only a window, or of the others."""
        chosen = (index for index, window in self._caching.items() if bool(window) == sliding)
        return [HostCache(self.layers[index]) for index in chosen]

    def has_window(self, positions: range) -> bool:
        return not (self._windows and self._windows.lost[pages_of(positions)].any())

    def has_snapshot(self, position: int) -> bool:
        return bool(self._recurrent) and all(position in layer.held for layer in self._recurrent)

    def export_snapshots(self, position: int) -> Iterator[np.ndarray]:
        return (layer.held[position] for layer in self.layers if isinstance(layer, Snapshots))

    def read_snapshots(self, read: Read) -> list[Handle]:
        """For `resume`, from what `export_snapshots` gave."""
        sizes = (owner.spec.snapshot_bytes for owner in self.owners)
        return [read_floats(read, size // 4) for size in sizes if size]

    def resume(self, tokens: Sequence[int], snapshots: Sequence[Handle], window_start: int) -> None:
        """Jumps ahead to the end of these tokens, up to which its `caches` have been filled: the
        sliding ones from `window_start`, and the others from its own end."""
        if self._windows:
            self._windows.jump(len(self.tokens), window_start)
        if self._recurrent or self._windows:
            self.checkpoints.jump(len(self.tokens), len(tokens))
        for layer, snapshot in zip(self._recurrent, snapshots, strict=True):
            layer.resume(len(tokens), snapshot)
        self.tokens += tokens[len(self.tokens) :]

    def forget_filled(self) -> None:
        """Frees what its `caches` were filled with in vain."""
        if self._windows:
            self._windows.release_unused(len(self.tokens))

    def _copy_layer(self, index: int, target: Handle, length: int) -> None:
        if self._windows and self._windows.has_lost_pages(index):
            self._windows.copy_held(index, target, length)
        else:
            self.owners[index].copy_state(self.layers[index], target, length)

    def _new_windows(self, capacity: int) -> Windows | None:
        sliding = {index: size for index, size in self._caching.items() if 0 < size < capacity}
        if not sliding:
            return None
        window, checkpoints = max(sliding.values()), self.checkpoints.positions
        return Windows(self.layers, list(sliding), capacity, window, checkpoints)

    def _trim(self) -> None:
        if self._windows and self.checkpoints.rule:
            self._windows.trim(len(self.tokens))

    def _prune(self) -> None:
        for layer in self._recurrent:
            layer.prune(len(self.tokens))

    def _blank(self, capacity: int) -> "SequenceState":
        return SequenceState(self.owners, capacity)
