"""The tally of a layer on the GPU. Counts stay on the device until someone asks for them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.products import count_set
from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.layer_spec import FfnSpec
from hotcold.model.tally import Tally, fires

SKIPPED, READ, RULED_OUT = range(3)  # a backend's counters; the kernels add to the first two


class GpuTally(Tally):
    def __init__(self, gpu: GpuBackend, config: ModelConfig, hot: np.ndarray, on: Tensor) -> None:
        """`on` is the device's int64 count of firings for each neuron."""
        self.cpu = Tally()  # of the cold neurons' firings
        super().__init__(hot=np.isin(np.arange(config.ffn_width), hot))
        self._gpu, self._config, self._on_device = gpu, config, on
        self._neuron_weights = (2 + config.gated) * config.width
        self._cold = config.ffn_width - len(hot)
        self._on_cpu = self._skipped_on_cpu = 0

    @property
    def firings(self) -> np.ndarray:
        if not len(self.cpu.firings):
            return self.cpu.firings
        with self._gpu.device.working():
            return np.asarray(self.cpu.firings + self._gpu.device.download(self._on_device))

    @firings.setter
    def firings(self, counts: np.ndarray) -> None:
        self.cpu.firings = counts

    def count_firings(self, on: bool, neurons: int) -> None:
        self.counting = on
        self.cpu.count_firings(on, neurons)

    def of(self, table: Tensor | None) -> "_Firings":
        """What counts the firings of the GPU's neurons in this table, or of all."""
        return _Firings(self.cpu, self._on_device, table)

    def add_tokens(self, tokens: int) -> None:
        self.tokens += tokens
        self.counted_tokens += tokens * self.counting

    def add_ruled_out(self, neurons: Tensor) -> None:
        self._gpu.counters[RULED_OUT].add_(count_set(neurons))

    def run_on_cpu(
        self, cpu: Backend, tokens: int, work: Callable[[], np.ndarray] | None
    ) -> np.ndarray | None:
        """Runs the CPU's share, if it has one. The CPU counts hot neurons as skipped."""
        done, result = 0, None
        if work:
            before, result = cpu.weights_skipped, work()
            done = tokens * self._config.ffn_width * self._neuron_weights
            done -= cpu.weights_skipped - before
        self._on_cpu += done
        self._skipped_on_cpu += tokens * self._cold * self._neuron_weights - done
        return result

    def settle(self, counters: np.ndarray) -> None:
        self.skipped = int(counters[SKIPPED]) + self._skipped_on_cpu
        self.on_gpu = self.tokens * self._config.layer_weights - self.skipped - self._on_cpu
        self.ruled_out = int(counters[RULED_OUT])


class _Firings(NamedTuple):
    switch: Tally
    counts: Tensor
    table: Tensor | None

    def add_firings(self, spec: FfnSpec, gate: Tensor, up: Tensor | None) -> None:
        if self.switch.counting:
            fired = count_set(fires(spec, gate, up), 0)
            if self.table is None:
                self.counts.add_(fired)
            else:
                self.counts.index_add_(0, self.table, fired)
