"""The VRAM that each part of a model takes. The GPU code allocates no more than these counts."""

from collections.abc import Iterable, Sequence

import numpy as np

from hotcold.backends.gpu import ALIGNMENT, KEPT_TOKENS, PARTIAL_SUMS, SLOT_STEP, aligned
from hotcold.backends.gpu.layout import Layout
from hotcold.backends.gpu.table import COLUMNS
from hotcold.config import ModelConfig
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import LayerWeights, Norm, OuterWeights, Site
from hotcold.placement.placement import Placement
from hotcold.rows.base import Rows

DECODE_TOKENS = 32  # the largest batch that runs as a graph, and the most logits made at once
_SNAPSHOT_ROOM = 512 << 20  # bytes, for all recurrent layers


def rows_bytes(rows: Rows) -> int:
    return Layout.of(rows).nbytes


def site_bytes(site: Site) -> int:
    return Layout.of(site.rows, site=True).nbytes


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
    sizes: np.ndarray = np.sum([rows.taken_bytes() for rows in (*projections, down)], axis=0)
    if hot := neurons.hot:
        sizes[hot.neurons] = sum(r.taken_bytes() for r in (hot.gate, hot.up, hot.down) if r)
    # A bias for each projection; down's four vectors and its resting value; the table.
    sizes += 4 * (len(projections) + 6)
    return sizes


def ffn_fixed_bytes(spec: LayerSpec, layer: LayerWeights) -> int:
    """What any GPU share of the FFN costs beside its neurons; for a threshold layer, all of it."""
    if layer.experts:
        return 0
    if not (neurons := layer.neurons):
        return sum(site_bytes(layer.sites[site.name]) for site in spec.ffn.sites)
    # Four vectors by column, and ten arrays by neuron.
    share = 4 * aligned(4 * (spec.mixer.width + 64)) + 10 * ALIGNMENT
    return share * (2 if neurons.hot else 1)


def attention_bytes(spec: LayerSpec, layer: LayerWeights) -> int:
    """A GPU layer without its units and KV cache: its mixer, norms, counters, and its predictor,
    or its router and shared expert."""
    resident = spec.sites if layer.experts else spec.mixer.sites
    sites = [layer.sites[site.name] for site in resident]
    norms = [layer.attention_norm, layer.ffn_norm, *layer.more_norms.values()]
    counted = units(spec) if layer.counts is None else max(units(spec), len(layer.counts))
    # Counters, the table of experts, a split FFN's bias, and a value norm or sinks.
    small = aligned(8 * counted) + aligned(4 * units(spec)) * bool(layer.experts) + ALIGNMENT
    small += aligned(4 * spec.mixer.width) + aligned(4 * getattr(spec.mixer, "head_dim", 0))
    if layer.sinks is not None:
        small += _bytes([layer.sinks])
    if layer.delta:
        small += rows_bytes(layer.delta.rates) + _bytes(layer.delta[1:])
    if own := layer.layer_input:
        small += rows_bytes(own.gate) + rows_bytes(own.projection) + _norm_bytes([own.norm])
    return sum(map(site_bytes, sites)) + _norm_bytes(norms) + predictor_bytes(layer) + small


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


