"""What `hotcold plan` shows: a placement's bytes, and the cost model's predictions for it."""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from hotcold.parts.common.specs import ExpertsSpec
from hotcold.placement import memory
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import Demand, LayerDemand
from hotcold.placement.hardware import Hardware
from hotcold.placement.index import at_length
from hotcold.placement.on_disk import DiskRate, OnDisk, on_disk
from hotcold.placement.placement import LayerPlacement, Placement
from hotcold.weights.budget import Tiers


@dataclass(frozen=True)
class Part:
    name: str
    gpu_bytes: int
    cpu_bytes: int
    disk_bytes: int = 0  # of the CPU's


@dataclass(frozen=True)
class LayerPlan:
    attention_on_gpu: bool
    gpu_neurons: int
    predicted_gpu_activations: float  # a share: of firings, or of a router's picks
    gpu_experts: int | None = None  # in a layer that has experts
    ffn_on_gpu_up_to: int | None = None  # tokens in the KV cache, if the FFN uses its room


@dataclass(frozen=True)
class Strategy:
    """The bytes are one token's."""

    name: str
    predicted_tokens_per_second: float
    predicted_cpu_bytes: float
    predicted_gpu_bytes: float
    predicted_link_bytes: float
    predicted_launches: float  # operations on the GPU


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    context: int
    position: int  # the tokens in the KV cache when the predicted one is made
    gpu_bytes: int
    cpu_bytes: int  # what the CPU reads from; the mapped file's other pages can be dropped
    parts: list[Part]
    head_on_gpu: bool
    gpu_neurons: float  # a share
    gpu_experts: float | None  # a share, in a mixture
    profiled_layers: int  # in the others, all neurons are taken to fire alike
    predicted_gpu_activations: float  # a share: of firings, or in a mixture of picks
    predicted_skipped: float  # the share of block weights
    strategies: list[Strategy]  # ours first
    layers: list[LayerPlan]
    limit: str | None  # why some layers cannot go on the GPU at any budget
    disk: OnDisk | None = None  # of the CPU's bytes, if they exceed the RAM budget


def make_plan(
    demand: Demand,
    hardware: Hardware,
    placement: Placement,
    budget: int,
    context: int,
    position: int,
    host_cache: int,
) -> Plan:
    """`host_cache` is the RAM that the states of the CPU's layers take, in bytes."""
    model = CostModel(demand, hardware, position)
    costs = {"hotcold, CPU only": model.cpu_only()}
    if placement.vram:
        costs = {"hotcold": model.hybrid(at_length(demand, placement, position)), **costs}
    if budget <= memory.scratch_bytes(demand.config, context):
        costs["dense, CPU only"] = model.layer_offloading(0, context)
    else:
        costs["layer offloading, dense"] = model.layer_offloading(budget, context)
        units = "experts" if demand.config.mixture else "FFNs"
        costs[f"{units} on the CPU, dense"] = model.ffn_offloading(budget, context)
        costs["FlexGen-style streaming"] = model.weight_streaming(budget, context)
        if any(layer.predictor for layer in demand.layers):
            costs["DejaVu-style streaming"] = model.neuron_streaming(budget, context)
    pairs = list(zip(demand.layers, placement.layers, strict=True))
    layers = [
        _layer_plan(layer, placed, placement.movable_ffns.get(index))
        for index, (layer, placed) in enumerate(pairs)
    ]
    routed = [(layer, placed) for layer, placed in pairs if layer.routed]
    firings = [(float(d.fired[p.hot].sum()), float(d.fired.sum())) for d, p in routed or pairs]
    neurons = sum(len(layer.fired) * _neurons_a_unit(layer) for layer in demand.layers)
    parts = _parts(demand, placement, context, host_cache)
    return Plan(
        budget,
        context,
        position,
        gpu_bytes=placement.vram,
        cpu_bytes=sum(part.cpu_bytes for part in parts),
        parts=parts,
        head_on_gpu=placement.head,
        gpu_neurons=sum(layer.gpu_neurons for layer in layers) / neurons,
        gpu_experts=fmean(len(p.hot) / len(d.fired) for d, p in routed) if routed else None,
        profiled_layers=len(pairs) - sum(not layer.profiled for layer, _ in routed or pairs),
        predicted_gpu_activations=sum(hot for hot, _ in firings) / sum(n for _, n in firings),
        predicted_skipped=demand.skipped,
        strategies=[Strategy(name, 1 / cost.seconds, *cost[1:]) for name, cost in costs.items()],
        layers=layers,
        limit=placement.limit,
    )


