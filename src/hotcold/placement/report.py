"""What `hotcold plan` shows: a placement's bytes, and the cost model's predictions for it."""

from dataclasses import dataclass

from hotcold.placement import memory
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import Demand, LayerDemand
from hotcold.placement.hardware import Hardware
from hotcold.placement.placement import LayerPlacement, Placement


@dataclass(frozen=True)
class Part:
    name: str
    gpu_bytes: int
    cpu_bytes: int


@dataclass(frozen=True)
class LayerPlan:
    attention_on_gpu: bool
    gpu_neurons: int
    predicted_gpu_activations: float  # a share


@dataclass(frozen=True)
class Strategy:
    """The bytes are one token's."""

    name: str
    predicted_tokens_per_second: float
    predicted_cpu_bytes: float
    predicted_gpu_bytes: float
    predicted_link_bytes: float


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
    profiled_layers: int  # in the others, all neurons are taken to fire alike
    predicted_gpu_activations: float  # a share
    predicted_skipped: float  # the share of block weights
    strategies: list[Strategy]  # ours first
    layers: list[LayerPlan]


def make_plan(
    demand: Demand,
    hardware: Hardware,
    placement: Placement,
    budget: int,
    context: int,
    position: int,
) -> Plan:
    model = CostModel(demand, hardware, position)
    costs = {"hotcold, CPU only": model.cpu_only()}
    if placement.vram:
        costs = {"hotcold": model.hybrid(placement), **costs}
    if budget <= memory.scratch_bytes(demand.config, context):
        costs["dense, CPU only"] = model.layer_offloading(0, context)
    else:
        costs["layer offloading, dense"] = model.layer_offloading(budget, context)
        costs["FFNs on the CPU, dense"] = model.ffn_offloading(budget, context)
        costs["FlexGen-style streaming"] = model.weight_streaming(budget, context)
        if any(layer.predictor for layer in demand.layers):
            costs["DejaVu-style streaming"] = model.neuron_streaming(budget, context)
    pairs = list(zip(demand.layers, placement.layers, strict=True))
    firings = [(float(d.fired[placed.hot].sum()), float(d.fired.sum())) for d, placed in pairs]
    parts = _parts(demand, placement, context)
    return Plan(
        budget,
        context,
        position,
        gpu_bytes=placement.vram,
        cpu_bytes=sum(part.cpu_bytes for part in parts),
        parts=parts,
        head_on_gpu=placement.head,
        gpu_neurons=sum(len(p.hot) for _, p in pairs) / sum(len(d.fired) for d, _ in pairs),
        profiled_layers=sum(layer.profiled for layer in demand.layers),
        predicted_gpu_activations=sum(hot for hot, _ in firings) / sum(n for _, n in firings),
        predicted_skipped=demand.skipped,
        strategies=[Strategy(name, 1 / cost.seconds, *cost[1:]) for name, cost in costs.items()],
        layers=[
            LayerPlan(placed.attention, len(placed.hot), hot / total)
            for placed, (hot, total) in zip(placement.layers, firings, strict=True)
        ],
    )


def _parts(demand: Demand, placement: Placement, context: int) -> list[Part]:
    names = "attention", "predictors", "FFNs", "KV cache", "head", "embedding", "scratch"
    sizes = {name: [0, 0] for name in names}  # on the GPU, and on the CPU
    for layer, placed in zip(demand.layers, placement.layers, strict=True):
        unit, neurons, scoring = int(not placed.attention), layer.weights.neurons, 0
        if neurons and neurons.predictor:
            scoring = sum(
                map(memory.site_bytes, (neurons.predictor.first, neurons.predictor.second))
            )
        sizes["attention"][unit] += memory.attention_bytes(layer.spec, layer.weights) - scoring
        sizes["predictors"][unit] += scoring
        sizes["KV cache"][unit] += memory.kv_bytes(demand.config, context)
        for unit, size in enumerate(_ffn_bytes(layer, placed)):
            sizes["FFNs"][unit] += size
    outer = demand.outer
    sizes["head"][not placement.head] = memory.head_bytes(outer)
    if placement.head or not demand.config.tied_head:
        sizes["embedding"][1] = memory.rows_bytes(outer.embedding)
    if placement.vram:
        sizes["scratch"][0] = memory.scratch_bytes(demand.config, context)
    return [Part(name, *pair) for name, pair in sizes.items() if any(pair)]


def _ffn_bytes(layer: LayerDemand, placed: LayerPlacement) -> tuple[int, int]:
    stored = sum(read.rows.nbytes for read in layer.ffn)
    if not len(placed.hot):
        return 0, stored
    hot = int(memory.neuron_bytes(layer.spec, layer.weights)[placed.hot].sum())
    cold = stored - stored * len(placed.hot) // len(layer.fired)
    return memory.ffn_fixed_bytes(layer.spec, layer.weights) + hot, cold
