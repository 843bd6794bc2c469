"""`prepare` on mixtures of experts."""

import json
import weakref

import numpy as np
import pytest
import torch
from commands import call
from families import truth_of
from mixture_families import create_mixture
from tiny_transformers import save_model

import hotcold
from benchmarks.quality.mixture_fidelity import FollowedPicks, NotingCpu, all_logits
from hotcold.backends.reference import ReferenceBackend
from hotcold.errors import InputError
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer
from hotcold.parts.common.weights import LazyExperts, Router
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

TOKENS = np.random.default_rng(0).integers(3, 290, 100).tolist()
UNREACHED = 5


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text("".join(map(chr, np.random.default_rng(0).integers(33, 127, 900))))
    return path


@pytest.fixture(scope="module")
def glm(tmp_path_factory, text):
    """A dense layer, then a routed one with a shared expert and an expert that is never picked."""
    model = create_mixture("glm4_moe")
    with torch.no_grad():
        model.model.layers[1].mlp.gate.e_score_correction_bias[UNREACHED] = -10
    folder = save_model(model, tmp_path_factory.mktemp("glm"))
    return folder, PackedFile(hotcold.prepare(folder, text=text, threads=1, quiet=True))


@pytest.mark.parametrize(
    "kind", ["granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "glm4_moe"]
)
def test_f16_logits_match_transformers(tmp_path, text, kind):
    model, cpu = create_mixture(kind), NotingCpu(1)
    folder = save_model(model, tmp_path)
    packed = PackedFile(hotcold.prepare(folder, weights="f16", text=text, threads=1, quiet=True))
    logits = all_logits(Transformer(cpu, packed.config, packed.outer(), packed.layers()), TOKENS)
    with FollowedPicks(cpu.noted) as followed:
        truth = truth_of(model)(TOKENS)
    assert np.max(followed.gaps) < 0.005  # only a near tie is turned
    assert np.abs(logits - truth).max() < 0.03


def test_the_profile_counts_picks(glm):
    _, packed = glm
    dense, routed = (layer.counts for layer in packed.layers())
    assert dense.tolist() == [0] * 8
    assert routed.sum() == 3 * packed.manifest.profiled_tokens and routed[UNREACHED] == 0


def test_an_expert_that_was_never_reached_is_as_good_as_the_others(glm):
    folder, packed = glm
    layer = Checkpoint(locate(folder)).weights(1)
    source, stored = layer.experts, [*packed.layers()][1].experts
    router = Router(layer.matrices["router"], layer.vectors["router.preference"])
    backend, spec = ReferenceBackend(), packed.config.layer_specs[1].experts
    x = np.random.default_rng(1).standard_normal((50, 96)).astype(np.float32)
    picks = backend.route((router, spec.routing), x)

    def error(number, setting):
        forced = picks._replace(experts=np.tile([number, -1, -1], (50, 1)))
        ours, truth = (
            backend.mix((e.each, spec.expert), x, forced, e.cutoffs(setting), np.ones(50, bool))
            for e in (stored, source)
        )
        return np.linalg.norm(ours - truth) / np.linalg.norm(truth)

    for setting in (0, 0.3):
        errors = [error(number, setting) for number in range(8)]
        assert errors[UNREACHED] < 1.2 * np.median(errors) < 0.5


def test_sparsity_is_a_share_of_what_the_router_picked(glm, text):
    _, packed = glm
    for level in packed.manifest.levels[1:]:
        assert level.skipped == pytest.approx(level.sparsity, abs=0.03)
    llm = hotcold.load(packed.path, threads=1, sparsity=0.3)
    usage = llm.generate(text.read_text()[:60], 20, ignore_eos=True).usage
    assert usage.skipped == pytest.approx(0.3, abs=0.07)


def test_few_experts_are_held_at_once(glm, text, tmp_path, monkeypatch):
    held, most, read = weakref.WeakSet(), [], LazyExperts.__getitem__

    def watched(self, index):
        expert = read(self, index)
        held.add(expert.down)
        most.append((sum(site.rows.name == "plain" for site in held), len(held)))
        return expert

    monkeypatch.setattr(LazyExperts, "__getitem__", watched)
    path = hotcold.prepare(
        glm[0], tmp_path / "m.hotcold", text=text, effort="full", threads=1, quiet=True
    )
    of_source, in_all = np.max(most, axis=0)
    assert len(most) >= 8 and of_source <= 2 and in_all <= 3
    assert PackedFile(path).manifest.levels[0].kl < 0.1


@pytest.mark.parametrize(
    "options", [{"selector": "predictor"}, {"hot_weights": "f16"}, {"predictors": "some/folder"}]
)
def test_predictors_are_refused_by_name(glm, options):
    with pytest.raises(InputError, match="is a mixture of experts, whose routers are its predic"):
        hotcold.prepare(glm[0], quiet=True, **options)


def test_inspect_shows_and_draws_the_experts(glm, capsys, tmp_path):
    _, packed = glm
    shown = call(capsys, "inspect", packed.path, "--plot", tmp_path / "skew.svg").out
    assert "2 layers that pick 3 of 8 experts of 72 silu neurons" in shown
    assert "share of experts that gives 80% of picks" in shown
    assert "share of experts that a token does not pick" in shown
    assert "Share of experts, hottest first" in (tmp_path / "skew.svg").read_text()
    dense, routed = json.loads(call(capsys, "inspect", packed.path, "--json").out)["layers"]
    assert (dense["selector"], dense["sparsity"], dense["skew"]) == ("threshold", None, None)
    assert (routed["selector"], routed["sparsity"]) == ("router", pytest.approx(5 / 8))
    assert routed["unreached_experts"] == np.sum([*packed.layers()][1].counts == 0) > 0
