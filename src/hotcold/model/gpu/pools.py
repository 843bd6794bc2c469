"""The GPU's KV cache. Whole FFNs use the room that it has not yet filled.

The room for a long context would hold much of a dense model, and most conversations are short. So
the layers' pools start small, at the front of that room, and FFNs lie at its end. When the
sequences need larger pools, the FFNs in their way go back to the CPU, which never gave them up.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.layout import pool_planes
from hotcold.model.gpu.graphs import Graphs
from hotcold.model.gpu.hybrid import OffloadedNeurons
from hotcold.model.gpu.link import Sharing
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.neurons import ThresholdNeurons
from hotcold.parts.common.operators import Array
from hotcold.parts.common.specs import KvSpec, NeuronSpec
from hotcold.placement import memory


class MovableNeurons(OffloadedNeurons):
    """They take `size` bytes on the GPU while the pools have at most `most_slots`."""

    def __init__(self, spec: NeuronSpec, sharing: Sharing, size: int, most_slots: int) -> None:
        super().__init__(spec, sharing)
        self.size, self.most_slots = size, most_slots
        self.on_gpu: ThresholdNeurons | None = None

    def run(
        self, x: Tensor, residual: Tensor, batch: Batch, states: LayerStates, add_to: Tensor | None
    ) -> Array:
        run = self.on_gpu.run if self.on_gpu else super().run
        return run(x, residual, batch, states, add_to)

    def to_gpu(self, arena: Arena) -> None:
        if not self.on_gpu:
            own, tally = self._sharing.gpu, self._sharing.tally
            self.on_gpu = self._on(GpuBackend(own.products, arena, own.counters))
            self.first_site = self.on_gpu.first_site
            tally.hot[: self._spec.count] = not tally.of_experts

    def to_cpu(self) -> None:
        self.on_gpu = self.first_site = None
        self._sharing.tally.hot[:] = False


class Pools:
    """Each is (planes, slots, head size) float16, and serves all sequences in one layer."""

    def __init__(
        self,
        arena: Arena,
        specs: Mapping[int, KvSpec],
        most_slots: int,
        ffns: Sequence[MovableNeurons],
        graphs: Graphs,
    ) -> None:
        """`specs` has the layers that keep keys and values of their own."""
        self._device, self._specs, self._graphs = arena.device, specs, graphs
        self._ffns = sorted(ffns, key=lambda ffn: -ffn.most_slots)  # from the room's end
        self._sizes = sorted({most_slots, *(ffn.most_slots for ffn in ffns)})  # in slots
        slot_bytes = sum(map(memory.position_bytes, specs.values()))
        self._room = arena.zeros([most_slots * slot_bytes], torch.uint8)
        self.slots = self._sizes[0]  # 0 after a change of size was interrupted
        self.by_layer = self._laid_out(self.slots)
        self._moving: dict[int, list[np.ndarray]] = {}  # a pool that only the host has whole
        self._place_ffns(self.slots)

    def hold(self, extent: int) -> None:
        """Grows, if the pools do not have this many slots."""
        if extent > self.slots:
            self._resize(self._size_for(extent))

    def trim(self, extent: int) -> None:
        """Shrinks, but leaves room to double, so that one conversation does not go to and fro."""
        if (slots := self._size_for(2 * extent)) < self.slots:
            self._resize(slots)

    def _size_for(self, extent: int) -> int:
        return next((slots for slots in self._sizes if slots >= extent), self._sizes[-1])

    def _resize(self, slots: int) -> None:
        self.slots = 0
        self._graphs.drop()  # they hold the old addresses
        for ffn in self._ffns:
            if ffn.most_slots < slots:
                ffn.to_cpu()
        targets = self._laid_out(slots)
        sizes = {index: pool.shape[1] for index, pool in self.by_layer.items()}
        # In this order no pool overwrites one that has yet to move.
        shrinking = [index for index in targets if sizes[index] >= slots]
        growing = [index for index in reversed(targets) if sizes[index] < slots]
        for index in [*shrinking, *growing]:
            self._move(index, targets[index])
        self._place_ffns(slots)
        self.slots = slots

    def _move(self, index: int, target: Tensor) -> None:
        """Through the host, since the two places may overlap."""
        if index not in self._moving:
            heads = self.by_layer[index][:, : target.shape[1]].unbind()
            self._moving[index] = [self._device.download(head) for head in heads]
        target.zero_()
        for head, values in zip(target.unbind(), self._moving[index], strict=True):
            kept = min(len(head), len(values))
            self._device.upload(values[:kept], head[:kept])
        self.by_layer[index] = target
        del self._moving[index]

    def _laid_out(self, slots: int) -> dict[int, Tensor]:
        arena = Arena(self._device, self._room)
        return {
            index: arena.empty((pool_planes(spec), slots, spec.head_dim), torch.float16)
            for index, spec in self._specs.items()
        }

    def _place_ffns(self, slots: int) -> None:
        end = len(self._room)
        for ffn in self._ffns:
            if ffn.most_slots >= slots:
                ffn.to_gpu(Arena(self._device, self._room[end - ffn.size : end]))
            end -= ffn.size
