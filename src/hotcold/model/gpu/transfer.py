"""Moves a sequence's keys, values and snapshots within the GPU, to the host, and back."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from hotcold.backends.gpu.backend import GpuBackend
from hotcold.model.transfer import Read

if TYPE_CHECKING:  # they import this
    from hotcold.model.gpu.slots import Slots
    from hotcold.model.gpu.stage import GpuStage


class Transfer:
    def __init__(self, gpu: GpuBackend, stage: "GpuStage", slots: "Slots") -> None:
        self.gpu, self.pools, self.recurrent, self.slots = gpu, stage.pools, stage.recurrent, slots

    def copy(self, pairs: np.ndarray) -> None:
        """`pairs` is (2, tokens): from some slots to others."""
        with self.gpu.device.working():
            self.pools.hold(self.slots.extent())
            source, target = self.numbers(pairs).unbind()
            for pool in self.pools.by_layer.values():
                self.gpu.copy_slots(pool, source, target)

    def numbers(self, slots: np.ndarray) -> Tensor:
        return self.gpu.device.upload(slots.astype(np.int32)).long()


class PooledCache:
    """A `Cache` of all the GPU's layers. Each gives (planes, tokens, head size) float16."""

    def __init__(self, transfer: Transfer, sequence: int) -> None:
        self._transfer, self._sequence = transfer, sequence
        self._device, self._pools, self._slots = transfer.gpu.device, transfer.pools, transfer.slots

    def nbytes(self, stored: range) -> int:
        return len(stored) * sum(pool[:, 0].nbytes for pool in self._pools.by_layer.values())

    def export(self, stored: range) -> Iterator[np.ndarray]:
        slots = self._slots.of(self._sequence)[stored.start : stored.stop]
        for index in self._pools.by_layer:
            with self._device.working():
                self._pools.hold(self._slots.extent())  # completes an interrupted change of size
                chosen = self._pools.by_layer[index].index_select(1, self._transfer.numbers(slots))
                values = self._device.download(chosen)
            yield values

    def fill(self, stored: range, wanted: range, read: Read) -> None:
        slots = self._slots.take(self._sequence, wanted.start, len(wanted))
        own = slice(wanted.start - stored.start, wanted.stop - stored.start)
        with self._device.working():
            self._pools.hold(self._slots.extent())
            numbers = self._transfer.numbers(slots)
            for pool in self._pools.by_layer.values():
                values = np.empty((len(pool), len(stored), pool.shape[2]), np.float16)
                read(values, values.nbytes)
                pool.index_copy_(1, numbers, self._device.upload(values[:, own]))
