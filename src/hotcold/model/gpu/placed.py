"""A transformer loaded as a placement says: its first layers on the CPU, and the rest on a GPU."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from hotcold.backends.gpu import OutOfMemory
from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.device import Device
from hotcold.backends.gpu.expert_stream import ExpertStream
from hotcold.backends.gpu.products import Products
from hotcold.config import ModelConfig
from hotcold.model.gpu.experts import SplitExperts
from hotcold.model.gpu.hybrid import HybridNeurons, OffloadedNeurons
from hotcold.model.gpu.link import Link, Sharing
from hotcold.model.gpu.pools import MovableNeurons
from hotcold.model.gpu.slots import PooledState, Slots
from hotcold.model.gpu.stage import GpuStage
from hotcold.model.gpu.tally import GpuTallies
from hotcold.model.gpu.transfer import Transfer
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.model.state import SequenceState
from hotcold.model.transformer import Chunk, SparseTokens, Transformer
from hotcold.parts.common.neurons import ThresholdNeurons
from hotcold.parts.common.operators import Backend
from hotcold.parts.common.part import LoadedPart
from hotcold.parts.common.weights import LayerWeights, OuterWeights
from hotcold.placement import memory
from hotcold.placement.placement import Placement
from hotcold.weights.layer_stream import LayerStream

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
        *,
        sparse_tokens: SparseTokens | None = None,
        stream: LayerStream | None = None,
    ) -> None:
        """If the placement says what VRAM it takes, `layers` is read only once, and in order."""
        flags = [layer.on_gpu for layer in placement.layers]
        if flags != sorted(flags) or not flags[-1]:
            raise ValueError("the layers on the GPU must be the last ones")
        if not (vram := placement.vram):
            layers = list(layers)
            vram = memory.placed_bytes(config, outer, layers, placement, kv_tokens)
        first, weights = flags.index(True), iter(layers)
        on_cpu = islice(weights, first)
        super().__init__(
            cpu, config, outer, on_cpu, setting, sparse_tokens=sparse_tokens, stream=stream
        )
        self.device, self.placement, self.vram = device, placement, vram
        short, streaming = memory.step_tokens(config), placement.streaming
        self.chunk_tokens = streaming.tokens if streaming else short
        self._slots = Slots(memory.kv_slots(kv_tokens))
        self._split: list[SplitExperts] = []
        self._movable: list[MovableNeurons] = []
        with device.working():
            device.start_counting(vram)
            arena = device.arena(vram - memory.passing_bytes(config, kv_tokens, streaming))
            products = Products(arena, memory.slab_bytes(config), self.chunk_tokens)
            link, experts = Link(arena, config, short), None
            if streaming:
                picks = memory.most_picks(config, streaming.tokens)
                experts = ExpertStream(products, arena, streaming.buffer, picks)
            self._tallies = GpuTallies(arena, config, first, placement)
            snapshots = memory.snapshot_slots(config) if config.snapshot_bytes else 0
            self.gpu_layers: list[Layer] = []
            backends = []
            pairs = zip(weights, self._tallies.layers, strict=True)
            for index, (layer, tally) in enumerate(pairs, first):
                backends.append(GpuBackend(products, arena, tally.counters, snapshots))
                sharing = Sharing(backends[-1], cpu, link, layer, setting, tally, experts)
                self.gpu_layers.append(self._load_layer(index, sharing))
            gpu = GpuBackend(products, arena, self._tallies.head_counters)
            self.gpu = GpuStage(
                arena,
                config,
                layers=self.gpu_layers,
                backends=backends,
                head=Head(gpu, config, outer) if placement.head else None,
                tallies=self._tallies,
                slots=self._slots,
                movable=self._movable,
                streaming=streaming,
                stream_from=placement.stream_from,
            )
            device.synchronise()
        if self.gpu.recurrent:
            self.most_sequences = memory.recurrent_sequences(config)
        self._transfer = Transfer(gpu, self.gpu, self._slots)
        self.stages.append(self.gpu)

    @property
    def bytes_read(self) -> int:
        return self.backend.bytes_read + self._tallies.bytes_read()

    def count_firings(self, on: bool) -> None:
        """Unlike `tallies`, this does not wait for the GPU."""
        super().count_firings(on)
        for layer in self.gpu_layers:
            layer.tally.count_firings(on, self.config.ffn_units)

    def new_state(self, capacity: int) -> SequenceState:
        return PooledState(self.layers, capacity, self._transfer)

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        try:
            return self._step_or_rewind(chunks)
        except OutOfMemory:
            with self.device.working():
                if not self.gpu.graphs.give_way():
                    raise
        return self._step_or_rewind(chunks)

    def _step_or_rewind(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """A step that fails leaves every state as it was."""
        try:
            return super().step(chunks)
        except BaseException:
            for chunk in chunks:
                chunk.state.rewind(len(chunk.state.tokens))  # frees the slots that it took
            raise

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        if self.gpu.head:
            return self.gpu.logits(self.gpu.head, hidden)
        return super().logits(hidden)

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

    def _load_layer(self, index: int, sharing: Sharing) -> Layer:
        spec, experts = self.config.layer_specs[index], None
        if spec.experts:
            experts = SplitExperts(spec.experts, sharing, memory.step_tokens(self.config))
            self._split.append(experts)
        return Layer(
            sharing.gpu,
            self.config,
            index,
            sharing.weights,
            self.setting,
            tally=sharing.tally,
            neurons=self._load_neurons(index, sharing),
            experts=experts,
        )

    def _load_neurons(self, index: int, sharing: Sharing) -> LoadedPart | None:
        spec, weights, tally = self.config.layer_specs[index], sharing.weights, sharing.tally
        if not spec.neurons:
            return None
        if weights.neurons:
            return HybridNeurons(spec.neurons, sharing)
        if len(self.placement.layers[index].hot) == spec.units:
            return ThresholdNeurons(
                sharing.gpu, spec.neurons, weights, self.setting, tally.of(None)
            )
        if most_slots := self.placement.movable_ffns.get(index):
            size = memory.ffn_fixed_bytes(spec, weights)
            self._movable.append(MovableNeurons(spec.neurons, sharing, size, most_slots))
            return self._movable[-1]
        return OffloadedNeurons(spec.neurons, sharing)
