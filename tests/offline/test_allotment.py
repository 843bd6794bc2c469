"""What the survey foretells, and how skipping and 8-bit rows are shared out by it."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from families import edit_tensors
from safetensors.torch import load_file
from tiny import save_llama

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.backends.reference_gradients import SiteFlow
from hotcold.formats.packed import PackedFile
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline import calibrate
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.profiling.profile import profile_site, record
from hotcold.offline.quality.score import log_softmax
from hotcold.offline.survey.allotment import share_eight_bits, share_skipping
from hotcold.offline.survey.sensitivity import QUANTILES, measure, survey
from hotcold.offline.text import more_text
from hotcold.offline.text.corpus import built_in
from hotcold.parts.common.weights import SETTINGS
from hotcold.placement.demand import packed_demand
from hotcold.rows.rotated import Rotated
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate
from hotcold.text.tokenizer import Tokenizer

SITES = ("qkv", "out", "gate_up", "down")
WINDOWS = np.random.default_rng(0).integers(3, 200, (8, 128)).tolist()


@pytest.fixture(scope="module")
def model(tiny_folder):
    return open_model(locate(tiny_folder))


@pytest.fixture(scope="module")
def surveyed(model):
    return survey(model, WINDOWS, lambda: None)


def kl_with(model, name, site, setting=0):
    """From the model to the same with this site in its first layer."""
    config, results = model.config, []
    for changes in ({}, {name: site}):
        states = States(config, model.outer(), WINDOWS)
        for index in range(config.layers):
            weights = model.weights(index)
            if index == 0:
                weights = replace(weights, sites={**weights.sites, **changes})
            layer = Layer(ReferenceBackend(), config, index, weights, setting)
            states._sparse = True
            states.advance(layer)
        logits = Head(ReferenceBackend(), config, model.outer()).logits(states.hidden)
        results.append(log_softmax(logits.astype(float)))
    return np.sum(np.exp(results[0]) * (results[0] - results[1]), axis=1).mean()


@pytest.mark.parametrize("name", SITES)
def test_the_survey_foretells_the_kl_of_rounding_and_of_skipping(model, surveyed, name):
    weights, told = model.weights(0), surveyed[0, name]
    source, matrix = weights.sites[name], weights.sites[name].rows.decode()
    x = record(model, 0, weights, States(model.config, model.outer(), WINDOWS), [name]).inputs[name]
    profile = profile_site(source, x)
    site = replace(source, centre=profile.centre, bias=source.bias + profile.centre @ matrix)

    rounded = replace(site, rows=Rotated.encode(matrix, 0, sizes=told.sizes))
    assert told.rounding.sum() == pytest.approx(kl_with(model, name, rounded), rel=0.3)

    threshold = np.quantile(profile.scores, 0.3)
    thinned = replace(site, norms=profile.norms, thresholds=np.full(len(SETTINGS), threshold))
    foretold = len(matrix) * np.trapezoid(told.skipping[:31], QUANTILES[:31])
    assert foretold == pytest.approx(kl_with(model, name, thinned, 0.3), rel=0.3)


def test_outputs_that_matter_get_finer_steps():
    random = np.random.default_rng(0)
    matrix, x, dy = (
        random.standard_normal(s, np.float32) for s in [(64, 320), (200, 64), (200, 320)]
    )
    dy[:, ::16] *= 20
    matrix[:, 5] = 0
    sizes = measure(matrix, SiteFlow(x, dy @ matrix.T, dy), np.ones(200, bool)).sizes
    plain, balanced = (Rotated.encode(matrix, 0, sizes=s).decode() - matrix for s in (None, sizes))
    assert np.sum((dy @ balanced.T) ** 2) < 0.5 * np.sum((dy @ plain.T) ** 2)
    assert not balanced[:, 5].any()


def test_a_byte_costs_the_same_at_every_site(model):
    sites, rates = list(product(range(2), SITES)), np.array([1, 1, 1, 1, 3, 0.5, 2, 1.5])
    counts, lengths = np.array(
        [(s.inputs, s.outputs) for s in model.config.layer_specs[0].sites * 2]
    ).T
    shares = share_skipping(model.config, sites, rates[:, None] * QUANTILES**2)
    np.testing.assert_allclose(counts * lengths @ shares / (counts @ lengths), SETTINGS, atol=1e-6)
    assert (np.diff(shares) >= 0).all() and not shares[:, 0].any()
    prices = rates * shares[:, 30] ** 2 / lengths
    np.testing.assert_allclose(prices, prices.mean(), rtol=0.2)


def test_a_site_that_seems_free_is_not_dropped_whole(model):
    costs = np.array([0, 0, 1, 1] + [1] * 12)[:, None] * QUANTILES**2
    config = replace(model.config, layer_specs=model.config.layer_specs * 2)
    shares = share_skipping(config, list(product(range(4), SITES)), costs)
    assert (np.diff(shares) >= 0).all()
    odds = shares[:2, 30] / (1 - shares[:2, 30]) / (0.3 / 0.7)
    np.testing.assert_allclose(odds, [3, 8])


@pytest.mark.parametrize("bits", [4.5, 6, 7.9])
def test_8_bit_rows_go_where_a_byte_gains_most(bits):
    falling = 1 / np.arange(1, 1001)
    costs, lengths = [falling, 4 * falling[::-1], falling, 0 * falling], [64, 64, 256, 64]
    wide = share_eight_bits(costs, lengths, bits)
    assert 4 + 4 * np.dot(wide, lengths) / 448000 == pytest.approx(bits, abs=0.04)
    assert all(count % 32 == 0 or count == 1000 for count in wide)
    gains = [np.sort(rows)[::-1] / length for rows, length in zip(costs, lengths, strict=True)]
    taken = [
        rows[:count][-32:].mean() for rows, count in zip(gains, wide, strict=True) if count > 32
    ]
    left = [
        rows[count:][:32].mean() for rows, count in zip(gains, wide, strict=True) if count < 1000
    ]
    assert min(wide) >= 32 and min(taken) >= max(left)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """With a survey and without, of a model whose first FFN hardly matters."""
    folder = save_llama(tmp_path_factory.mktemp("surveyed") / "model")
    file, name = folder / "model.safetensors", "model.layers.0.mlp.down_proj.weight"
    edit_tensors(file, {name: 0.1 * load_file(file)[name]})

    def prepared(name):
        path = hotcold.prepare(folder, folder.parent / name, bits=6, effort="full", quiet=True)
        return PackedFile(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(more_text, "windows_missing", lambda *_: 0)
        shared = prepared("shared.hotcold")
        patch.setattr(calibrate, "survey", lambda *_: {})
        return shared, prepared("even.hotcold")


def test_a_model_with_a_layer_that_the_survey_does_not_know_is_packed_without_one(
    tiny_folder, tmp_path, monkeypatch, files
):
    model = open_model(locate(tiny_folder))
    first, second = model.config.layer_specs
    attention, ffn = second.parts
    growing = replace(second, parts=(replace(attention, growth=0.1), ffn))
    model.config = replace(model.config, layer_specs=(first, growing))
    monkeypatch.setattr("hotcold.offline.prepare.open_model", lambda *_: model)
    monkeypatch.setattr(more_text, "windows_missing", lambda *_: 0)
    path = hotcold.prepare(tiny_folder, tmp_path / "other.hotcold", effort="full", quiet=True)
    surveyed, other = (
        next(packed.layers()).sites["qkv"] for packed in (files[0], PackedFile(path))
    )
    assert surveyed.shares is not None and other.shares is None
    assert other.thresholds[30] > 0


def skipped_by_layer(packed, sparsity):
    setting = packed.manifest.setting(sparsity)
    model = Transformer(CpuBackend(1), packed.config, packed.outer(), packed.layers(), setting)
    for window in built_in("check", Tokenizer(packed.tokenizer_files()))[:4]:
        model.step([Chunk(model.new_state(128), window[:128], 1)])
    return (
        np.array([t.skipped / t.tokens for t in model.tallies()])
        / packed.config.layer_specs[0].weights
    )


def test_prepare_skips_most_where_it_costs_least(files):
    shared, even = (packed.manifest.levels for packed in files)
    for ours, theirs in zip(shared, even, strict=True):
        assert ours.skipped == pytest.approx(theirs.skipped, abs=0.02)
    assert shared[3].kl < 0.7 * even[3].kl


def test_prepare_gives_8_bits_where_they_gain_most(files):
    shared, even = ([layer.sites["down"].rows.wide for layer in f.layers()] for f in files)
    assert shared[0] < even[0] == even[1]
    sizes = [sum(s.rows.data.nbytes for w in f.layers() for s in w.sites.values()) for f in files]
    assert sizes[0] <= sizes[1]
    assert files[0].manifest.levels[0].kl < 0.8 * files[1].manifest.levels[0].kl


@pytest.mark.parametrize("sparsity", [0.8, 0.85])
def test_a_site_that_skips_much_does_not_take_its_tokens_for_sinks(files, sparsity):
    assert skipped_by_layer(files[0], sparsity).mean() > sparsity - 0.05


def test_a_plan_follows_each_layers_share(files):
    packed = files[0]
    demand = packed_demand(packed, 0.3)
    read = [sum(r.share * r.weights for r in d.fixed + d.units) for d in demand.layers]
    planned = 1 - np.array(read) / packed.config.layer_specs[0].weights
    assert planned[0] > planned[1] + 0.15
    np.testing.assert_allclose(planned, skipped_by_layer(packed, 0.3), atol=0.04)
