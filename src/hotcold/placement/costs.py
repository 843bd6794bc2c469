"""The cost model: seconds for one decoded token, by our engine and by other ways to offload."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hotcold.placement import launches, memory
from hotcold.placement.demand import Demand, LayerDemand, evenly, stored_bytes
from hotcold.placement.hardware import Hardware
from hotcold.placement.index import last_layers
from hotcold.placement.placement import ON_CPU, Placement, with_units
from hotcold.placement.steps import Matrices, StepCost, Work, state_bytes


class Cost(NamedTuple):
    """One token's. The devices' times overlap where they work at once, so `seconds` is no sum."""

    seconds: float = 0
    cpu_bytes: float = 0  # read from host memory
    gpu_bytes: float = 0
    link_bytes: float = 0  # of weights and KV cache
    launches: float = 0  # operations on the GPU


def in_turn(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def at_once(*costs: Cost) -> Cost:
    return in_turn(costs)._replace(seconds=max(cost.seconds for cost in costs))


@dataclass(frozen=True)
class CostModel:
    demand: Demand
    hardware: Hardware
    position: int  # the tokens in the KV cache

    def hybrid(self, placement: Placement) -> Cost:
        """Ours: hot neurons on the GPU while the CPU computes the cold ones."""
        costs, on_cpu, head = [], [], self.demand.head
        for layer, placed in zip(self.demand.layers, placement.layers, strict=True):
            if placed.on_gpu:
                size = sum(read.bytes for read in layer.resident) + self._state_bytes([layer])
                costs += [self._gpu(size, launches.resident(layer)), self._split(layer, placed.hot)]
            else:
                on_cpu.append(layer)
        if placement.vram:  # the one trip that a token makes to the GPU's layers and back
            costs += [self._gpu(0, launches.STEP), self._sync()]
        if placement.head:
            costs += [self._gpu(stored_bytes(head), launches.head(head)), self._sync()]
        on_host = () if placement.head else head
        rest = replace(self.demand, layers=tuple(on_cpu), head=on_host)
        reads = [*on_host, *(read for layer in on_cpu for read in layer.resident + layer.units)]
        size = sum(read.cpu_bytes for read in reads) + self._state_bytes(on_cpu)
        seconds = StepCost(rest, self.hardware.prices).estimate(self._work)
        return in_turn([*costs, Cost(seconds, cpu_bytes=size)])

    def cpu_only(self) -> Cost:
        return self.hybrid(Placement((ON_CPU,) * len(self.demand.layers), head=False, vram=0))

    def offloading(self, budget: int, kv_tokens: int, *, whole_layers: bool) -> Cost:
        """Dense. With `whole_layers`, as llama.cpp's -ngl: the last that fit run on the GPU.

        Otherwise as its --n-cpu-moe: a layer's units stay together, and get the room that is left.
        """
        dense = self.demand.dense()
        sizes = np.add(self._caches(kv_tokens), [stored_bytes(d.resident) for d in dense.layers])
        later = np.array([stored_bytes(layer.units) for layer in dense.layers])
        if whole_layers:
            sizes, later = sizes + later, np.zeros_like(later)
        first, head, vram = last_layers(dense, sizes.tolist(), budget, kv_tokens)
        placed = [ON_CPU] * first
        for layer, size in zip(dense.layers[first:], later[first:].tolist(), strict=True):
            if fits := vram + size <= budget:
                vram += size
            placed.append(with_units(layer.spec.units if fits else 0))
        return replace(self, demand=dense).hybrid(Placement(tuple(placed), head, vram))

    def weight_streaming(self, budget: int, kv_tokens: int) -> Cost:
        """As FlexGen: dense and all on the GPU, while what does not fit crosses the link.

        Experts get the room that is left, without a profile, and only picked ones cross.
        """
        layers = self.demand.dense().layers
        experts = [read for layer in layers if layer.spec.experts for read in layer.units]
        others = sum(stored_bytes(d.resident + d.units) for d in layers) - stored_bytes(experts)
        always, absent = self._crossing(budget, kv_tokens, others, stored_bytes(experts))
        link = self._link(always + absent * sum(read.bytes for read in experts))
        return at_once(self._all_on_gpu(layers), in_turn([link, self._sync()]))

    def neuron_streaming(self, budget: int, kv_tokens: int) -> Cost:
        """As DejaVu, offloaded: predicted neurons cross the link once their predictor has run.

        Neurons get the room that is left, without a profile.
        """
        layers = [_predicted_only(layer) for layer in self.demand.layers]
        others = sum(stored_bytes(layer.resident) for layer in layers)
        neurons = [read for layer in layers for read in layer.units]
        always, absent = self._crossing(budget, kv_tokens, others, stored_bytes(neurons))
        link = self._link(always + absent * sum(read.bytes for read in neurons))
        waits = [self._sync() for layer in layers if absent and layer.units]
        return in_turn([self._all_on_gpu(layers), link, *waits])

    def _split(self, layer: LayerDemand, hot: np.ndarray) -> Cost:
        """A layer's neurons or experts."""
        cold, impact, reads = np.ones(layer.spec.units), layer.impact, layer.units
        cold[hot] = 0
        if layer.spec.experts:
            reads = tuple(read._replace(times=float(layer.fired @ cold)) for read in reads)
        elif layer.by_neuron:  # the GPU's copy of a neuron may have more bits
            stored = np.sum([read.rows.row_bytes() for read in reads], axis=0)
            impact = impact * memory.unit_bytes(layer.spec, layer.weights) / stored
            reads = tuple(read._replace(chance=read.chance * cold) for read in reads)
        size, count = float(impact[hot].sum()), launches.units(layer, len(hot))
        if not cold.any():
            return self._gpu(size, count)
        exchange = launches.units(layer, 0)  # before and after the two devices' work
        seconds = Matrices(reads, self.hardware.prices).seconds(sparse=1)
        on_cpu = Cost(seconds, cpu_bytes=sum(read.cpu_bytes for read in reads))
        both = at_once(self._gpu(size, count - exchange), on_cpu)
        return in_turn([both, self._gpu(0, exchange), self._sync()])

    def _all_on_gpu(self, layers: Sequence[LayerDemand]) -> Cost:
        placed = tuple(with_units(layer.spec.units) for layer in layers)
        model = replace(self, demand=replace(self.demand, layers=tuple(layers)))
        return model.hybrid(Placement(placed, head=True, vram=1))

    def _crossing(self, budget: int, kv_tokens: int, first: int, last: int) -> tuple[int, float]:
        """The bytes that cross the link for every token, and the share of `last` that has no room.

        A KV cache that fits stays. The head and the `first` bytes of weights come next.
        """
        room = max(0, budget - memory.scratch_bytes(self.demand.config, kv_tokens))
        state = self._state_bytes(self.demand.layers)
        if (cache := sum(self._caches(kv_tokens))) <= room:
            room, state = room - cache, 0
        room -= first + stored_bytes(self.demand.head)
        return state + max(0, -room), 1 - min(1, max(0, room) / (last or 1))

    def _gpu(self, size: float, count: int) -> Cost:
        """`count` operations that read `size` bytes in all."""
        reading = size / (1e9 * self.hardware.gpu_bandwidth)
        seconds = reading + 1e-6 * count * self.hardware.launch_microseconds
        return Cost(seconds, gpu_bytes=size, launches=count)

    def _link(self, size: float) -> Cost:
        slower = min(self.hardware.link_bandwidth, self.hardware.cpu_bandwidth)
        return Cost(size / (1e9 * slower), link_bytes=size)

    def _sync(self) -> Cost:
        return Cost(1e-6 * self.hardware.sync_microseconds)

    @property
    def _work(self) -> Work:
        return Work(sparse=1, outputs=1, positions=self.position)

    def _state_bytes(self, layers: Iterable[LayerDemand]) -> int:
        return sum(state_bytes(layer.spec, self._work) for layer in layers)

    def _caches(self, kv_tokens: int) -> list[int]:
        config = self.demand.config
        return [memory.kv_bytes(config, kv_tokens, index) for index in range(config.layers)]


def _predicted_only(layer: LayerDemand) -> LayerDemand:
    """Dense but for the neurons that its predictor rules out, which runs as two plain sites."""
    dense = layer.dense()
    share = layer.units[0].bytes / layer.units[0].rows.nbytes if layer.predictor else 1
    return replace(dense, fixed=dense.fixed + layer.predictor, units=evenly(layer.units, share))
