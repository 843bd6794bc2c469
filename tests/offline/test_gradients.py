"""The way back through a model, against small steps forward."""

from dataclasses import replace

import numpy as np
import pytest
from families import FAMILIES

from hotcold.backends.reference import ReferenceBackend
from hotcold.backends.reference_gradients import Tape
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.quality.score import log_softmax
from hotcold.offline.survey.sensitivity import through_head
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate

# Between them: every kind of block, norm, activation, window and cap.
KINDS = [
    "gpt2",
    "opt-350m",
    "falcon-7b",
    "bamboo",
    "nemotron",
    "llama3",
    "phi4-mini",
    "gemma2",
    "gemma3",
]


class Exact(ReferenceBackend):
    """A float16 cache would hide small steps."""

    def new_cache(self, config, capacity):
        return super().new_cache(config, capacity).astype(np.float32)


def opened(folder, kind):
    FAMILIES[kind](folder)
    model, random = open_model(locate(folder), None), np.random.default_rng(0)
    windows = [random.integers(3, 200, size).tolist() for size in (70, 9)]
    return model, States(model.config, model.outer(), windows), random


def cosine_and_ratio(found, wanted):
    sizes = np.linalg.norm(found), np.linalg.norm(wanted)
    return np.dot(found, wanted) / np.prod(sizes), sizes[0] / sizes[1]


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_foretell_what_a_small_step_does(tmp_path, kind):
    model, states, random = opened(tmp_path, kind)
    config, weights = model.config, model.weights(0)
    start, dy = random.standard_normal((2, *states.hidden.shape), np.float32)

    def outcome(step, name):
        moved = dict(weights.sites)
        if name:
            moved[name] = replace(moved[name], bias=moved[name].bias + step)
        states.hidden = start + (0 if name else step)
        states.advance(Layer(Exact(), config, 0, replace(weights, sites=moved)))
        return np.sum(states.hidden * dy, dtype=np.float64)

    states.hidden, flows = start.copy(), {}
    tape = Tape(config.layer_specs[0], weights, config.norm_eps, flows.__setitem__)
    states.advance(Layer(tape, config, 0, weights), tokens=len(start))
    dx = tape.backward(dy)
    for name, gradient in [
        (None, dx),
        *((name, flows[name].dy.sum(axis=0)) for name in weights.sites),
    ]:
        steps = 1e-4 * random.standard_normal((6, *gradient.shape), np.float32)
        seen = [(outcome(step, name) - outcome(-step, name)) / 2 for step in steps]
        foretold = [np.sum(step * gradient) for step in steps]
        assert cosine_and_ratio(foretold, seen) == pytest.approx((1, 1), abs=0.02), name
    if (
        config.layer_specs[0].block == "post_norm"
    ):  # the site reads the residual itself, which then changes
        np.testing.assert_array_equal(flows["qkv"].x, start)


@pytest.mark.parametrize("kind", ["gpt2", "opt-350m", "gemma2"])
def test_the_heads_gradient_foretells_kl(tmp_path, kind):
    model, _, random = opened(tmp_path, kind)
    hidden, step = random.standard_normal((2, 1, model.config.width), np.float32)
    head = Head(ReferenceBackend(), model.config, model.outer())
    before, after = (
        log_softmax(head.logits(h).astype(float)) for h in (hidden, hidden + step / 50)
    )
    draws = through_head(model.config, model.outer(), hidden.repeat(4000, axis=0), random)
    kl = np.sum(np.exp(before) * (before - after))
    assert np.mean((draws @ step[0] / 50) ** 2) / 2 == pytest.approx(kl, rel=0.1)
