"""The cost of a step of several tokens, which the server's scheduler looks ahead with."""

from dataclasses import replace

import pytest

from hotcold.placement.shapes import Shape
from hotcold.placement.steps import StepCost, Work

RELU = Shape(4, 2048, 8192, 32, 32, 32000, gated=True)
SILU = replace(RELU, activation="silu")


def estimate(shape, sparsity="auto"):
    return StepCost(shape.demand(sparsity=sparsity)).estimate


def test_a_larger_step_costs_less_for_each_token():
    cost = estimate(SILU)
    each = [cost(Work(sparse=n, outputs=n)) / n for n in (1, 2, 4, 8, 64)]
    assert each == sorted(set(each), reverse=True) and cost(Work()) == 0


def test_a_skewed_profile_has_a_narrower_union_than_a_flat_one():
    flat, skewed = (estimate(replace(RELU, skew=skew)) for skew in (0.8, 0.1))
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
