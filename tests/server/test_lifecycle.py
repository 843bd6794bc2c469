"""Clients that leave, a full queue, failing steps, the live profile and shutting down."""

import json
import signal
import socket
import struct
import sys
from contextlib import ExitStack, closing
from subprocess import PIPE

import numpy as np
import openai
import pytest
from commands import PATIENCE, save_small
from consoles import INTERRUPTIBLE, interrupt
from platforms import WINDOWS, posix_only, windows_only
from servers import events, eventually, process, stepped

import hotcold
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile
from hotcold.model.transformer import Chunk
from hotcold.server.listen import bind
from hotcold.system.sockets import allow_connections

TEXT = "/v1/completions"
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


def leave(server, connection):
    load = server.service.batcher.load
    connection.close()
    eventually(lambda: server.service.batcher.load == load - 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("step", "size"), [(2, 264), (5, 1)], ids=["prefill", "decode"])
def test_work_stops_within_a_step_of_the_client_leaving(tiny_packed, stream, step, size):
    with stepped(tiny_packed, parallel=1) as server:
        running = server.begin(TEXT, ENDLESS | {"prompt": [5] * 700, "stream": stream})
        server.stepper.reach(step)
        queued = server.begin(TEXT, ENDLESS | {"prompt": [6] * 9, "stream": stream})
        eventually(lambda: server.metric("sequences", "waiting") == 1)
        assert server.metric("kv_tokens", "active") >= 700
        leave(server, queued)
        leave(server, running)
        server.stepper.let_go()
        server.settle()
        assert server.stepper.batches[step - 1 :] == [[size]]
        assert server.metric("sequences_finished_total", "cancelled") == 2
        # All of the pool can be had again.
        assert server.complete([7] * 2047).usage.completion_tokens == 1


def test_a_full_queue_gets_a_429_while_the_engine_is_busy(tiny_packed):
    with stepped(tiny_packed, parallel=1, queue=2) as server:
        with closing(server.begin(TEXT, {"prompt": "Hi", "n": 2})) as accepted:
            server.stepper.reach(1)
            with pytest.raises(openai.RateLimitError) as caught:
                server.complete("Hi", n=2, stream=True)
            assert caught.value.response.headers["Retry-After"]
            assert server.refusal(TEXT, {"prompt": "Hi", "n": 4})[0] == 400  # it could never fit
            assert server.json("/health") == {"status": "ok"}
            server.stepper.let_go()
            assert accepted.getresponse().status == 200
        assert len(server.complete("Hi", n=3).choices) == 3
        assert server.metric("responses_total", "429") == 1


@pytest.mark.parametrize("batching", ["look-ahead", "first-come"])
def test_a_crowded_pool_changes_no_text(tiny_packed, batching):
    llm = hotcold.load(tiny_packed, 1, device="cpu", kv_tokens=2048)
    with stepped(llm, batching=batching) as server:
        server.stepper.let_go()
        # The oldest reply outgrows what the four slots leave free, so it must displace another.
        prompts = [[token] * 200 for token in (5, 6, 7, 8)]
        answer = server.complete(prompts, seed=1, max_tokens=600, extra_body={"ignore_eos": True})
        assert server.metric("preemptions_total") > 0
        assert max(map(len, server.stepper.batches)) == 4
        assert server.metric("steps_total") >= 600
    llm = hotcold.load(tiny_packed, threads=1, device="cpu")
    truth = [llm.generate(prompt, 600, 1, seed=1, ignore_eos=True).text for prompt in prompts]
    assert [choice.text for choice in answer.choices] == truth


