"""The most RAM that sequences' states can take. Only sizes, in bytes."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from hotcold.backends.cpu import PAGE, CpuBackend
from hotcold.config import ModelConfig
from hotcold.layer_spec import AttentionSpec
from hotcold.model.snapshots import REPLAYABLE
from hotcold.model.windows import most_held
from hotcold.weights.budget import PROMPT_TOKENS

LEAST_SNAPSHOTS = 4  # beside those of running sequences: enough to keep one conversation


class Memory(NamedTuple):
    """The RAM that a pool has, and what its slots take, in bytes."""

    total: int = sys.maxsize
    cache: Callable[[int], int] = lambda capacity: 0
    running: int = 0  # more, for each busy slot


class StateSizes:
    def __init__(self, config: ModelConfig, cpu: CpuBackend, layers: int | None = None) -> None:
        """Only the first `layers` have their KV caches in RAM. A GPU's snapshots do move there."""
        mixers = [spec.mixer for spec in config.layer_specs[:layers]]
        caching = [m for m in mixers if isinstance(m, AttentionSpec) and m.lender is None]
        # The number of layers that have each window and size of a page.
        self._kinds = Counter((mixer.window, cpu.cache_bytes(mixer, PAGE)) for mixer in caching)
        self.snapshot = config.snapshot_bytes
        self.running = 0  # what a recurrent sequence takes for as long as it runs
        if recurrence := config.recurrence:
            delta = recurrence.mixer
            inputs = 4 * (delta.channels + delta.values + 2 * delta.value_heads)
            # A snapshot from before its last step and one from after, and the step's inputs.
            self.running = 2 * self.snapshot + REPLAYABLE * inputs * len(recurrence.layers)

    def cache(self, capacity: int) -> int:
        """Of one sequence's keys and values."""
        return sum(
            layers * page * _pages(capacity, window)
            for (window, page), layers in self._kinds.items()
        )

    def growing(self, capacity: int) -> int:
        """The layer that is held twice while a cache grows."""
        return max((page * _pages(capacity, window) for window, page in self._kinds), default=0)

    def least(self, tokens: int) -> int:
        """All that it takes to run one sequence of this length."""
        snapshots = self.running + LEAST_SNAPSHOTS * self.snapshot
        return self.cache(tokens) + self.growing(tokens) + snapshots


def _pages(capacity: int, window: int) -> int:
    """A sliding layer gives pages back, but only between steps."""
    positions = min(capacity, most_held(window) + PROMPT_TOKENS) if window else capacity
    return -(-positions // PAGE)
