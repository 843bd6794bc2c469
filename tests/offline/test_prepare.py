"""What `prepare` fits, measures and writes."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from comparisons import kl, transformers_logits
from safetensors import safe_open
from tiny import TRAINING_TEXT, save_llama

import hotcold
from hotcold.formats.manifest import Quality
from hotcold.formats.packed import PackedFile
from hotcold.offline.selectors.thresholds import site_shares
from hotcold.offline.text import corpus
from hotcold.offline.text.user_text import UserText
from hotcold.parts.common.weights import SETTINGS
from hotcold.placement.demand import packed_demand
from hotcold.sources.reader import Checkpoint
from hotcold.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def packed(tiny_packed):
    return PackedFile(tiny_packed)


@pytest.fixture(scope="module")
def tokenizer(packed):
    return Tokenizer(packed.tokenizer_files())


def test_stored_quality_is_what_logits_give_against_transformers(packed, tokenizer, tiny_folder):
    _, check = corpus.calibration(None, tokenizer, 2048, "quick")
    truths = [transformers_logits(tiny_folder, window)[64:-1] for window in check]
    for level in packed.manifest.levels[::3]:
        llm = hotcold.load(packed.path, sparsity=level.sparsity)
        ours = np.concatenate([llm.logits(window, 64)[64:-1] for window in check])
        truth, targets = np.concatenate(truths), np.concatenate([w[65:] for w in check])
        surprise = np.log(np.exp(ours).sum(axis=1)) - ours[np.arange(len(ours)), targets]
        assert level.kl == pytest.approx(kl(truth, ours).mean(), rel=1e-3)
        assert level.perplexity == pytest.approx(np.exp(surprise.mean()), rel=1e-3)
        assert level.top1 == pytest.approx((truth.argmax(1) == ours.argmax(1)).mean(), abs=3e-3)


def test_each_level_skips_its_share_and_costs_more_than_the_last(packed):
    levels = packed.manifest.levels
    assert [level.skipped for level in levels] == pytest.approx(
        [q.sparsity for q in levels], rel=0.1
    )
    assert np.all(np.diff([level.kl for level in levels]) > 0)


@pytest.mark.parametrize("sparsity", [0.075, 0.333, 0.7])
def test_a_level_that_was_not_measured_needs_no_repacking(packed, sparsity):
    llm = hotcold.load(packed.path, sparsity=sparsity)
    usage = llm.generate(TRAINING_TEXT, 100, temperature=1, seed=0, ignore_eos=True).usage
    assert usage.skipped == pytest.approx(sparsity, abs=0.06)


def test_the_sites_shares_add_up_to_the_layers(packed):
    layer = packed.config.layer_specs[0]
    total = sum(site_shares(layer)[site.name] * site.weights for site in layer.sites)
    np.testing.assert_allclose(total / layer.weights, SETTINGS, atol=1e-6)


@pytest.mark.parametrize(
    ("kls", "auto"),
    [((0.1, 0.12, 0.139, 0.2), 0.3), ((0.1, 0.141, 0.2, 0.3), 0), ((0, 0, 0, 0), 0.4)],
)
def test_without_a_recorded_choice_auto_is_the_highest_within_the_allowance(packed, kls, auto):
    levels = [Quality(s, s, k, 1, 1) for s, k in zip((0, 0.2, 0.3, 0.4), kls, strict=True)]
    assert replace(packed.manifest, levels=tuple(levels), auto=None).auto_sparsity == auto


def test_a_sparse_8_bit_file_reads_low_bits_as_it_records(tiny_folder):
    packed = PackedFile(hotcold.prepare(tiny_folder, weights="q8", quiet=True))
    read = {}
    for sparsity in (0, 0.15):
        llm = hotcold.load(packed.path, sparsity=sparsity)
        usage = llm.generate(TRAINING_TEXT, 60, temperature=1, seed=0, ignore_eos=True).usage
        demand = packed_demand(packed, sparsity)
        planned = sum(r.cpu_bytes for d in demand.layers for r in d.fixed + d.units)
        read[sparsity] = np.array([usage.bytes_per_step, planned])
    saved, planned = read[0] - read[0.15]
    assert saved == pytest.approx(planned, rel=0.1)
    assert planned > 0.3 * read[0][1]


def test_more_bits_cost_bytes_and_buy_quality(tiny_folder):
    settings = [{"bits": 4}, {"bits": 6}, {"weights": "q8"}, {"weights": "f16"}]
    files = [PackedFile(hotcold.prepare(tiny_folder, quiet=True, **s)) for s in settings]
    assert np.all(np.diff([file.size for file in files]) > 0)
    assert np.all(np.diff([file.manifest.levels[0].kl for file in files]) < 0)


@pytest.mark.parametrize("effort", ["quick", "full"])
def test_fitting_checking_and_evaluating_share_no_text(tokenizer, effort):
    numbers = " ".join(map(str, range(1000, 9000)))
    for text in (None, UserText(("numbers",), "", numbers)):
        parts = [
            *corpus.calibration(text, tokenizer, 2048, effort),
            corpus.built_in("eval", tokenizer),
        ]
        runs = [{tuple(w[i : i + 64]) for w in part for i in range(len(w) - 63)} for part in parts]
        assert all(runs) and len(set.union(*runs)) == sum(map(len, runs))


def test_the_users_text_changes_the_thresholds(packed, tiny_folder, tmp_path):
    (tmp_path / "own.txt").write_text("0123456789" * 200)
    own = PackedFile(hotcold.prepare(tiny_folder, text=tmp_path / "own.txt", quiet=True))
    ours, theirs = (next(file.layers()).sites["qkv"].thresholds for file in (packed, own))
    assert not np.allclose(ours, theirs, rtol=0.05)


def test_only_one_layer_of_the_source_is_held_at_a_time(tmp_path, monkeypatch):
    read, earlier = Checkpoint.weights, []

    def layer(checkpoint, index):
        assert all(reference() is None for reference in earlier)
        weights = read(checkpoint, index)
        earlier.append(weakref.ref(weights.sites["down"].rows.data))
        return weights

    monkeypatch.setattr(Checkpoint, "weights", layer)
    hotcold.prepare(save_llama(tmp_path / "model", num_hidden_layers=3), quiet=True)
    assert len(earlier) == 2 * 3  # to check the activation, and to pack


def test_the_packed_file_is_plain_safetensors_with_aligned_rows(packed):
    rows = next(packed.layers()).sites["down"].rows
    with safe_open(packed.path, "numpy") as file:
        assert file.metadata()["version"] == "3"
        for name, tensor in rows.tensors().items():
            assert np.array_equal(file.get_tensor(f"layers.0.down.{name}"), tensor)
            assert tensor.ctypes.data % 64 == 0
