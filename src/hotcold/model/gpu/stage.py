"""The stage on a GPU: the model's last layers, and the head if it fits."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hotcold.backends.gpu.attention import LayerCache, Pool, View
from hotcold.backends.gpu.device import Arena
from hotcold.config import ModelConfig
from hotcold.model.batch import Batch, Span
from hotcold.model.gpu.batch import GpuBatch
from hotcold.model.gpu.graphs import Graphs
from hotcold.model.gpu.slots import PooledState, Slots
from hotcold.model.gpu.tally import GpuTallies
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.model.state import SequenceState
from hotcold.model.tally import Tally
from hotcold.placement import memory

_SEQUENCE, _POSITION, _SLOT, _WANTED = range(4)  # the columns of the tokens' table


class _Shape(NamedTuple):
    """All that a step's launches depend on. The rest is data in fixed buffers."""

    tokens: int
    extent: int
    outputs: int
    any_sparse: bool
    counting: bool
    streaming: bool


class _Input:
    """A buffer that the host fills, and that a step then copies to the device."""

    def __init__(self, arena: Arena, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.on_device = arena.empty(shape, dtype)
        self._pinned, self.host = arena.device.pinned(shape, dtype)

    def send(self, count: int) -> torch.Tensor:
        return self.on_device[:count].copy_(self._pinned[:count], non_blocking=True)


class GpuStage:
    stream_from = 32  # tokens of one sequence; the paper finds the CPU faster than the bus below

    def __init__(
        self,
        arena: Arena,
        config: ModelConfig,
        layers: Sequence[Layer],
        head: Head | None,
        tallies: GpuTallies,
        slots: Slots,
    ) -> None:
        self.device, self.layers, self.head = arena.device, layers, head
        self.graphs, self._tallies, self._slots = Graphs(arena.device), tallies, slots
        self.most_tokens = tokens = memory.step_tokens(config)
        # All sequences share a layer's state.
        self.pools: list[Pool] = [layer.mixer.new_state(len(slots.table)) for layer in layers]
        self._hidden = _Input(arena, (tokens, config.width), torch.float32)
        self._sparse = _Input(arena, (tokens,), torch.bool)
        self._tokens = _Input(arena, (tokens, 4), torch.int32)
        self._slot_table = _Input(arena, slots.table.shape, torch.int32)
        size = config.vocab_size if head else config.width
        self._results, self._host_results = self.device.pinned(
            (memory.DECODE_TOKENS, size), torch.float32
        )

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        """Without the head, only the wanted tokens' hidden states come back."""
        results = [np.empty((0, self._host_results.shape[1]), np.float32)]
        with self.device.working():
            try:
                table = self._reserve(batch, states)
                for first in range(0, len(table), self.most_tokens):
                    part = slice(first, first + self.most_tokens)
                    results += self._run_part(hidden, batch, table, part)
            except BaseException:
                for state in states:
                    state.rewind(len(state.tokens))  # frees the slots that it took
                raise
            finally:
                self.device.decoding = False
        if self.head:
            return self.head.capped(np.concatenate(results))
        hidden[batch.wanted] = np.concatenate(results)
        return hidden

    def tallies(self) -> list[Tally]:
        return self._tallies.settled()

    def _reserve(self, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        """The tokens' table, with a slot of the KV cache for each."""
        table = np.zeros((len(batch.sparse), 4), np.int32)
        for span, state in zip(batch.spans, states, strict=True):
            assert isinstance(state, PooledState)
            rows, start = span.rows, span.start
            count = rows.stop - rows.start
            table[rows, _SEQUENCE] = state.sequence
            table[rows, _POSITION] = np.arange(start, start + count)
            table[rows, _SLOT] = self._slots.take(state.sequence, start, count)
        return table

    def _run_part(
        self, hidden: np.ndarray, batch: Batch, table: np.ndarray, part: slice
    ) -> list[np.ndarray]:
        """As many tokens as the buffers hold. Returns their results, in pieces."""
        wanted = [row - part.start for row in batch.wanted if part.start <= row < part.stop]
        tokens, extent, most = len(table[part]), self._slots.extent(), memory.DECODE_TOKENS
        self._hidden.host[:tokens] = hidden[part]
        self._sparse.host[:tokens] = batch.sparse[part]
        self._tokens.host[:tokens] = table[part]
        self._tokens.host[: len(wanted), _WANTED] = wanted
        self._slot_table.host[:extent] = self._slots.table[:extent]
        longest = max(span.rows.stop - span.rows.start for span in batch.spans)
        shape = _Shape(
            tokens,
            extent,
            outputs=min(len(wanted), most),
            any_sparse=bool(batch.sparse[part].any()),
            counting=self._tallies.counting,
            streaming=min(longest, tokens) >= self.stream_from,
        )
        self.device.decoding = not shape.streaming
        # Generated tokens all need logits, and their steps recur. A prompt's do neither.
        if len(wanted) == tokens <= most and not shape.streaming:
            self.graphs.run(shape, partial(self._launch, shape))
        else:
            self._launch(shape)
        pieces = []
        for first in range(0, max(1, len(wanted)), most):
            count = min(most, len(wanted) - first)
            if first:
                self._send_results(first, count)
            self.device.synchronise()
            pieces.append(self._host_results[:count].copy())
        self._tallies.add_tokens(table[part, _POSITION] + 1)
        return pieces

    def _launch(self, shape: _Shape) -> None:
        """Queues a step. All host code that depends on its data goes through `on_host`."""
        hidden, table = self._hidden.send(shape.tokens), self._tokens.send(shape.tokens)
        view = View(table[:, :_SLOT], self._slot_table.send(shape.extent), table[:, _SLOT])
        batch = GpuBatch(
            self._sparse.send(shape.tokens),
            [Span(slice(None), 0)],  # attention takes all sequences at once, through the view
            host_sparse=self._sparse.host[: shape.tokens],
            any_sparse=shape.any_sparse,
            streaming=shape.streaming,
        )
        for layer, pool in zip(self.layers, self.pools, strict=True):
            layer.run(hidden, batch, [LayerCache(pool, view)])
        self._send_results(0, shape.outputs)

    def _send_results(self, first: int, count: int) -> None:
        if count:
            wanted = self._tokens.on_device[first : first + count, _WANTED].contiguous()
            rows = self._hidden.on_device.index_select(0, wanted)
            results = self.head.scores(rows) if self.head else rows
            self._results[:count].copy_(results, non_blocking=True)
