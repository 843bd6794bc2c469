"""One sequence's keys and values."""

from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig


class KVCache:
    """Float16 keys and values for `tokens`, in the backend's own layout."""

    def __init__(self, backend: Backend, config: ModelConfig, capacity: int) -> None:
        self.backend, self.capacity = backend, capacity
        self.layers = [backend.new_cache(config, capacity) for _ in range(config.layers)]
        self.tokens: list[int] = []

    def truncate(self, length: int) -> None:
        del self.tokens[length:]

    def copy_from(self, source: "KVCache", length: int) -> None:
        """Takes the first `length` tokens of another cache, whatever its capacity."""
        for old, new in zip(source.layers, self.layers, strict=True):
            self.backend.copy_cache(old, new, length)
        self.tokens = source.tokens[:length]
