"""The tallies of layers on the GPU. Counts stay on the device until someone asks for them."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu.device import Arena
from hotcold.config import ModelConfig
from hotcold.parts.common.operators import Backend
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.tally import Tally
from hotcold.placement.placement import Placement

SKIPPED, READ, RULED_OUT = range(3)  # a backend's counters; the kernels add to the first two


def count_set(flags: Tensor, axis: int | None = None) -> Tensor:
    """In int64. A plain sum would first copy every flag to eight bytes, unseen by the emulator."""
    return flags.int().sum(axis, dtype=torch.int32).long()


class GpuTally(Tally):
    hot: np.ndarray

    def __init__(
        self, arena: Arena, config: ModelConfig, index: int, hot: np.ndarray, counters: Tensor
    ) -> None:
        self.spec, self.counters = config.layer_specs[index], counters
        self.cpu = Tally(of_experts=config.routed)  # of the cold neurons' firings
        # A mixture's profile has no place for the neurons of its dense layers.
        counted = hot if self.spec.experts or not config.routed else hot[:0]
        flags = np.isin(np.arange(config.ffn_units), counted)
        super().__init__(hot=flags, of_experts=config.routed)
        self._device, self._on_device = arena.device, arena.zeros([len(flags)], torch.int64)
        self._on_cpu = self._skipped_on_cpu = 0

    @property
    def firings(self) -> np.ndarray:
        if not len(self.cpu.firings):
            return self.cpu.firings
        with self._device.working():
            return np.asarray(self.cpu.firings + self._device.download(self._on_device))

    @firings.setter
    def firings(self, counts: np.ndarray) -> None:
        self.cpu.firings = counts

    def count_firings(self, on: bool, units: int) -> None:
        self.counting = on
        self.cpu.count_firings(on, units)

    def of(self, table: Tensor | None) -> "_Firings":
        """What counts the firings of the GPU's neurons in this table, or of all."""
        return _Firings(self.cpu, self._on_device, table)

    def add_ruled_out(self, neurons: Tensor) -> None:
        self.counters[RULED_OUT].add_(count_set(neurons))

    def add_picks(self, experts: Any) -> None:
        if self.counting:
            picks = experts.view(-1)
            self._on_device.index_add_(0, picks, torch.ones_like(picks, dtype=torch.int64))

    def run_on_cpu(
        self, cpu: Backend, met: int, own: int, work: Callable[[], np.ndarray] | None
    ) -> np.ndarray | None:
        """Runs the CPU's share, if it has one. That is `own` weights, of the `met` that its kernels
        pass over: they count hot neurons as skipped."""
        done, result = 0, None
        if work:
            before, result = cpu.weights_skipped, work()
            done = met - (cpu.weights_skipped - before)
        self._on_cpu += done
        self._skipped_on_cpu += own - done
        return result

    def settle(self, counters: np.ndarray) -> None:
        self.skipped = int(counters[SKIPPED]) + self._skipped_on_cpu
        self.on_gpu = self.tokens * self.spec.weights - self.skipped - self._on_cpu
        self.ruled_out = int(counters[RULED_OUT])


class GpuTallies:
    """Those of the layers from `first` on. One copy fetches all their counters, and the head's."""

    def __init__(self, arena: Arena, config: ModelConfig, first: int, placement: Placement) -> None:
        self._device = arena.device
        self._counters = arena.zeros((config.layers - first + 1, 4), torch.int64)
        *rows, self.head_counters = self._counters.unbind()
        self.layers = [
            GpuTally(arena, config, index, placement.layers[index].hot, counters)
            for index, counters in enumerate(rows, first)
        ]
        self._kv_read = 0
        self._caches = Counter(spec.kv for spec in config.layer_specs[first:] if spec.kv)

    @property
    def counting(self) -> bool:
        return self.layers[0].counting

    def add_tokens(self, lengths: np.ndarray) -> None:
        """`lengths` has that of each token's sequence, up to and with the token."""
        for tally in self.layers:
            tally.add_tokens(len(lengths))
            self._kv_read += len(lengths) * tally.spec.snapshot_bytes
        for kv, layers in self._caches.items():
            self._kv_read += layers * sum(map(kv.bytes_read, lengths.tolist()))

    def bytes_read(self) -> int:
        return self._kv_read + int(self._fetch()[:, READ].sum())

    def settled(self) -> list[Tally]:
        for tally, counters in zip(self.layers, self._fetch(), strict=False):
            tally.settle(counters)
        return list(self.layers)

    def _fetch(self) -> np.ndarray:
        with self._device.working():
            return self._device.download(self._counters)


class _Firings(NamedTuple):
    switch: Tally
    counts: Tensor
    table: Tensor | None

    def add_firings(self, spec: NeuronSpec, gate: Tensor, up: Tensor | None) -> None:
        if self.switch.counting and not self.switch.of_experts:
            fired = count_set(spec.fires(gate, up), 0)
            if self.table is None:
                self.counts[: len(fired)].add_(fired)
            else:
                self.counts.index_add_(0, self.table, fired)
