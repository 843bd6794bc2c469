"""The GGUF twin of a synthetic mixture, which llama.cpp is timed on."""

from dataclasses import replace

import numpy as np
from gguf_files import open_gguf
from small_mixtures import small_mixture

from benchmarks.common.shapes import nemotron_3_nano
from benchmarks.common.synthetic_gguf import write_twin
from benchmarks.common.synthetic_mixtures import SyntheticMixture, mixture_config, with_layers
from benchmarks.quality.mixture_fidelity import NotingPicks, all_logits
from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Transformer


class NotingReference(NotingPicks, ReferenceBackend):
    pass


def test_the_twin_picks_the_same_experts(tmp_path):
    config = mixture_config(
        width=256, layers=3, experts=8, picks=2, neurons=256, head_dim=64, vocab_size=5000
    )
    model = small_mixture(config, head_norms=True)
    twin = open_gguf(write_twin(model, tmp_path / "twin.gguf"))
    tokens, picks = np.random.default_rng(0).integers(5000, size=60).tolist(), []
    for outer, layer in ((model.outer(), model.layer), (twin.outer(), twin.weights)):
        backend = NotingReference()
        all_logits(Transformer(backend, model.config, outer, map(layer, range(3))), tokens)
        picks.append(np.array(backend.noted))
    ours, theirs = picks
    assert (ours[..., None] == theirs[..., None, :]).any(axis=-1).mean() > 0.85
    for index in (0, 1):  # Q4_K, then Q6_K in the last layer
        down = twin.weights(2 * index).experts.each[0].down.rows.decode()
        assert abs(down.std() / model.output_size(256) - 1) < 0.02 and abs(down.mean()) < 2e-4


def test_the_twin_of_nemotron_has_its_parts_and_weights_of_the_same_size(tmp_path):
    whole, width = nemotron_3_nano(7), 96  # no multiple of 256, like the model's own
    mamba, mixture, attention = (whole.layer_specs[index].parts[0] for index in (0, 1, 5))
    expert = replace(mixture.experts.expert, width=width, count=160)
    routing = replace(mixture.experts.routing, experts=16, picks=2)
    experts = replace(mixture.experts, expert=expert, routing=routing)
    layers = [
        [replace(mamba, width=width, heads=8, groups=2)],
        [replace(attention, width=width, heads=2)],
        [replace(mixture, width=width, experts=experts, shared=expert)],
    ]
    small = mixture_config(width=width, layers=3, experts=0, picks=0, neurons=32, vocab_size=512)
    model = SyntheticMixture(with_layers(small, layers))
    twin = open_gguf(write_twin(model, tmp_path / "twin.gguf"))
    for ours, theirs in zip(model.config.layer_specs, twin.config.layer_specs, strict=True):
        assert (ours.parts[0].kind, ours.weights) == (theirs.parts[0].kind, theirs.weights)
    up, down = (site.rows.decode() for site in twin.weights(2).experts.each[0])  # Q5_0 and Q8_0
    assert abs(up.std() * width**0.5 - 1) < 0.03
    assert abs(down.std() / model.output_size(160) - 1) < 0.03
