"""Indexed and latent attention over the shared pool, against the reference's for each sequence."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu_parts import error, new_backend, new_device
from random_weights import floats
from synthetic_layers import synthetic
from test_gpu_families import TOKENS, placement_of

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.gpu import attention
from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.layout import pool_planes
from hotcold.backends.reference import ReferenceBackend
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.gpu.slots import Slots
from hotcold.model.transformer import Chunk
from hotcold.parts.attention import AttentionSpec, IndexSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.rows.q8_row import Q8Row

REFERENCE, LENGTHS, DECODED = ReferenceBackend(), (4, 19), 2


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(attention, "PARTIAL_SUMS", 12)  # a step has two pieces, which cut a group
    device = new_device()
    if device.kind == "emulated":  # several tiles, blocks of keys and splits
        device.tiles = device.tiles._replace(scores=(32, 512), programs=4, matmul=(32, 32))
    with device.working():
        yield new_backend(device)


def assert_matches(gpu, spec, load, attend, inputs):
    """Both sequences run in one step, in shuffled slots, except the second one's last tokens."""
    total, outputs = sum(LENGTHS), spec.sites[-1].inputs
    slots, table, order = Slots(total), columns.blank(total), np.zeros(total, np.int32)
    table[:, :2] = [(number, at) for number, size in enumerate(LENGTHS, 1) for at in range(size)]
    table[:, columns.SLOT] = np.random.default_rng(0).permutation(total)
    slots.table[table[:, columns.SLOT]] = table[:, :2]
    table[:, columns.START] = slots.list_in_order(table[:, columns.SEQUENCE], order)
    pool = gpu.arena.zeros((pool_planes(spec.kv), total, spec.kv.head_dim), torch.float16)
    kernel, found = load(gpu), []
    for rows in np.split(np.arange(total), np.arange(total - DECODED, total)):
        rope = attention.rope_table(spec.kv.rope, table[rows, columns.POSITION])
        cache = attention.LayerCache(pool, *map(gpu.load, (table[rows], slots.table, rope, order)))
        out = gpu.empty((len(rows), outputs))
        getattr(gpu, attend)(kernel, *(gpu.load(x[rows]) for x in inputs), cache, 0, out)
        found.append(gpu.device.download(out))
    expected = np.empty((total, outputs), np.float32)
    for rows in (slice(LENGTHS[0]), slice(LENGTHS[0], total)):
        own, cache = [x[rows] for x in inputs], REFERENCE.new_cache(spec.kv, total)
        getattr(REFERENCE, attend)(load(REFERENCE), *own, cache, 0, expected[rows])
    assert error(np.concatenate(found), expected) < 0.003


def test_an_index_picks_the_references_groups_and_the_earlier_of_equals(gpu):
    """With one index head, half of the groups tie at 0. The index's keys span three planes."""
    spec = AttentionSpec(64, 17, 1, 16, (1, 0.3, 0.1) + (0,) * 5, index=IndexSpec(1, 24, 9, 3))
    random, total = np.random.default_rng(1), sum(LENGTHS)
    inputs = floats(random, total, spec.sites[0].outputs), floats(random, total, 48)
    norm = floats(random, 24, scale=0.5, mean=1)
    assert_matches(
        gpu, spec, lambda on: on.load_indexed(spec, norm, 1e-6), "attend_indexed", inputs
    )


def test_latent_attention_reads_matrices_of_bytes(gpu):
    spec, random = (
        LatentAttentionSpec(64, 2, 72, 20, 36, (1, 0.3) * 2, 1e-6),
        np.random.default_rng(1),
    )
    rows = [Q8Row.encode(floats(random, *shape, scale=0.2)) for shape in spec.matrices.values()]
    inputs = [floats(random, sum(LENGTHS), size) for size in (spec.queries, spec.cached)]
    assert_matches(gpu, spec, lambda on: on.load_latent(spec, *rows), "attend_latent", inputs)


@pytest.mark.parametrize("kind", ["qwen4", "latent"])
def test_a_cache_survives_rewinding_forking_storing_and_growing_also_in_a_graph(kind):
    config, outer, layers = synthetic(kind)
    config = replace(config, layer_specs=config.layer_specs[1:])
    parts = config, outer, layers[1:], 0, placement_of(config, "all"), 128
    model = PlacedTransformer(CpuBackend(1), new_device(), *parts)
    original, restored, kept = model.new_state(40), model.new_state(40), range(19)
    model.step([Chunk(original, TOKENS[:21], 21, 0)])
    assert original.rewind(19) == 19  # into a group, whose key must be made anew
    fork, stored = original.fork(19), iter(list(original.caches(False)[0].export(kept)))
    restored.caches(False)[0].fill(kept, kept, lambda array, _: np.copyto(array, next(stored)))
    restored.resume(TOKENS[:19], [], 0)
    first = model.step([Chunk(original, [7])])
    with model.device.working():
        model.gpu.pools._resize(64)  # the next step makes them grow again
    # These run eagerly, are recorded, and replay.
    assert original.rewind(19) == 19
    others = [model.step([Chunk(state, [7])]) for state in (original, fork, restored)]
    assert model.gpu.graphs.nbytes or model.device.kind != "emulated"
    assert all(error(logits, first) < 0.002 for logits in others)
