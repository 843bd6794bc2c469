"""Placement at every budget, its cache, and what it believes that a token reads."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hotcold.errors import InputError
from hotcold.formats.manifest import Manifest, Prediction, Quality, Recipe
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.placement import cache, memory, solver
from hotcold.placement.blank import firing_rates, shape_demand
from hotcold.placement.demand import demand_of, packed_demand, with_mean
from hotcold.placement.hardware import NAMED
from hotcold.placement.index import place_demand
from hotcold.sources import shapes
from hotcold.sources.shapes import Shape

SHAPE = Shape(layers=3, width=256, ffn_width=640, heads=4, kv_heads=2, vocab_size=500, gated=True)
RELU, SWIGLU = shape_demand(SHAPE), shape_demand(replace(SHAPE, activation="silu"))
PC = replace(NAMED["pc-high"], sync_microseconds=0.6)  # 97 of these neurons pay for it
TOKENS = 100


def vram(demand, placement):
    """Counted again, from the parts."""
    total = placement.head * memory.head_bytes(demand.outer)
    for layer, placed in zip(demand.layers, placement.layers, strict=True):
        if placed.on_gpu:
            total += memory.resident_bytes(demand.config, layer.spec, layer.weights)
            total += memory.kv_bytes(demand.config, TOKENS)
        if len(placed.hot):
            total += memory.ffn_fixed_bytes(layer.spec, layer.weights)
            total += memory.unit_bytes(layer.spec, layer.weights)[placed.hot].sum()
    return total and total + memory.scratch_bytes(demand.config, TOKENS)


def between(demand, share):
    """A budget for all attention and this share of the FFNs."""
    low, high = (place_demand(demand, PC, 1 << 40, TOKENS, ffn=f).vram for f in (False, True))
    return int(low + share * (high - low))


def remade(layers, sparsity="auto", counts=None, **manifest):
    recipe = Recipe("q4", 4.25, "quick", None)
    manifest = Manifest("", "", recipe, RELU.config, **manifest)
    return demand_of(manifest, RELU.outer, layers, sparsity, counts)


@settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["relu", "swiglu", "no counts"]), st.integers(-1200, 1100))
def test_every_budget_works(kind, thousandths):
    demand, share = SWIGLU if kind == "swiglu" else RELU, thousandths / 1000
    if kind == "no counts":
        demand = remade([replace(layer.weights, counts=None) for layer in demand.layers])
    budget = max(0, between(demand, share))
    placement = place_demand(demand, PC, budget, TOKENS)
    assert placement.vram == vram(demand, placement) <= budget
    on_gpu = [layer.on_gpu for layer in placement.layers]
    assert on_gpu == sorted(on_gpu) and all(on_gpu) == (share >= 0)
    for layer in placement.layers:
        assert layer.hot.dtype == np.int32 and (np.diff(layer.hot) > 0).all()
        least = 640 if demand is SWIGLU or share >= 1 else 97
        assert len(layer.hot) >= least and layer.on_gpu or share < 1 and not len(layer.hot)


@pytest.mark.parametrize("demand", [RELU, SWIGLU])
def test_the_ends_of_the_range(demand):
    for budget in (0, memory.scratch_bytes(demand.config, TOKENS)):
        placement = place_demand(demand, PC, budget, TOKENS)
        assert not (placement.vram or placement.head or any(p.on_gpu for p in placement.layers))
    full = between(demand, 1)
    sizes = [
        [len(p.hot) for p in place_demand(demand, PC, b, TOKENS).layers] for b in (full, full - 1)
    ]
    assert sizes[0] == [640] * 3 and sum(sizes[1]) == 3 * 640 - (64 if demand is RELU else 640)
    without = place_demand(demand, PC, full, TOKENS, ffn=False)
    assert without.head and all(p.on_gpu and not len(p.hot) for p in without.layers)


def test_the_hottest_neurons_go_first_and_counts_replace_the_files():
    layers = [layer.weights for layer in shape_demand(SHAPE, "f16").layers]
    counts = np.tile(np.arange(640), (3, 1))
    counts[1] = 0  # never counted, so the file's own apply
    demand = remade(layers, counts=Profile(counts, 1000))
    first, second, _ = (
        p.hot for p in place_demand(demand, PC, between(demand, 0.5), TOKENS).layers
    )
    assert len(first) and first.tolist() == list(range(640 - len(first), 640))
    assert len(second) and second.tolist() == list(range(len(second)))
    with pytest.raises(InputError, match="do not fit"):
        remade(layers, counts=Profile(counts[1:], 1000))


def test_answers_are_cached_by_all_that_they_depend_on(monkeypatch, home):
    solved, solve = [], solver.solve
    monkeypatch.setattr(solver, "solve", lambda *given: solved.append(1) or solve(*given))

    def solves(demand=RELU, hardware=PC, more=0, tokens=TOKENS, **flags):
        solved.clear()
        placement = place_demand(demand, hardware, between(RELU, 0.5) + more, tokens, **flags)
        return bool(solved), [layer.hot.tolist() for layer in placement.layers]

    _, hot = solves()
    assert solves() == (False, hot) and solves(reset=True) == (True, hot)
    (path,) = cache.folder("placements").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert solves() == (True, hot) and solves() == (False, hot)
    assert solves(more=1)[0] and solves(tokens=2 * TOKENS)[0]
    assert solves(hardware=replace(PC, sync_microseconds=1))[0]
    assert (
        solves(shape_demand(SHAPE, sparsity=0))[0]
        and solves(shape_demand(replace(SHAPE, skew=0.3)))[0]
    )
    monkeypatch.setenv("HOTCOLD_HOME", str(path))  # a file, so nothing can be written under it
    assert solves() == (True, hot)


def test_the_cache_stays_small():
    for number in range(70):
        cache.save("kind", bytes([number]), b"data")
    assert len(list(cache.folder("kind").iterdir())) == 64


def test_cached_and_trivial_answers_do_not_import_scipy(tiny_packed):
    packed = PackedFile(tiny_packed)
    demand = packed_demand(packed, "auto")
    full = place_demand(demand, NAMED["pc-high"], 1 << 40, TOKENS).vram
    hot = [len(p.hot) for p in place_demand(demand, NAMED["pc-high"], full - 1, TOKENS).layers]
    assert sorted(hot) == [0, packed.config.ffn_units]
    script = f"""
