"""How long this CPU takes over our own operators, with their weights out of its caches.

Bandwidth alone is not enough: 4-bit kernels are partly bound by arithmetic, scattered rows defeat
the prefetcher, and small matrices pay for each call.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, product
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.parts.common.weights import Cutoff, Norm, Site
from hotcold.placement.demand import Read
from hotcold.placement.steps import Price
from hotcold.rows.base import Rows
from hotcold.rows.encode import blank_quantized
from hotcold.rows.stored import FORMATS
from hotcold.rows.widths import Widths
from hotcold.sources.shapes import Shape

KERNELS = [f"{op} {name}" for name, kind in FORMATS.items() for op in kind.cpu_operators]
SIDES = (512, 1024, 2048, 4096)  # of square matrices
SHARES = (0.05, 0.25, 0.6, 1.0)  # of rows read
SLOT = 32 << 20  # bytes of matrices in one measurement: the largest of them, in f16
SLOTS = 16  # together more than any desktop processor's cache
ROUNDS = 5
# A probe is noisy if its thread spent more than this share of the time off its core, or if
# the upper and lower quartiles of a typical measurement's rounds differ by more than this factor.
MOST_WAITING = 0.15
MOST_SPREAD = 1.3
_PROMPT = 64  # tokens in the timed product
_CONTEXT = 512  # tokens in the timed KV cache
_LAYER = Shape(layers=1, width=2048, ffn_width=8192, heads=16, kv_heads=4, vocab_size=1)


class CpuTimings(NamedTuple):
    bandwidth: float  # GB/s, of a plain read
    kernels: dict[str, list[list[float]]]  # seconds per stored byte, for each of SIDES and SHARES
    layer: float  # seconds for a layer's norms, rotation and activation
    attention: float  # seconds for each element of a query and position in the KV cache
    product: float = 0  # seconds for each weight and token of a prompt
    steady: bool = True  # False if other work disturbed the probe

    def price(self, read: Read) -> Price:
        """The straight line through the two timings that are nearest to the share read."""
        rows = read.rows  # a format that only its own part reads is not timed, and costs as f16
        table = self.kernels[f"{read.operator} {rows.name if rows.cpu_operators else 'f16'}"]
        # Costs that grow with a matrix's edges, not its area, are linear in 1 / side.
        edges = (1 / rows.kernel_rows + 1 / rows.length) / 2
        times = [np.interp(-edges, -1 / np.array(SIDES), column) for column in np.transpose(table)]
        # Selecting nothing costs what the first two timings point to.
        nothing = times[0] - SHARES[0] * (times[1] - times[0]) / (SHARES[1] - SHARES[0])
        shares, times = (0, *SHARES), [np.clip(nothing, 0, times[0]), *times]
        below = np.searchsorted(SHARES[:-1], read.cpu_bytes / (read.times * rows.nbytes))
        slope = (times[below + 1] - times[below]) / (shares[below + 1] - shares[below])
        call = read.times * rows.nbytes * (times[below] - slope * shares[below])
        further = self.product * rows.count * rows.length / rows.nbytes
        return Price(read=slope, unpack=times[-1], product=further, again=further, call=call)


def time_cpu(cpu: CpuBackend) -> CpuTimings:
    """Medians of several rounds. Each measurement reads the next slot of a large buffer."""
    buffer = np.full((SLOTS, SLOT), 0x2B, np.uint8)  # as float16 or float32, an ordinary number
    slots = cycle(buffer)
    cells = product(KERNELS, SIDES, SHARES)
    runs = [_kernel(cpu, next(slots), *cell) for cell in cells]
    runs += [_attention(cpu, next(slots)), _layer(cpu, buffer), _read(cpu, buffer)]
    runs.append(_product(cpu, next(slots)))
    began, worked = time.perf_counter(), time.thread_time()
    rounds = np.array([[run() for run in runs] for _ in range(ROUNDS)])
    waiting = 1 - (time.thread_time() - worked) / (time.perf_counter() - began)
    *kernels, attention, layer, read, many = np.median(rounds, axis=0).tolist()
    tables = np.reshape(kernels, (len(KERNELS), len(SIDES), len(SHARES))).tolist()
    found = dict(zip(KERNELS, tables, strict=True))
    steady = is_steady(rounds, waiting)
    return CpuTimings(1e-9 / read, found, layer, attention, product=many, steady=steady)


def is_steady(rounds: np.ndarray, waiting: float) -> bool:
    """`rounds` is (rounds, measurements), and `waiting` the share of time spent off the core."""
    low, high = np.quantile(rounds, [0.25, 0.75], axis=0)
    return bool(waiting <= MOST_WAITING and np.median(high / low) <= MOST_SPREAD)


def _timer(calls: list[Callable[[], object]], units: int) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / units

    return run


def _pieces(slot: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Up to 32 of them: more would only time the calls again."""
    return (slot[first : first + size] for first in range(0, len(slot) - size + 1, size)[:32])


