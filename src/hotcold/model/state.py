"""What a model remembers of one sequence."""

from collections.abc import Iterable, Sequence

from hotcold.backends.protocol import Handle
from hotcold.errors import InputError
from hotcold.model.checkpoints import Checkpoints
from hotcold.model.mixers import Mixer
from hotcold.model.snapshots import Snapshots


class CacheFull(InputError):
    """All sequences together hold more tokens than a GPU has room for."""


class SequenceState:
    """The tokens that have run, and what each layer's mixer keeps of them."""

    def __init__(self, mixers: Sequence[Mixer], capacity: int) -> None:
        self.mixers, self.capacity = mixers, capacity
        self.layers = [mixer.new_state(capacity) for mixer in mixers]
        self.tokens: list[int] = []
        self.checkpoints = Checkpoints()
        self._recurrent: list[Snapshots] = []
        self.track(self.layers)

    def track(self, layers: Iterable[Handle]) -> None:
        """Has the recurrent ones among these layers' states follow the sequence."""
        for layer in layers:
            if isinstance(layer, Snapshots):
                layer.checkpoints = self.checkpoints.positions
                self._recurrent.append(layer)

    def reach(self, length: int) -> int:
        """How many of the first `length` tokens `rewind` or `fork` would keep. Attention can go
        back to any position, but a recurrent layer only to a checkpoint or into a short last step.
        """
        length = min(length, len(self.tokens))
        # After a step that was interrupted, the layers can differ.
        while (least := min((s.reach(length) for s in self._recurrent), default=length)) < length:
            length = least
        return length

    def rewind(self, length: int) -> int:
        """Forgets the tokens from `length` on. Returns how many remain, which is where the next
        step starts: see `reach`."""
        del self.tokens[self.reach(length) :]
        self.checkpoints.cut(len(self.tokens))
        self._prune()
        return len(self.tokens)

    def fork(self, length: int, capacity: int | None = None) -> "SequenceState":
        """An independent state with the first `length` tokens, by default of the same capacity."""
        other = self._blank(capacity or self.capacity)
        other.tokens = self.tokens[: self.reach(length)]
        other.checkpoints.rule = self.checkpoints.rule
        other.checkpoints.positions.update(self.checkpoints.positions)
        other.checkpoints.cut(len(other.tokens))
        for mixer, source, target in zip(self.mixers, self.layers, other.layers, strict=True):
            mixer.copy_state(source, target, len(other.tokens))
        return other

    def mark(self, position: int) -> None:
        """Asks for a checkpoint at a position that the sequence has yet to leave."""
        if self._recurrent and position >= len(self.tokens):
            self.checkpoints.mark(position)

    def settle(self) -> None:
        """Frees what only serves to take the last step back."""
        for layer in self._recurrent:
            layer.settle(len(self.tokens))

    def shed(self) -> None:
        """Gives up the least useful checkpoint."""
        self.checkpoints.shed(len(self.tokens))
        self._prune()

    def snapshots(self) -> set[int]:
        """A number for each position that takes memory. Forks that share one have the same."""
        return {id(held) for layer in self._recurrent[:1] for held in layer.held.values()}

    def _prune(self) -> None:
        for layer in self._recurrent:
            layer.prune(len(self.tokens))

    def _blank(self, capacity: int) -> "SequenceState":
        return SequenceState(self.mixers, capacity)
