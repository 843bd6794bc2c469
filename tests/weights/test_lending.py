"""A loaded mixture lends its experts the memory that is not in use, and takes it back in time."""

import time
from dataclasses import replace

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model, lend_freely
from small_mixtures import ATTENTION, PLAIN, PLAIN_MIXTURE, small_mixture

import hotcold
from benchmarks.common.synthetic_mixtures import with_layers
from hotcold.loading import ram
from hotcold.model.checkpoints import CheckpointRule
from hotcold.model.transformer import Chunk
from hotcold.parts.delta import DeltaSpec
from hotcold.weights import lending
from hotcold.weights.budget import GIB, MIB, TOKENIZING
from hotcold.weights.disk import Disk

CONTEXT = 2048
TOKENS = np.random.default_rng(0).integers(0, 256, 70).tolist()
DELTA = DeltaSpec(96, 1, 2, 128, 128, taps=4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    config = with_layers(PLAIN, [(ATTENTION, PLAIN_MIXTURE), (DELTA, PLAIN_MIXTURE)] * 2)
    file = tmp_path_factory.mktemp("lending") / "mixture.hotcold"
    return small_mixture(replace(config, context=CONTEXT)).save(file)


@pytest.fixture
def llm(path, monkeypatch):
    count_only_the_model(monkeypatch)
    lend_freely(monkeypatch)
    with load(path, budget_for(path, 0.2, CONTEXT)) as llm:
        yield llm


def load(path, budget=None):
    return hotcold.load(path, 1, CONTEXT, device="cpu", ram_budget=budget, quiet=True)


def filled(llm):
    llm.loaded.ram.store.filler.wait()
    return llm.loaded.ram.store.cache.held().sum()


def claims_of(work, monkeypatch):
    claims = []
    with monkeypatch.context() as patch:
        patch.setattr(lending.Loan, "recall", lambda loan: claims.append(lending._claimed))
        work()
    return max(claims, default=0)


def test_logits_keep_their_bits_while_lent_experts_come_and_go(llm, path, monkeypatch):
    cache, shed = llm.loaded.ram.store.cache, []
    read, count = cache._read, cache.popularity.count

    def take_back():
        before = cache.held().sum()
        with lending.needed(GIB):
            shed.append(before - cache.held().sum())
        llm.loaded.ram.rest()

    def read_and_take_back(*arguments):
        for group in read(*arguments):
            take_back()  # under a group that is about to be computed
            yield group

    def count_and_take_back(layer, *arguments):
        count(layer, *arguments)
        if layer == 2:
            take_back()

    assert filled(llm) > cache.own_slots
    monkeypatch.setattr(cache, "_read", read_and_take_back)
    monkeypatch.setattr(cache.popularity, "count", count_and_take_back)
    whole = load(path)
    assert np.array_equal(llm.logits(TOKENS, 30), whole.logits(TOKENS, 30))
    replies = [each.generate(TOKENS, 16, 1, 1, ignore_eos=True) for each in (llm, whole)]
    assert replies[0].token_ids == replies[1].token_ids and np.count_nonzero(shed) > 5


def test_an_idle_model_fills_what_it_may(llm, monkeypatch):
    own = llm.loaded.ram.store.cache.own_slots
    assert (most := filled(llm)) > own
    monkeypatch.setattr(llm.loaded.ram.experts, "_token_bytes", GIB)
    llm.generate(TOKENS, 1)  # a prompt's steps, which take it all back
    assert filled(llm) == most


def test_a_step_claims_a_snapshot_for_each_checkpoint_and_not_each_token(llm, monkeypatch):
    def claimed(tokens):
        state = llm.loaded.transformer.new_state(32)
        state.checkpoints.rule = CheckpointRule(turn_ends=[9])
        return claims_of(lambda: llm.loaded.step([Chunk(state, tokens)]), monkeypatch)

    snapshot = llm.loaded.config.snapshot_bytes
    assert claimed([1, 9, 1, 9, 1]) - claimed([1] * 5) == 2 * snapshot


def test_what_a_draft_has_claimed_is_not_lent_to_the_plain_steps_after_it(llm, monkeypatch):
    store, state = llm.loaded.ram.store, llm.loaded.transformer.new_state(32)
    monkeypatch.setattr(llm.loaded.ram.experts, "_token_bytes", 100 * MIB)
    lent = []
    for tokens in (1, 8, 1):
        llm.loaded.step([Chunk(state, TOKENS[:tokens])])
        lent.append(store.cache.slots > store.cache.own_slots)
    assert lent == [True, False, False]


def test_tokenizing_claims_in_proportion_to_the_text(llm, monkeypatch):
    def generate(length):
        return claims_of(lambda: llm.stream("a" * length).close(), monkeypatch)

    assert claims_of(lambda: llm.tokenize("é" * 5000), monkeypatch) >= 10_000 * TOKENIZING
    assert generate(2000) - generate(1000) >= 1000 * TOKENIZING


def test_a_second_load_counts_the_slots_that_the_first_has_yet_to_fill(path, monkeypatch):
    monkeypatch.setattr(ram, "own_memory_bytes", lambda: 0)
    monkeypatch.setattr(ram, "working_bytes", lambda config: 0)
    monkeypatch.setattr(ram, "free_memory_bytes", lambda: GIB)
    monkeypatch.setattr(lending, "_loans", type(lending._loans)())  # without other tests' models
    monkeypatch.setattr(Disk, "give_way", lambda disk, seconds: time.sleep(0.01))
    before = ram.default_budget() - ram.process_bytes(PLAIN)
    with load(path, budget_for(path, 0.5, CONTEXT)) as first:
        tiers = first.loaded.ram.store.tiers
        after = ram.default_budget() - ram.process_bytes(PLAIN)
    assert before - after == tiers.slots * tiers.sizes.slot
