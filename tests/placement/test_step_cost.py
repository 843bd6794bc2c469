"""The cost of a step of several tokens, which the server's scheduler looks ahead with."""

from dataclasses import replace

import pytest

from hotcold.placement.blank import shape_demand
from hotcold.placement.steps import StepCost, Work, at_peak
from hotcold.sources.shapes import Shape

RELU = Shape(layers=4, width=2048, ffn_width=8192, heads=32, kv_heads=32, vocab_size=32000)
RELU = replace(RELU, gated=True, predictors=0.001)  # which cost the same at any skew
SILU = replace(RELU, activation="silu")


def estimate(shape, sparsity="auto", weights="auto"):
    return StepCost(shape_demand(shape, weights, sparsity)).estimate


def test_a_larger_step_costs_less_for_each_token():
    cost = estimate(SILU)
    each = [cost(Work(sparse=n, outputs=n)) / n for n in (1, 2, 4, 8, 64)]
    assert each == sorted(set(each), reverse=True) and cost(Work()) == 0


def test_a_skewed_profile_has_a_narrower_union_than_a_flat_one():
    """In rows of one size: at q4 the hottest have more bits, and cost a lone token more."""
    flat, skewed = (estimate(replace(RELU, skew=skew), weights="q8") for skew in (0.8, 0.1))
    assert flat(Work(sparse=1)) == pytest.approx(skewed(Work(sparse=1)), rel=0.02)
    assert skewed(Work(sparse=8)) < 0.95 * flat(Work(sparse=8))


def test_a_prompt_skips_only_what_a_rectifier_has_made_zero():
    relu, silu = estimate(RELU, 0), estimate(SILU, 0)
    assert silu(Work(dense=4)) == silu(Work(sparse=4))
    assert estimate(RELU)(Work(sparse=4)) < relu(Work(dense=4)) < 0.8 * silu(Work(dense=4))


def test_tokens_that_pick_different_experts_share_less():
    def growth(experts):
        cost = estimate(replace(SILU, ffn_width=2048, experts=experts, picks=4, skew=0.8))
        return cost(Work(sparse=1)), cost(Work(sparse=8))

    few, many = growth(5), growth(128)
    assert few[0] == pytest.approx(many[0], rel=0.1) and many[1] > 1.2 * few[1]


def test_a_window_bounds_the_cost_of_a_long_context():
    whole, windowed = (estimate(replace(SILU, layers=1, window=window)) for window in (None, 128))
    short, long = (Work(sparse=2, positions=2 * length) for length in (128, 4096))
    assert windowed(short) == windowed(long) == whole(short) < whole(long)


def test_at_the_peak_bandwidth_a_step_pays_once_for_each_row_that_any_token_reads():
    demand = shape_demand(replace(SILU, layers=1), "f16", sparsity=0.5)
    cost, size = StepCost(demand, at_peak(1)).estimate, 2 * demand.config.block_weights
    found = [1e9 * cost(work) / size for work in (Work(sparse=1), Work(sparse=2), Work(dense=9))]
    assert found == pytest.approx([0.5, 0.75, 1])