def _blank(name: str | None, side: int) -> Rows:
    """A square matrix in that format, or in our own, which is timed with a usual mix of widths."""
    own = blank_quantized(side, Widths(five=side // 2, four=side // 2))
    return own if name in (None, own.name) else FORMATS[str(name)].blank(side, side)


def _laid_over(blank: Rows, memory: np.ndarray) -> Rows:
    """With its bits at the start of `memory`."""
    tensors = blank.tensors()
    for name, tensor in tensors.items():
        if tensor.dtype == np.uint8:
            tensors[name], memory = (
                memory[: tensor.size].reshape(tensor.shape),
                memory[tensor.size :],
            )
    return blank.of_tensors(blank.length, tensors)


def _kernel(
    cpu: CpuBackend, slot: np.ndarray, kernel: str, side: int, share: float
) -> Callable[[], float]:
    operator, name = kernel.split()
    blank, random = _blank(name, side), np.random.default_rng(0)
    sparse, calls = np.ones(1, bool), list[Callable[[], object]]()
    for piece in _pieces(slot, blank.nbytes):
        rows = _laid_over(blank, piece)
        chosen = random.random((1, side)) < share
        x = random.uniform(1, 2, (1, side)).astype(np.float32)
        if operator == "dot":
            calls.append(partial(cpu.dot, cpu.load_rows(rows), x, chosen))
        else:
            site = cpu.load_site(Site.of(rows))
            calls.append(partial(cpu.project, site, x * chosen, Cutoff(0.5), sparse))
    return _timer(calls, len(calls) * blank.nbytes)


def _product(cpu: CpuBackend, slot: np.ndarray) -> Callable[[], float]:
    side = SIDES[-1] // 2
    rows = _laid_over(_blank(None, side), slot)
    site, x = cpu.load_site(Site.of(rows)), np.ones((_PROMPT, side), np.float32)
    call = partial(cpu.project, site, x, Cutoff(0), np.zeros(_PROMPT, bool))
    return _timer([call], _PROMPT * side * side)


def _attend(cpu: CpuBackend, memory: np.ndarray, position: int) -> Callable[[], object]:
    spec = _LAYER.mixer
    blank = cpu.new_cache(spec.kv, position + 1)
    cache = memory[: blank.nbytes].view(blank.dtype).reshape(blank.shape)
    qkv = np.full((1, spec.sites[0].outputs), 0.05, np.float32)
    return partial(cpu.attend, spec, qkv, cache, position, np.empty((1, _LAYER.width), np.float32))


def _attention(cpu: CpuBackend, slot: np.ndarray) -> Callable[[], float]:
    pieces = _pieces(slot, cpu.new_cache(_LAYER.mixer.kv, _CONTEXT).nbytes)
    calls = [_attend(cpu, piece, _CONTEXT - 1) for piece in pieces]
    return _timer(calls, len(calls) * _CONTEXT * _LAYER.width)


def _layer(cpu: CpuBackend, buffer: np.ndarray) -> Callable[[], float]:
    """Weights pass between these steps, and push their code and data out of the core's caches."""
    x, wide = (np.ones((1, size), np.float32) for size in (_LAYER.width, _LAYER.ffn_width))
    norm = partial(cpu.norm, x, Norm(x[0]), 1e-5)
    steps = norm, _attend(cpu, buffer[0], 0), norm, partial(cpu.activate, wide, wide, "silu")
    timers = [_timer([step], len(buffer)) for step in steps]

    def run() -> float:
        seconds = 0.0
        for slot in buffer:
            for part, timer in zip(np.split(slot[: SLOT // 4], len(timers)), timers, strict=True):
                cpu.native.read(part.view(np.float32).reshape(16, -1))
                seconds += timer()
        return seconds

    return run


def _read(cpu: CpuBackend, buffer: np.ndarray) -> Callable[[], float]:
    floats = buffer.view(np.float32).reshape(32 * SLOTS, -1)
    return _timer([partial(cpu.native.read, floats)], buffer.nbytes)
