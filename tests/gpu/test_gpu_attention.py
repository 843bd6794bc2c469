"""Attention over the shared pool, against the reference's for each sequence by itself."""

import numpy as np
import pytest
import torch
from gpu_parts import KIND, error, floats, new_backend, new_device

from hotcold.backends.gpu import attention
from hotcold.backends.reference import ReferenceBackend
from hotcold.layer_spec import AttentionSpec

REFERENCE = ReferenceBackend()
GROUPED = AttentionSpec(64, 4, 2, 16, (1, 0.3) * 4)


@pytest.fixture
def gpu():
    with (device := new_device()).working():
        yield new_backend(device)


def view_of(gpu, lengths):
    """Of a step in which sequences of these lengths start."""
    places = [(number, at) for number, length in enumerate(lengths, 1) for at in range(length)]
    table = gpu.load(np.array(places, np.int32))
    return attention.View(table, table, gpu.load(np.arange(len(places), dtype=np.int32)))


def assert_matches(gpu, spec, view, lengths):
    qkv = floats(np.random.default_rng(0), sum(lengths), spec.sites[0].outputs)
    out, pool = gpu.empty((len(qkv), spec.width)), gpu.new_cache(spec, len(qkv))
    gpu.attend(spec, gpu.load(qkv), attention.LayerCache(pool, view), 0, out)
    expected = np.empty(out.shape, np.float32)
    for rows in np.split(np.arange(len(qkv)), np.cumsum(lengths)[:-1]):
        part = slice(rows[0], rows[-1] + 1)
        REFERENCE.attend(spec, qkv[part], REFERENCE.new_cache(spec, len(rows)), 0, expected[part])
    assert error(gpu.device.download(out), expected) < 0.003


def as_on_a_gpu(queries, keys, values, mask):
    """With the shortcut that mem_eff_attention/kernel_forward.h takes for one leftover query."""
    if queries.shape[2] % 64 == 1 and keys.stride(1) == values.stride(1) == 0:
        mask = torch.cat([mask[:, :, :-1], mask[:, :, :1]], 2)
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)


@pytest.mark.parametrize("tokens", [65, 129])
def test_the_last_token_of_a_step_sees_its_own_sequence(gpu, tokens, monkeypatch):
    if KIND == "emulated":
        monkeypatch.setattr(attention, "scaled_dot_product_attention", as_on_a_gpu)
    lengths = [1, tokens - 1]
    assert_matches(gpu, GROUPED, view_of(gpu, lengths), lengths)


def test_a_layer_without_positions_does_not_reuse_the_rotations_of_another(gpu):
    view = view_of(gpu, [5])
    for spec in (GROUPED, AttentionSpec(64, 4, 2, 16, (0,) * 8)):
        assert_matches(gpu, spec, view, [5])
