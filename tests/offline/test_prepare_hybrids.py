"""`prepare`, `inspect` and `eval` on layers of one part each, and on squared ReLU."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytest
from commands import call
from newer_families import create_newer
from tiny_transformers import save_model

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.measure import quality
from hotcold.offline import attempts, prepare
from hotcold.offline.activation import fitting_activation
from hotcold.offline.text import more_text
from hotcold.parts import stored
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.experts import HostExperts
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.part import LoadedPart
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing, SiteSpec
from hotcold.parts.common.weights import (
    SETTINGS,
    Cutoff,
    Expert,
    Experts,
    LayerWeights,
    Norm,
    Router,
    Site,
)
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import packed_demand
from hotcold.placement.hardware import NAMED
from hotcold.rows.plain import Plain
from hotcold.sources.inventory import Inventory
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate
from hotcold.weights.budget import Tiers
from hotcold.weights.contents import Contents
from hotcold.weights.tiered import WeightStore

WIDTH, LATENT = 96, 32
OFFSETS = np.linspace(-1.5, 1.5, LATENT, dtype=np.float32)  # of what narrow experts meet


@dataclass(frozen=True)
class LatentSpec(MixtureSpec):
    """Its experts are narrower than the residual, and lie between two sites."""

    kind = "latent"

    @cached_property
    def sites(self):
        return SiteSpec("narrow", WIDTH, LATENT, True), SiteSpec("widen", LATENT, WIDTH, False)

    def load(self, loading):
        return Latent(self, loading)


class Latent(LoadedPart):
    def __init__(self, spec, loading):
        self.loading, self.sites = loading, loading.sites(spec.sites)
        backend, weights = loading.backend, loading.weights
        self.router = backend.load_router(Router(weights.matrices["router"]), spec.experts.routing)
        self.experts = HostExperts(backend, spec.experts, weights, loading.setting)

    def run(self, x, residual, batch, states, add_to):
        picks = self.loading.backend.route(self.router, x)
        self.loading.tally.add_picks(picks.experts)
        mixed = self.experts.mix(self.sites[0].project(x, batch), picks, batch, None)
        return self.sites[1].project(mixed, batch, add_to)


def neurons(count, width=WIDTH):
    return NeuronSpec(width, count, "relu2", gated=False)


ATTENTION = AttentionSpec(WIDTH, heads=4, kv_heads=2, head_dim=24, frequencies=(0.0,) * 12)
DELTA = DeltaSpec(WIDTH, key_heads=2, value_heads=2, key_dim=16, value_dim=16, taps=4)
DENSE = DELTA, FfnSpec(neurons(384)), ATTENTION, FfnSpec(neurons(512)), DELTA
ROUTED = (
    MixtureSpec(WIDTH, ExpertsSpec(neurons(64), Routing(4, 2)), shared=neurons(128)),
    DELTA,
    LatentSpec(WIDTH, ExpertsSpec(neurons(64, LATENT), Routing(6, 2))),
    FfnSpec(neurons(128)),
)


class Hybrid:
    """Random layers between a tiny Llama's tables. Gates have rank 8, so that predictors pay. A
    sixteenth of the neurons fire for most tokens, and the others seldom."""

    def __init__(self, source, parts, activation=None):
        self._llama, self.inventory = open_model(source), Inventory()
        config = replace(self._llama.config, layer_specs=tuple(LayerSpec((p,)) for p in parts))
        self.config = config.with_activation(activation) if activation else config

    def __getattr__(self, name):
        return getattr(self._llama, name)

    def predictor(self, layer):
        return None

    def weights(self, layer):
        spec, random = self.config.layer_specs[layer], np.random.default_rng(layer)

        def matrix(outputs, inputs):
            return random.standard_normal((outputs, inputs), np.float32) * inputs**-0.5

        def site(of):
            if of.name != "gate_up":
                bias = OFFSETS if of.name == "narrow" else None
                return Site.unquantized(matrix(of.outputs, of.inputs), bias)
            bias = np.where(np.arange(of.outputs) % 16, -1.8, 0.7).astype(np.float32)
            return Site.unquantized(matrix(of.outputs, 8) @ matrix(8, of.inputs), bias)

        experts = spec.experts and Experts(
            [Expert(*map(site, spec.experts.expert.sites)) for _ in range(spec.units)]
        )
        vectors = {n: random.uniform(-1, -0.5, s).astype("f4") for n, s in spec.vectors.items()}
        return LayerWeights(
            sites={each.name: site(each) for each in spec.sites},
            norms={name: Norm(np.ones(size, np.float32)) for name, size in spec.norms.items()},
            vectors=vectors,
            matrices={name: Plain(matrix(*shape)) for name, shape in spec.matrices.items()},
            experts=experts,
        )


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrids") / "text.txt"
    path.write_text("".join(map(chr, np.random.default_rng(0).integers(33, 127, 3000))))
    return path


@pytest.fixture(scope="module")
def prepared(tiny_folder, text):
    """Prepares a model of these parts, once for each set of options."""
    files = {}

    def prepared(parts, **options):
        for module in (prepare, attempts, quality):
            patch.setattr(module, "open_model", lambda s, named, _=0: Hybrid(s, parts, named))
        if (key := (parts, *options.items())) not in files:
            path = text.parent / f"{len(files)}.hotcold"
            files[key] = hotcold.prepare(
                tiny_folder, path, text=text, threads=1, quiet=True, **options
            )
        return PackedFile(files[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stored._CLASSES, "latent", LatentSpec)
        patch.setitem(stored._KINDS, LatentSpec, "latent")
        patch.setattr(more_text, "windows_missing", lambda *_: 0)
        yield prepared


def test_a_dense_hybrid_gets_predictors_where_it_has_neurons(prepared):
    packed = prepared(DENSE)
    layers, manifest = list(packed.layers()), packed.manifest
    has_neurons = [False, True, False, True, False]
    assert [bool(layer.neurons and layer.neurons.predictor) for layer in layers] == has_neurons
    assert [found is not None for found in manifest.predictions] == has_neurons
    assert [layer.counts.any() for layer in layers] == has_neurons
    assert {len(layer.counts) for layer in layers} == {512} and not layers[1].counts[384:].any()
    predicted = 384 * manifest.predictions[1].predicted + 512 * manifest.predictions[3].predicted
    (level,) = [level for level in manifest.levels if level.setting == 0.3]
    assert level.neurons_skipped == pytest.approx(1 - predicted / (384 + 512), abs=0.02)
    for level in manifest.levels[1:]:
        assert level.skipped == pytest.approx(level.sparsity, abs=0.03)


def test_inspect_and_eval_pass_over_layers_without_neurons(prepared, capsys, tmp_path):
    packed = prepared(DENSE)
    shown = call(capsys, "inspect", packed.path, "--plot", tmp_path / "skew.svg").out
    assert "5 layers, 2 of 384 to 512 relu2 neurons" in shown
    reports = call(capsys, "inspect", packed.path, "--json").json()["layers"]
    assert {(r["sparsity"], r["skew"], r["recall"]) for r in reports[::2]} == {(None,) * 3}
    for report, found in zip(reports[1::2], packed.manifest.predictions[1::2], strict=True):
        assert report["sparsity"] == pytest.approx(1 - found.fired, abs=0.01)
    counts = [layer.counts for layer in packed.layers()]
    falling = np.sort(np.concatenate([counts[1][:384], counts[3]]))[::-1]
    hot = np.mean(np.cumsum(falling) - falling < 0.8 * falling.sum())
    assert f"all layers: {hot:.0%} of neurons" in (tmp_path / "skew.svg").read_text()
    measured = call(capsys, "eval", packed.path, "--windows", 1, "--json").json()["levels"]
    assert [level["neurons_skipped"] for level in measured] == pytest.approx(
        [level.neurons_skipped for level in packed.manifest.levels], abs=0.05
    )


@pytest.mark.parametrize("parts", [DENSE, ROUTED], ids=["dense", "routed"])
def test_a_hybrids_activation_is_found_from_its_own_text(prepared, tiny_folder, parts):
    llm = hotcold.load(prepared(parts, weights="f16").path, sparsity=0)
    settings = {"temperature": 1, "ignore_eos": True}
    windows = [llm.generate([9], 100, seed=seed, **settings).token_ids for seed in range(8)]
    assert fitting_activation(Hybrid(locate(tiny_folder), parts, "silu"), windows) == "relu2"


def test_a_model_of_mixers_alone_has_only_thresholds(prepared, capsys):
    packed = prepared((ATTENTION, DELTA))
    assert packed.manifest.levels[-1].skipped == pytest.approx(0.3, abs=0.03)
    assert ": 2 layers, 0 MB" in call(capsys, "inspect", packed.path).out


def test_narrow_experts_are_fitted_to_what_meets_them(prepared, capsys):
    packed = prepared(ROUTED)
    layers, tokens = list(packed.layers()), packed.manifest.profiled_tokens
    assert [layer.counts.sum() for layer in layers] == [2 * tokens, 0, 2 * tokens, 0]
    for expert in layers[2].experts.each:
        centre = expert.gate_up.centre[np.argsort(expert.gate_up.order)]
        assert np.corrcoef(centre, OFFSETS)[0, 1] > 0.8
    reports = call(capsys, "inspect", packed.path, "--json").json()["layers"]
    assert [r["sparsity"] for r in reports] == pytest.approx([1 / 2, None, 2 / 3, None])
    assert reports[0]["unreached_experts"] == 0  # of its own 4, in a profile of 6


def test_the_cache_of_experts_is_filled_only_with_those_that_a_layer_has(prepared):
    packed = prepared(ROUTED)
    contents = Contents(packed)
    tiers = Tiers(contents.sizes(), slots=10, streamed=())
    store = WeightStore(packed, contents, tiers, CpuBackend(1).load_expert)
    store.fill(Profile(np.zeros((4, 6)), 0), None)
    store.filler.wait()
    assert store.cache.held().sum(axis=1).tolist() == [4, 0, 6, 0]


THRESHOLDED = [
    (DENSE, {"selector": "threshold"}),
    (ROUTED, {}),
    (DENSE[1:4], {"selector": "threshold", "effort": "full"}),
]
thresholded = pytest.mark.parametrize(
    ("parts", "options"), THRESHOLDED, ids=["dense", "routed", "compensated"]
)


@thresholded
def test_a_neuron_that_does_not_fire_is_skipped_at_no_loss(prepared, parts, options):
    layers, cpu = list(prepared(parts, **options).layers()), CpuBackend(1)
    downs = [layer.sites["down"] for layer in layers if "down" in layer.sites]
    downs += [expert.down for layer in layers if layer.experts for expert in layer.experts.each]
    for site in downs:
        x, sparse = np.zeros((1, site.rows.count), np.float32), np.ones(1, bool)
        for setting in SETTINGS[[0, 1, 30, 90]]:
            skipped, read = cpu.weights_skipped, cpu.bytes_read
            assert not cpu.project(cpu.load_site(site), x, site.cutoff(setting), sparse).any()
            assert cpu.weights_skipped - skipped == site.rows.count * site.rows.length
            assert cpu.bytes_read == read
        x[:, ::3] = np.geomspace(1e-6, 1, x[:, ::3].size)
        cutoffs = site.cutoff(0), Cutoff(0)
        assert np.array_equal(*(cpu.project(cpu.load_site(site), x, c, sparse) for c in cutoffs))


@thresholded
def test_levels_and_shares_count_the_zeros(prepared, parts, options):
    packed = prepared(parts, **options)
    manifest, layer = packed.manifest, [*packed.layers()][-1 if parts is not DENSE else 3]
    assert manifest.shares[0] > 0.15 and layer.sites["down"].shares[0] > 0.85
    for level in manifest.levels[1:]:
        assert level.skipped == pytest.approx(level.sparsity, abs=0.03)


@pytest.mark.parametrize(("parts", "options"), [THRESHOLDED[0], (ROUTED, {})])
def test_sparsity_0_counts_them_too(prepared, parts, options):
    packed = prepared(parts, **options)
    assert packed.manifest.levels[0].skipped == pytest.approx(packed.manifest.shares[0], abs=0.01)


@pytest.mark.parametrize("level", [0, -1])
def test_the_plan_counts_the_zeros_inside_experts(prepared, level):
    packed = prepared(ROUTED)
    measured = packed.manifest.levels[level]
    demand = packed_demand(packed, measured.sparsity)
    _, down = demand.layers[0].units
    stored = next(packed.layers()).experts.each[0].down
    assert down.share == pytest.approx(1 - stored.share_at(measured.setting)) and down.share < 0.15
    llm = hotcold.load(packed.path, threads=1, context=64, sparsity=measured.sparsity, device="cpu")
    usage = llm.generate([10], 38, temperature=5, seed=0, ignore_eos=True).usage
    predicted = CostModel(demand, NAMED["pc-high"], position=20).cpu_only().cpu_bytes
    assert predicted == pytest.approx(usage.bytes_per_step, rel=0.06)


def test_gemma_4_runs_on_predictors(tmp_path, monkeypatch, text):
    for module in (prepare, attempts):
        monkeypatch.setattr(module, "open_model", open_model)
    folder = save_model(create_newer("gemma4"), tmp_path / "gemma4")
    options = {"weights": "f16", "selector": "predictor", "activation": "gelu_tanh"}
    packed = PackedFile(hotcold.prepare(folder, text=text, threads=1, quiet=True, **options))
    counts = [layer.neurons.predictor.second.rows.length for layer in packed.layers()]
    assert counts == [200, 200, 400, 400]
    dense, *_, half = packed.manifest.levels
    assert dense.kl < 1e-3 and half.neurons_skipped == pytest.approx(0.5, abs=0.05)
    reply = hotcold.load(packed.path, sparsity=half.sparsity).generate("Hi", 20, ignore_eos=True)
    assert reply.usage.skipped == pytest.approx(half.skipped, abs=0.1)