@pytest.mark.parametrize("error", [ModelError("overflow"), MemoryError()])
def test_a_failing_step_ends_its_request_and_the_server_goes_on(tiny_packed, error):
    with stepped(tiny_packed) as server:
        real = server.stepper._step

        def fails_on_13(chunks):
            if any(chunk.tokens == [13, 13] for chunk in chunks):
                raise error
            return real(chunks)

        server.stepper._step = fails_on_13
        with closing(server.begin(TEXT, ENDLESS | {"prompt": [5], "max_tokens": 9})) as neighbour:
            server.stepper.reach(2)
            failing = server.complete([13, 13], stream=True)
            server.stepper.let_go()
            with pytest.raises(openai.APIError, match="overflow|internal"):
                list(failing)
            assert neighbour.getresponse().status == (200 if isinstance(error, ModelError) else 500)
        assert server.complete([5, 6], max_tokens=1).choices
        assert server.metric("kv_tokens", "active") == 0


@pytest.fixture(scope="module")
def relu_packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relu")
    source = save_small(folder / "model", hidden_act="relu", num_hidden_layers=2)
    return hotcold.prepare(source, folder / "model.hotcold", quiet=True)


def test_the_profile_counts_live_traffic_once_and_grows_over_starts(relu_packed, tmp_path):
    path, llm = tmp_path / "counts", hotcold.load(relu_packed, threads=1, device="cpu")
    prompt = llm.tokenize("a private matter")
    tokens = prompt + llm.generate(prompt, 10, ignore_eos=True).token_ids[:-1]
    model = llm.loaded.transformer
    model.count_firings(True)
    model.step([Chunk(model.new_state(48), tokens, len(prompt))])
    truth = np.stack([tally.firings for tally in model.tallies()])

    for start in (1, 2):
        with stepped(relu_packed, live_profile=path) as server:
            server.stepper.let_go()
            server.complete(prompt, temperature=0, max_tokens=10, extra_body={"ignore_eos": True})
            server.settle()
            assert server.metric("firings_total") == truth.sum() > 0
            assert server.metric("gpu_firing_share") == 0
        saved = read_profile(path, PackedFile(relu_packed))
        assert saved.tokens == start * len(tokens)
        np.testing.assert_array_equal(saved.counts, start * truth)
    assert b"private" not in path.read_bytes()


def terminate(process):
    process.send_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("stop", "status"), [pytest.param(terminate, 0, marks=posix_only), (interrupt, 130)]
)
def test_a_signal_finishes_running_and_queued_requests_saves_and_exits(
    tiny_packed, tmp_path, stop, status
):
    path = tmp_path / "counts"
    options = "--parallel", 1, "--profile", path
    with process(tiny_packed, *options, key="secret", **INTERRUPTIBLE) as server:
        assert server.refusal("/v1/models", None, {})[0] == 401
        body = {"prompt": [5], "n": 3, "max_tokens": 150, "ignore_eos": True, "stream": True}
        with closing(server.begin(TEXT, body)) as connection:
            response = connection.getresponse()
            stop(server.child)
            text = response.read().decode()
        assert [e["choices"][0]["finish_reason"] for e in events(text)].count("length") == 3
        assert text.endswith("data: [DONE]\n\n")
        assert server.child.wait(PATIENCE) == status
        assert "Traceback" not in server.child.stderr.read()
    assert read_profile(path, PackedFile(tiny_packed)).tokens == 450


@pytest.mark.parametrize("drain", [0, 600], ids=["the drain ends", "a second Ctrl-C"])
def test_requests_that_are_cut_off_are_told_so(tiny_packed, drain):
    with process(tiny_packed, "--drain", drain, "--parallel", 1, **INTERRUPTIBLE) as server:
        body = ENDLESS | {"prompt": [[5]] * 8, "n": 16}
        with closing(server.begin(TEXT, body)) as connection:
            eventually(lambda: server.metric("sequences", "running"))
            interrupt(server.child)
            if drain:
                assert any("Ctrl-C stops at once" in line for line in server.child.stderr)
                interrupt(server.child)
            response = connection.getresponse()
            assert response.status == 503
            assert "shutting down" in json.load(response)["error"]["message"]
        assert server.child.wait(PATIENCE) == 130
        assert "Traceback" not in server.child.stderr.read()


