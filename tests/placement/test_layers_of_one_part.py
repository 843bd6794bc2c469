"""Layers that are only a mixer, and so have no units, or only an FFN, and so have no state."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest
from commands import call
from small_mixtures import ATTENTION, FFN, PLAIN, small_mixture

import hotcold
from benchmarks.common.synthetic_mixtures import with_layers
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, add_to_profile, read_profile
from hotcold.loading.devices import held_by_gpu
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing, SiteSpec
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.placement import memory
from hotcold.placement.blank import blank_layer
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import demand_of, packed_demand, stored_bytes
from hotcold.placement.hardware import NAMED
from hotcold.placement.index import place_demand
from hotcold.placement.placement import ON_CPU, Placement, with_units
from hotcold.placement.steps import StepCost, Work

DELTA = DeltaSpec(96, key_heads=2, value_heads=4, key_dim=8, value_dim=8, taps=4)
NARROW = FfnSpec(NeuronSpec(96, 64, "silu"))
EXPERTS = ExpertsSpec(NeuronSpec(96, 64, "gelu", gated=False), Routing(12, 3))
MIXTURE = MixtureSpec(96, EXPERTS)
PARTS = {
    "dense": [FFN, DELTA, NARROW, ATTENTION],
    "mixture": [MIXTURE, ATTENTION, MIXTURE, DELTA],
    "no units": [DELTA, ATTENTION],
    "no state": [NARROW, FFN],
}
PC, TOKENS = NAMED["pc-high"], 64


@pytest.fixture(scope="module", params=PARTS)
def packed(request, tmp_path_factory):
    config = with_layers(PLAIN, [[part] for part in PARTS[request.param]])
    return PackedFile(small_mixture(config).save(tmp_path_factory.mktemp("parts") / "m.hotcold"))


@pytest.fixture
def demand(packed):
    return packed_demand(packed, 0)


def test_every_budget_gets_a_placement_that_it_holds(demand):
    config, weights = demand.config, [layer.weights for layer in demand.layers]
    full = place_demand(demand, PC, 1 << 30, TOKENS)
    assert [len(layer.hot) for layer in full.layers] == [s.units for s in config.layer_specs]
    for budget in range(full.vram, memory.scratch_bytes(config, TOKENS), -full.vram // 500):
        placement = place_demand(demand, PC, budget, TOKENS)
        if placement.layers[-1].on_gpu:
            counted = memory.placed_bytes(config, demand.outer, weights, placement, TOKENS)
            assert placement.vram == counted <= budget


def test_a_layer_without_units_stays_in_ram_if_the_cpu_runs_it(packed):
    *earlier, last = packed.config.layer_specs
    placement = Placement((*[ON_CPU] * len(earlier), with_units(last.units)), head=False, vram=1)
    held, _ = held_by_gpu(packed.config, placement)
    assert held.whole_layers == (len(earlier),)


def test_their_profile_comes_back(packed, tmp_path):
    counts = np.ones((packed.config.layers, packed.config.ffn_units))
    add_to_profile(tmp_path / "profile", packed, Profile(counts, 1))
    assert np.array_equal(read_profile(tmp_path / "profile", packed).counts, counts)


def test_plan_shows_them(packed, capsys):
    command = "plan", packed.path, "--hardware", "pc-high", "-c", TOKENS
    report = call(capsys, *command, "--json").json()
    assert sum(part["gpu_bytes"] for part in report["parts"]) == report["gpu_bytes"] > 0
    assert report["predicted_gpu_activations"] == (1 if packed.config.ffn_units else 0)
    assert all(way["predicted_tokens_per_second"] > 0 for way in report["strategies"])
    assert f"{packed.config.layers} of {packed.config.layers} layers" in call(capsys, *command).out


def test_the_predicted_bytes_are_those_that_the_engine_reads(packed, demand):
    llm = hotcold.load(packed.path, threads=1, context=TOKENS, sparsity=0, device="cpu")
    usage = llm.generate([10], 38, temperature=5, seed=0, ignore_eos=True).usage
    predicted = CostModel(demand, PC, position=20).cpu_only().cpu_bytes
    assert predicted == pytest.approx(usage.bytes_per_step, rel=0.06)


def test_only_a_kv_cache_makes_a_later_step_dearer(demand):
    cost = StepCost(demand).estimate
    early, late = (cost(Work(sparse=1, positions=positions)) for positions in (1, 1000))
    assert 0 < early < cost(Work(sparse=1, dense=8))
    assert (late > early) == any(layer.spec.kv for layer in demand.layers)


class LatentMixture(MixtureSpec):
    @cached_property
    def sites(self):
        inner = self.experts.expert.width
        return SiteSpec("to", self.width, inner, True), SiteSpec("from", inner, self.width, False)


@pytest.mark.parametrize("packed", ["mixture"], indirect=True)
def test_the_sites_around_narrower_experts_lie_with_their_layer(packed):
    latent = LatentMixture(96, replace(EXPERTS, expert=replace(EXPERTS.expert, width=32)))
    config = with_layers(PLAIN, [[latent]])
    manifest = Manifest("", "", Recipe("f16", 16, "", None), config)
    demand = demand_of(manifest, packed.outer(), [blank_layer(config.layer_specs[0], 16)], 0)
    cost = CostModel(demand, PC, 1).hybrid(place_demand(demand, PC, 1 << 30, TOKENS, ffn=False))
    assert cost.cpu_bytes == pytest.approx(2 * 3 * 2 * 32 * 64)
    assert cost.gpu_bytes - stored_bytes(demand.head) == 2 * (2 * 96 * 32 + 12 * 96)
