"""The stage on a GPU: the model's last layers, and the head if it fits."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.attention import LayerCache, positions_of, turns
from hotcold.backends.gpu.device import Arena
from hotcold.config import ModelConfig
from hotcold.layer_spec import AttentionSpec
from hotcold.model.batch import Batch, Span
from hotcold.model.gpu.batch import GpuBatch
from hotcold.model.gpu.graphs import Graphs
from hotcold.model.gpu.layer import GpuDeltaNet, GpuLayer
from hotcold.model.gpu.pools import MovableFfn, Pools
from hotcold.model.gpu.recurrent import RecurrentPool
from hotcold.model.gpu.slots import PooledState, Slots
from hotcold.model.gpu.tally import GpuTallies
from hotcold.model.head import Head
from hotcold.model.state import SequenceState
from hotcold.model.tally import Tally
from hotcold.placement import memory
from hotcold.placement.placement import Placement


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
        layers: Sequence[GpuLayer],
        head: Head | None,
        tallies: GpuTallies,
        slots: Slots,
        placement: Placement,
    ) -> None:
        self.device, self.layers, self.head = arena.device, layers, head
        self.graphs, self._tallies, self._slots = Graphs(arena.device), tallies, slots
        self.most_tokens, self.stream_from = memory.step_tokens(config), placement.stream_from

        def by_token(*shape: int, dtype: torch.dtype = torch.float32) -> _Input:
            return _Input(arena, arena.empty((self.most_tokens, *shape), dtype))

        self._attention = {
            layer.index: spec
            for layer in layers
            if isinstance(spec := layer.mixer.spec, AttentionSpec)
        }
        caching = {index: spec for index, spec in self._attention.items() if spec.lender is None}
        movable = [
            MovableFfn(layer, placement.movable_ffns[layer.index])
            for layer in layers
            if layer.index in placement.movable_ffns
        ]
        self.pools = Pools(arena, caching, len(slots.table), movable, self.graphs)
        deltas = [layer.mixer.delta for layer in layers if isinstance(layer.mixer, GpuDeltaNet)]
        self.recurrent = RecurrentPool(self.device, deltas) if deltas else None
        self._hidden, self._sparse = by_token(config.width), by_token(dtype=torch.bool)
        self._table = by_token(columns.COLUMNS, dtype=torch.int32)
        self._live = _Input(arena, layers[0].backend.products.live)
        self._slot_table = _Input(arena, arena.empty(slots.table.shape, torch.int32))
        kinds = {positions_of(spec): spec for spec in self._attention.values()}
        self._turns = {key: (spec, by_token(spec.head_dim + 1)) for key, spec in kinds.items()}
        self._tables = [layer.input.table for layer in layers if layer.input]
        self._looked_up = by_token(len(self._tables), config.layer_input_size or 0)
        size = config.vocab_size if head else config.width
        self._results, self._host_results = self.device.pinned(
            (memory.DECODE_TOKENS, size), torch.float32
        )

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        """Without the head, only the wanted tokens' hidden states come back."""
        results = [np.empty((0, self._host_results.shape[1]), np.float32)]
        with self.device.working():
            try:
                results += self._run(hidden, batch, cast(Sequence[PooledState], states))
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

    def _run(
        self, hidden: np.ndarray, batch: Batch, states: Sequence[PooledState]
    ) -> list[np.ndarray]:
        places, most, results = self._reserve(batch, states), self.most_tokens, []
        self.pools.hold(self._slots.extent())
        parts = iter([slice(i, min(i + most, len(places))) for i in range(0, len(places), most)])
        if self.recurrent:
            plan = self.recurrent.plan(batch.spans, states)
            parts = self.recurrent.parts(plan, most)
        for part in parts:
            self.device.decoding = False
            self._table.host[:] = columns.blank(most)
            self._table.host[: len(places[part]), : columns.WANTED] = places[part]
            if self.recurrent:
                self.recurrent.fill_table(plan, part, self._table.host)
            results += self._run_part(hidden, batch, part)
        return results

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
        tokens, most, counting = (
            part.stop - part.start,
            memory.DECODE_TOKENS,
            self._tallies.counting,
        )
        longest = max(span.rows.stop - span.rows.start for span in batch.spans)
        streaming = min(longest, tokens) >= self.stream_from
        # Generated tokens all need logits, and their steps recur. A prompt's do neither.
        recurs = len(wanted) == tokens <= most and not streaming
        # A power of two, so that few graphs serve all batches. Firings would count the padding.
        padded = 1 << (tokens - 1).bit_length() if recurs and not counting else tokens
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
        self._slot_table.host[: shape.extent] = self._slots.table[: shape.extent]
        for spec, buffer in self._turns.values():
            buffer.host[:tokens] = turns(spec, self._table.host[:tokens, columns.POSITION])
        for number, table in enumerate(self._tables):
            self._looked_up.host[:tokens, number] = table.decode(np.array(batch.tokens[part]))

    def _launch(self, shape: _Shape) -> None:
        """Queues a step. All host code that depends on its data goes through `on_host`."""
        tokens, live = shape.tokens, self._live.host
        self._live.send(1)
        hidden, table = self._hidden.send(tokens), self._table.send(tokens)
        slots = self._slot_table.send(shape.extent)
        rotations = {key: buffer.send(tokens) for key, (_, buffer) in self._turns.items()}
        rows = self._looked_up.send(tokens).unbind(1) if self._tables else ()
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
            if spec := self._attention.get(layer.index):
                pool = self.pools.by_layer[layer.index if spec.lender is None else spec.lender]
                state = LayerCache(pool, table, slots, rotations[positions_of(spec)])
            layer.run(hidden, batch, [state])
        self._send_results(0, shape.outputs, every=shape.outputs == tokens)

    def _send_results(self, first: int, count: int, every: bool = False) -> None:
        if count:
            rows = self._hidden.on_device[:count]
            if not every:
                wanted = self._table.on_device[first : first + count, columns.WANTED].contiguous()
                rows = self._hidden.on_device.index_select(0, wanted)
            results = self.head.scores(rows) if self.head else rows
            self._results[:count].copy_(results, non_blocking=True)
