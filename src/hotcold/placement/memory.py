"""The VRAM that each part of a model takes. The GPU code allocates no more than these counts."""

from collections.abc import Iterable, Sequence

import numpy as np

from hotcold.backends.gpu import (
    ALIGNMENT,
    GROUP_EXPERTS,
    KEPT_TOKENS,
    PARTIAL_SUMS,
    SLOT_STEP,
    aligned,
    list_bytes,
    tiles_of,
)
from hotcold.backends.gpu.layout import Layout, pool_planes
from hotcold.backends.gpu.table import COLUMNS
from hotcold.config import ModelConfig
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import KvSpec
from hotcold.parts.common.weights import LayerWeights, OuterWeights, Site
from hotcold.placement.placement import Placement, Streaming
from hotcold.rows.base import Rows

DECODE_TOKENS = 32  # the largest batch that runs as a graph, and the most logits made at once
LONGEST_STEP = 4096  # tokens, where experts stream; running replies must wait a step out
LARGEST_BUFFER = 64 << 20  # bytes of streamed experts in one copy, unless a single one is larger
_SNAPSHOT_ROOM = 512 << 20  # bytes, for all recurrent layers


def rows_bytes(rows: Rows) -> int:
    return Layout.of(rows).nbytes


def site_bytes(site: Site) -> int:
    return Layout.of(site.rows, site=True).nbytes


def unit_bytes(spec: LayerSpec, layer: LayerWeights) -> np.ndarray:
    """(units,) int64: rows, biases and table entries. Zeros for a threshold layer."""
    if layer.experts:
        return np.full(spec.units, sum(map(site_bytes, layer.experts.each[0])), np.int64)
    if not (neurons := layer.neurons):
        return np.zeros(spec.units, np.int64)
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
    if not spec.neurons:
        return 0
    if not layer.neurons:
        return sum(site_bytes(layer.sites[site.name]) for site in spec.neurons.sites)
    # Four vectors by column, and ten arrays by neuron.
    share = 4 * aligned(4 * (spec.neurons.width + 64)) + 10 * ALIGNMENT
    return share * (2 if layer.neurons.hot else 1)


def hot_bytes(spec: LayerSpec, layer: LayerWeights, hot: np.ndarray) -> int:
    return ffn_fixed_bytes(spec, layer) + int(unit_bytes(spec, layer)[hot].sum()) if len(hot) else 0


def resident_bytes(config: ModelConfig, spec: LayerSpec, layer: LayerWeights) -> int:
    """A layer on the GPU, without its units and its state."""
    size = sum(site_bytes(layer.sites[site.name]) for site in spec.fixed_sites)
    size += sum(map(rows_bytes, layer.matrices.values())) + predictor_bytes(layer)
    size += _bytes(layer.vectors.values()) + sum(map(_bytes, layer.norms.values()))
    # Its counters and firing counts, a split FFN's bias, a table of experts, a norm of values.
    made = [ALIGNMENT, 8 * config.ffn_units, 4 * config.width]
    made += [4 * spec.units if spec.experts else 0, 4 * spec.kv.head_dim if spec.kv else 0]
    if spec.kv and spec.kv.indexer:  # the turn from a group's last position to its first
        made.append(4 * spec.kv.head_dim)
    return size + sum(map(aligned, made))


def predictor_bytes(layer: LayerWeights) -> int:
    predictor = layer.neurons and layer.neurons.predictor
    return site_bytes(predictor.first) + site_bytes(predictor.second) if predictor else 0


def head_bytes(outer: OuterWeights) -> int:
    size = rows_bytes(outer.head) + _bytes(outer.final_norm or ())
    if not outer.directions:
        return size
    amounts, *summed = outer.directions
    return size + rows_bytes(amounts) + sum(Layout.of(rows, site=True).nbytes for rows in summed)


def kv_slots(tokens: int) -> int:
    return tokens + -tokens % SLOT_STEP


def position_bytes(spec: KvSpec) -> int:
    """One token's keys and values in one layer, with those of any index, in float16."""
    return 2 * pool_planes(spec) * spec.head_dim


