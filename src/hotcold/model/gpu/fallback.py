"""A model that goes on on the CPU if the GPU runs out of memory after loading."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from hotcold.backends.gpu import OutOfMemory
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.gpu.slots import PooledState
from hotcold.model.state import SequenceState
from hotcold.model.transformer import Chunk, Transformer
from hotcold.parts.common.weights import LayerWeights
from hotcold.progress import say


class FallingBack(PlacedTransformer):
    """Each sequence that began on the GPU is read again when it next takes part in a step."""

    def __init__(
        self, *args: Any, read_layers: Callable[[], Iterable[LayerWeights]], **named: Any
    ) -> None:
        super().__init__(*args, **named)
        self._read_layers, self.on_cpu = read_layers, False

    @property
    def bytes_read(self) -> int:
        return self.backend.bytes_read + self._gpu_bytes if self.on_cpu else super().bytes_read

    def new_state(self, capacity: int) -> SequenceState:
        return (Transformer if self.on_cpu else PlacedTransformer).new_state(self, capacity)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return (Transformer if self.on_cpu else PlacedTransformer).logits(self, hidden)

    def rebalance(self) -> bool:
        return not self.on_cpu and super().rebalance()

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        if not self.on_cpu:
            try:
                return super().step(chunks)
            except OutOfMemory:
                self._leave_gpu()
        for chunk in chunks:
            if isinstance(state := chunk.state, PooledState) and state.on_gpu:
                tokens, size = state.leave_gpu(self.layers), self.chunk_tokens
                for first in range(0, len(tokens), size):
                    super().step(
                        [Chunk(state, tokens[first : first + size], chunk.prompt_length, 0)]
                    )
        return super().step(chunks)

    def _leave_gpu(self) -> None:
        say("Warning: the GPU ran out of memory, so the model goes on on the CPU.")
        first, tallies = len(self.layers), self.gpu.tallies()
        self._gpu_bytes = self._tallies.bytes_read()
        moved = self._load_layers(islice(self._read_layers(), first, None), first)
        for layer, tally in zip(moved, tallies, strict=True):  # totals must never fall
            for name in ("tokens", "skipped", "on_gpu", "counting", "counted_tokens", "firings"):
                setattr(layer.tally, name, getattr(tally, name))
        self.layers = [*self.layers, *moved]
        self.stages = [*self.stages[:-1], self._stage(moved)]
        self.on_cpu = True
