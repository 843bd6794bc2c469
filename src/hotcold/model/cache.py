"""One sequence's keys and values."""

from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.errors import InputError


class CacheFull(InputError):
    """All sequences together hold more tokens than a GPU has room for."""


class KVCache:
    """Keys and values for `tokens`, in the backend's own type and layout."""

    def __init__(
        self, backend: Backend, config: ModelConfig, capacity: int, layers: int | None = None
    ) -> None:
        count = config.layers if layers is None else layers
        self.backend, self.capacity = backend, capacity
        self.layers = [backend.new_cache(config, capacity) for _ in range(count)]
        self.tokens: list[int] = []

    def truncate(self, length: int) -> None:
        del self.tokens[length:]

    def copy_from(self, source: "KVCache", length: int) -> None:
        """Takes the first `length` tokens of another cache, whatever its capacity."""
        for old, new in zip(source.layers, self.layers, strict=True):
            self.backend.copy_cache(old, new, length)
        self.tokens = source.tokens[:length]
