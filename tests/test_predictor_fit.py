from dataclasses import replace

import numpy as np
import pytest

from hotcold.config import ModelConfig
from hotcold.offline.predictors.judge import threshold_for
from hotcold.offline.predictors.problem import Problem
from hotcold.offline.predictors.sizing import fit_predictor, skew


def planted(
    rank=8, *, shift=1.5, unevenness=0.0, tokens=2000, width=96, neurons=384, **config_overrides
):
    """Gates of about this rank and of unit variance, `shift` below zero on average."""
    rng = np.random.default_rng(0)
    config = ModelConfig(8, width, neurons, 1, 1, 1, 8, 8, 1e-5, "relu", (0,) * 4, True, ())
    config = replace(config, **{"gated": False} | config_overrides)
    rows = (1 + config.gated) * neurons
    weight = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, width)) / rank**0.5
    weight += 0.1 * rng.normal(size=weight.shape)
    weight /= np.linalg.norm(weight, axis=1, keepdims=True)
    mean = rng.normal(size=width)
    bias = unevenness * rng.normal(size=rows) - weight @ mean
    bias[:neurons] -= shift
    train, held_out = (mean + rng.normal(size=(count, width)) for count in (tokens, 500))
    arrays = (weight, bias, rng.lognormal(0, 0.5, neurons), train, held_out)
    return Problem(config, *(array.astype(np.float32) for array in arrays))


def excess(problem, fitted):
    """Neurons selected at 95% recall, over those that fire."""
    scores, fired = fitted.scores(problem.held_out), problem.fires(problem.held_out)
    return (scores >= threshold_for(scores, fired, 0.95)).mean() / fired.mean()


def test_skew_is_the_share_of_neurons_behind_most_firings():
    assert skew(np.array([1, 1, 91, 1, 1, 1, 1, 1, 1, 1])) == 0.1
    assert skew(np.ones(100)) == skew(np.zeros(100)) == 0.8


@pytest.mark.parametrize("rank", [8, 16])
def test_the_closed_form_finds_a_planted_rank(rank):
    problem = planted(rank)
    fitted = fit_predictor(problem, "quick", 40, 1)
    assert fitted.width == rank
    assert excess(problem, fitted) < 1.15


def test_a_dense_layer_of_full_rank_gets_no_predictor():
    assert fit_predictor(planted(500, shift=0), "quick", 32, 1) is None
