"""The VRAM that each part of a model takes. The GPU code allocates no more than these counts."""

from collections.abc import Iterable, Sequence

import numpy as np

from hotcold.backends.gpu import ALIGNMENT, PARTIAL_SUMS, SLOT_STEP, aligned
from hotcold.backends.gpu.layout import Layout
from hotcold.config import ModelConfig
from hotcold.formats.rows import Rows
from hotcold.formats.weights import LayerWeights, Norm, OuterWeights, Site
from hotcold.layer_spec import AttentionSpec, ExpertsSpec, LayerSpec
from hotcold.placement.placement import Placement

DECODE_TOKENS = 32  # the largest batch that runs as a graph, and the most logits made at once


def rows_bytes(rows: Rows) -> int:
    return Layout.of(rows).nbytes


def site_bytes(site: Site) -> int:
    return Layout.of(site.rows, site=True).nbytes + 2 * ALIGNMENT


def units(spec: LayerSpec) -> int:
    """The number of parts of the FFN that a placement names: experts, or else neurons."""
    return spec.ffn.routing.experts if isinstance(spec.ffn, ExpertsSpec) else spec.ffn.neurons


def unit_bytes(spec: LayerSpec, layer: LayerWeights) -> np.ndarray:
    """(units,) int64: rows, biases and table entries. Zeros for a threshold layer."""
    if layer.experts:
        return np.full(units(spec), sum(map(site_bytes, layer.experts.each[0])), np.int64)
    if not (neurons := layer.neurons):
        return np.zeros(units(spec), np.int64)
    down = layer.sites["down"].rows
    projections = [part.rows for part in (neurons.gate, neurons.up) if part]
    sizes: np.ndarray = np.sum([_row_sizes(rows) for rows in (*projections, down)], axis=0)
    if hot := neurons.hot:
        sizes[hot.neurons] = sum(r.data.shape[1] for r in (hot.gate, hot.up, hot.down) if r)
    # A bias for each projection; down's order, centre, norm and resting value; the table.
    sizes += 4 * (len(projections) + 5)
    return sizes


def ffn_fixed_bytes(spec: LayerSpec, layer: LayerWeights) -> int:
    """What any GPU share of the FFN costs beside its neurons; for a threshold layer, all of it."""
    if layer.experts:
        return 0
    if not (neurons := layer.neurons):
        return sum(site_bytes(layer.sites[site.name]) for site in spec.ffn.sites)
    parts = (neurons.gate, neurons.up, layer.sites["down"])
    share = _bytes([layer.sites["down"].bias]) + 19 * ALIGNMENT  # 19 arrays by neuron
    return _bytes(part.rows.columns for part in parts if part) + share * (2 if neurons.hot else 1)


def attention_bytes(spec: LayerSpec, layer: LayerWeights) -> int:
    """A GPU layer without its units and KV cache: its mixer, norms, counters, and its predictor,
    or its router and shared expert."""
    resident = spec.sites if layer.experts else spec.mixer.sites
    sites = [layer.sites[site.name] for site in resident]
    norms = [layer.attention_norm, layer.ffn_norm, *layer.more_norms.values()]
    counters = aligned(8 * units(spec)) + ALIGNMENT
    bias = aligned(4 * spec.mixer.width)  # of a split FFN
    return (
        sum(map(site_bytes, sites)) + _norm_bytes(norms) + predictor_bytes(layer) + bias + counters
    )


def predictor_bytes(layer: LayerWeights) -> int:
    """Of the predictor, or of the routers, each with two numbers for each of its experts."""
    if experts := layer.experts:
        routers = [router.rows for router in (experts.router, experts.shared_gate) if router]
        return sum(rows_bytes(rows) + 2 * aligned(4 * rows.count) for rows in routers)
    predictor = layer.neurons and layer.neurons.predictor
    return site_bytes(predictor.first) + site_bytes(predictor.second) if predictor else 0


def head_bytes(outer: OuterWeights) -> int:
    return rows_bytes(outer.head) + _norm_bytes([outer.final_norm] if outer.final_norm else [])


