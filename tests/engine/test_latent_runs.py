"""Latent attention, prepared as users do: whatever runs on other models runs on it, bit for bit.

`test_prompt_cache.py` covers its prompts on disk.
"""

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from commands import call
from comparisons import TOKENS, in_chunks, kl, transformer, transformers_logits
from latent_families import create_latent
from streaming import contents, prepare
from test_speculation import assert_same_pieces, repetitive
from tiny_transformers import save_model

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.engine.speculation import Speculator
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk

TEXT = TOKENS[:150]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(create_latent("deepseek_v3"), tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="module")
def path(folder, tmp_path_factory):
    return prepare(folder, output=tmp_path_factory.mktemp("packed") / "auto.hotcold")


def test_f16_gives_the_logits_of_transformers_and_fewer_bits_stay_near(folder, path):
    truth = transformers_logits(folder, TEXT)
    exact = hotcold.load(prepare(folder, weights="f16"), 1, 256, 0).logits(TEXT, 10)
    assert kl(truth, exact).mean() < 0.001
    logits = hotcold.load(path, 1, 256, 0, kv_cache="q8").logits(TEXT, 10)
    assert next(PackedFile(path).layers()).matrices["latent.keys"].name == "q8_row"
    assert np.corrcoef(logits.ravel(), truth.ravel())[0, 1] > 0.9


@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
def test_cached_chunked_and_batched_runs_have_the_same_bits(path, kv_cache):
    one, three = (transformer(PackedFile(path), CpuBackend(n, kv_cache=kv_cache)) for n in (1, 3))
    whole = in_chunks(three, TEXT, [], 20)
    assert np.array_equal(in_chunks(one, TEXT, range(1, 150), 20), whole)
    states = [one.new_state(150), one.new_state(150)]
    one.step([Chunk(states[0], TEXT[:131], 20), Chunk(states[1], TEXT[:7], 20)])
    states.append(states[0].fork(45))
    chunks = [Chunk(s, TEXT[len(s.tokens) :], 20, 150 - len(s.tokens)) for s in states]
    assert np.array_equal(one.step(chunks), np.concatenate([whole[131:], whole[7:], whole[45:]]))


def test_guessed_tokens_change_no_reply(path, monkeypatch):
    monkeypatch.setattr(Speculator, "cost", lambda *_: 1)
    pair = [hotcold.load(path, 1, 128, 0.3, speculate=mode) for mode in ("off", "auto")]
    assert_same_pieces(pair, [repetitive(1), repetitive(2)])


def test_the_least_ram_budget_changes_no_bit(path, monkeypatch):
    count_only_the_model(monkeypatch)
    tiered = hotcold.load(path, 1, 256, ram_budget=budget_for(path, 0, 256), quiet=True)
    assert np.array_equal(tiered.logits(TEXT, 30), hotcold.load(path, 1, 256).logits(TEXT, 30))
    assert tiered.generate(TEXT, 4).usage.disk_bytes > 0


def test_a_download_gives_what_a_folder_gives(hub, folder, path):
    hub.commit("someone/deepseek", folder)
    assert contents(prepare("someone/deepseek")) == contents(path)


def test_it_is_planned_and_inspected(folder, path, capsys):
    for model in (folder, path):
        plan = call(capsys, "plan", model, "--hardware", "pc-low", "--json").json()
        assert len(plan["layers"]) == 2
    assert "silu" in call(capsys, "inspect", path).out
