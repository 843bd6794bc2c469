"""The layers of a dense model that do not fit: each is read again for every step."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from hotcold.errors import Error
from hotcold.weights.blocks import Block, finish
from hotcold.weights.disk import Disk, pages

BUFFERS = 2  # one is read while the layer in the other runs


@dataclass
class _Buffer:
    data: np.ndarray
    layers: list[int]  # those that take turns in it
    layer: int | None = None  # the one that it holds, or is being filled with
    reads: list[Future[None]] = field(default_factory=list)


class LayerStream:
    """A layer always comes into the same buffer, so views of its weights are made only once."""

    def __init__(
        self,
        disk: Disk,
        blocks: Mapping[int, Block],
        streamed: Sequence[int],
        passing: Collection[int],
    ) -> None:
        """Steps run the `streamed` layers in their order. The `passing` ones are only fetched."""
        self.hits = self.misses = 0  # layers that steps ran: those in RAM, and the streamed ones
        self._disk, self._blocks = disk, blocks
        self._buffers: dict[int, _Buffer] = {}  # by layer
        for first in range(BUFFERS):
            turns = list(streamed[first::BUFFERS])
            if layers := turns + ([] if first else list(passing)):
                buffer = _Buffer(pages(max(blocks[layer].size for layer in layers)), turns)
                self._buffers |= dict.fromkeys(layers, buffer)

    def __contains__(self, layer: int) -> bool:
        return layer in self._buffers

    def fetch(self, layer: int) -> np.ndarray:
        """The layer's buffer, once it holds the layer."""
        buffer = self._buffers[layer]
        self._request(layer)
        try:
            finish(buffer.reads)
        except Error:
            buffer.layer = None  # the next step tries again
            raise
        return buffer.data

    @contextmanager
    def holding(self, layer: int) -> Iterator[None]:
        """Afterwards the buffer is filled with its next layer, also across the end of a step."""
        if layer not in self:
            self.hits += 1
            yield
            return
        self.misses += 1
        self.fetch(layer)
        yield
        turns = self._buffers[layer].layers
        self._request(turns[(turns.index(layer) + 1) % len(turns)])

    def _request(self, layer: int) -> None:
        buffer = self._buffers[layer]
        if buffer.layer != layer:
            wait(buffer.reads)  # of a step that was interrupted
            buffer.layer = None
            buffer.reads = self._blocks[layer].start_reading(self._disk, buffer.data)
            buffer.layer = layer
