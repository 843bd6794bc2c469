"""The stage on a GPU: the model's last layers, and the head if it fits."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.attention import LayerCache, rope_table
from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.device import Arena
from hotcold.config import ModelConfig
from hotcold.model.gpu.batch import GpuBatch
from hotcold.model.gpu.graphs import Graphs
from hotcold.model.gpu.pools import MovableNeurons, Pools
from hotcold.model.gpu.recurrent import RecurrentPool
from hotcold.model.gpu.slots import PooledState, Slots
from hotcold.model.gpu.tally import GpuTallies
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.model.state import SequenceState
from hotcold.parts.common.batch import Batch, Span
from hotcold.parts.common.tally import Tally
from hotcold.placement import memory
from hotcold.placement.placement import LEAST_STREAMED, Streaming


class _Shape(NamedTuple):
    """All that a step's launches depend on. The rest is data in fixed buffers."""

    tokens: int  # with those that pad it
    extent: int
    outputs: int
    any_sparse: bool
    counting: bool
    streaming: bool


class _Input:
    """A buffer that the host fills, and that a step then copies to the device."""

    def __init__(self, arena: Arena, on_device: Tensor) -> None:
        self.on_device = on_device
        self._pinned, self.host = arena.device.pinned(on_device.shape, on_device.dtype)

    def send(self, count: int) -> Tensor:
        return self.on_device[:count].copy_(self._pinned[:count], non_blocking=True)