def recurrent_sequences(config: ModelConfig) -> int:
    """How many run at once. Each needs two snapshots, and room for the inputs of a draft."""
    return min(max(_SNAPSHOT_ROOM // (2 * config.snapshot_bytes), 2), KEPT_TOKENS // 16)


def snapshot_slots(config: ModelConfig) -> int:
    return 2 * recurrent_sequences(config)


def kv_bytes(config: ModelConfig, tokens: int, index: int = 0) -> int:
    """What one layer keeps of all sequences: keys and values in float16, or its snapshots."""
    spec = config.layer_specs[index]
    if not spec.snapshot_bytes:
        return position_bytes(spec.own_kv) * kv_slots(tokens) if spec.own_kv else 0
    kept = 4 * KEPT_TOKENS * spec.replay_floats
    return aligned(snapshot_slots(config) * spec.snapshot_bytes) + aligned(kept)


def step_tokens(config: ModelConfig) -> int:
    """The most tokens that pass through the GPU at once, unless experts stream."""
    return min(256, max(DECODE_TOKENS, config.width // 2))


def most_picks(config: ModelConfig, tokens: int) -> int:
    """In one layer."""
    return tokens * max(spec.experts.routing.picks for spec in config.layer_specs if spec.experts)


def buffer_bytes(config: ModelConfig, tokens: int, unit: int, wanted: int) -> int:
    """For a group of streamed experts of `unit` bytes, with the list of a step's picks. PyTorch
    pins memory in powers of two, so it is one, unless a single expert needs more."""
    usual = 1 << (min(max(wanted, 1), LARGEST_BUFFER).bit_length() - 1)
    return max(usual, unit + list_bytes(most_picks(config, tokens)))


def slab_bytes(config: ModelConfig) -> int:
    """The size of the streaming buffer, which holds at least a group of a layer's longest rows,
    and one direction's logits."""
    largest = max(spec.weights for spec in config.layer_specs)
    return aligned(max(min(16 << 20, largest // 4), 64 * _longest(config), 2 * _logits(config)))


def scratch_bytes(config: ModelConfig, context: int, streaming: Streaming | None = None) -> int:
    """`context` is the number of tokens in the KV cache."""
    ropes = {spec.kv.rope for spec in config.layer_specs if spec.kv}
    looked_up = sum(size for spec in config.layer_specs for _, size in spec.tables.values())
    # A token's hidden state, its place, three flags, and its tables' rows.
    floats = [config.hidden_size, COLUMNS, 1, 1, 1, looked_up]
    floats += [2 * len(rope.frequencies) + 1 for rope in ropes]
    tokens = streaming.tokens if streaming else step_tokens(config)
    by_token = sum(aligned(4 * tokens * size) for size in floats)
    by_token += aligned(4 * step_tokens(config) * config.width)  # its sum from the CPU
    indexed = any(spec.kv and spec.kv.indexer for spec in config.layer_specs)
    slots = (12 if indexed else 8) * kv_slots(context)  # their table, and their order
    buffers = slab_bytes(config) + by_token + slots + 8 * ALIGNMENT
    if streaming:
        buffers += 2 * aligned(streaming.buffer) + 4 * GROUP_EXPERTS
    return buffers + passing_bytes(config, context, streaming)


def passing_bytes(config: ModelConfig, context: int, streaming: Streaming | None = None) -> int:
    """The intermediate values of an eager step, and of the graphs, which keep theirs."""
    longest, floats, routed, heads = _longest(config), 0, 0, 0
    for spec in config.layer_specs:  # a token's, in any one part, since they take turns
        floats = max(floats, 3 * longest, 5 * spec.units)
        if experts := spec.experts:  # each pick's input, and two of its results
            each = 2 * (experts.expert.width + 64) + 4 * (experts.expert.count + 64)
            routed = max(routed, experts.routing.picks * each + 2 * spec.units)
        if spec.kv:
            heads = max(heads, spec.kv.queries // spec.kv.head_dim)
            if index := spec.kv.indexer:
                floats = max(floats, 3 * longest + index.queries + index.head_dim)
    per_token, sums = 4 * (max(floats, routed) + 4 * config.width), 4 * (longest + 2 * heads)
    # Each token has one row of partial sums among its floats, and a few tokens have more.
    eager = max(
        tokens * per_token + max(0, PARTIAL_SUMS - tokens) * sums
        for tokens in (DECODE_TOKENS, step_tokens(config))
    )
    if streaming:  # experts take a long step's tokens a short step at a time, into a sum of theirs
        mixing = step_tokens(config) * routed + streaming.tokens * 3 * config.width
        long = 4 * (max(streaming.tokens * floats, mixing) + streaming.tokens * 4 * config.width)
        eager = max(eager, long + PARTIAL_SUMS * sums)
    recorded = DECODE_TOKENS * per_token + (PARTIAL_SUMS - DECODE_TOKENS) * sums
    logits = 2 * 4 * DECODE_TOKENS * _logits(config)  # of the head's rows, and of its directions
    caches = {spec.kv for spec in config.layer_specs if spec.kv}
    attending = max((_attending_bytes(kv, context) for kv in caches), default=0)
    return eager + recorded + 2 * (logits + attending) + 24 * kv_slots(context)


def _attending_bytes(spec: KvSpec, context: int) -> int:
    """What latent or indexed attention takes beyond the plain kind, for a piece of a step."""
    if spec.latent:  # its absorbed queries in float16, its partial sums, and their total
        return PARTIAL_SUMS * 10 * spec.queries
    if index := spec.indexer:  # in int64: the groups' ranks, the best ranks, and their numbers
        groups = tiles_of(kv_slots(context), index.group)
        return PARTIAL_SUMS * 8 * (groups + 2 * min(groups, index.budget // index.group))
    return 0


def placed_bytes(
    config: ModelConfig,
    outer: OuterWeights,
    layers: Sequence[LayerWeights],
    placement: Placement,
    context: int,
) -> int:
    """Everything, for a placement that has a layer on the GPU."""
    total = scratch_bytes(config, context, placement.streaming)
    total += head_bytes(outer) if placement.head else 0
    for index, (layer, placed) in enumerate(zip(layers, placement.layers, strict=True)):
        spec = config.layer_specs[index]
        if placed.on_gpu:
            total += resident_bytes(config, spec, layer) + kv_bytes(config, context, index)
        total += hot_bytes(spec, layer, placed.hot)
    return total


def _longest(config: ModelConfig) -> int:
    """The longest vector in a layer, padded as rows are."""
    sites = {site for spec in config.layer_specs for site in spec.sites}
    sites |= {s for spec in config.layer_specs if spec.experts for s in spec.experts.expert.sites}
    longest = max(config.width, *(max(site.inputs, site.outputs) for site in sites))
    return longest + -longest % 64


def _logits(config: ModelConfig) -> int:
    return config.vocab_size + -config.vocab_size % 64


def _bytes(arrays: Iterable[np.ndarray | None]) -> int:
    return sum(aligned(array.nbytes) for array in arrays if array is not None)
