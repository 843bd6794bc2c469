"""Layers as lists of parts: what a config refuses, and how a manifest keeps it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from small_mixtures import ATTENTION, EVERY_OPTION, FFN, FULL_MIXTURE, PLAIN, small_mixture

from benchmarks.common.synthetic_mixtures import with_layers
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import ModelError
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.model.transformer import Chunk, Transformer
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.layer_embedding import LayerEmbeddingSpec
from hotcold.parts.version_2 import layers_of_version_2

DELTA = DeltaSpec(96, key_heads=1, value_heads=2, key_dim=8, value_dim=16, taps=4)
SHARING = replace(ATTENTION, kv_source=0)


def manifest_of(config):
    return Manifest("", "", Recipe("q4", 4.25, "quick", None), config)


def test_a_manifest_keeps_every_part_and_describes_like_layers_once():
    own = LayerEmbeddingSpec(96, 256, 32, "silu")
    config = with_layers(PLAIN, [(ATTENTION, FFN, own), *[(DELTA,), (SHARING, FULL_MIXTURE)] * 9])
    text = manifest_of(config).to_json()
    assert Manifest.from_json(text).config == config
    assert len(json.loads(text)["config"]["layer_specs"]["distinct"]) == 3


def test_a_part_of_a_later_release_is_named():
    text = manifest_of(PLAIN).to_json().replace('"attention"', '"future"')
    with pytest.raises(ModelError, match="no parts of the kind 'future': upgrade"):
        Manifest.from_json(text)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("norm_eps", None),
        ("logit_cap", float("nan")),
        ("end_tokens", [[1]]),
        ("window", 2**64),
        ("frequencies", ["x"]),
        ("expert", 5),
        ("renormalize", None),
    ],
)
def test_a_stored_field_of_the_wrong_type_is_named(name, value):
    def damage(stored):
        return stored | {name: value} if name in stored else stored

    stored = json.loads(manifest_of(EVERY_OPTION).to_json(), object_hook=damage)
    with pytest.raises(ModelError, match=f"{name} cannot be"):
        Manifest.from_json(json.dumps(stored))


def test_a_stored_order_names_only_layers_that_are_described():
    stored = json.loads(manifest_of(PLAIN).to_json())
    stored["config"]["layer_specs"]["order"][0] = -1
    with pytest.raises(LookupError):  # which a packed file reports as damage
        Manifest.from_json(json.dumps(stored))


def test_a_count_of_layers_in_version_2_is_checked_before_it_takes_memory():
    with pytest.raises(ValueError, match="no layer 1"):
        layers_of_version_2({"layers": 2**60, "windows": ()}, {"layers.0.ffn_norm"})


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "must have a layer"),
        ([()], "must have a mixer or an FFN"),
        ([(ATTENTION, DELTA)], "only one mixer"),
        ([(FFN, FULL_MIXTURE)], "one FFN"),
        ([(replace(DELTA, width=64),)], "the model's width"),
        ([(replace(FFN, neurons=replace(FFN.neurons, width=64)),)], "the model's width"),
        ([(SHARING,)], "no earlier keys"),
        ([(DELTA,), (SHARING,)], "no earlier keys"),
        ([(ATTENTION,), (replace(SHARING, kv_heads=1),)], "no earlier keys"),
    ],
)
def test_layers_that_cannot_run_are_refused(layers, message):
    with pytest.raises(ModelError, match=message):
        with_layers(PLAIN, layers)


def test_experts_cannot_be_wider_than_their_model():
    with pytest.raises(ModelError, match="width 96 are wider"):
        replace(FULL_MIXTURE, width=64)


def test_a_layer_of_two_parts_equals_two_layers_of_one():
    source = small_mixture(EVERY_OPTION)
    layers = [source.layer(index) for index in range(EVERY_OPTION.layers)]
    apart = with_layers(PLAIN, [[p] for spec in EVERY_OPTION.layer_specs for p in spec.parts])
    doubled = [layer for layer in layers for _ in range(2)]
    results = []
    for config, weights in ((EVERY_OPTION, layers), (apart, doubled)):
        model = Transformer(CpuBackend(1), config, source.outer(), weights, 0.3)
        state = model.new_state(9)
        results.append([model.step([Chunk(state, part, 5)]) for part in ([5, 6, 7, 8, 9], [3])])
    assert np.array_equal(*results)


def test_a_step_goes_from_any_embeddings_to_hidden_states():
    source = small_mixture()
    model = Transformer(CpuBackend(1), PLAIN, source.outer(), map(source.layer, range(2)))
    embeddings = model.embed([Chunk(model.new_state(3), [5, 6, 7])])
    hidden = model.forward(embeddings, [Chunk(model.new_state(3), [0, 0, 0], outputs=2)])
    assert hidden.shape == (2, PLAIN.width)
    expected = model.step([Chunk(model.new_state(3), [5, 6, 7], outputs=2)])
    assert np.array_equal(model.logits(hidden), expected)
