"""The cost model: seconds for one decoded token, by our engine and by other ways to offload."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotcold.placement import memory
from hotcold.placement.demand import Demand, LayerDemand, Read
from hotcold.placement.hardware import Hardware
from hotcold.placement.index import last_layers
from hotcold.placement.placement import LayerPlacement, Placement


class Cost(NamedTuple):
    """One token's. The units' times overlap where they work at once, so `seconds` is no sum."""

    seconds: float = 0
    cpu_bytes: float = 0  # read from host memory
    gpu_bytes: float = 0
    link_bytes: float = 0  # of weights and KV cache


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
        costs = [self._head(placement.head, crossed=placement.vram > 0)]
        for index, placed in enumerate(placement.layers):
            layer = self.demand.layers[index]
            if placed.attention:
                costs += [self._on_gpu(index, layer.predictor), self._split(layer, placed)]
            else:
                costs.append(self._on_cpu(index, layer.predictor + layer.ffn))
        return in_turn(costs)

    def cpu_only(self) -> Cost:
        nothing = LayerPlacement(False, np.empty(0, np.int32))
        return self.hybrid(Placement((nothing,) * len(self.demand.layers), False, 0))

    def layer_offloading(self, budget: int, kv_tokens: int) -> Cost:
        """Dense, as llama.cpp's -ngl: the last layers that fit run on the GPU."""
        kv, layers = memory.kv_bytes(self.demand.config, kv_tokens), self.demand.layers
        sizes = [kv + _stored(layer.attention + layer.ffn) for layer in layers]
        first, head, vram = last_layers(self.demand, sizes, budget, kv_tokens)
        costs = [self._head(head, crossed=vram > 0, dense=True)]
        for index, layer in enumerate(layers):
            run = self._on_cpu if index < first else self._on_gpu
            costs.append(run(index, _dense(layer.ffn), dense=True))
        return in_turn(costs)

    def ffn_offloading(self, budget: int, kv_tokens: int) -> Cost:
        """Dense, with attention on the GPU and FFNs on the CPU, but for those that also fit."""
        kv, layers = memory.kv_bytes(self.demand.config, kv_tokens), self.demand.layers
        sizes = [kv + _stored(layer.attention) for layer in layers]
        first, head, vram = last_layers(self.demand, sizes, budget, kv_tokens)
        costs = [self._head(head, crossed=vram > 0, dense=True)]
        for index, layer in enumerate(layers):
            ffn = _dense(layer.ffn)
            if index < first:
                costs.append(self._on_cpu(index, ffn, dense=True))
            elif vram + _stored(ffn) <= budget:
                vram += _stored(ffn)
                costs.append(self._on_gpu(index, ffn, dense=True))
            else:
                costs += [self._on_gpu(index, (), dense=True), self._sync(), self._cpu(ffn)]
        return in_turn(costs)

    def weight_streaming(self, budget: int, kv_tokens: int) -> Cost:
        """As FlexGen: dense and all on the GPU, while what does not fit crosses the link."""
        reads = [read for layer in self.demand.layers for read in layer.attention + layer.ffn]
        weights = _stored(reads) + self.demand.outer.head.nbytes
        kv, room = self._kv_first(budget, kv_tokens)
        compute = self._gpu(weights + sum(map(self._kv, range(len(self.demand.layers)))))
        return in_turn([at_once(compute, self._link(kv + max(0, weights - room))), self._sync()])

    def neuron_streaming(self, budget: int, kv_tokens: int) -> Cost:
        """As DejaVu, offloaded: predicted neurons cross the link once their predictor has run.

        The budget holds attention and predictors first, then neurons chosen without a profile.
        """
        layers, head = self.demand.layers, self.demand.outer.head.nbytes
        always = head + _stored(read for d in layers for read in d.attention + d.predictor)
        kv, room = self._kv_first(budget, kv_tokens)
        ffns = [_stored(layer.ffn) for layer in layers]
        absent = 1 - min(1, max(0, room - always) / sum(ffns))
        costs = [self._link(kv + max(0, always - room)), self._gpu(head), self._sync()]
        for index, (layer, size) in enumerate(zip(layers, ffns, strict=True)):
            predicted = size * (
                layer.ffn[0].bytes / _stored(layer.ffn[:1]) if layer.predictor else 1
            )
            costs += [self._on_gpu(index, layer.predictor, dense=True), self._gpu(predicted)]
            costs += [self._sync(), self._link(absent * predicted)] if absent else []
        return in_turn(costs)

    def _split(self, layer: LayerDemand, placed: LayerPlacement) -> Cost:
        cold = np.ones(len(layer.fired))
        cold[placed.hot] = 0
        if layer.weights.neurons:  # the GPU's copy of a neuron may have more bits
            chance = layer.impact / np.sum([r.row_bytes for r in _dense(layer.ffn)], axis=0)
            gpu = self._gpu(
                float(memory.neuron_bytes(layer.spec, layer.weights) @ (chance * (1 - cold)))
            )
        else:
            gpu = self._gpu(_read(layer.ffn) if len(placed.hot) else 0)
        if not cold.any():
            return gpu
        reads = layer.ffn
        if len(placed.hot):
            reads = tuple(read._replace(chance=read.chance * cold) for read in reads)
        return in_turn([at_once(gpu, self._cpu(reads)), self._sync()])

    def _on_gpu(self, index: int, more: Sequence[Read], dense: bool = False) -> Cost:
        """A layer's attention, and these matrices."""
        attention = self.demand.layers[index].attention
        return self._gpu((_stored if dense else _read)(attention) + _read(more) + self._kv(index))

    def _on_cpu(self, index: int, more: Sequence[Read], dense: bool = False) -> Cost:
        config, timings = self.demand.config, self.hardware.timings
        attention, kv = self.demand.layers[index].attention, self._kv(index)
        seconds = kv / (1e9 * self.hardware.cpu_bandwidth)
        if timings:  # query heads that share keys multiply the arithmetic, not the bytes
            products = self._seen(index) * config.heads * config.head_dim
            seconds = timings.layer + max(seconds, products * timings.attention)
        reads = [*(_dense(attention) if dense else attention), *more]
        return in_turn([Cost(seconds, cpu_bytes=kv), self._cpu(reads)])

    def _head(self, on_gpu: bool, crossed: bool, dense: bool = False) -> Cost:
        """With the one trip that a token makes to the GPU's layers and back."""
        reads = self.demand.head(dense or on_gpu)
        cost = self._gpu(_read(reads)) if on_gpu else self._cpu(reads)
        return in_turn([cost, self._sync()]) if crossed else cost

    def _cpu(self, reads: Sequence[Read]) -> Cost:
        size, timings = sum(read.cpu_bytes for read in reads), self.hardware.timings
        if not timings:
            return Cost(size / (1e9 * self.hardware.cpu_bandwidth), cpu_bytes=size)
        times = (timings.seconds(r.operator, r.rows, r.cpu_bytes / r.rows.nbytes) for r in reads)
        return Cost(sum(times), size)

    def _gpu(self, size: float) -> Cost:
        return Cost(size / (1e9 * self.hardware.gpu_bandwidth), gpu_bytes=size)

    def _link(self, size: float) -> Cost:
        slower = min(self.hardware.link_bandwidth, self.hardware.cpu_bandwidth)
        return Cost(size / (1e9 * slower), link_bytes=size)

    def _sync(self) -> Cost:
        return Cost(1e-6 * self.hardware.sync_microseconds)

    def _seen(self, index: int) -> int:
        windows = self.demand.config.windows
        return min(self.position, (windows and windows[index]) or self.position)

    def _kv(self, index: int) -> int:
        config = self.demand.config
        return 4 * config.kv_heads * config.head_dim * self._seen(index)

    def _kv_first(self, budget: int, kv_tokens: int) -> tuple[int, int]:
        """The KV bytes that cross the link, and the room for weights. A cache that fits stays."""
        config = self.demand.config
        room = max(0, budget - memory.scratch_bytes(config, kv_tokens))
        cache = config.layers * memory.kv_bytes(config, kv_tokens)
        if cache <= room:
            return 0, room - cache
        return sum(map(self._kv, range(config.layers))), room


def _dense(reads: Iterable[Read]) -> list[Read]:
    return [read._replace(chance=1.0, low=None) for read in reads]


def _read(reads: Iterable[Read]) -> float:
    return sum(read.bytes for read in reads)


def _stored(reads: Iterable[Read]) -> int:
    return sum(read.rows.nbytes for read in reads)
