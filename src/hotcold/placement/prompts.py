"""The cost of a mixture's prompt, and from that whether its cold experts stream to a GPU."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hotcold.placement import launches, memory
from hotcold.placement.demand import Demand, LayerDemand, Reads, stored_bytes
from hotcold.placement.hardware import Hardware
from hotcold.placement.pinned import streaming_bytes
from hotcold.placement.placement import LEAST_STREAMED, LayerPlacement, Streaming
from hotcold.weights.budget import GIB

_EAGER_LAUNCH = 25e-6  # seconds that Python is assumed to take for an operation outside a graph
_GROUP_LAUNCHES = 14  # for each group of streamed experts
_WORTH_DOUBLING = 1.1  # the gain in rate for which a step becomes twice as long
BUDGET_SHARE = 16  # streaming displaces hot experts, so it takes at most this part of the VRAM
_RAM_SHARE = 8  # long steps displace cached experts too, and take at most this part of the RAM


class PromptCost:
    """Seconds for the first step of a prompt, in which no selector applies."""

    def __init__(self, demand: Demand, hardware: Hardware, placed: Sequence[LayerPlacement]):
        self._demand, self._hardware, self._placed = demand, hardware, placed
        # In bytes a second. Where it is not measured, memory is read, written, and read again.
        staging = hardware.staging_bandwidth or hardware.cpu_bandwidth / 3
        self._link = 1e9 * min(staging, hardware.link_bandwidth)

    def seconds(self, tokens: int, buffer: int | None) -> float:
        """Cold weights stream through buffers of so many bytes, or else run on the CPU."""
        seconds = 0.0
        for layer, placed in zip(self._demand.layers, self._placed, strict=True):
            products = tokens * _weights(layer.resident)
            if kv := layer.spec.kv:  # its scores, and its sums of values
                products += 2 * tokens * kv.queries * kv.seen(tokens // 2)
            size = stored_bytes(layer.resident)
            if placed.on_gpu:
                seconds += self._gpu(size, products, launches.resident(layer))
                seconds += self._units(layer, placed.hot, tokens, buffer) if layer.units else 0
            else:
                (used, work), _ = _shares(layer, placed.hot, tokens)
                seconds += self._cpu(size + used, products + work)
        return seconds

    def crossing_bytes(self, tokens: int) -> float:
        """Of the cold weights that so many tokens need."""
        pairs = zip(self._demand.layers, self._placed, strict=True)
        return sum(_shares(d, p.hot, tokens)[0][0] for d, p in pairs if p.on_gpu)

    def rate_on_cpu(self) -> float:
        tokens = memory.step_tokens(self._demand.config)
        return tokens / self.seconds(tokens, None)

    def rate(self, streaming: Streaming) -> float:
        return streaming.tokens / self.seconds(streaming.tokens, streaming.buffer)

    def stream_from(self, streaming: Streaming) -> int:
        """The fewest tokens for which streaming beats the CPU, which takes them in short steps."""
        short = memory.step_tokens(self._demand.config)

        def pays(tokens: int) -> bool:
            step = min(tokens, short)
            return self.seconds(tokens, streaming.buffer) < self.seconds(step, None) * tokens / step

        return LEAST_STREAMED + bisect_left(range(LEAST_STREAMED, streaming.tokens), True, key=pays)

    def _units(self, layer: LayerDemand, hot: np.ndarray, tokens: int, buffer: int | None) -> float:
        (size, products), on_gpu = _shares(layer, hot, tokens)
        own = self._gpu(*on_gpu, launches.units(layer, len(hot)))
        if not size:
            return own
        wait = 1e-6 * self._hardware.sync_microseconds
        if buffer is None:  # the inputs cross, and the sums cross back
            exchange = 8 * tokens * self._demand.config.width / self._hardware.link_bandwidth / 1e9
            return wait + exchange + max(own, self._cpu(size, products))
        groups = max(1, size / buffer)
        # One thread fills the buffers and queues the kernels. The last group overlaps nothing.
        host = size / self._link + groups * _GROUP_LAUNCHES * _EAGER_LAUNCH
        kernels = self._gpu(size, products, 0)
        return wait + max(host + kernels / groups, own + kernels)

    def _gpu(self, size: float, products: float, count: int) -> float:
        hardware = self._hardware
        work = size / (1e9 * hardware.gpu_bandwidth) + 2 * products / (1e12 * hardware.gpu_tflops)
        return max(work, count * _EAGER_LAUNCH)

    def _cpu(self, size: float, products: float) -> float:
        hardware = self._hardware
        return size / (1e9 * hardware.cpu_bandwidth) + 2 * products / (1e12 * hardware.cpu_tflops)


def choose_streaming(
    demand: Demand,
    hardware: Hardware,
    placed: Sequence[LayerPlacement],
    *,
    budget: int,
    room: int,
    kv_tokens: int,
    with_hot: bool,
) -> Streaming | None:
    """The longest step that is useful and fits, if streaming then beats the CPU. `placed` has no
    units yet, and they will get what this leaves of `room`, if there are to be any hot ones."""
    config, pairs = demand.config, list(zip(demand.layers, placed, strict=True))
    split = [d for d, p in pairs if p.on_gpu and d.spec.experts]
    sizes = [memory.unit_bytes(d.spec, d.weights) for d in split]
    share = room / sum(map(np.sum, sizes)) if split and with_hot else 0
    if not split or share >= 1:
        return None
    likely = [replace(p, hot=_commonest(d, share)) if p.on_gpu else p for d, p in pairs]
    cost, best = PromptCost(demand, hardware, likely), None
    longest = min(memory.LONGEST_STEP, kv_tokens)
    cpu_layers = [p.on_gpu for p in placed].index(True)
    tokens, scratch = memory.step_tokens(config), memory.scratch_bytes(config, kv_tokens)
    unit, layer = max(int(size[0]) for size in sizes), max(int(size.sum()) for size in sizes)
    wanted = min(layer // 2, budget // (6 * BUDGET_SHARE))
    while True:
        option = Streaming(tokens, memory.buffer_bytes(config, tokens, unit, wanted))
        more = memory.scratch_bytes(config, kv_tokens, option) - scratch
        if more > min(room, budget // BUDGET_SHARE):
            break
        if best and 0 < hardware.ram * GIB < _RAM_SHARE * streaming_bytes(
            config, option, cpu_layers
        ):
            break
        if best and cost.rate(option) < _WORTH_DOUBLING * cost.rate(best):
            break
        best = option
        if tokens >= longest:
            break
        tokens = min(2 * tokens, longest)
    return best if best and cost.rate(best) > cost.rate_on_cpu() else None


def _commonest(layer: LayerDemand, share: float) -> np.ndarray:
    """An FFN beside experts is read by every token, so it is the first to become hot."""
    count = int(share * layer.spec.units) if layer.spec.experts or not share else layer.spec.units
    return np.argsort(-layer.fired)[:count]


def _weights(reads: Reads) -> float:
    return sum(read.weights for read in reads)


def _shares(layer: LayerDemand, hot: np.ndarray, tokens: int) -> list[tuple[float, float]]:
    """Of its cold units and of its hot ones: the bytes that a step needs, and the products."""
    if not layer.units:
        return [(0, 0)] * 2
    is_hot = np.zeros(layer.spec.units, bool)
    is_hot[hot] = True
    met = layer.fired if layer.spec.experts else np.ones(len(is_hot))
    size = (1 - (1 - met) ** tokens) * stored_bytes(layer.units) / len(met)
    products = met / met.sum() * tokens * _weights(layer.units)
    return [(float(size[own].sum()), float(products[own].sum())) for own in (~is_hot, is_hot)]
