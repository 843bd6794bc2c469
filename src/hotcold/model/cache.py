"""One sequence's keys and values."""

from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig


class KVCache:
    """Float16 keys and values for `tokens`, in the backend's own layout."""

    def __init__(self, backend: Backend, config: ModelConfig, capacity: int) -> None:
        self.capacity = capacity
        self.layers = [backend.new_cache(config, capacity) for _ in range(config.layers)]
        self.tokens: list[int] = []

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
