import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from without_torch import needs_torch

import hotcold
from hotcold.offline.profiling.profile import profile_site
from hotcold.offline.profiling.skew import skew
from hotcold.offline.quantizing.neurons import quantize_factor
from hotcold.offline.recipe import make_recipe
from hotcold.offline.selectors.predictors.judge import threshold_for
from hotcold.offline.selectors.predictors.problem import Problem
from hotcold.offline.selectors.predictors.sizing import fit_predictor, require_trainer, widths
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Site

efforts = pytest.mark.parametrize("effort", ["quick", pytest.param("full", marks=needs_torch)])


def planted(rank=8, *, shift=1.5, unevenness=0.0, tokens=2000, width=96, neurons=384, **overrides):
    """Gates of about this rank and of unit variance, `shift` below zero on average."""
    rng = np.random.default_rng(0)
    spec = NeuronSpec(width, neurons, **{"activation": "relu", "gated": False} | overrides)
    rows = spec.sites[0].outputs
    weight = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, width)) / rank**0.5
    weight += 0.1 * rng.normal(size=weight.shape)
    weight /= np.linalg.norm(weight, axis=1, keepdims=True)
    mean = rng.normal(size=width)
    bias = unevenness * rng.normal(size=rows) - weight @ mean
    bias[:neurons] -= shift
    train, held_out = (mean + rng.normal(size=(count, width)) for count in (tokens, 500))
    arrays = (weight, bias, rng.lognormal(0, 0.5, neurons), train, held_out)
    return Problem(spec, *(array.astype(np.float32) for array in arrays))


def excess(problem, fitted):
    """Neurons selected at 96% recall, over those that fire."""
    scores, fired = fitted.scores(problem.held_out), problem.fires(problem.held_out)
    return (scores >= threshold_for(scores, fired, 0.96)).mean() / fired.mean()


def test_skew_is_the_share_of_neurons_behind_most_firings():
    assert skew(np.array([1, 1, 91, 1, 1, 1, 1, 1, 1, 1])) == 0.1
    assert skew(np.ones(100)) == skew(np.zeros(100)) == 0.8


@pytest.mark.parametrize("rank", [8, 16])
def test_the_closed_form_finds_a_planted_rank(rank):
    problem = planted(rank)
    fitted = fit_predictor(problem, "quick", 40, 1)
    assert fitted.width == rank
    assert excess(problem, fitted) < 1.15


@efforts
def test_a_dense_layer_of_full_rank_gets_no_predictor(effort):
    assert fit_predictor(planted(500, shift=0), effort, 32, 1) is None


@efforts
def test_a_skewed_layer_gets_a_narrower_predictor_than_a_flat_one(effort):
    flat, skewed = planted(32, shift=1.3), planted(32, shift=5.4, unevenness=4)
    counts = [problem.fires(problem.train).sum(axis=0) for problem in (flat, skewed)]
    assert counts[0].sum() == pytest.approx(counts[1].sum(), rel=0.25)
    assert skew(counts[1]) < skew(counts[0]) / 4
    wide, narrow = (fit_predictor(problem, effort, 40, 1) for problem in (flat, skewed))
    assert narrow.width < wide.width


@needs_torch
def test_full_effort_keeps_the_narrowest_width_that_meets_its_goal():
    problem = planted(32)
    fitted = fit_predictor(problem, "full", 40, 1)
    narrower = fit_predictor(problem, "full", fitted.width - 1, 1)
    assert excess(problem, fitted) <= 2.25 < excess(problem, narrower)


@pytest.mark.parametrize("most", [1, 5, 8, 31, 50, 100, 256, 1000, 5000])
def test_widths_are_round_and_within_the_budget(most):
    problem = planted(width=8, neurons=8)
    problem = replace(problem, spec=replace(problem.spec, width=4096, count=11008))
    ladder = widths(problem, most)
    assert min(most, 4096) * 0.7 < ladder[-1] <= min(most, 4096)
    assert all(width % (32 if most >= 96 else min(most, 8)) == 0 for width in ladder)


@efforts
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_budget_holds_when_more_would_help(effort, activation):
    assert fit_predictor(planted(32, activation=activation), effort, 20, 1).width == 16


@needs_torch
def test_training_learns_that_drelu_needs_its_up_projection_too():
    problem = planted(4, shift=0.8, tokens=8000, activation="drelu", gated=True)
    quick, full = (fit_predictor(problem, effort, 32, 1) for effort in ("quick", "full"))
    assert full.relu and not quick.relu
    assert excess(problem, full) < 0.9 * excess(problem, quick)


def test_a_relu_threshold_moves_the_scores():
    problem = planted(shift=0, unevenness=1, relu_threshold=1.5)
    fitted = fit_predictor(problem, "quick", 32, 1)
    predicted = fitted.scores(problem.held_out) > 0
    assert np.mean(predicted == problem.fires(problem.held_out)) > 0.98
    assert not fitted.resting.any()


