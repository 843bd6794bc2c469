"""In every family, an FFN stored by neuron and given an exact mask equals the dense one."""

from dataclasses import replace

import numpy as np
import pytest
from comparisons import in_chunks
from families import FAMILIES, RECTIFIED

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer
from hotcold.parts.common.weights import SETTINGS, Predictor, Site
from hotcold.rows.float16 import Float16

SMOOTH = ["gpt2", "falcon-7b", "qwen3", "gemma2"]
TOKENS = np.random.default_rng(0).integers(3, 290, 60).tolist()


def with_exact_predictor(config, layer):
    """Its scores are the gates. A smooth activation has no zeros, so its exact mask is all."""
    gate = layer.neurons.gate
    first = Site.of(Float16.encode(gate.rows.decode().T), gate.bias)
    second = Site.of(Float16.encode(np.eye(config.ffn_units, dtype=np.float32)))
    # The margin covers the rounding of a sum made in another order.
    threshold = config.first_neurons.relu_threshold - 1e-4 if config.rectified else -1e30
    predictor = Predictor(first, second, False, True, np.full(len(SETTINGS), threshold))
    return replace(layer, neurons=replace(layer.neurons, predictor=predictor))


@pytest.mark.parametrize("family", [name for name in RECTIFIED if name != "turbosparse"] + SMOOTH)
def test_with_an_exact_mask_sparse_equals_dense(family, tmp_path):
    truth = FAMILIES[family](tmp_path / "model")(TOKENS)
    (tmp_path / "text").write_text(" ".join(map(str, range(170))))
    settings = {"weights": "f16", "selector": "predictor", "text": tmp_path / "text", "quiet": True}
    packed = PackedFile(hotcold.prepare(tmp_path / "model", **settings))
    config = packed.config
    layers = [with_exact_predictor(config, layer) for layer in packed.layers()]
    dense, sparse = (
        Transformer(CpuBackend(2), config, packed.outer(), layers, s) for s in (0, 0.5)
    )
    logits = in_chunks(sparse, TOKENS, [20, 21], 0)
    assert np.array_equal(logits, in_chunks(dense, TOKENS, [], 0))
    errors = np.abs(logits - truth).max(axis=1)
    # A neuron within rounding of FATReLU's threshold jumps at a few tokens.
    assert (np.median(errors) if config.first_neurons.relu_threshold else errors.max()) < 0.03
    ruled_out = sparse.tallies()[1].ruled_out / len(TOKENS) / config.ffn_units
    assert ruled_out > 0.4 if config.rectified else ruled_out == 0
