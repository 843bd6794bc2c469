"""A model that goes on on the CPU if the GPU runs out of memory after loading."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from hotcold.backends.gpu import OutOfMemory
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.gpu.slots import PooledState
from hotcold.model.state import SequenceState
from hotcold.model.transformer import CHUNK_TOKENS, Chunk, Transformer
from hotcold.parts.common.weights import LayerWeights
from hotcold.placement.placement import LEAST_STREAMED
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
                self._read(chunk, state.leave_gpu(self.layers))
        if sum(len(chunk.tokens) for chunk in chunks) > CHUNK_TOKENS:
            # The RAM budget has no room for the long steps in which experts streamed.
            chunks = [self._without_silent_tokens(chunk) for chunk in chunks]
        return super().step(chunks)

    def _without_silent_tokens(self, chunk: Chunk) -> Chunk:
        """Runs those that need no logits, and returns the rest."""
        silent = len(chunk.tokens) - max(chunk.outputs, 1)
        if silent < LEAST_STREAMED:  # a draft stays whole, so that it can be taken back
            return chunk
        self._read(chunk, chunk.tokens[:silent])
        return replace(chunk, tokens=chunk.tokens[silent:])

    def _read(self, chunk: Chunk, tokens: Sequence[int]) -> None:
        for first in range(0, len(tokens), CHUNK_TOKENS):
            part = tokens[first : first + CHUNK_TOKENS]
            super().step([Chunk(chunk.state, part, chunk.prompt_length, 0)])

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