def with_disk(
    plan: Plan, demand: Demand, placement: Placement, tiers: Tiers, runs: bool, rate: DiskRate
) -> Plan:
    """The strategies stay as if there were enough RAM."""
    disk = on_disk(demand, placement, tiers, runs, rate)
    seconds = disk.token_seconds(1 / plan.strategies[0].predicted_tokens_per_second)
    moved: Counter[str] = Counter()
    for index in tiers.streamed:
        moved.update(_mixer_bytes(demand.layers[index]))
        moved["FFNs"] += _ffn_bytes(demand.layers[index], placement.layers[index])[1]
    tables = (demand.layers[index].weights.layer_input for index in tiers.tables)
    moved["embedding"] = sum(own.table.nbytes for own in tables if own)
    absent = 1 - tiers.slots / tiers.sizes.experts if tiers.sizes.experts else 0
    moved["experts"] = round(absent * sum(p.cpu_bytes for p in plan.parts if p.name == "experts"))
    parts = [replace(part, disk_bytes=moved[part.name]) for part in plan.parts]
    return replace(plan, parts=parts, disk=replace(disk, predicted_tokens_per_second=1 / seconds))


def _layer_plan(layer: LayerDemand, placed: LayerPlacement, up_to: int | None) -> LayerPlan:
    share, hot = float(layer.fired[placed.hot].sum() / layer.fired.sum()), len(placed.hot)
    experts = hot if layer.routed else None
    return LayerPlan(placed.attention, hot * _neurons_a_unit(layer), share, experts, up_to)


def _neurons_a_unit(layer: LayerDemand) -> int:
    return layer.spec.ffn.expert.neurons if isinstance(layer.spec.ffn, ExpertsSpec) else 1


def _parts(demand: Demand, placement: Placement, context: int, host_cache: int) -> list[Part]:
    names = ["attention", "predictors", "routers", "shared experts", "FFNs", "experts"]
    names += ["KV cache", "head", "embedding", "scratch"]
    sizes = {name: [0, 0] for name in names}  # on the GPU, and on the CPU
    for index, (layer, placed) in enumerate(zip(demand.layers, placement.layers, strict=True)):
        side, weights = int(not placed.attention), layer.weights
        for name, size in _mixer_bytes(layer).items():
            sizes[name][side] += size
        if placed.attention:
            sizes["KV cache"][0] += memory.kv_bytes(demand.config, context, index)
        for side, size in enumerate(_ffn_bytes(layer, placed)):
            sizes["experts" if layer.routed else "FFNs"][side] += size
        if weights.layer_input:
            sizes["embedding"][1] += weights.layer_input.table.nbytes
    sizes["KV cache"][1], outer = host_cache, demand.outer
    sizes["head"][not placement.head] = memory.head_bytes(outer)
    if placement.head or not demand.config.tied_head:
        sizes["embedding"][1] += memory.rows_bytes(outer.embedding)
    if placement.vram:
        sizes["scratch"][0] = memory.scratch_bytes(demand.config, context)
    return [Part(name, *pair) for name, pair in sizes.items() if any(pair)]


def _mixer_bytes(layer: LayerDemand) -> dict[str, int]:
    """With the other parts that always lie where the mixer does."""
    weights, scoring, shared = layer.weights, memory.predictor_bytes(layer.weights), 0
    if layer.routed:
        shared = sum(memory.site_bytes(weights.sites[site.name]) for site in layer.spec.ffn.sites)
    return {
        "attention": memory.attention_bytes(layer.spec, weights) - scoring - shared,
        "routers" if layer.routed else "predictors": scoring,
        "shared experts": shared,
    }


def _ffn_bytes(layer: LayerDemand, placed: LayerPlacement) -> tuple[int, int]:
    stored = sum(read.copies * read.rows.nbytes for read in layer.ffn)
    if not len(placed.hot):
        return 0, stored
    hot = int(memory.unit_bytes(layer.spec, layer.weights)[placed.hot].sum())
    cold = stored - stored * len(placed.hot) // len(layer.fired)
    return memory.ffn_fixed_bytes(layer.spec, layer.weights) + hot, cold
