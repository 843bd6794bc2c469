"""The native router and experts, against the reference backend."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from small_mixtures import EVERY_OPTION, PLAIN, small_mixture

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Chunk, Transformer
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec, Routing
from hotcold.parts.common.weights import Cutoff, Expert, Router, Site
from hotcold.rows.encode import quantized_rows
from hotcold.rows.float16 import Float16
from hotcold.rows.widths import Widths

REFERENCE, SPEC = ReferenceBackend(), PLAIN.layer_specs[0].experts
ROUTER = Router(small_mixture().layer(0).matrices["router"])
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((600, 96)).astype(np.float32)  # a hot expert gets several tasks
SPARSE = RANDOM.random(600) < 0.7
DENSE = Cutoff(0), Cutoff(0)


@pytest.fixture(scope="module", params=["auto", "q4", "f16"])
def experts(request):
    return small_mixture(weights=request.param).layer(0).experts


def routed_picks():
    return REFERENCE.route((ROUTER, SPEC.routing), X)


def mixed(backend, experts, picks, tokens=slice(None), setting=0.4):
    handle = backend.load_experts(experts.each, SPEC.expert)
    part = Picks(picks.experts[tokens], picks.weights[tokens])
    return backend.mix(handle, X[tokens], part, experts.cutoffs(setting), SPARSE[tokens])


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("preferring", [False, True])
def test_routing_matches_the_reference(scoring, renormalize, preferring):
    random = np.random.default_rng(1)
    matrix = random.normal(0, 0.1, (12, 96))
    matrix[7] = matrix[2]  # an exact tie, which the lower number wins
    preference = np.tile(random.normal(0, 0.1, 5), 3)[:12].astype(np.float32)
    router = Router(Float16.encode(matrix), preference if preferring else None)
    routing, cpu = Routing(12, 3, scoring, renormalize, scale=2.5), CpuBackend(3)
    ours = cpu.route(cpu.load_router(router, routing), X[:100])
    expected = REFERENCE.route((router, routing), X[:100])
    assert np.array_equal(ours.experts, expected.experts)
    assert ((ours.experts == 2).any(axis=1) > (ours.experts == 7).any(axis=1)).any()
    np.testing.assert_allclose(ours.weights, expected.weights, rtol=1e-5)


@pytest.mark.parametrize("preferring", [False, True])
def test_grouped_routing_matches_the_reference(preferring):
    random, cpu = np.random.default_rng(1), CpuBackend(3)
    # Every sum is exact, so that equal rows give equal logits in any order of adding.
    matrix, x = random.integers(-99, 100, (12, 96)) / 512, np.rint(8 * X[:100]) / 8
    preference = random.normal(0, 0.1, 12).astype(np.float32)
    matrix[9:], preference[9:] = matrix[:3], preference[:3]  # a tie, which the first group wins
    router = Router(Float16.encode(matrix), preference if preferring else None)
    routing = Routing(12, 4, "sigmoid", groups=4, kept_groups=2)
    ours = cpu.route(cpu.load_router(router, routing), x).experts
    assert np.array_equal(ours, REFERENCE.route((router, routing), x).experts)
    groups = [set(row) for row in (ours // 3).tolist()]
    assert all(len(own) == 2 and (0 in own or 3 not in own) for own in groups)
    assert any(0 in own and 3 not in own for own in groups)
    spoilt = cpu.route(cpu.load_router(router, routing), np.full((1, 96), np.nan, "f"))
    assert len(set(spoilt.experts[0])) == 4 and np.isnan(spoilt.weights).all()


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("setting", [0, 0.4])
def test_mixing_matches_the_reference(experts, kernels, setting):
    picks, tokens = routed_picks().only(np.arange(12) != 5), slice(80)
    ours = mixed(CpuBackend(2, kernels), experts, picks, tokens, setting)
    expected = mixed(REFERENCE, experts, picks, tokens, setting)
    errors = np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # A last bit can turn the rounding of a multiplier, or a threshold.
    assert np.median(errors) < 1e-5 and errors.max() < 0.05


def test_no_batch_or_thread_count_changes_a_bit(experts):
    picks = routed_picks()
    whole = mixed(CpuBackend(1), experts, picks)
    assert np.array_equal(mixed(CpuBackend(5), experts, picks), whole)
    for tokens in (slice(0, 1), slice(7, 8), slice(3, 5), slice(10, 19), slice(100, 170)):
        assert np.array_equal(mixed(CpuBackend(3), experts, picks, tokens), whole[tokens])


def test_large_experts_are_shared_among_threads_with_the_same_bits():
    random, spec = np.random.default_rng(2), NeuronSpec(2048, 2752, "silu")
    sites = []
    for site in spec.sites:
        rows = quantized_rows(random.standard_normal((32, site.outputs), "f4"), Widths(four=32))
        groups = site.inputs // 32
        data, scales = np.tile(rows.trellis4, (groups, 1)), np.tile(rows.scales, groups)
        sites.append(Site.of(replace(rows, trellis4=data, scales=scales)))
    x = random.normal(0, 0.02, (2, 2048)).astype(np.float32)
    picks = Picks(np.array([[0, 1], [2, 3]], np.int32), np.full((2, 2), 0.5, np.float32))
    results = []
    for cpu in (CpuBackend(1), CpuBackend(3)):  # only one thread has enough experts to itself
        handle = cpu.load_experts([Expert(*sites)] * 4, spec)
        results.append(cpu.mix(handle, x, picks, DENSE, np.zeros(2, bool)))
    assert results[0].any() and np.array_equal(*results)


def test_a_light_expert_reads_less_and_a_pick_left_out_nothing(experts):
    def read(weight, expert=4):
        cpu = CpuBackend(2)
        picks = Picks(np.full((600, 1), expert, np.int32), np.full((600, 1), weight, np.float32))
        out = mixed(cpu, experts, picks)
        return cpu.bytes_read, cpu.weights_skipped, out.any()

    (heavy_bytes, heavy_skipped, _), (light_bytes, light_skipped, _) = read(0.6), read(0.1)
    assert 0 < light_bytes < 0.8 * heavy_bytes and light_skipped > 1.5 * heavy_skipped > 0
    assert read(0.6, expert=-1) == (0, 0, False)


@pytest.mark.parametrize(
    ("config", "norms"),
    [(PLAIN, "head"), (PLAIN, "whole"), (EVERY_OPTION, "head")],
    ids=["plain", "whole norms", "every option"],
)
def test_a_model_decodes_the_bits_of_one_long_step(config, norms):
    config = config.changed(lambda part: replace(part, qk_norms=norms) if part.kv else part)
    source, tokens = small_mixture(config), list(range(40, 70))
    layers = [source.layer(index) for index in range(config.layers)]
    model = Transformer(CpuBackend(2), config, source.outer(), layers, 0.4)
    model.count_firings(True)
    whole = model.step([Chunk(model.new_state(30), tokens, 10, 20)])
    state, before = model.new_state(30), sum(tally.skipped for tally in model.tallies())
    picked = model.tallies()[1].firings.copy()
    model.step([Chunk(state, tokens[:10], 10, 0)])
    stepped = [model.step([Chunk(state, [token], 10)])[0] for token in tokens[10:]]
    assert np.array_equal(stepped, whole)
    assert sum(tally.skipped for tally in model.tallies()) == 2 * before
    assert picked.sum() == 90 and np.array_equal(model.tallies()[1].firings, 2 * picked)
    assert before / 20 / config.block_weights == pytest.approx(0.4, abs=0.05)
    model.count_firings(False)
    assert np.array_equal(model.step([Chunk(model.new_state(30), tokens, 10, 20)]), whole)
    assert sum(tally.skipped for tally in model.tallies()) == 3 * before


def test_an_expert_can_leave_memory_and_come_back_elsewhere(experts):
    cpu, picks = CpuBackend(2), routed_picks()
    number, cutoffs = int(picks.experts[0, 0]), experts.cutoffs(0.4)
    handle = cpu.load_experts(experts.each, SPEC.expert)
    before = cpu.mix(handle, X, picks, cutoffs, SPARSE)
    cpu.native.place(handle, number, None)
    with pytest.raises(ValueError, match="not in memory"):
        cpu.mix(handle, X, picks, cutoffs, SPARSE)
    cpu.native.place(handle, number, cpu.load_expert(deepcopy(experts.each[number])).native)
    assert np.array_equal(cpu.mix(handle, X, picks, cutoffs, SPARSE), before)
    with pytest.raises(ValueError, match="no such expert"):
        cpu.native.place(handle, 12, cpu.load_expert(experts.each[0]).native)


def test_nan_goes_on_and_picks_real_experts(experts):
    cpu, x = CpuBackend(2), X[:2].copy()
    x[0, 3] = np.nan
    picks = cpu.route(cpu.load_router(ROUTER, SPEC.routing), x)
    assert picks.experts[0].tolist() == [0, 1, 2]
    out = cpu.mix(cpu.load_experts(experts.each, SPEC.expert), x, picks, DENSE, SPARSE[:2])
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


def test_the_bindings_refuse_what_does_not_fit():
    cpu, experts = CpuBackend(1), small_mixture().layer(0).experts
    handle, first = cpu.load_experts(experts.each, SPEC.expert), experts.each[0]
    numbers, weights = (part[:4] for part in routed_picks())
    for x, picks, sparse, message in [
        (X[:4], Picks(numbers + 12, weights), SPARSE[:4], "no such expert"),
        (X[:4], Picks(numbers - 13, weights), SPARSE[:4], "no such expert"),
        (X[:4], Picks(numbers[:3], weights), SPARSE[:4], "one row a token"),
        (X[:4], Picks(numbers, weights[:, :2].copy()), SPARSE[:4], "of one length"),
        (X[:4], Picks(numbers, weights), SPARSE[:3], "one flag a token"),
        (X[:4, :64].copy(), Picks(numbers, weights), SPARSE[:4], "wrong width"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.mix(handle, x, picks, DENSE, sparse)
    for each, message in [
        ([], "zero or too large"),
        ([first, Expert(first.down, first.down)], "layer's shape"),
        ([Expert(first.gate_up, first.gate_up)], "layer's shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.load_experts(each, SPEC.expert)
    for router, routing, message in [
        (ROUTER, Routing(20, 13), "more experts than there are"),
        (Router(first.down.rows), SPEC.routing, "must be f16"),
        (ROUTER._replace(preference=X[0]), SPEC.routing, "one entry an expert"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.load_router(router, routing)
