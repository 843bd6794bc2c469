"""What a model remembers of one sequence."""

from collections.abc import Sequence

from hotcold.errors import InputError
from hotcold.model.mixers import Mixer


class CacheFull(InputError):
    """All sequences together hold more tokens than a GPU has room for."""


class SequenceState:
    """The tokens that have run, and what each layer's mixer keeps of them."""

    def __init__(self, mixers: Sequence[Mixer], capacity: int) -> None:
        self.mixers, self.capacity = mixers, capacity
        self.layers = [mixer.new_state(capacity) for mixer in mixers]
        self.tokens: list[int] = []

    def rewind(self, length: int) -> int:
        """Forgets the tokens from `length` on. Returns how many remain, which is where the next
        step starts. Attention can go back to any position, but not every kind of mixer can."""
        del self.tokens[length:]
        return len(self.tokens)

    def fork(self, length: int, capacity: int | None = None) -> "SequenceState":
        """An independent state with the first `length` tokens, by default of the same capacity."""
        other = self._blank(capacity or self.capacity)
        other.tokens = self.tokens[:length]
        for mixer, source, target in zip(self.mixers, self.layers, other.layers, strict=True):
            mixer.copy_state(source, target, len(other.tokens))
        return other

    def _blank(self, capacity: int) -> "SequenceState":
        return SequenceState(self.mixers, capacity)
