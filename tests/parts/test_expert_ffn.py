"""The expert FFN on the reference backend, against the definition written out token by token."""

from dataclasses import replace

import numpy as np
import pytest
from small_mixtures import EVERY_OPTION, PLAIN, small_mixture

from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Chunk, Transformer
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.part import Loading
from hotcold.parts.common.specs import Routing
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import Router
from hotcold.rows.plain import Plain

X = np.random.default_rng(0).standard_normal((9, 96)).astype(np.float32)
SPARSE = np.arange(9) > 1


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def loaded(spec, layer, setting):
    return spec.load(Loading(ReferenceBackend(), layer, setting, 1e-6, Tally()))


def ffn_of(gate_up, down, x, weight=1, thresholds=(0, 0)):
    def through(site, x, threshold):
        x = x[site.order]
        return np.where(weight * abs(x) < threshold, 0, x) @ site.rows.decode()

    gate, up = np.split(through(gate_up, x, thresholds[0]), 2)
    return weight * through(down, gate * sigmoid(gate) * up, thresholds[1])


@pytest.mark.parametrize("config", [PLAIN, EVERY_OPTION], ids=["plain", "every option"])
@pytest.mark.parametrize("setting", [0, 0.4])
def test_a_token_gets_the_weighted_sum_of_its_picks(config, setting):
    layer, spec = small_mixture(config, "f16").layer(1), config.layer_specs[1].parts[1]
    experts, cutoffs = layer.experts, layer.experts.cutoffs(setting)
    out = loaded(spec, layer, setting).run(X, X, Batch(SPARSE), [], None)
    for x, sparse, found in zip(X, SPARSE, out, strict=True):
        logits = layer.matrices["router"].decode() @ x
        picked = np.argsort(-logits)[:3]
        weights = np.exp(logits[picked]) / np.exp(logits[picked]).sum()
        expected = 0
        if config is EVERY_OPTION:
            weights = 1.5 * sigmoid(logits[picked])
            shared = [layer.cutoff(site, setting * sparse).threshold for site in spec.sites]
            expected = ffn_of(layer.sites["gate_up"], layer.sites["down"], x, 1, shared)
            expected *= sigmoid(layer.matrices["shared_gate"].decode() @ x)
        thresholds = [cutoff.threshold * sparse for cutoff in cutoffs]
        for number, weight in zip(picked, weights, strict=True):
            expected += ffn_of(*experts.each[number], x, weight, thresholds)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_two_devices_can_share_the_picks():
    ffn = loaded(PLAIN.layer_specs[0].parts[1], small_mixture().layer(0), 0.3)
    picks, hot = ReferenceBackend().route(ffn.router, X), np.arange(12) % 3 == 0
    parts = [ffn.routed.mix(X, picks.only(held), Batch(SPARSE), None) for held in (hot, ~hot)]
    assert all(part.any() for part in parts)
    np.testing.assert_allclose(sum(parts), ffn.routed.mix(X, picks, Batch(SPARSE), None), atol=1e-6)


def test_a_preference_changes_the_picks_but_not_their_weights():
    router = Router(Plain(np.array([[2.0], [1.0], [0.0], [0.0]], np.float32)))
    routing, x = Routing(4, 2, "sigmoid", renormalize=False), np.ones((1, 1), np.float32)
    preferring = router._replace(preference=np.array([0, 0, 0.3, 0.3], np.float32))
    picks = ReferenceBackend().route((preferring, routing), x)
    assert picks.experts.tolist() == [[0, 2]]  # 2 and 3 tie
    np.testing.assert_allclose(picks.weights, [[sigmoid(2), 0.5]], rtol=1e-6)
    renormalized = ReferenceBackend().route((router, replace(routing, renormalize=True)), x)
    assert renormalized.weights.sum() == pytest.approx(1)


def test_tallies_count_picks_and_a_dense_layer_only_tokens():
    model = small_mixture(EVERY_OPTION)
    layers = map(model.layer, range(3))
    transformer = Transformer(ReferenceBackend(), EVERY_OPTION, model.outer(), layers)
    transformer.count_firings(True)
    transformer.step([Chunk(transformer.new_state(8), [5, 6, 7, 8, 9])])
    tallies = transformer.tallies()
    assert [tally.counted_tokens for tally in tallies] == [5, 5, 5]
    assert [tally.firings.shape for tally in tallies] == [(12,)] * 3
    assert [tally.firings.sum() for tally in tallies] == [0, 15, 15]
