"""The transformer with its last layers on a GPU: their buffers, KV pools and graphs."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hotcold.backends.gpu.attention import LayerCache, View
from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.device import Action, Device
from hotcold.backends.gpu.products import Products
from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.formats.weights import LayerWeights, OuterWeights
from hotcold.layer_spec import FfnSpec
from hotcold.model.batch import Batch, Span
from hotcold.model.ffns import Ffn
from hotcold.model.ffns.threshold import ThresholdFfn
from hotcold.model.gpu.hybrid import HybridFfn, OffloadedFfn
from hotcold.model.gpu.link import Link
from hotcold.model.gpu.slots import PooledState, Slots
from hotcold.model.gpu.tally import READ, GpuTally
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.model.tally import Tally
from hotcold.model.transformer import Step, Transformer
from hotcold.placement import memory
from hotcold.placement.placement import Placement

_PROGRAMS = 8  # recorded steps that are kept; the driver holds memory for each
_SEQUENCE, _POSITION, _SLOT, _SPARSE, _WANTED = range(5)  # the columns of the tokens' table


class _Shape(NamedTuple):
    """All that a step's launches depend on. The rest is data in fixed buffers."""

    tokens: int
    extent: int
    outputs: int
    predicts: bool
    counting: bool


class PlacedTransformer(Transformer):
    """`layers` has the layers on the CPU, which come first, and `gpu_layers` the others."""

    stream_from = 32  # tokens of one sequence; the paper finds the CPU faster than the bus below

    def __init__(
        self,
        cpu: Backend,
        device: Device,
        config: ModelConfig,
        outer: OuterWeights,
        layers: Iterable[LayerWeights],
        setting: float,
        placement: Placement,
        kv_tokens: int,
    ) -> None:
        weights, flags = list(layers), [layer.attention for layer in placement.layers]
        if flags != sorted(flags) or not flags[-1]:
            raise ValueError("the layers on the GPU must be the last ones")
        first = flags.index(True)
        super().__init__(cpu, config, outer, weights[:first], setting)
        self.device, self.placement = device, placement
        self.graphs = os.environ.get("HOTCOLD_GPU_GRAPHS") != "0"
        self.chunk_tokens = tokens = memory.step_tokens(config)
        self.vram = memory.placed_bytes(config, outer, weights, placement, kv_tokens)
        self._slots, self._kv_read = Slots(slots := memory.kv_slots(kv_tokens)), 0
        self._programs: dict[_Shape, list[Action] | None] = {}  # None if seen only once
        passing = memory.scratch_bytes(config, kv_tokens) - memory.buffer_bytes(config, kv_tokens)
        with device.working():
            device.start_counting(self.vram)
            arena, slab = device.arena(self.vram - passing), memory.slab_bytes(config)
            products = Products(device, arena.part(slab), arena.part(slab))
            self._link = Link(arena, config, tokens)
            # What a step reads, each on the device, in pinned memory, and as an array of that.
            self._hidden, self._tokens, self._slot_table = (
                (arena.empty(shape, dtype), *device.pinned(shape, dtype))
                for shape, dtype in (
                    ((tokens, config.width), torch.float32),
                    ((tokens, 5), torch.int32),
                    ((slots, 2), torch.int32),
                )
            )
            result = config.vocab_size if placement.head else config.width
            self._result = device.pinned((memory.DECODE_TOKENS, result), torch.float32)
            self._counters = arena.zeros((config.layers - first + 1, 4), torch.int64)
            *backends, last = (GpuBackend(products, arena, row) for row in self._counters.unbind())
            self._gpu_head = Head(last, config, outer) if placement.head else None
            self._pools = [
                gpu.new_cache(spec.mixer, slots)
                for gpu, spec in zip(backends, config.layer_specs[first:], strict=True)
            ]
            self._copy_slots = partial(_copy_slots, last, [pool.cells for pool in self._pools])
            self._tallies: list[GpuTally] = []
            self.gpu_layers: list[Layer] = []
            for index, gpu in enumerate(backends, first):
                layer, hot = weights[index], placement.layers[index].hot
                tally = GpuTally(gpu, config, hot, arena.zeros([config.ffn_width], torch.int64))
                ffn = self._ffn(gpu, config.dense_ffn, layer, setting, tally, whole=len(hot) > 0)
                self._tallies.append(tally)
                self.gpu_layers.append(Layer(gpu, config, index, layer, setting, ffn))

    def _ffn(
        self,
        gpu: GpuBackend,
        spec: FfnSpec,
        layer: LayerWeights,
        setting: float,
        tally: GpuTally,
        whole: bool,
    ) -> Ffn:
        if whole and not layer.neurons:
            return ThresholdFfn(gpu, spec, layer, setting, tally.of(None))
        kind = HybridFfn if layer.neurons else OffloadedFfn
        return kind(gpu, self.backend, self._link, spec, layer, setting, tally)

    @property
    def bytes_read(self) -> int:
        return self.backend.bytes_read + self._kv_read + int(self._fetch()[:, READ].sum())

    def tallies(self) -> list[Tally]:
        for tally, counters in zip(self._tallies, self._fetch(), strict=False):
            tally.settle(counters)
        return [*super().tallies(), *self._tallies]

    def count_firings(self, on: bool) -> None:
        for tally in (*super().tallies(), *self._tallies):
            tally.count_firings(on, self.config.ffn_width)

    def new_state(self, capacity: int) -> PooledState:
        mixers = [layer.mixer for layer in self.layers]
        return PooledState(mixers, capacity, self._slots, self._copy_slots)

    def _fetch(self) -> np.ndarray:
        with self.device.working():
            return self.device.download(self._counters)

    def _logits(self, step: Step) -> np.ndarray:
        longest = max(rows.stop - rows.start for rows, _ in step.batch.spans)
        results = [np.empty((0, self._result[1].shape[1]), np.float32)]
        with self.device.working():
            try:
                table = self._reserve(step)
                for first in range(0, len(table), self.chunk_tokens):
                    part = slice(first, first + self.chunk_tokens)
                    wanted = [row - first for row in step.wanted if first <= row < part.stop]
                    streams = min(longest, len(table[part])) >= self.stream_from
                    self._link.sparse, self._link.streaming = step.batch.sparse[part], streams
                    self.device.decoding = not streams
                    results += self._run(step.hidden[part], table[part], wanted, longest == 1)
            except BaseException:
                for state in step.states:
                    state.rewind(len(state.tokens))  # frees the slots that it took
                raise
            finally:
                self.device.decoding = False
        result = np.concatenate(results)
        return self.head.capped(result) if self._gpu_head else self._host_logits(result, step)

    def _reserve(self, step: Step) -> np.ndarray:
        table = np.zeros((len(step.hidden), 5), np.int32)
        table[:, _SPARSE] = step.batch.sparse
        for (rows, start), state in zip(step.batch.spans, step.states, strict=True):
            assert isinstance(state, PooledState)
            count = rows.stop - rows.start
            table[rows, _SEQUENCE] = state.sequence
            table[rows, _POSITION] = np.arange(start, start + count)
            table[rows, _SLOT] = self._slots.take(state.sequence, start, count)
        return table

    def _run(
        self, hidden: np.ndarray, table: np.ndarray, wanted: list[int], decodes: bool
    ) -> list[np.ndarray]:
        """As many tokens as the buffers hold. Returns their results, in pieces."""
        tokens, extent, most = len(table), self._slots.extent(), memory.DECODE_TOKENS
        table[: len(wanted), _WANTED] = wanted
        self._hidden[2][:tokens], self._tokens[2][:tokens] = hidden, table
        self._slot_table[2][:extent] = self._slots.table[:extent]
        predicts, counting = bool(self._link.sparse.any()), self._tallies[0].counting
        shape = _Shape(tokens, extent, min(len(wanted), most), predicts, counting)
        if self.graphs and decodes and tokens <= most and not self._link.streaming:
            self._replay(shape)
        else:
            self._launch(shape)
        pieces = []
        for first in range(0, max(1, len(wanted)), most):
            count = min(most, len(wanted) - first)
            if first:
                self._send_results(first, count)
            self.device.synchronise()
            pieces.append(self._result[1][:count].copy())
        self._count(table[:, _POSITION] + 1)
        return pieces

    def _replay(self, shape: _Shape) -> None:
        """A shape is recorded when it comes a second time.

        Recent PyTorch frees the stream's cuBLAS workspace with any graph, though the others still
        hold its address. So when one graph goes, all do.
        """
        if program := self._programs.get(shape):
            for action in program:
                action()
        else:
            self._launch(shape)
            if shape in self._programs:
                self.device.synchronise()
                try:
                    program = self.device.record(partial(self._launch, shape))
                except BaseException:
                    self._programs.clear()
                    raise
        self._programs.pop(shape, None)
        self._programs[shape] = program  # now the most recent
        if len(self._programs) > _PROGRAMS and self._programs.pop(next(iter(self._programs))):
            self._programs = dict.fromkeys(self._programs)

    def _launch(self, shape: _Shape) -> None:
        """Queues a step. All host code that depends on its data goes through `on_host`."""
        buffers = self._hidden, self._tokens, self._slot_table
        sizes = shape.tokens, shape.tokens, shape.extent
        hidden, table, slots = (
            there[:size].copy_(here[:size], non_blocking=True)
            for (there, here, _), size in zip(buffers, sizes, strict=True)
        )
        view, sparse = View(table[:, :_SLOT], slots, table[:, _SLOT]), table[:, _SPARSE] != 0
        batch = Batch(sparse, [Span(slice(None), 0)])
        for layer, pool in zip(self.gpu_layers, self._pools, strict=True):
            layer.run(hidden, batch, [LayerCache(pool, view)])
        self._send_results(0, shape.outputs)

    def _send_results(self, first: int, count: int) -> None:
        if count:
            wanted = self._tokens[0][first : first + count, _WANTED].contiguous()
            rows = self._hidden[0].index_select(0, wanted)
            result = self._gpu_head.scores(rows) if self._gpu_head else rows
            self._result[0][:count].copy_(result, non_blocking=True)

    def _count(self, lengths: np.ndarray) -> None:
        for tally in self._tallies:
            tally.add_tokens(len(lengths))
        windows, config = [layer.spec.mixer.window for layer in self.gpu_layers], self.config
        for window in set(windows):
            seen = int((lengths.clip(max=window) if window else lengths).sum())
            self._kv_read += windows.count(window) * seen * 4 * config.kv_heads * config.head_dim


def _copy_slots(gpu: GpuBackend, pools: Sequence[torch.Tensor], slots: np.ndarray) -> None:
    with gpu.device.working():
        source, target = gpu.device.upload(slots.astype(np.int32)).long().unbind()
        for pool in pools:
            gpu.copy_cache((pool, source), (pool, target), len(source))