@efforts
@pytest.mark.parametrize(("activation", "gated"), [("gelu_tanh", False), ("silu", True)])
def test_smooth_neurons_are_ranked_by_what_skipping_them_costs(effort, activation, gated):
    problem = planted(shift=0.5, activation=activation, gated=gated)
    problem = replace(problem, down_norms=np.where(np.arange(384) % 2, 1, 0.1).astype(np.float32))
    fitted, x = fit_predictor(problem, effort, 32, 1), problem.held_out

    def loss(scores, resting):
        errors = (problem.values(x) - resting) * problem.down_norms
        return np.sum(errors[scores < np.median(scores)] ** 2)

    by_gate = x @ problem.weight[:384].T + problem.bias[:384]
    assert loss(fitted.scores(x), fitted.resting) < 0.6 * loss(by_gate, 0)
    assert loss(fitted.scores(x), fitted.resting) < loss(fitted.scores(x), 0)


def test_an_attention_sink_does_not_outweigh_other_tokens():
    problem = planted(activation="gelu")
    problem.held_out[0] *= 1000
    worth = problem.worth(problem.held_out, np.zeros(384, np.float32)).sum(axis=1)
    assert worth[0] < 0.05 * worth.sum()


@efforts
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_few_tokens_dead_channels_and_constant_neurons(effort, activation):
    problem = planted(tokens=100, width=128, activation=activation)
    problem.train[:, :4] = problem.held_out[:, :4] = 1
    problem.weight[:4] = 0
    problem.bias[:8] = [-50, 50] * 4
    fitted = fit_predictor(problem, effort, 32, 1)
    for array in (*fitted[:4], fitted.resting):
        assert array.dtype == np.float32 and np.abs(array).max() < 6e4
    scores = fitted.scores(problem.held_out)
    assert scores[:, 0:8:2].max() < np.quantile(scores, 0.9)
    if activation == "relu":
        assert scores[:, 1:8:2].min() > np.quantile(scores, 0.9)
        assert excess(problem, fitted) < 1.5


@efforts
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_layer_of_zeros_gets_a_finite_predictor(effort, activation):
    problem = planted(activation=activation)
    problem.weight[:] = problem.bias[:] = 0
    fitted = fit_predictor(problem, effort, 32, 1)
    assert fitted.width == 8 and np.isfinite(fitted.scores(problem.held_out)).all()


def as_stored(matrix):
    site = Site.unquantized(matrix)
    profile = profile_site(site, np.random.default_rng(0).standard_normal((64, matrix.shape[1])))
    stored = quantize_factor(site, profile, make_recipe(bits=4))
    return stored.rows.decode()[np.argsort(stored.order)].T


@efforts
def test_fits_repeat_and_survive_four_bits(effort):
    problem = planted(8, shift=0.8, activation="drelu", gated=True)
    fitted, again = (fit_predictor(problem, effort, 16, 1) for _ in range(2))
    assert all(map(np.array_equal, fitted, again)) and fitted.relu == (effort == "full")
    first, second = map(as_stored, (fitted.first, fitted.second))
    centres = problem.train.mean(axis=0), fitted.hidden(problem.train).mean(axis=0)
    stored = fitted._replace(
        first=first,
        first_bias=fitted.first_bias + (fitted.first - first) @ centres[0],
        second=second,
        second_bias=fitted.second_bias + (fitted.second - second) @ centres[1],
    )
    # Four even bits leave 1.15% of the variance as noise. Factors that cancel would magnify it.
    scores = fitted.scores(problem.held_out)
    noise = np.mean((stored.scores(problem.held_out) - scores) ** 2)
    assert noise < 2 * 0.0115 * scores.var(axis=0).mean()


def test_a_threshold_keeps_the_share_of_worth_asked_for():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(200, 300))
    for worth in (np.exp(scores), scores + rng.normal(size=scores.shape) > 1):
        kept = worth[scores >= threshold_for(scores, worth, 0.9)].sum() / worth.sum()
        assert 0.9 <= kept < 0.902


def test_quick_effort_imports_no_torch(monkeypatch):
    script = (
        "import sys; from test_predictor_fit import *\n"
        "assert fit_predictor(planted(), 'quick', 32, 1) and 'torch' not in sys.modules"
    )
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", str(here.parent / "support"), prepend=os.pathsep)
    subprocess.run([sys.executable, "-c", script], cwd=here, check=True)


@needs_torch
def test_full_effort_without_torch_names_the_extra(monkeypatch):
    require_trainer()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(hotcold.Error, match=r"hotcold\[train\]"):
        fit_predictor(planted(), "full", 32, 1)
