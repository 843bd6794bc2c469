"""Nemotron-H, prepared as users do: whatever runs on other models runs on it, with the same bits.

`test_recurrent_state.py` covers its checkpoints and its speculation.
"""

import numpy as np
import pytest
from budgets import assert_a_budget_changes_no_bit
from commands import call
from comparisons import (
    TOKENS,
    assert_any_steps_give_the_same_bits,
    in_chunks,
    kl,
    transformer,
    transformers_logits,
)
from nemotron_families import NEMOTRON, create_nemotron, save_as_published

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, add_to_profile, read_profile

TEXT = TOKENS[:60]


@pytest.fixture(scope="module", params=NEMOTRON)
def folder(request, tmp_path_factory):
    folder = save_as_published(create_nemotron(request.param), tmp_path_factory.mktemp("nemotron"))
    (folder / "calibration.txt").write_text(" ".join(map(str, TOKENS[200:360])))
    return folder


def prepared(folder, weights):
    text, path = folder / "calibration.txt", folder / f"{weights}.hotcold"
    return hotcold.prepare(folder, path, weights, text=text, threads=1, quiet=True)


@pytest.fixture(scope="module")
def path(folder):
    return prepared(folder, "auto")


@pytest.mark.parametrize("setting", [0, 0.3])
def test_cached_chunked_and_batched_runs_have_the_same_bits(path, setting):
    assert_any_steps_give_the_same_bits(PackedFile(path), TEXT, setting)


def test_inactive_neurons_are_skipped_at_no_loss(folder):
    model = transformer(PackedFile(prepared(folder, "f16")), CpuBackend(1), 0)
    logits = in_chunks(model, TEXT, range(1, 60), 0)
    assert kl(transformers_logits(folder, TEXT), logits).mean() < 0.001
    for spec, tally in zip(model.config.layer_specs, model.tallies(), strict=True):
        picked = spec.experts.picked_sites if spec.experts else ()
        down = sum(site.weights for site in (*spec.sites, *picked) if site.name.endswith("down"))
        # About half of a random model's neurons fire.
        assert tally.skipped == pytest.approx(0.5 * down * len(TEXT), rel=0.25)


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_ram_budget_changes_no_bit(path, share, monkeypatch):
    assert_a_budget_changes_no_bit(monkeypatch, path, share, TEXT)


def test_the_emulated_gpu_gives_the_logits_of_transformers(folder):
    pytest.importorskip("triton")
    path = prepared(folder, "f16")
    llm = hotcold.load(path, 1, 64, 0, device="emulated", quiet=True)
    model = llm.loaded.transformer
    assert len(model.gpu_layers) == model.config.layers
    logits = in_chunks(model, TEXT[:9], [6, 7, 8], 9)
    assert kl(transformers_logits(folder, TEXT[:9]), logits).mean() < 0.001
    assert model.device.peak_bytes() <= model.vram + model.device.overhead


def test_it_is_planned_and_inspected_and_keeps_a_profile(path, tmp_path, capsys):
    packed, profile = PackedFile(path), tmp_path / "use.profile"
    counts = np.ones((packed.config.layers, packed.config.ffn_units))
    add_to_profile(profile, packed, Profile(counts, 10))
    assert np.array_equal(read_profile(profile, packed).counts, counts)
    plan = call(capsys, "plan", path, "--hardware", "pc-low", "--profile", profile, "--json").json()
    assert [layer["on_gpu"] for layer in plan["layers"]] == [True] * packed.config.layers
    assert "relu2" in call(capsys, "inspect", path).out