def recurrent_sequences(config: ModelConfig) -> int:
    """How many run at once. Each needs two snapshots, and room for the inputs of a draft."""
    return min(max(_SNAPSHOT_ROOM // (2 * config.snapshot_bytes), 2), KEPT_TOKENS // 16)


def snapshot_slots(config: ModelConfig) -> int:
    return 2 * recurrent_sequences(config)


def kv_bytes(config: ModelConfig, tokens: int, index: int = 0) -> int:
    """What one layer keeps of all sequences: keys and values in float16, or its snapshots."""
    mixer = config.layer_specs[index].mixer
    if isinstance(mixer, AttentionSpec):
        return position_bytes(mixer) * kv_slots(tokens) if mixer.lender is None else 0
    kept = 4 * KEPT_TOKENS * (mixer.channels + 2 * mixer.value_heads)
    return aligned(snapshot_slots(config) * mixer.snapshot_bytes) + aligned(kept)


def step_tokens(config: ModelConfig) -> int:
    """The most tokens that pass through the GPU at once."""
    return min(256, max(DECODE_TOKENS, config.width // 2))


def slab_bytes(config: ModelConfig) -> int:
    """The size of the streaming buffer, which holds a group of the longest rows at least."""
    largest = max(spec.weights for spec in config.layer_specs)
    return aligned(max(min(16 << 20, largest // 4), 64 * _longest(config)))


def buffer_bytes(config: ModelConfig, context: int) -> int:
    """The part of the scratch that is allocated once."""
    mixers = (spec.mixer for spec in config.layer_specs)
    rotations = {m.frequencies: m.head_dim + 1 for m in mixers if isinstance(m, AttentionSpec)}
    looked_up = config.layers * (config.layer_input_size or 0)
    floats = [config.width, config.width, COLUMNS, 1, 1, 1, looked_up, *rotations.values()]
    by_token = sum(aligned(4 * step_tokens(config) * size) for size in floats)
    # A mixture's dense layers have a counter for each expert.
    counters = config.layers * aligned(8 * config.ffn_units) if config.mixture else 0
    return slab_bytes(config) + by_token + 8 * kv_slots(context) + counters + 8 * ALIGNMENT


def scratch_bytes(config: ModelConfig, context: int) -> int:
    """`context` is the number of tokens in the KV cache."""
    return buffer_bytes(config, context) + passing_bytes(config, context)


def passing_bytes(config: ModelConfig, context: int) -> int:
    """The intermediate values of an eager step, and of the graphs, which keep theirs."""
    longest, floats = _longest(config), 0
    for spec in set(config.layer_specs):  # a token's, in the mixer or the FFN, which take turns
        floats = max(floats, 3 * longest, 3 * spec.mixer.sites[0].outputs, 5 * units(spec))
        if isinstance(spec.ffn, ExpertsSpec):  # each pick's input, and two of its results
            each = 2 * (config.width + 64) + 4 * (spec.ffn.expert.neurons + 64)
            floats = max(floats, spec.ffn.routing.picks * each + 2 * units(spec))
    per_token, sums = 4 * (floats + 4 * config.width), 4 * (longest + 2 * config.heads)
    # Each token has one row of partial sums among its floats, and a few tokens have more.
    eager = max(
        tokens * per_token + max(0, PARTIAL_SUMS - tokens) * sums
        for tokens in (DECODE_TOKENS, step_tokens(config))
    )
    recorded = DECODE_TOKENS * per_token + (PARTIAL_SUMS - DECODE_TOKENS) * sums
    return eager + recorded + 2 * 4 * DECODE_TOKENS * config.vocab_size + 24 * kv_slots(context)


def placed_bytes(
    config: ModelConfig,
    outer: OuterWeights,
    layers: Sequence[LayerWeights],
    placement: Placement,
    context: int,
) -> int:
    """Everything, for a placement that has a layer on the GPU."""
    total = scratch_bytes(config, context) + (head_bytes(outer) if placement.head else 0)
    for index, (layer, placed) in enumerate(zip(layers, placement.layers, strict=True)):
        spec = config.layer(index)
        if placed.attention:
            total += attention_bytes(spec, layer) + kv_bytes(config, context, index)
        if len(placed.hot):
            total += ffn_fixed_bytes(spec, layer) + int(unit_bytes(spec, layer)[placed.hot].sum())
    return total


def _longest(config: ModelConfig) -> int:
    """The longest vector in a layer, padded as rows are."""
    sites = {site for spec in config.layer_specs for site in spec.sites}
    sites |= {s for spec in config.layer_specs for s in getattr(spec.ffn, "expert", spec.ffn).sites}
    longest = max(max(site.inputs, site.outputs) for site in sites)
    return longest + -longest % 64


def _norm_bytes(norms: Iterable[Norm]) -> int:
    return _bytes(part for norm in norms for part in norm if part is not None)


def _bytes(arrays: Iterable[np.ndarray]) -> int:
    return sum(aligned(array.nbytes) for array in arrays)
