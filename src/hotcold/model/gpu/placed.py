"""A transformer loaded as a placement says: its first layers on the CPU, and the rest on a GPU."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.device import Device
from hotcold.backends.gpu.products import Products
from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.formats.weights import LayerWeights, OuterWeights
from hotcold.layer_spec import FfnSpec, LayerSpec
from hotcold.model.ffns import Ffn
from hotcold.model.ffns.threshold import ThresholdFfn
from hotcold.model.gpu.hybrid import HybridFfn, OffloadedFfn
from hotcold.model.gpu.link import Link
from hotcold.model.gpu.slots import PooledState, Slots
from hotcold.model.gpu.stage import GpuStage
from hotcold.model.gpu.tally import GpuTallies, GpuTally
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.model.transformer import Transformer
from hotcold.placement import memory
from hotcold.placement.placement import Placement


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
        weights, flags = list(layers), [layer.attention for layer in placement.layers]
        if flags != sorted(flags) or not flags[-1]:
            raise ValueError("the layers on the GPU must be the last ones")
        first = flags.index(True)
        super().__init__(cpu, config, outer, weights[:first], setting)
        self.device, self.placement, self._setting = device, placement, setting
        self.chunk_tokens = memory.step_tokens(config)
        self.vram = memory.placed_bytes(config, outer, weights, placement, kv_tokens)
        self._slots = Slots(memory.kv_slots(kv_tokens))
        with device.working():
            device.start_counting(self.vram)
            arena = device.arena(self.vram - memory.passing_bytes(config, kv_tokens))
            slab = memory.slab_bytes(config)
            products = Products(device, arena.part(slab), arena.part(slab))
            self._link = Link(arena, config, self.chunk_tokens)
            self._tallies = GpuTallies(arena, config, first, placement)
            self.gpu_layers: list[Layer] = []
            for index, tally in enumerate(self._tallies.layers, first):
                gpu = GpuBackend(products, arena, tally.counters)
                ffn = self._load_ffn(gpu, config.layer(index), weights[index], tally)
                self.gpu_layers.append(Layer(gpu, config, index, weights[index], setting, ffn))
            gpu = GpuBackend(products, arena, self._tallies.head_counters)
            head = Head(gpu, config, outer) if placement.head else None
            self.gpu = GpuStage(arena, config, self.gpu_layers, head, self._tallies, self._slots)
        self._copy_slots = partial(_copy_slots, gpu, self.gpu)
        host_layers, host_logits = self.stages
        self.stages = [host_layers, self.gpu] if head else [host_layers, self.gpu, host_logits]

    @property
    def bytes_read(self) -> int:
        return self.backend.bytes_read + self._tallies.bytes_read()

    def count_firings(self, on: bool) -> None:
        """Unlike `tallies`, this does not wait for the GPU."""
        for tally in [*(layer.tally for layer in self.layers), *self._tallies.layers]:
            tally.count_firings(on, self.config.ffn_units)

    def new_state(self, capacity: int) -> PooledState:
        mixers = [layer.mixer for layer in self.layers]
        return PooledState(mixers, capacity, self._slots, self._copy_slots)

    def _load_ffn(
        self, gpu: GpuBackend, spec: LayerSpec, weights: LayerWeights, tally: GpuTally
    ) -> Ffn:
        assert isinstance(spec.ffn, FfnSpec)
        if tally.hot.all() and not weights.neurons:
            return ThresholdFfn(gpu, spec.ffn, weights, self._setting, tally.of(None))
        kind = HybridFfn if weights.neurons else OffloadedFfn
        return kind(gpu, self.backend, self._link, spec.ffn, weights, self._setting, tally)


def _copy_slots(gpu: GpuBackend, stage: GpuStage, slots: np.ndarray) -> None:
    with gpu.device.working():
        source, target = gpu.device.upload(slots.astype(np.int32)).long().unbind()
        for pool in stage.pools:
            gpu.copy_cache((pool.cells, source), (pool.cells, target), len(source))