import pathlib, sys
from hotcold.placement import demand, hardware, index
packed = demand.PackedFile(pathlib.Path({str(tiny_packed)!r}))
for budget in (0, {full - 1}, {full}):
    reads = demand.packed_demand(packed, "auto")
    index.place_demand(reads, hardware.NAMED["pc-high"], budget, {TOKENS})
assert not {{"scipy", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_opt_175b_gets_a_feasible_answer(monkeypatch):
    solve = solver.solve
    monkeypatch.setattr(solver, "solve", lambda *given: solve(*given, time_limit=1))
    demand, budget = shape_demand(shapes.NAMED["opt-175b"]), 60 << 30
    placement = place_demand(demand, NAMED["a100"], budget, TOKENS)
    assert 0.999 * budget < placement.vram == vram(demand, placement) <= budget
    assert all(layer.on_gpu and 0 < len(layer.hot) < 49152 for layer in placement.layers)


@pytest.mark.parametrize(("fired", "skew"), [(0.03, 0.26), (0.2, 0.43), (0.5, 0.8), (0.3, 0.26)])
def test_a_shape_has_its_sparsity_and_skew(fired, skew):
    rates = firing_rates(replace(SHAPE, ffn_width=5000, fired=fired, skew=skew))
    assert rates.max() <= 1 and rates.mean() == pytest.approx(fired)
    assert rates[: round(5000 * skew)].sum() / rates.sum() == pytest.approx(0.8, abs=1e-3)


def test_chances_stop_at_one():
    assert with_mean(np.array([1.0, 8, 1, 2]), 0.5) == pytest.approx([0.25, 1, 0.25, 0.5])


def test_predicted_shares_follow_the_measured_levels():
    measured = [Prediction(0.05, share, 0.05) for share in (0.1, 0.2, 0.3)]
    levels = [Quality(s, s, 0, 1, 1, s / 2, ruled) for s, ruled in ((0, 0), (0.8, 0.9))]
    layers = [layer.weights for layer in RELU.layers]
    facts = {"predictions": measured, "levels": levels, "profiled_tokens": 10**9}
    sparse, dense = (remade(layers, level, **facts) for level in (0.8, 0))
    assert [layer.units[0].share for layer in sparse.layers] == pytest.approx([0.05, 0.1, 0.15])
    assert sparse.skipped == pytest.approx(0.8)
    assert [read.share for read in dense.layers[0].units] == pytest.approx([1, 0.1, 0.1])
    assert sparse.layers[0].predictor and not dense.layers[0].predictor
