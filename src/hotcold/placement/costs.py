"""The cost model: seconds for one decoded token, by our engine and by other ways to offload."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotcold.parts.attention import AttentionSpec
from hotcold.placement import launches, memory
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
        costs = [self._head(placement.head, crossed=placement.vram > 0)]
        for index, placed in enumerate(placement.layers):
            layer = self.demand.layers[index]
            if placed.attention:
                costs += [self._on_gpu(index), self._split(layer, placed)]
            else:
                costs.append(self._on_cpu(index, layer.predictor + layer.ffn))
        return in_turn(costs)

    def cpu_only(self) -> Cost:
        nothing = LayerPlacement(False, np.empty(0, np.int32))
        return self.hybrid(Placement((nothing,) * len(self.demand.layers), False, 0))

    def layer_offloading(self, budget: int, kv_tokens: int) -> Cost:
        """Dense, as llama.cpp's -ngl: the last layers that fit run on the GPU."""
        layers, caches = self.demand.layers, self._caches(kv_tokens)
        sizes = [caches[i] + _stored(d.attention + d.router + d.ffn) for i, d in enumerate(layers)]
        first, head, vram = last_layers(self.demand, sizes, budget, kv_tokens)
        costs = [self._head(head, crossed=vram > 0, dense=True)]
        for index, layer in enumerate(layers):
            if index < first:
                costs.append(self._on_cpu(index, _dense(layer.ffn), dense=True))
            else:
                costs += [self._on_gpu(index, dense=True), self._dense_ffn(layer)]
        return in_turn(costs)

    def ffn_offloading(self, budget: int, kv_tokens: int) -> Cost:
        """Dense, with attention on the GPU and FFNs on the CPU, but for those that also fit.

        For a mixture, this is llama.cpp's --n-cpu-moe: a layer's experts stay together.
        """
        layers, caches = self.demand.layers, self._caches(kv_tokens)
        sizes = [caches[i] + _stored(d.attention + d.router) for i, d in enumerate(layers)]
        first, head, vram = last_layers(self.demand, sizes, budget, kv_tokens)
        costs = [self._head(head, crossed=vram > 0, dense=True)]
        for index, layer in enumerate(layers):
            ffn = _dense(layer.ffn)
            if index < first:
                costs.append(self._on_cpu(index, ffn, dense=True))
            elif vram + _stored(ffn) <= budget:
                vram += _stored(ffn)
                costs += [self._on_gpu(index, dense=True), self._dense_ffn(layer)]
            else:
                costs += [self._on_gpu(index, dense=True), self._gpu(0, launches.EXCHANGE)]
                costs += [self._sync(), self._cpu(ffn)]
        return in_turn(costs)

    def weight_streaming(self, budget: int, kv_tokens: int) -> Cost:
        """As FlexGen: dense and all on the GPU, while what does not fit crosses the link.

        Experts get the room that is left, without a profile, and only picked ones cross.
        """
        layers, head = self.demand.layers, self.demand.outer.head
        reads = [read for layer in layers for read in layer.attention + layer.router + layer.ffn]
        experts = [read for read in reads if read.copies > 1]
        kv, room = self._kv_first(budget, kv_tokens)
        room -= _stored(reads) - _stored(experts) + head.nbytes
        absent = 1 - min(1, max(0, room) / (_stored(experts) or 1))
        crossing = kv + max(0, -room) + absent * _read(_dense(experts))
        compute = [self._gpu(head.nbytes, launches.STEP + launches.head(head))]
        for index, layer in enumerate(layers):
            compute += [self._on_gpu(index, dense=True), self._dense_ffn(layer)]
        return in_turn([at_once(in_turn(compute), self._link(crossing)), self._sync()])

    def neuron_streaming(self, budget: int, kv_tokens: int) -> Cost:
        """As DejaVu, offloaded: predicted neurons cross the link once their predictor has run.

        The budget holds attention and predictors first, then neurons chosen without a profile.
        """
        layers, head = self.demand.layers, self.demand.outer.head.nbytes
        always = head + _stored(read for d in layers for read in d.attention + d.predictor)
        kv, room = self._kv_first(budget, kv_tokens)
        ffns = [_stored(layer.ffn) for layer in layers]
        absent = 1 - min(1, max(0, room - always) / sum(ffns))
        costs = [self._link(kv + max(0, always - room)), self._head(True, crossed=True)]
        for index, (layer, size) in enumerate(zip(layers, ffns, strict=True)):
            predicted = size * (
                layer.ffn[0].bytes / _stored(layer.ffn[:1]) if layer.predictor else 1
            )
            scoring = self._gpu(_read(layer.predictor), launches.SITE * len(layer.predictor))
            ffn = self._gpu(predicted, launches.dense_ffn(layer))
            costs += [self._on_gpu(index, dense=True), scoring, ffn]
            costs += [self._sync(), self._link(absent * predicted)] if absent else []
        return in_turn(costs)

    def _split(self, layer: LayerDemand, placed: LayerPlacement) -> Cost:
        """A layer's neurons or experts."""
        cold, reads = np.ones(len(layer.fired)), layer.ffn
        cold[placed.hot] = 0
        if layer.routed:
            size = float(layer.impact[placed.hot].sum())
            reads = tuple(read._replace(times=float(layer.fired @ cold)) for read in reads)
        elif layer.weights.neurons:  # the GPU's copy of a neuron may have more bits
            chance = layer.impact / np.sum([r.row_bytes for r in _dense(layer.ffn)], axis=0)
            size = float(memory.unit_bytes(layer.spec, layer.weights) @ (chance * (1 - cold)))
            if len(placed.hot):
                reads = tuple(read._replace(chance=read.chance * cold) for read in reads)
        else:
            size = _read(layer.ffn) if len(placed.hot) else 0
        count = launches.units(layer, len(placed.hot))
        if not cold.any():
            return self._gpu(size, count)
        exchange = launches.units(layer, 0)  # before and after the two units' work
        both = at_once(self._gpu(size, count - exchange), self._cpu(reads))
        return in_turn([both, self._gpu(0, exchange), self._sync()])

    def _on_gpu(self, index: int, dense: bool = False) -> Cost:
        """A layer without its neurons or experts."""
        layer = self.demand.layers[index]
        reads = _dense(layer.attention) if dense else [*layer.attention, *layer.predictor]
        count = launches.resident(self.demand.config, layer, dense)
        return self._gpu(_read([*reads, *layer.router]) + self._kv(index), count)

    def _dense_ffn(self, layer: LayerDemand) -> Cost:
        return self._gpu(_read(_dense(layer.ffn)), launches.dense_ffn(layer))

    def _on_cpu(self, index: int, more: Sequence[Read], dense: bool = False) -> Cost:
        layer, kv, timings = self.demand.layers[index], self._kv(index), self.hardware.timings
        seconds = kv / (1e9 * self.hardware.cpu_bandwidth)
        if timings:  # query heads that share keys multiply the arithmetic, not the bytes
            mixer, products = layer.spec.mixer, 0
            if isinstance(mixer, AttentionSpec):
                products = self._seen(mixer) * mixer.heads * mixer.head_dim
            seconds = timings.layer + max(seconds, products * timings.attention)
        reads = [*(_dense(layer.attention) if dense else layer.attention), *layer.router, *more]
        return in_turn([Cost(seconds, cpu_bytes=kv), self._cpu(reads)])

    def _head(self, on_gpu: bool, crossed: bool, dense: bool = False) -> Cost:
        """With the one trip that a token makes to the GPU's layers and back."""
        reads = self.demand.head(dense or on_gpu)
        cost = self._gpu(_read(reads), launches.head(reads[0].rows)) if on_gpu else self._cpu(reads)
        return in_turn([cost, self._gpu(0, launches.STEP), self._sync()]) if crossed else cost

    def _cpu(self, reads: Sequence[Read]) -> Cost:
        size, timings = sum(read.cpu_bytes for read in reads), self.hardware.timings
        if not timings:
            return Cost(size / (1e9 * self.hardware.cpu_bandwidth), cpu_bytes=size)
        seconds = 0.0
        for read in reads:
            share = read._replace(times=1).cpu_bytes / read.rows.nbytes
            seconds += read.times * timings.seconds(read.operator, read.rows, share)
        return Cost(seconds, size)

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

    def _seen(self, mixer: AttentionSpec) -> int:
        return min(self.position, mixer.window or self.position)

    def _kv(self, index: int) -> int:
        """A recurrent layer reads one snapshot and writes another."""
        if isinstance(mixer := self.demand.layers[index].spec.mixer, AttentionSpec):
            return memory.position_bytes(mixer) * self._seen(mixer)
        return 2 * mixer.snapshot_bytes

    def _caches(self, kv_tokens: int) -> list[int]:
        config = self.demand.config
        return [memory.kv_bytes(config, kv_tokens, index) for index in range(config.layers)]

    def _kv_first(self, budget: int, kv_tokens: int) -> tuple[int, int]:
        """The KV bytes that cross the link, and the room for weights. A cache that fits stays."""
        config = self.demand.config
        room = max(0, budget - memory.scratch_bytes(config, kv_tokens))
        cache = sum(self._caches(kv_tokens))
        if cache <= room:
            return 0, room - cache
        return sum(map(self._kv, range(config.layers))), room


def _dense(reads: Iterable[Read]) -> list[Read]:
    return [read._replace(chance=1.0, low=None) for read in reads]


def _read(reads: Iterable[Read]) -> float:
    return sum(read.bytes for read in reads)


def _stored(reads: Iterable[Read]) -> int:
    return sum(read.copies * read.rows.nbytes for read in reads)
