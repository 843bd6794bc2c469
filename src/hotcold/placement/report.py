"""What `hotcold plan` shows: a placement's bytes, and the cost model's predictions for it."""

from collections import Counter
from dataclasses import dataclass, replace

from hotcold.placement import memory
from hotcold.placement.costs import Cost, CostModel
from hotcold.placement.demand import Demand, LayerDemand, stored_bytes
from hotcold.placement.index import at_length
from hotcold.placement.on_disk import DiskRate, OnDisk, on_disk, prompt_reads
from hotcold.placement.placement import LayerPlacement, Placement
from hotcold.placement.prompts import PromptCost
from hotcold.weights.budget import PROMPT_TOKENS, Tiers


@dataclass(frozen=True)
class Portion:
    name: str
    gpu_bytes: int
    cpu_bytes: int
    disk_bytes: int = 0  # of the CPU's


@dataclass(frozen=True)
class LayerPlan:
    on_gpu: bool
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
class PromptPlan:
    """Of a mixture's long prompt."""

    step_tokens: int
    streams_from: int | None  # tokens in a step, if its cold experts come to the GPU
    predicted_link_bytes: float  # of weights, in a step
    predicted_tokens_per_second: float
    predicted_tokens_per_second_without_streaming: float
    predicted_tokens_per_second_with_disk: float | None = None  # if RAM lacks some experts


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    context: int
    position: int  # the tokens in the KV cache when the predicted one is made
    gpu_bytes: int
    cpu_bytes: int  # what the CPU reads from; the mapped file's other pages can be dropped
    parts: list[Portion]
    head_on_gpu: bool
    gpu_neurons: float  # a share
    gpu_experts: float | None  # a share, in a mixture
    profiled_layers: int  # in the others, all units are taken to fire alike
    predicted_gpu_activations: float  # a share: of firings, or in a mixture of picks
    predicted_skipped: float  # the share of block weights
    strategies: list[Strategy]  # ours first
    layers: list[LayerPlan]
    limit: str | None  # why some layers cannot go on the GPU at any budget
    prompt: PromptPlan | None
    disk: OnDisk | None = None  # of the CPU's bytes, if they exceed the RAM budget

    @property
    def weight_bytes(self) -> tuple[int, int, int]:
        """On the GPU, in RAM and on disk."""
        parts = [part for part in self.parts if part.name not in ("KV cache", "scratch")]
        on_disk = sum(part.disk_bytes for part in parts)
        in_ram = sum(part.cpu_bytes for part in parts) - on_disk
        return sum(part.gpu_bytes for part in parts), in_ram, on_disk


def make_plan(
    model: CostModel, placement: Placement, *, budget: int, context: int, host_cache: int
) -> Plan:
    """`host_cache` is the RAM that the states of the CPU's layers take, in bytes."""
    demand, routed = model.demand, model.demand.config.routed
    pairs = list(zip(demand.layers, placement.layers, strict=True))
    layers = [_layer_plan(d, p, placement.movable_ffns.get(i)) for i, (d, p) in enumerate(pairs)]
    # The layers whose units a profile counts.
    counted = [(d, p) for d, p in pairs if (d.spec.experts if routed else d.spec.neurons)]
    fired = sum(float(d.fired.sum()) for d, _ in counted)
    fired_hot = sum(float(d.fired[p.hot].sum()) for d, p in counted)
    neurons = sum(layer.spec.units * _neurons_a_unit(layer) for layer in demand.layers)
    experts = [len(p.hot) / d.spec.units for d, p in counted if routed]
    parts = _portions(demand, placement, context, host_cache)
    costs = _costs(model, placement, budget, context)
    return Plan(
        budget_bytes=budget,
        context=context,
        position=model.position,
        gpu_bytes=placement.vram,
        cpu_bytes=sum(part.cpu_bytes for part in parts),
        parts=parts,
        head_on_gpu=placement.head,
        gpu_neurons=sum(layer.gpu_neurons for layer in layers) / (neurons or 1),
        gpu_experts=sum(experts) / len(experts) if routed else None,
        profiled_layers=len(pairs) - len([d for d, _ in counted if not d.profiled]),
        predicted_gpu_activations=fired_hot / (fired or 1),
        predicted_skipped=demand.skipped,
        strategies=[Strategy(name, 1 / cost.seconds, *cost[1:]) for name, cost in costs.items()],
        layers=layers,
        limit=placement.limit,
        prompt=_prompt_plan(model, placement) if routed else None,
    )


