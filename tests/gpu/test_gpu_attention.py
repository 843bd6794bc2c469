"""Attention over the shared pool, against the reference's for each sequence by itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu_parts import error, new_backend, new_device
from random_weights import floats

from hotcold.backends.gpu import attention
from hotcold.backends.gpu import table as columns
from hotcold.backends.reference import ReferenceBackend
from hotcold.parts.attention import AttentionSpec

REFERENCE = ReferenceBackend()
GROUPED = AttentionSpec(64, 4, 2, 16, (1, 0.3) * 4)


@pytest.fixture
def gpu():
    device = new_device()
    if device.kind == "emulated":  # several tiles of queries, blocks of keys and splits
        device.tiles = device.tiles._replace(scores=(64, 1024), programs=8)
    with device.working():
        yield new_backend(device)


def assert_matches(gpu, spec, lengths, decoded=0):
    """Sequences of these lengths run in one step, except the last one's last tokens."""
    random, total = np.random.default_rng(0), sum(lengths)
    qkv, slots = floats(random, total, spec.sites[0].outputs), random.permutation(total)
    table = columns.blank(total)
    table[:, :2] = [(number, at) for number, size in enumerate(lengths, 1) for at in range(size)]
    table[:, columns.SLOT] = slots
    pool = gpu.arena.zeros((2 * spec.kv_heads, total, spec.head_dim), torch.float16)
    found, held = [], np.zeros((total, 2), np.int32)
    sinks = np.float32([3, -1, 0.5, 40]) if spec.sinks else None
    for rows in np.split(np.arange(total), np.arange(total - decoded, total)):
        held[slots[rows]] = table[rows, :2]
        rope = attention.rope_table(spec.kv.rope, table[rows, columns.POSITION])
        cache = attention.LayerCache(pool, *map(gpu.load, (table[rows], held, rope)))
        out = gpu.empty((len(rows), spec.heads * spec.head_dim))
        gpu.attend(
            spec, gpu.load(qkv[rows]), cache, 0, out, gpu.load(sinks) if spec.sinks else None
        )
        found.append(gpu.device.download(out))
    expected = np.empty((total, spec.heads * spec.head_dim), np.float32)
    for rows in np.split(np.arange(total), np.cumsum(lengths)[:-1]):
        part = slice(rows[0], rows[-1] + 1)
        cache = REFERENCE.new_cache(spec.kv, len(rows))
        REFERENCE.attend(spec, qkv[part], cache, 0, expected[part], sinks)
    assert error(np.concatenate(found), expected) < 0.003


@pytest.mark.parametrize("tokens", [65, 129])
def test_the_last_token_of_a_step_sees_its_own_sequence(gpu, tokens):
    assert_matches(gpu, GROUPED, [1, tokens - 1])


@pytest.mark.parametrize(
    "options",
    [
        {"window": 7, "cap": 2.0},
        {"sinks": True, "growth": 0.5, "growth_span": 16},
        {"kv_heads": 1, "head_dim": 40, "frequencies": (0.0,) * 20},
        {"head_dim": 400, "frequencies": (1, 0.3) * 100},
    ],
    ids=lambda options: " ".join(options),
)
def test_decoding_splits_its_keys_and_stores_its_own(gpu, options):
    assert_matches(gpu, replace(GROUPED, **options), [20, 70], decoded=2)
