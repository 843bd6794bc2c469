"""The integer program, against brute force and against its own constraints."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotcold.placement import solver
from hotcold.placement.solver import Groups


@st.composite
def programs(draw, most_layers, most_groups, impacts, sizes):
    layers = []
    for _ in range(draw(st.integers(1, most_layers))):
        group = st.tuples(impacts, sizes, st.sampled_from([64, 64, 17]))
        groups = draw(st.lists(group, min_size=1, max_size=most_groups))
        impact, size, neurons = map(np.array, zip(*groups, strict=True))
        least, fixed = draw(st.integers(0, int(neurons.sum()))), draw(st.just(0) | sizes)
        layers.append(Groups(impact.astype(float), size, neurons, least, fixed))
    # A subset's exact size, or a byte less, is where a tolerance would show.
    subset = sum(int(size) for layer in layers for size in layer.size if draw(st.booleans()))
    return layers, max(0, subset + sum(layer.fixed for layer in layers) - draw(st.integers(0, 1)))


def worth(layers, capacity, answer):
    """The impact, or -1 if a constraint is broken."""
    total = 0
    for layer, on in zip(layers, map(np.array, answer), strict=True):
        if on.any():
            if layer.neurons @ on < layer.least:
                return -1
            capacity -= layer.size @ on + layer.fixed
            total += layer.impact @ on
    return total if capacity >= 0 else -1


@settings(max_examples=80, deadline=None, derandomize=True)
@given(programs(3, 3, st.integers(0, 100), st.integers(1, 50)))
def test_equals_brute_force(program):
    layers, capacity = program
    choices = [list(product([False, True], repeat=len(layer.size))) for layer in layers]
    best = max(worth(layers, capacity, answer) for answer in product(*choices))
    assert worth(layers, capacity, solver.solve(layers, capacity)) == best


@settings(max_examples=60, deadline=None)
@given(programs(4, 8, st.floats(0, 1e9), st.integers(1, 10**10)), st.sampled_from([0, 0.2]))
def test_never_breaks_a_constraint(program, time_limit):
    layers, capacity = program
    assert worth(layers, capacity, solver.greedy(layers, capacity)) >= 0
    assert worth(layers, capacity, solver.solve(layers, capacity, time_limit)) >= 0


def test_the_search_beats_greed():
    layer = Groups(np.array([7.0, 5, 5]), np.array([6, 5, 5]), np.full(3, 64), 0, 0)
    assert solver.greedy([layer], 10)[0].tolist() == [True, False, False]
    assert solver.solve([layer], 10)[0].tolist() == [False, True, True]


def test_merging_far_groups_loses_nothing_here(monkeypatch):
    random, layers = np.random.default_rng(1), []
    for _ in range(3):
        size = random.integers(50, 100, 60)
        layers.append(Groups(size * random.pareto(2, 60), size, np.full(60, 64), 1300, 40))

    def worths(method):
        return [worth(layers, room, method(layers, room)) for room in (3500, 5000, 7000)]

    monkeypatch.setattr(solver, "GAP", 0)
    merged = worths(solver.solve)
    monkeypatch.setattr(solver, "MARGIN", 60)
    assert merged == pytest.approx(worths(solver.solve))
    assert sum(merged) > sum(worths(solver.greedy))


def test_a_layer_gets_nothing_unless_it_pays_for_a_synchronisation():
    hot = Groups(np.array([100.0, 1, 1]), np.full(3, 10), np.full(3, 64), 129, 0)
    mild = hot._replace(impact=np.array([3.0, 2, 1]), least=64)
    assert [on.sum() for on in solver.solve([hot, mild], 20)] == [0, 2]
    assert [on.sum() for on in solver.solve([hot, mild], 30)] == [3, 0]


def test_groups_hold_neurons_of_similar_impact():
    impact = np.random.default_rng(0).random(200)
    group = solver.group_neurons(impact)
    assert np.bincount(group).tolist() == [64, 64, 64, 8]
    assert all(impact[group == g].min() > impact[group == g + 1].max() for g in range(3))


@pytest.mark.parametrize(
    ("gpu", "sync", "least"), [(8, 0, 0), (8, 7, 4), (8, 6, 3), (8, 1e9, 100), (4, 1, 100)]
)
def test_least_neurons(gpu, sync, least):
    assert solver.least_neurons(100, size=16, cpu=4, gpu=gpu, sync=sync) == least
