"""The neuron-aware FFN, on synthetic models."""

from dataclasses import replace

import numpy as np
import pytest
from comparisons import in_chunks, kl

import hotcold
from benchmarks.common.synthetic_relu import SyntheticModel
from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline.profiling.skew import skew
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.neurons import PredictedNeurons
from hotcold.parts.common.tally import Tally
from hotcold.sources.synthetic import relu_llama

CONFIG = relu_llama(256, 1024, 2, vocab_size=2000)
TOKENS = np.random.default_rng(0).integers(0, 2000, 400).tolist()
ON = 0.01


def transformer(model, backend, setting=ON):
    return Transformer(backend, CONFIG, model.outer(), map(model.layer, range(2)), setting)


def inputs(model, count):
    return model.outer().embedding.decode(np.array(TOKENS[:count]))


def run(layer, backend, x, setting=ON):
    ffn = PredictedNeurons(backend, CONFIG.layer_specs[0].neurons, layer, setting, Tally())
    return ffn.run(x, x, Batch(np.ones(len(x), bool)), (), None)


@pytest.mark.parametrize("planted", [(0.1, 0.13, 0.26), (0.03, 0.06, 0.15), (0.2, 0.3, 0.6)])
def test_a_synthetic_model_has_the_sparsity_and_skew_that_were_planted(planted):
    active, predicted, hot = planted
    model = transformer(SyntheticModel(CONFIG, *planted, predictor_width=256), CpuBackend(2))
    model.count_firings(True)
    in_chunks(model, TOKENS, [], 0)
    for tally in model.tallies():
        assert 1 - tally.ruled_out / 400 / 1024 == pytest.approx(predicted, rel=0.15)
        assert tally.firings.mean() / 400 == pytest.approx(active, rel=0.15)
        assert skew(tally.firings) == pytest.approx(hot, abs=0.04)


def test_synthetic_masks_vary_by_token_and_weights_by_seed(tmp_path):
    model = SyntheticModel(CONFIG)
    x = inputs(model, 2)
    ffn = PredictedNeurons(
        CpuBackend(1), CONFIG.layer_specs[0].neurons, model.layer(0), ON, Tally()
    )
    first, second = ffn.predict(x, np.ones(2, bool), x)
    assert 0.2 < (first & second).sum() / first.sum() < 0.8
    files = [
        replace(model, seed=s).save(tmp_path / f"{i}").read_bytes() for i, s in enumerate((0, 0, 1))
    ]
    assert files[0] == files[1] != files[2]


def test_rows_that_are_ruled_out_shut_or_met_by_a_zero_unit_are_never_read():
    model, cpu = SyntheticModel(CONFIG, weights="f16"), CpuBackend(2)
    layer, x = model.layer(0), inputs(model, 1)
    neurons, predictor = layer.neurons, layer.neurons.predictor
    hidden = np.maximum(x @ predictor.first.rows.decode(), 0)
    active = (hidden @ predictor.second.rows.decode())[0] >= 0
    fired = active & (neurons.gate.rows.decode() @ x[0] > 0)
    assert 0 < fired.sum() < active.sum() < 300

    def poisoned(holder, kept):
        rows = replace(holder.rows, data=np.where(kept[:, None], holder.rows.data, np.uint8(255)))
        return (
            holder._replace(rows=rows) if isinstance(holder, tuple) else replace(holder, rows=rows)
        )

    predictor = replace(predictor, second=poisoned(predictor.second, hidden[0] > 0))
    parts = {"gate": poisoned(neurons.gate, active), "up": poisoned(neurons.up, fired)}
    sparse = replace(
        layer,
        sites={"down": poisoned(layer.sites["down"], fired)},
        neurons=replace(neurons, predictor=predictor, **parts),
    )
    out = run(sparse, cpu, x)
    assert cpu.weights_skipped == 256 * (3 * 1024 - active.sum() - 2 * fired.sum())
    assert np.array_equal(out, run(layer, cpu, x))
    gate, up = (part.rows.decode() @ x[0] for part in (neurons.gate, neurons.up))
    np.testing.assert_allclose(
        out[0], (gate * up * fired) @ layer.sites["down"].rows.decode(), atol=1e-5
    )


@pytest.mark.parametrize("weights", ["q4_0", "f16"])
def test_the_native_backend_follows_the_reference(weights):
    model = SyntheticModel(CONFIG, predicted=0.1, weights=weights)
    ours, reference, dense = (
        in_chunks(transformer(model, backend, setting), TOKENS[:60], [], 0)
        for backend, setting in ((CpuBackend(2), ON), (ReferenceBackend(), ON), (CpuBackend(2), 0))
    )
    assert np.median(kl(reference, ours)) < 0.2 * np.median(kl(reference, dense))


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("weights", ["q4_0", "f16"])
def test_no_chunking_batch_method_or_thread_count_changes_a_bit(kernels, weights):
    source, tokens = SyntheticModel(CONFIG, weights=weights), TOKENS[:90]
    expected = in_chunks(transformer(source, CpuBackend(1, kernels)), tokens, range(1, 90), 70)
    for threads, method in ((2, "automatic"), (3, "sparse"), (16, "dense")):
        backend = CpuBackend(threads, kernels)
        backend.native.use(method)
        model = transformer(source, backend)
        assert np.array_equal(in_chunks(model, tokens, [3, 60, 75], 70), expected)
        batch = [Chunk(model.new_state(90), part, 70, 90) for part in (TOKENS[100:190], tokens)]
        assert np.array_equal(model.step(batch)[90:], expected)


def test_a_file_with_its_own_predictors_runs_on_them_or_dense(tmp_path):
    model = SyntheticModel(CONFIG, predicted=0.1)
    path, tokens = model.save(tmp_path / "model.hotcold"), TOKENS[:30]
    assert PackedFile(path).manifest.levels == ()
    for settings, setting, first in (
        ({}, ON, 20),
        ({"sparse_prefill": True}, ON, 0),
        ({"sparsity": 0}, 0, 0),
    ):
        expected = in_chunks(transformer(model, CpuBackend(2), setting), tokens, [], first)
        assert np.array_equal(hotcold.load(path, **settings).logits(tokens, 20), expected)
    with pytest.raises(hotcold.Error, match="own predictors.*--calibrate"):
        hotcold.load(path, sparsity=0.3)