def with_disk(
    plan: Plan, demand: Demand, placement: Placement, tiers: Tiers, *, runs: bool, rate: DiskRate
) -> Plan:
    """The strategies stay as if there were enough RAM."""
    in_ram = Cost(1 / plan.strategies[0].predicted_tokens_per_second)
    disk = on_disk(demand, placement, tiers, runs=runs, rate=rate, in_ram=in_ram)
    moved: Counter[str] = Counter()
    for index in tiers.streamed:
        moved.update(_resident_bytes(demand, index), FFNs=stored_bytes(demand.layers[index].units))
    moved["embedding"] = sum(_table_bytes(demand.layers[index]) for index in tiers.tables)
    absent = 1 - tiers.slots / tiers.sizes.experts if tiers.sizes.experts else 0
    moved["experts"] = round(absent * sum(p.cpu_bytes for p in plan.parts if p.name == "experts"))
    parts = [replace(part, disk_bytes=part.disk_bytes + moved[part.name]) for part in plan.parts]
    if prompt := plan.prompt:
        tokens = prompt.step_tokens if placement.vram else PROMPT_TOKENS
        seconds = prompt_reads(demand, placement, tiers, tokens) / (1e9 * disk.disk_bandwidth)
        seconds += tokens / prompt.predicted_tokens_per_second
        prompt = replace(prompt, predicted_tokens_per_second_with_disk=tokens / seconds)
    return replace(plan, parts=parts, disk=disk, prompt=prompt)


def _prompt_plan(model: CostModel, placement: Placement) -> PromptPlan:
    cost = PromptCost(model.demand, model.hardware, placement.layers)
    on_cpu = cost.rate_on_cpu()
    if not (streaming := placement.streaming):
        return PromptPlan(memory.step_tokens(model.demand.config), None, 0, on_cpu, on_cpu)
    crossing = cost.crossing_bytes(streaming.tokens)
    return PromptPlan(
        streaming.tokens, placement.stream_from, crossing, cost.rate(streaming), on_cpu
    )


def _costs(model: CostModel, placement: Placement, budget: int, context: int) -> dict[str, Cost]:
    demand, costs = model.demand, {}
    if placement.vram:
        costs["hotcold"] = model.hybrid(at_length(demand, placement, model.position))
    costs["hotcold, CPU only"] = model.cpu_only()
    if budget <= memory.scratch_bytes(demand.config, context):
        return costs | {"dense, CPU only": model.offloading(0, context, whole_layers=True)}
    units = "experts" if demand.config.routed else "FFNs"
    costs["layer offloading, dense"] = model.offloading(budget, context, whole_layers=True)
    costs[f"{units} on the CPU, dense"] = model.offloading(budget, context, whole_layers=False)
    costs["FlexGen-style streaming"] = model.weight_streaming(budget, context)
    if any(layer.predictor for layer in demand.layers):
        costs["DejaVu-style streaming"] = model.neuron_streaming(budget, context)
    return costs


def _layer_plan(layer: LayerDemand, placed: LayerPlacement, up_to: int | None) -> LayerPlan:
    share, hot = float(layer.fired[placed.hot].sum() / (layer.fired.sum() or 1)), len(placed.hot)
    experts = hot if layer.spec.experts else None
    return LayerPlan(placed.on_gpu, hot * _neurons_a_unit(layer), share, experts, up_to)


def _neurons_a_unit(layer: LayerDemand) -> int:
    return layer.spec.experts.expert.count if layer.spec.experts else 1


def _portions(demand: Demand, placement: Placement, context: int, host_cache: int) -> list[Portion]:
    config, outer = demand.config, demand.outer
    gpu, cpu = Counter[str](), Counter({"KV cache": host_cache})
    for index, (layer, placed) in enumerate(zip(demand.layers, placement.layers, strict=True)):
        (gpu if placed.on_gpu else cpu).update(_resident_bytes(demand, index))
        gpu["KV cache"] += memory.kv_bytes(config, context, index) if placed.on_gpu else 0
        units, stored = "experts" if layer.spec.experts else "FFNs", stored_bytes(layer.units)
        gpu[units] += memory.hot_bytes(layer.spec, layer.weights, placed.hot)
        cpu[units] += stored - stored * len(placed.hot) // (layer.spec.units or 1)
        cpu["embedding"] += _table_bytes(layer)
    (gpu if placement.head else cpu)["head"] = memory.head_bytes(outer)
    if placement.head or not config.tied_head:
        cpu["embedding"] += memory.rows_bytes(outer.embedding)
    if placement.vram:
        gpu["scratch"] = memory.scratch_bytes(config, context, placement.streaming)
    names = ["mixers", "predictors", "routers", "shared experts", "FFNs", "experts"]
    names += ["KV cache", "head", "embedding", "scratch"]
    parts = [Portion(name, gpu[name], cpu[name]) for name in names if gpu[name] or cpu[name]]
    ngrams = demand.ngram_bytes
    return [*parts, Portion("n-grams", 0, ngrams, disk_bytes=ngrams)] if ngrams else parts


def _resident_bytes(demand: Demand, index: int) -> dict[str, int]:
    """What always lies where the layer does. Its norms and small arrays count with the mixers."""
    spec, weights = demand.layers[index].spec, demand.layers[index].weights
    sizes = {"predictors": memory.predictor_bytes(weights)}
    for part in (part for part in spec.parts if part.experts):
        sizes["routers"] = sum(memory.rows_bytes(weights.matrices[name]) for name in part.matrices)
        sizes["shared experts"] = sum(memory.site_bytes(weights.sites[s.name]) for s in part.sites)
    whole = memory.resident_bytes(demand.config, spec, weights)
    return sizes | {"mixers": whole - sum(sizes.values())}


def _table_bytes(layer: LayerDemand) -> int:
    return sum(table.nbytes for table in layer.weights.tables.values())
