"""The most RAM that sequences' states can take. Only sizes, in bytes."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from hotcold.backends.cpu import PAGE, CpuBackend
from hotcold.config import ModelConfig
from hotcold.model.windows import most_held
from hotcold.parts.common.snapshots import REPLAYABLE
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
        caches = [spec.own_kv for spec in config.layer_specs[:layers] if spec.own_kv]
        # The number of layers that have each window and size of a page.
        self._kinds = Counter((kv.window, cpu.cache_bytes(kv, PAGE)) for kv in caches)
        self.snapshot = config.snapshot_bytes
        # What a recurrent sequence takes for as long as it runs: a snapshot from before its last
        # step and one from after, and the step's inputs.
        inputs = 4 * REPLAYABLE * sum(spec.replay_floats for spec in config.layer_specs)
        self.running = 2 * self.snapshot + inputs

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
