"""The speeds of a GPU and its bus, for placement."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch

from hotcold.backends.gpu.device import Device
from hotcold.backends.gpu.experts import ExpertShape, ExpertSlots
from hotcold.backends.gpu.matrices import Streamer
from hotcold.backends.gpu.products import Products
from hotcold.backends.gpu.subsets import Chosen
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Cutoff, Expert, Site
from hotcold.rows.encode import blank_quantized
from hotcold.rows.float16 import Float16
from hotcold.rows.widths import Widths

_BLOCK = 256 << 20  # bytes: more than any card's L2 cache
_VECTOR = 16 << 10  # bytes: a 7B model's hidden state
_LAUNCHES = 100  # in one graph
_EXPERT = NeuronSpec(2048, 768, "silu")  # Qwen3-30B-A3B's
_EXPERTS, _PICKS = 8, 1024  # in the timed group
_STEADY = 1.3  # the usual repeat's time over the best one's, on a card that nothing else is using


def measure(device: Device) -> tuple[float, float, float, float, float, float, bool]:
    """The fields of `GpuRates`."""
    spreads = []

    def seconds(work: Callable[[], object], repeats: int) -> float:
        times = []
        for _ in range(4):  # the first also wakes the card
            device.synchronise()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            device.synchronise()
            times.append((time.perf_counter() - start) / repeats)
        spreads.append(median(times[1:]) / min(times))
        return min(times)

    with device.working():
        size = max(_VECTOR, min(_BLOCK, device.free_bytes() // 4) // _VECTOR * _VECTOR)
        first, second = device.empty((2, size), torch.uint8).unbind()
        host = device.pinned([min(size, _BLOCK // 8)], torch.uint8)[0]
        sent, small, near = first[: len(host)], first[:_VECTOR], host[:_VECTOR]
        slab = max(_VECTOR, size // 16)
        streamer = Streamer(device.arena(slab), slab)
        rows = Float16(1024, np.ones((size // 2048, 2048), np.uint8))
        cold = Chosen.of(rows, np.arange(0, rows.count, 2))

        def round_trip() -> None:
            near.copy_(small, non_blocking=True)
            device.synchronise()
            small.copy_(near, non_blocking=True)

        def launches() -> None:
            for _ in range(_LAUNCHES):
                small.add_(1)

        launches()
        device.synchronise()
        (graph,) = device.record(launches)
        return (
            2 * size / seconds(lambda: second.copy_(first), 4) / 1e9,  # a copy reads and writes
            len(host) / seconds(lambda: sent.copy_(host, non_blocking=True), 4) / 1e9,
            seconds(round_trip, 50) * 1e6,
            seconds(graph, 4) / _LAUNCHES * 1e6,
            size / 2 / seconds(lambda: streamer.load(first, cold, None), 1) / 1e9,
            2 * _PICKS * _EXPERT.weights / seconds(_mixing(device), 1) / 1e12,
            max(spreads) < _STEADY,
        )


def _mixing(device: Device) -> Callable[[], object]:
    """A group of experts in the default format, as a long prompt runs it."""
    sites = []
    for spec in _EXPERT.sites:
        site = Site.of(blank_quantized(spec.outputs, Widths.typical(spec.inputs, 4.6)))
        sites.append(replace(site, bias=site.bias + 1))  # since a zero would spare the next row
    shape = ExpertShape.of(_EXPERT, expert := Expert(*sites), _EXPERTS)
    arena = device.arena((_EXPERTS + 1) * shape.unit + (1 << 16))
    products = Products(arena, shape.unit, _PICKS)
    slots = ExpertSlots(products, arena, shape, _EXPERTS)
    for number in range(_EXPERTS):
        slots.put(number, expert, number)
    slots.publish()
    numbers = device.upload(np.arange(_PICKS, dtype=np.int32)[:, None] % _EXPERTS)
    x, weights = (device.empty((_PICKS, size)).fill_(1) for size in (_EXPERT.width, 1))
    cutoffs, counters = (Cutoff(0), Cutoff(0)), arena.zeros([4], torch.int64)
    mix = partial(slots.mix, x, Picks(numbers, weights), cutoffs, products.flags[0], None, counters)
    mix()  # compiles its kernels
    return mix
