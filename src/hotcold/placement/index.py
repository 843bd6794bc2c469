"""From a model, a machine and a budget to a placement: whole layers first, then their units."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hotcold.placement import cache, memory, solver
from hotcold.placement.demand import Demand, LayerDemand, stored_bytes
from hotcold.placement.hardware import Hardware
from hotcold.placement.placement import (
    LEAST_STREAMED,
    ON_CPU,
    LayerPlacement,
    Placement,
    with_units,
)
from hotcold.placement.prompts import BUDGET_SHARE, PromptCost, choose_streaming
from hotcold.placement.solver import Groups

_VERSION = 2  # of the program, in the cache's keys
_LEAST_CACHE = 4096  # tokens that the KV cache has room for at once; it doubles from there


def place_demand(
    demand: Demand,
    hardware: Hardware,
    budget_bytes: int,
    kv_tokens: int,
    *,
    reset: bool = False,
    ffn: bool = True,
) -> Placement:
    """The budget covers weights, predictors, a KV cache of `kv_tokens` and scratch.

    `reset` solves again, and `ffn=False` leaves FFNs to the CPU.
    """
    config, count = demand.config, len(demand.layers)
    sizes = [
        memory.resident_bytes(config, d.spec, d.weights) + memory.kv_bytes(config, kv_tokens, index)
        for index, d in enumerate(demand.layers)
    ]
    earliest, limit = _earliest_layer(demand)
    sizes[:earliest] = [budget_bytes + 1] * earliest  # so that they never fit
    first, head, vram = last_layers(demand, sizes, budget_bytes, kv_tokens)
    if min(config.kv_sources, default=count) < first < count:
        first, head, vram = count, False, 0
        limit = "The layers that share keys and values do not all fit the VRAM budget, so the "
        limit += "model runs on the CPU."

    def from_layer(first: int) -> list[LayerPlacement]:
        return [ON_CPU] * first + [with_units(0)] * (count - first)

    choose = partial(
        choose_streaming, demand, hardware, budget=budget_bytes, kv_tokens=kv_tokens, with_hot=ffn
    )
    if earliest < first < count and not config.kv_sources:
        # The layers have left no room for streaming, so a few more may stay on the CPU for it.
        fewer = last_layers(demand, sizes, budget_bytes - budget_bytes // BUDGET_SHARE, kv_tokens)
        if choose(from_layer(fewer[0]), room=budget_bytes - fewer[2]):
            first, head, vram = fewer
    placed = from_layer(first)
    streaming = choose(placed, room=budget_bytes - vram)
    vram += memory.scratch_bytes(config, kv_tokens, streaming)
    vram -= memory.scratch_bytes(config, kv_tokens)
    if divided := [index for index in range(first, count) if ffn and demand.layers[index].units]:
        members, groups = zip(*(_groups(demand.layers[i], hardware) for i in divided), strict=True)
        answer = _answer(groups, budget_bytes - vram, reset)
        vram += solver.total_size(groups, answer)
        for index, on, group in zip(divided, answer, members, strict=True):
            placed[index] = LayerPlacement(True, np.flatnonzero(on[group]).astype(np.int32))
    movable = _movable_ffns(demand, placed, kv_tokens) if ffn else {}
    if streaming:
        stream_from = PromptCost(demand, hardware, placed).stream_from(streaming)
    else:
        stream_from = _stream_from(demand, hardware)
    return Placement(tuple(placed), head, vram, stream_from, limit, movable, streaming)


def at_length(demand: Demand, placement: Placement, tokens: int) -> Placement:
    """What the GPU runs while the KV cache holds this many tokens."""
    layers = list(placement.layers)
    for index, most_tokens in placement.movable_ffns.items():
        if tokens <= most_tokens:
            layers[index] = with_units(demand.layers[index].spec.units)
    return replace(placement, layers=tuple(layers), movable_ffns={})


def _earliest_layer(demand: Demand) -> tuple[int, str | None]:
    """The first layer that may go on a GPU, which takes the last ones, and why no earlier may."""
    last = len(demand.layers) - 1
    for index, layer in reversed(list(enumerate(demand.layers))):
        lacked = [f"parts of the kind {p.kind!r}" for p in layer.spec.parts if not p.on_gpu]
        # A part's own kernels read its matrices of bytes.
        own = [layer.weights.matrices[name] for name in layer.spec.byte_matrices]
        stored = (read.rows for read in layer.resident + layer.units if read.rows not in own)
        lacked += [f"rows in the format {r.name!r}" for r in stored if r.gpu_kernel is None]
        if lacked:
            which = "the model runs" if index == last else f"layers 0 to {index} run"
            return index + 1, f"The GPU's code lacks {lacked[0]}, so {which} on the CPU."
    return 0, None


def _movable_ffns(
    demand: Demand, placed: Sequence[LayerPlacement], kv_tokens: int
) -> dict[int, int]:
    """Fills the KV cache's room from its end with whole FFNs that the budget has left to the CPU.
    Of neurons and experts, a long cache displaces only the coldest, which matter little."""
    on_gpu = {index: layer for index, layer in enumerate(demand.layers) if placed[index].on_gpu}
    token_bytes = sum(memory.position_bytes(kv) for d in on_gpu.values() if (kv := d.spec.own_kv))
    room, movable = token_bytes * memory.kv_slots(kv_tokens), {}
    for index, layer in reversed(on_gpu.items()):
        if len(placed[index].hot) or not layer.spec.neurons or layer.by_neuron:
            continue
        room -= memory.ffn_fixed_bytes(layer.spec, layer.weights)
        if room < token_bytes * _LEAST_CACHE:
            break
        movable[index] = 1 << ((room // token_bytes).bit_length() - 1)  # rounded down
    return movable


def _stream_from(demand: Demand, hardware: Hardware) -> int:
    """The number of tokens that take the CPU as long as their weights take to reach the GPU."""
    reads = [layer.units[0] for layer in demand.layers if layer.units]
    if not (reads and hardware.timings and hardware.staging_bandwidth):
        return Placement.stream_from
    crossing = 1e-9 / hardware.staging_bandwidth  # seconds for a byte
    return max(LEAST_STREAMED, math.ceil(crossing / hardware.prices.matrix(reads[-1]).product))


def last_layers(
    demand: Demand, sizes: Sequence[int], budget: int, kv_tokens: int
) -> tuple[int, bool, int]:
    """The first layer on the GPU, whether the head is there, and their bytes with the scratch.

    The GPU takes the last layers, so that a token crosses to it once. Every token reads all of
    the head, so it goes first, unless it would leave no room for a layer.
    """
    used, head = memory.scratch_bytes(demand.config, kv_tokens), memory.head_bytes(demand.outer)
    if used + sizes[-1] > budget:
        return len(sizes), False, 0
    with_head = used + head + sizes[-1] <= budget
    totals = used + (head if with_head else 0) + np.cumsum(sizes[::-1])
    fitting = int(np.count_nonzero(totals <= budget))
    return len(sizes) - fitting, with_head, int(totals[fitting - 1])


def _groups(layer: LayerDemand, hardware: Hardware) -> tuple[np.ndarray, Groups]:
    """Each unit's group, and the groups.

    An expert is a group by itself, and so is a whole FFN that is not stored by neuron.
    """
    count, fixed = layer.spec.units, memory.ffn_fixed_bytes(layer.spec, layer.weights)
    impact, sizes = layer.impact, memory.unit_bytes(layer.spec, layer.weights)
    if layer.spec.experts:  # a layer waits for the CPU with or without them, so a single one pays
        group, least = np.arange(count), 1
    elif layer.by_neuron:
        group = solver.group_neurons(impact / sizes)  # per byte, since some rows have more bits
        cpu, gpu = 1e9 * hardware.cpu_bandwidth, 1e9 * hardware.gpu_bandwidth
        each, sync = stored_bytes(layer.units) / count, 1e-6 * hardware.sync_microseconds
        least = solver.least_neurons(count, each, cpu=cpu, gpu=gpu, sync=sync)
    else:
        size, neurons = np.array([fixed]), np.array([count])
        whole = Groups(impact.sum(keepdims=True), size, neurons, least=0, fixed=0)
        return np.zeros(count, np.int32), whole
    size = np.bincount(group, sizes).astype(np.int64)
    return group, Groups(np.bincount(group, impact), size, np.bincount(group), least, fixed)


def _answer(layers: Sequence[Groups], capacity: int, reset: bool) -> list[np.ndarray]:
    everything = [np.ones(len(layer.size), bool) for layer in layers]
    if solver.total_size(layers, everything) <= capacity:
        return everything
    if all(_smallest_share(layer) > capacity for layer in layers):
        return [~on for on in everything]
    # The key is the program itself, so nothing that bears on the answer can be left out of it.
    shapes = [(len(layer.size), layer.least, layer.fixed) for layer in layers]
    arrays = (array.tobytes() for g in layers for array in (g.impact, g.size, g.neurons))
    key = b"".join([repr((_VERSION, int(capacity), shapes)).encode(), *arrays])
    if not reset and (stored := cache.load("placements", key)):
        ends = np.cumsum([len(layer.size) for layer in layers])
        return np.split(np.unpackbits(np.frombuffer(stored, np.uint8)).view(bool), ends)[:-1]
    answer = solver.solve(layers, capacity)
    cache.save("placements", key, np.packbits(np.concatenate(answer)).tobytes())
    return answer


def _smallest_share(layer: Groups) -> float:
    """No more than the bytes of any share of the layer that the program allows."""
    by_neurons = layer.least * float((layer.size / layer.neurons).min())
    return layer.fixed + max(int(layer.size.min()), int(by_neurons))