class GpuStage:
    def __init__(
        self,
        arena: Arena,
        config: ModelConfig,
        *,
        layers: Sequence[Layer],
        backends: Sequence[GpuBackend],
        head: Head | None,
        tallies: GpuTallies,
        slots: Slots,
        movable: Sequence[MovableNeurons],
        streaming: Streaming | None,
        stream_from: int,
    ) -> None:
        """`backends` are those of the layers."""
        self.device, self.layers, self.head = arena.device, layers, head
        self.graphs, self._tallies, self._slots = Graphs(arena.device), tallies, slots
        self._short = memory.step_tokens(config)  # the most tokens that the CPU shares in at once
        self.most_tokens = streaming.tokens if streaming else self._short
        self.stream_from, self._streams_experts = stream_from, streaming is not None

        def by_token(*shape: int, dtype: torch.dtype = torch.float32) -> _Input:
            return _Input(arena, arena.empty((self.most_tokens, *shape), dtype))

        caching = {layer.index: kv for layer in layers if (kv := layer.spec.own_kv)}
        self.pools = Pools(arena, caching, len(slots.table), movable, self.graphs)
        recurrences = [kernel for backend in backends for kernel in backend.recurrences]
        self.recurrent = RecurrentPool(self.device, recurrences) if recurrences else None
        self._hidden, self._sparse = by_token(config.hidden_size), by_token(dtype=torch.bool)
        self._table = by_token(columns.COLUMNS, dtype=torch.int32)
        self._live = _Input(arena, backends[0].products.live)
        # The leading rows of the slots' table, and then for an index their order.
        self._indexed = any(kv.indexer for kv in caching.values())
        listed = arena.empty([(3 if self._indexed else 2) * len(slots.table)], torch.int32)
        self._slot_lists, self._width = _Input(arena, listed), config.width
        ropes = {layer.spec.kv.rope for layer in layers if layer.spec.kv}
        self._ropes = {rope: by_token(2 * len(rope.frequencies) + 1) for rope in ropes}
        self._tables = [table for layer in layers for table in layer.tables]
        self._looked_up = by_token(sum(table.length for table in self._tables))
        most, pinned = memory.DECODE_TOKENS, self.device.pinned
        self._results, self._host_results = pinned((most, config.hidden_size), torch.float32)
        if head:
            self._scores, self._host_scores = pinned((most, config.vocab_size), torch.float32)

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> None:
        """Only the wanted tokens' hidden states come back."""
        with self.device.working():
            try:
                results = self._run(hidden, batch, cast(Sequence[PooledState], states))
            finally:
                self.device.decoding = False
        hidden[batch.wanted] = np.concatenate(results)

    def logits(self, head: Head, hidden: np.ndarray) -> np.ndarray:
        scores = np.empty((len(hidden), self._host_scores.shape[1]), np.float32)
        with self.device.working():
            for first in range(0, len(hidden), memory.DECODE_TOKENS):
                part = hidden[first : first + memory.DECODE_TOKENS]
                self._live.host[0], padded = len(part), _power_of_two(len(part))
                inputs = self._hidden.host[:padded, : self._width]
                inputs[: len(part)], inputs[len(part) :] = part, 0
                self.graphs.run(padded, partial(self._launch_head, head, padded))
                self.device.synchronise()
                scores[first : first + len(part)] = self._host_scores[: len(part)]
        return head.capped(scores)

    def tallies(self) -> list[Tally]:
        return self._tallies.settled()

    def _run(
        self, hidden: np.ndarray, batch: Batch, states: Sequence[PooledState]
    ) -> list[np.ndarray]:
        places, results = self._reserve(batch, states), []
        streams = self._prompt_tokens(batch) >= self.stream_from
        most = self.most_tokens if streams else self._short
        self.pools.hold(self._slots.extent())
        parts = iter([slice(i, min(i + most, len(places))) for i in range(0, len(places), most)])
        if self.recurrent:
            if streams and self._streams_experts:
                self.recurrent.thin_checkpoints(batch.spans, states)
            plan = self.recurrent.plan(batch.spans, states)
            parts = self.recurrent.parts(plan, most)
        for part in parts:
            self.device.decoding = False
            self._table.host[:] = columns.blank(self.most_tokens)
            self._table.host[: len(places[part]), : columns.WANTED] = places[part]
            if self.recurrent:
                self.recurrent.fill_table(plan, part, self._table.host)
            results += self._run_part(hidden, batch, part)
        return results

    def _prompt_tokens(self, batch: Batch) -> int:
        """Of the sequences that have more in this step than any draft."""
        sizes = (span.rows.stop - span.rows.start for span in batch.spans)
        return sum(size for size in sizes if size >= min(LEAST_STREAMED, self.stream_from))

    def _reserve(self, batch: Batch, states: Sequence[PooledState]) -> np.ndarray:
        """Each token's sequence and position, and a slot of the KV cache for it."""
        places = np.zeros((len(batch.sparse), 3), np.int32)
        for (rows, start), state in zip(batch.spans, states, strict=True):
            count = rows.stop - rows.start
            places[rows, columns.SEQUENCE] = state.sequence
            places[rows, columns.POSITION] = np.arange(start, start + count)
            places[rows, columns.SLOT] = self._slots.take(state.sequence, start, count)
        return places

    def _run_part(self, hidden: np.ndarray, batch: Batch, part: slice) -> list[np.ndarray]:
        """As many tokens as the buffers hold. Returns their results, in pieces."""
        wanted = [row - part.start for row in batch.wanted if part.start <= row < part.stop]
        tokens, most = part.stop - part.start, memory.DECODE_TOKENS
        counting = self._tallies.counting
        streaming = min(self._prompt_tokens(batch), tokens) >= self.stream_from
        streaming |= tokens > self._short  # the end of a step that had to be cut
        # Generated tokens all need logits, and their steps recur. A prompt's do neither.
        recurs = len(wanted) == tokens <= most and not streaming
        # Firings would count the padding.
        padded = _power_of_two(tokens) if recurs and not counting else tokens
        outputs = padded if recurs else min(len(wanted), most)
        any_sparse = bool(batch.sparse[part].any())
        shape = _Shape(padded, self._slots.extent(), outputs, any_sparse, counting, streaming)
        self._table.host[: len(wanted), columns.WANTED] = wanted
        self._fill(hidden, batch, part, shape)
        self.device.decoding = not streaming
        if recurs:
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
        self._tallies.add_tokens(self._table.host[:tokens, columns.POSITION] + 1)
        return pieces

    def _fill(self, hidden: np.ndarray, batch: Batch, part: slice, shape: _Shape) -> None:
        self._live.host[0] = tokens = part.stop - part.start
        for buffer, values in ((self._hidden, hidden), (self._sparse, batch.sparse)):
            buffer.host[:tokens], buffer.host[tokens : shape.tokens] = values[part], 0
        lists, extent, table = self._slot_lists.host, shape.extent, self._table.host[:tokens]
        lists[: 2 * extent] = self._slots.table[:extent].ravel()
        if self._indexed:
            order, sequences = lists[2 * extent : 3 * extent], table[:, columns.SEQUENCE]
            table[:, columns.START] = self._slots.list_in_order(sequences, order)
        for rope, buffer in self._ropes.items():
            buffer.host[:tokens] = rope_table(rope, table[:, columns.POSITION])
        if self._tables:
            rows = [table.decode(np.array(batch.tokens[part])) for table in self._tables]
            self._looked_up.host[:tokens] = np.hstack(rows)

    def _launch(self, shape: _Shape) -> None:
        """Queues a step. All host code that depends on its data goes through `on_host`."""
        tokens, live = shape.tokens, self._live.host
        self._live.send(1)
        hidden, table = self._hidden.send(tokens), self._table.send(tokens)
        lists = self._slot_lists.send((3 if self._indexed else 2) * shape.extent)
        slots, order = lists[: 2 * shape.extent].view(-1, 2), lists[2 * shape.extent :]
        ropes = {rope: buffer.send(tokens) for rope, buffer in self._ropes.items()}
        sizes = [table.length for table in self._tables]
        rows = torch.split(self._looked_up.send(tokens), sizes, dim=1) if sizes else ()
        batch = GpuBatch(
            self._sparse.send(tokens),
            [Span(slice(None), 0)],  # a mixer takes all sequences at once, through the table
            host_sparse=self._sparse.host[:tokens],
            live=lambda: int(live[0]),
            any_sparse=shape.any_sparse,
            streaming=shape.streaming,
            looked_up=dict(zip(self._tables, rows, strict=True)),
        )
        for layer in self.layers:
            state: Tensor | LayerCache = table
            if kv := layer.spec.kv:
                pool = self.pools.by_layer[layer.index if kv.source is None else kv.source]
                state = LayerCache(pool, table, slots, ropes[kv.rope], order)
            layer.compute(hidden, batch, [state])
        self._send_results(0, shape.outputs, every=shape.outputs == tokens)

    def _send_results(self, first: int, count: int, every: bool = False) -> None:
        if count:
            rows = self._hidden.on_device[:count]
            if not every:
                wanted = self._table.on_device[first : first + count, columns.WANTED].contiguous()
                rows = self._hidden.on_device.index_select(0, wanted)
            self._results[:count].copy_(rows, non_blocking=True)

    def _launch_head(self, head: Head, tokens: int) -> None:
        self._live.send(1)
        first_stream = self._hidden.send(tokens)[:, : self._width]
        self._scores[:tokens].copy_(head.scores(first_stream), non_blocking=True)


def _power_of_two(tokens: int) -> int:
    """Steps are padded to one, so that few graphs serve all batches."""
    return 1 << (tokens - 1).bit_length()
