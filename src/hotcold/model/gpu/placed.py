"""A transformer loaded as a placement says: its first layers on the CPU, and the rest on a GPU."""

import heapq
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

import numpy as np

from hotcold.backends.gpu import OutOfMemory
from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.device import Device
from hotcold.backends.gpu.products import Products
from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.formats.weights import LayerWeights, OuterWeights
from hotcold.layer_spec import ExpertsSpec, LayerSpec
from hotcold.model.ffns import Ffn
from hotcold.model.gpu.experts import GpuExpertFfn, SplitExperts
from hotcold.model.gpu.hybrid import HybridFfn, OffloadedFfn
from hotcold.model.gpu.layer import GpuLayer, GpuThresholdFfn
from hotcold.model.gpu.link import Link
from hotcold.model.gpu.slots import PooledState, Slots
from hotcold.model.gpu.stage import GpuStage
from hotcold.model.gpu.tally import GpuTallies, GpuTally
from hotcold.model.head import Head
from hotcold.model.state import SequenceState
from hotcold.model.transformer import Chunk, Transformer
from hotcold.placement import memory
from hotcold.placement.placement import Placement

_MOVED_AT_ONCE = 64 << 20  # bytes of experts: about 10 ms, which a stream would not notice


class PlacedTransformer(Transformer):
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
        """If the placement says what VRAM it takes, `layers` is read only once, and in order."""
        flags = [layer.attention for layer in placement.layers]
        if flags != sorted(flags) or not flags[-1]:
            raise ValueError("the layers on the GPU must be the last ones")
        if not (vram := placement.vram):
            layers = list(layers)
            vram = memory.placed_bytes(config, outer, layers, placement, kv_tokens)
        first, weights = flags.index(True), iter(layers)
        super().__init__(cpu, config, outer, islice(weights, first), setting)
        self.device, self.placement, self.vram, self._setting = device, placement, vram, setting
        self.chunk_tokens = memory.step_tokens(config)
        self._slots = Slots(memory.kv_slots(kv_tokens))
        self._split: list[SplitExperts] = []
        with device.working():
            device.start_counting(vram)
            arena = device.arena(vram - memory.passing_bytes(config, kv_tokens))
            products = Products(arena, memory.slab_bytes(config), self.chunk_tokens)
            self._link = Link(arena, config, self.chunk_tokens)
            self._tallies = GpuTallies(arena, config, first, placement)
            self.gpu_layers: list[GpuLayer] = []
            for index, (layer, tally) in enumerate(
                zip(weights, self._tallies.layers, strict=True), first
            ):
                gpu = GpuBackend(products, arena, tally.counters)
                ffn = self._load_ffn(gpu, config.layer(index), layer, tally)
                self.gpu_layers.append(GpuLayer(gpu, config, index, layer, setting, ffn))
            gpu = GpuBackend(products, arena, self._tallies.head_counters)
            head = Head(gpu, config, outer) if placement.head else None
            parts = self.gpu_layers, head, self._tallies, self._slots
            self.gpu = GpuStage(arena, config, *parts, placement)
            device.synchronise()
        if self.gpu.recurrent:
            self.most_sequences = memory.recurrent_sequences(config)
        self._copy_slots = partial(_copy_slots, gpu, self.gpu, self._slots)
        host_layers, host_logits = self.stages
        self.stages = [host_layers, self.gpu] if head else [host_layers, self.gpu, host_logits]

    @property
    def bytes_read(self) -> int:
        return self.backend.bytes_read + self._tallies.bytes_read()

    def count_firings(self, on: bool) -> None:
        """Unlike `tallies`, this does not wait for the GPU."""
        for tally in [*(layer.tally for layer in self.layers), *self._tallies.layers]:
            tally.count_firings(on, self.config.ffn_units)

    def new_state(self, capacity: int) -> SequenceState:
        mixers, recurrent = [layer.mixer for layer in self.layers], self.gpu.recurrent is not None
        return PooledState(mixers, capacity, self._slots, self._copy_slots, recurrent)

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        try:
            return super().step(chunks)
        except OutOfMemory:
            with self.device.working():
                if not self.gpu.graphs.give_way():
                    raise
        return super().step(chunks)  # a step that fails leaves every state as it was

    def rebalance(self) -> bool:
        swaps = heapq.merge(*(layer.swaps() for layer in self._split), key=lambda swap: -swap.gain)
        start = self.device.uploaded
        with self.device.working():
            self.gpu.pools.trim(self._slots.extent())
            for _, layer, cold, hot in swaps:
                if self.device.uploaded - start >= _MOVED_AT_ONCE:
                    return True
                layer.swap(cold, hot)
        return False

    def _load_ffn(
        self, gpu: GpuBackend, spec: LayerSpec, weights: LayerWeights, tally: GpuTally
    ) -> Ffn:
        ffn, shared = spec.ffn, (gpu, self.backend, self._link)
        if isinstance(ffn, ExpertsSpec):
            self._split.append(routed := SplitExperts(*shared, ffn, weights, self._setting, tally))
            return GpuExpertFfn(
                gpu, ffn, weights, self._setting, tally, self.config.norm_eps, routed
            )
        if tally.whole and not weights.neurons:
            return GpuThresholdFfn(gpu, ffn, weights, self._setting, tally.of(None))
        kind = HybridFfn if weights.neurons else OffloadedFfn
        return kind(*shared, ffn, weights, self._setting, tally)


def _copy_slots(gpu: GpuBackend, stage: GpuStage, slots: Slots, pairs: np.ndarray) -> None:
    with gpu.device.working():
        stage.pools.hold(slots.extent())
        source, target = gpu.device.upload(pairs.astype(np.int32)).long().unbind()
        for pool in stage.pools.by_layer.values():
            gpu.copy_cache((pool, source), (pool, target), len(source))