def kv_slots(tokens: int) -> int:
    return tokens + -tokens % SLOT_STEP


def position_bytes(spec: AttentionSpec) -> int:
    """One token's keys and values in one layer, in float16."""
    return 4 * spec.kv_heads * spec.head_dim


def kv_bytes(config: ModelConfig, tokens: int) -> int:
    """One layer's keys and values, in float16, and its rotary frequencies."""
    cache = 4 * config.kv_heads * config.head_dim * kv_slots(tokens)
    return cache + aligned(2 * config.head_dim)


def step_tokens(config: ModelConfig) -> int:
    """The most tokens that pass through the GPU at once."""
    return min(256, max(DECODE_TOKENS, config.width // 2))


def slab_bytes(config: ModelConfig) -> int:
    """The size of the streaming buffer, and of the one that rows are unpacked into."""
    largest = max(spec.weights for spec in config.layer_specs)
    return aligned(max(min(16 << 20, largest // 4), 64 * _longest(config)))


def buffer_bytes(config: ModelConfig, context: int) -> int:
    """The part of the scratch that is allocated once."""
    tokens = step_tokens(config)
    hidden, tables = aligned(4 * tokens * config.width), 8 * kv_slots(context) + 17 * tokens
    return 2 * slab_bytes(config) + 2 * hidden + tables + 8 * ALIGNMENT


def scratch_bytes(config: ModelConfig, context: int) -> int:
    """`context` is the number of tokens in the KV cache."""
    return buffer_bytes(config, context) + passing_bytes(config, context)


def passing_bytes(config: ModelConfig, context: int) -> int:
    """The intermediate values of an eager step, and of the graphs, which keep theirs."""
    slots, longest = kv_slots(context), _longest(config)
    # A token's floats in the FFN and in attention, which take turns.
    ffn = max(3 * longest, *(5 * units(spec) for spec in config.layer_specs))
    attention = 4 * max(site.outputs for spec in config.layer_specs for site in spec.mixer.sites)
    once = 4 * PARTIAL_SUMS * longest + 8 * DECODE_TOKENS * config.vocab_size
    if config.attention_cap:  # scores, keys and values of one key-value head, in float32
        attention += 2 * slots * config.heads // config.kv_heads
        once += 8 * slots * config.head_dim
    per_token = 4 * (max(ffn, attention) + 6 * config.width) + 8 * slots  # the last for masks
    return (step_tokens(config) + DECODE_TOKENS) * per_token + 2 * once


def placed_bytes(
    config: ModelConfig,
    outer: OuterWeights,
    layers: Sequence[LayerWeights],
    placement: Placement,
    context: int,
) -> int:
    """Everything, for a placement that has a layer on the GPU."""
    total = scratch_bytes(config, context) + (head_bytes(outer) if placement.head else 0)
    for spec, layer, placed in zip(config.layer_specs, layers, placement.layers, strict=True):
        if placed.attention:
            total += attention_bytes(spec, layer) + kv_bytes(config, context)
        if len(placed.hot):
            total += ffn_fixed_bytes(spec, layer) + int(unit_bytes(spec, layer)[placed.hot].sum())
    return total


def _longest(config: ModelConfig) -> int:
    """The longest vector in a layer, padded as rows are."""
    sites = {site for spec in config.layer_specs for site in spec.sites}
    longest = max(max(site.inputs, site.outputs) for site in sites)
    return longest + -longest % 64


def _row_sizes(rows: Rows) -> np.ndarray:
    if rows.format == "q4_0_t":  # its rows share scales, so a choice of them is held in f16
        return np.full(rows.count, 2 * (rows.length + -rows.length % 32), np.int64)
    sizes = np.full(rows.count, rows.data.shape[1], np.int64)
    sizes[: rows.refined] += rows.low_bytes()
    return sizes + 4 if rows.format == "rotated" else sizes  # with its scale


def _norm_bytes(norms: Iterable[Norm]) -> int:
    return _bytes(part for norm in norms for part in norm if part is not None)


def _bytes(arrays: Iterable[np.ndarray]) -> int:
    return sum(aligned(array.nbytes) for array in arrays)