@windows_only
def test_ctrl_break_stops_the_server_as_sigterm_does(tiny_packed, monkeypatch):
    # The process raises it once it has input, since Wine cannot send it.
    launch = (
        "import runpy, signal, threading, time, _winapi\n"
        "def press():\n"
        "    while not _winapi.PeekNamedPipe(_winapi.GetStdHandle(-10))[0]: time.sleep(0.05)\n"
        "    signal.raise_signal(signal.SIGBREAK)\n"
        "threading.Thread(target=press, daemon=True).start()\n"
        "runpy.run_module('hotcold', run_name='__main__')"
    )
    monkeypatch.setattr("servers.HOTCOLD", [sys.executable, "-c", launch])
    with process(tiny_packed, stdin=PIPE) as server:
        assert server.json("/health") == {"status": "ok"}
        print(file=server.child.stdin, flush=True)
        assert server.child.wait(PATIENCE) == 0


def test_connections_that_reset_or_idle_neither_stop_the_server_nor_fill_its_log(tiny_packed):
    allow_connections(620)  # macOS would let this process open only 256 files
    abortive = struct.pack("HH" if WINDOWS else "ii", 1, 0)  # to linger for no time
    with process(tiny_packed, **INTERRUPTIBLE) as server, ExitStack() as idle:
        for number in range(620):  # the idle ones are more than Windows' `select` takes
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            if number % 10 == 0:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, abortive)
                connection.close()
        assert server.json("/health") == {"status": "ok"}
        interrupt(server.child)
        assert (server.child.stderr.read(), server.child.wait(PATIENCE)) == ("", 130)


def test_a_port_in_use_is_named_so_and_is_free_again_at_once():
    with bind("127.0.0.1", 0) as first:
        first.listen()
        port = first.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}: Address already in use"):
            bind("127.0.0.1", port)
        with socket.create_connection(("127.0.0.1", port)):
            first.accept()[0].close()  # the side that closes first lingers
    bind("127.0.0.1", port).close()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS lets the two share a port")
@pytest.mark.parametrize(("theirs", "ours"), [("0.0.0.0", "127.0.0.1"), ("127.0.0.1", "0.0.0.0")])
def test_a_port_in_use_on_an_overlapping_address_is_refused(theirs, ours):
    with socket.create_server((theirs, 0)) as other, pytest.raises(InputError, match="in use"):
        bind(ours, other.getsockname()[1])


def test_activity_counts_the_weights_of_decoding(server, library):
    def totals():
        layers = server.json("/activity")["layers"]
        return [sum(layer[unit] for layer in layers) for unit in ("gpu", "cpu", "skipped")]

    server.settle()
    before = totals()
    settings = {"ignore_eos": True, "repeat_penalty": 100}  # nothing recurs, so nothing is guessed
    server.complete("Hi", temperature=0, max_tokens=11, extra_body=settings)
    server.settle()
    gpu, cpu, skipped = (after - start for start, after in zip(before, totals(), strict=True))
    assert (gpu, cpu + skipped) == (0, 10 * library.loaded.config.block_weights)
    usage = library.generate("Hi", 11, **settings).usage
    assert skipped / (cpu + skipped) == pytest.approx(usage.skipped)


def test_a_mixtures_picks_are_counted_without_a_profile(mixture):
    llm = hotcold.load(mixture, threads=1, device="cpu")
    model, tokens = llm.loaded.transformer, list(range(70, 90))
    model.count_firings(True)
    model.step([Chunk(model.new_state(20), tokens, 20)])
    truth = np.stack([tally.firings for tally in model.tallies()])
    with stepped(mixture) as server:
        server.stepper.let_go()
        server.complete(tokens, max_tokens=1)
        experts = server.json("/activity")["experts"]
        assert experts == {"picks": truth.tolist(), "on_gpu": [[0] * 12] * 3}
        assert server.metric("firings_total") == 20 * 2 * 3
        assert server.metric("experts_used", "2") == np.count_nonzero(truth[2])
        assert server.metric("busiest_experts_share", "1") == sum(sorted(truth[1])[-3:]) / 60
