"""The paper's hybrid FFN: hot neurons on the GPU, cold ones on the CPU, and both at work at once.

The predictor runs on the GPU. Each device looks up its own active neurons in its table and reads
their rows, and the GPU adds the two sums. No weight moves, except for a long prompt: that wakes
nearly every neuron, so the cold rows stream to the GPU, which is far faster at dense products.
"""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from torch import Tensor

from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.subsets import Chosen
from hotcold.model.gpu.batch import GpuBatch
from hotcold.model.gpu.link import Sharing
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.neurons import NeuronSet, ThresholdNeurons, load_predictor
from hotcold.parts.common.part import LoadedPart
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import HotRows, Neurons, Projection, Site
from hotcold.rows.base import Rows


class HybridNeurons(LoadedPart):
    def __init__(self, spec: NeuronSpec, sharing: Sharing) -> None:
        gpu, cpu, link, weights, setting, tally, _ = sharing
        assert weights.neurons
        self.gpu, self.link, self.spec, self.tally = gpu, link, spec, tally
        self.neurons, down = weights.neurons, weights.sites["down"]
        self.predictor = load_predictor(gpu, self.neurons, setting)
        # The GPU adds the bias, so that the CPU has nothing to send when none of its neurons fire.
        self.bias, self.down = gpu.load(down.bias), replace(down, bias=np.zeros_like(down.bias))

        is_hot = tally.hot[: spec.count]  # the tally has room for the model's widest FFN
        hot, copies = np.flatnonzero(is_hot), self.neurons.hot
        precise = np.isin(hot, copies.neurons if copies else [])
        tables = (hot[~precise], None), (hot[precise], copies)
        self.hot = [self._share(gpu, table, rows) for table, rows in tables if len(table)]
        # The CPU reads the mapped file in place, so its table is a flag for each neuron.
        self.is_cold = ~is_hot
        self.cold = NeuronSet(cpu, spec, self.neurons, self.down, tally.cpu)
        self.split = bool(self.is_cold.any())

    def run(
        self, x: Tensor, residual: Tensor, batch: Batch, states: LayerStates, add_to: Tensor | None
    ) -> Tensor:
        assert isinstance(batch, GpuBatch)
        active = None
        if self.predictor and batch.any_sparse:
            ruled_out = self.predictor.rules_out(x, residual, batch.sparse)
            self.tally.add_ruled_out(ruled_out)
            active = ~ruled_out
        total = self.bias.repeat(len(x), 1)

        def on_gpu(shares: list[tuple[Tensor, NeuronSet]] = self.hot) -> None:
            for table, share in shares:
                share.run(x, None if active is None else active.index_select(1, table), total)

        if not self.split:
            on_gpu()
        elif batch.streaming:
            on_gpu([*self.hot, self._share(self.gpu.streaming(), np.flatnonzero(self.is_cold))])
        else:
            total += self.link.exchange(
                x, active, batch, self._on_cpu, on_gpu if self.hot else None
            )
        return total if add_to is None else add_to.add_(total)

    def _on_cpu(self, x: np.ndarray, active: np.ndarray | None) -> np.ndarray | None:
        mine = np.tile(self.is_cold, (len(x), 1))
        if active is not None:
            mine &= active[: len(x)].view(bool)
        work = (lambda: self.cold.run(x, mine, None)) if mine.any() else None
        met = len(x) * self.spec.weights
        own = met // self.spec.count * int(np.count_nonzero(self.is_cold))
        return self.tally.run_on_cpu(self.cold.backend, met, own, work)

    def _share(
        self, gpu: GpuBackend, table: np.ndarray, copies: HotRows | None = None
    ) -> tuple[Tensor, NeuronSet]:
        """A neuron table, from stored rows to neuron numbers, and those rows on the GPU."""
        gate, up, down = self.neurons.gate, self.neurons.up, self.down
        stored = copies or HotRows(np.arange(self.spec.count), gate.rows, up and up.rows, down.rows)
        which = stored.neurons.searchsorted(table)

        def chosen(rows: Rows) -> Rows:
            """They are gathered only as they cross the bus."""
            return cast(Rows, Chosen.of(rows, which))

        neurons = Neurons(
            Projection(chosen(stored.gate), gate.bias[table]),
            Projection(chosen(stored.up), up.bias[table]) if up and stored.up else None,
            predictor=None,
        )
        site = Site.of(chosen(stored.down))
        site = replace(site, centre=down.centre[table], norms=down.norms[table])
        numbers = gpu.load(table.astype(np.int32))
        return numbers, NeuronSet(gpu, self.spec, neurons, site, self.tally.of(numbers))


class OffloadedNeurons(LoadedPart):
    """Those stored by input channel, left whole to the CPU while their layer is on the GPU."""

    def __init__(self, spec: NeuronSpec, sharing: Sharing) -> None:
        self._spec, self._sharing = spec, sharing
        weights, setting = sharing.weights, sharing.setting
        self._cold = ThresholdNeurons(sharing.cpu, spec, weights, setting, sharing.tally.cpu)

    def run(
        self, x: Tensor, residual: Tensor, batch: Batch, states: LayerStates, add_to: Tensor | None
    ) -> Tensor:
        assert isinstance(batch, GpuBatch)
        total: Tensor
        if batch.streaming:
            total = self._on(self._sharing.gpu.streaming()).run(x, residual, batch, (), None)
        else:
            on_cpu = partial(self._on_cpu, batch.host_sparse)
            total = self._sharing.link.exchange(x, None, batch, on_cpu, None)
        return total if add_to is None else add_to.add_(total)

    def _on(self, gpu: GpuBackend) -> ThresholdNeurons:
        weights, setting, tally = self._sharing.weights, self._sharing.setting, self._sharing.tally
        return ThresholdNeurons(gpu, self._spec, weights, setting, tally.of(None))

    def _on_cpu(self, sparse: np.ndarray, x: np.ndarray, _: np.ndarray | None) -> np.ndarray | None:
        work = partial(self._cold.run, x, x, Batch(sparse[: len(x)]), (), None)
        weights = len(x) * self._spec.weights
        return self._sharing.tally.run_on_cpu(self._cold.backend, weights, weights, work)
