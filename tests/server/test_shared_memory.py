"""What servers share: the budget with their requests, a machine with replicas, and a profile."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from servers import eventually, stepped

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, read_profile
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram
from hotcold.server.live_profile import LiveProfile
from hotcold.weights.budget import GIB
from hotcold.weights.contents import OnGpu

TEXT = "/v1/completions"
SCORED = {"prompt": [5], "logprobs": 20, "max_tokens": -1, "ignore_eos": True}


@pytest.fixture
def tight(tiny_packed, monkeypatch):
    count_only_the_model(monkeypatch)
    budget = budget_for(tiny_packed, 0, 2048)
    with stepped(hotcold.load(tiny_packed, 1, device="cpu", ram_budget=budget)) as server:
        yield server


def test_requests_that_the_budget_cannot_hold_get_a_429_until_others_end(tight):
    large = SCORED | {"max_tokens": 700}
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(closing(tight.begin(TEXT, large)))
        eventually(lambda: tight.service.batcher.load + tight.metric("responses_total", "429") == 3)
        assert tight.service.batcher.load == 2
        assert "RAM budget" in tight.refusal(TEXT, large)[1]
    tight.stepper.let_go()
    brief = large | {"logit_bias": {"7": 100}, "stop_token_ids": [7]}
    eventually(lambda: tight.request(TEXT, brief).status == 200)


def test_a_request_that_it_could_never_hold_gets_a_400(tight):
    tight.stepper.let_go()
    status, message = tight.refusal(TEXT, SCORED | {"max_tokens": 2000})
    assert status == 400 and "logprobs for 953 tokens" in message
    status, message = tight.refusal(
        TEXT, {"prompt": [[5]] * 128, "max_tokens": 2000, "x": " " * 2_000_000}
    )
    assert status == 400 and "RAM budget leaves 24" in message


def test_several_replies_without_a_limit_get_what_the_budget_holds(tight):
    tight.stepper.let_go()
    tight.service.memory.most_replied = 40
    body = {"prompt": [[5], [6]], "n": 2, "max_tokens": -1, "ignore_eos": True}
    reply = tight.json(TEXT, body)
    assert reply["usage"]["completion_tokens"] == 40
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"length"}


def test_with_weights_on_disk_a_larger_budget_gives_requests_more(mixture, monkeypatch):
    count_only_the_model(monkeypatch)

    def division(share, serving):
        options = LoadOptions(ram_budget=budget_for(mixture, share, 64), serving=serving)
        return Ram(PackedFile(mixture), CpuBackend(1), options).decide(64, OnGpu())

    small, large, alone = division(0.2, True), division(0.8, True), division(0.8, False)
    assert 0 == alone.shares.requests < small.shares.requests < large.shares.requests
    sizes = large.tiers.sizes
    held = sizes.resident + large.tiers.slots * sizes.slot + large.shares.pool.total
    assert held + large.shares.requests <= budget_for(mixture, 0.8, 64) * GIB


def test_two_servers_on_one_profile_lose_no_counts(mixture, tmp_path):
    packed, path = PackedFile(mixture), tmp_path / "traffic.profile"
    ones = np.ones((packed.config.layers, packed.config.ffn_units), int)
    first, second = LiveProfile(path, packed), LiveProfile(path, packed)
    for server, total in [(first, 1), (second, 10), (first, 3), (second, 30), (first, 3)]:
        server.save(Profile(total * ones, 2 * total))
    saved = read_profile(path, packed)
    assert saved.tokens == 66 and np.array_equal(saved.counts, 33 * ones)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_node_s_memory_is_divided_among_the_replicas_that_it_can_hold():
    pytest.importorskip("ray")
    from hotcold.server.replicas import Deployment

    assert Deployment(replicas=3).most_on_a_node({"CPU": 64}, threads=4) == 3
    assert Deployment(replicas=3).most_on_a_node({"CPU": 10}, threads=4) == 2
    assert Deployment(replicas=3, gpus=1).most_on_a_node({"CPU": 64, "GPU": 1}, threads=2) == 1
