"""The server with part of the neurons on a GPU."""

import pytest
from gpu_parts import KIND
from servers import process, stepped
from test_gpu_devices import CONTEXT, TOKENS, budget, hot, load, relu  # noqa: F401

from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile


def traffic(server):
    """Returns the GPU's share of its firings. The second choice copies the first's prompt."""
    fields = {"n": 2, "max_tokens": 2, "temperature": 0, "logprobs": 0}
    first, second = server.complete(TOKENS[:18], **fields).choices
    assert second.logprobs.token_logprobs == pytest.approx(first.logprobs.token_logprobs, abs=0.05)
    assert server.metric("tokens_total", "cached") == 17
    assert all(server.metric("decode_weights_total", unit) > 0 for unit in ("gpu", "cpu"))
    return server.metric("gpu_firing_share")


def test_the_next_start_moves_the_neurons_that_fired_to_the_gpu(relu, tmp_path):  # noqa: F811
    path, gib = tmp_path / "counts", budget(relu, 0.5)
    with stepped(llm := load(relu, gib), live_profile=path) as server:
        server.stepper.let_go()
        before = traffic(server)
    (counts,) = read_profile(path, PackedFile(relu)).counts
    assert 0 < before == counts[hot(llm)].sum() / counts.sum() < 1

    options = "--device", KIND, "--vram-budget", gib, "-c", CONTEXT, "--profile", path
    with process(relu, *options) as server:
        assert traffic(server) > before
