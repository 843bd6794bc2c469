"""Turns, limits and failures of an encoder, with a stand-in for the library in its process."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import tiny_encoders
from commands import PATIENCE
from platforms import posix_only
from servers import eventually

from hotcold.errors import Error, ModelError
from hotcold.server import encoders
from hotcold.server.embeddings import embed
from hotcold.server.encoders import Encoder, find_encoder
from hotcold.server.refusal import Refusal, describe
from hotcold.server.settings import Settings

SLOW = ["wait".ljust(200)] * 6  # three batches, each of which waits for the file "go"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("hotcold.sources.encoder.find_spec", bool)  # as if the extra were installed
    monkeypatch.setattr(encoders, "_LIBRARY", "tiny_encoders:StandIn")
    monkeypatch.setenv("PYTHONPATH", str(Path(tiny_encoders.__file__).parent), prepend=os.pathsep)
    return tiny_encoders.save_outline(tmp_path / "mini")


def load(folder):
    return Encoder(find_encoder(str(folder)), "alias", 1, Settings(parallel=1, queue=3))


@pytest.fixture
def encoder(folder):
    with closing(load(folder)) as loaded:
        yield loaded


def batches(folder):
    return (folder / "batches").read_text().split() if (folder / "batches").exists() else []


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ask(encoder, texts, leaves=None):
    """A task that gives the status and the body. The client leaves once `leaves` is set."""
    parts = []

    async def receive():
        await (leaves or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        parts.append(message.get("body", b""))

    async def answer():
        try:
            body = json.dumps({"input": texts}).encode()
            await embed(encoder, body)({"type": "http"}, receive, send)
        except Error as error:
            return describe(error)
        return (200, json.loads(b"".join(parts))) if parts else None

    return asyncio.create_task(asyncio.wait_for(answer(), PATIENCE))


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def test_a_small_request_passes_a_large_one_and_a_full_queue_refuses(encoder, folder):
    async def run():
        tasks = [ask(encoder, SLOW)]
        await until(lambda: batches(folder))
        tasks += [ask(encoder, "small" + " " * extra) for extra in range(3)]
        await until(lambda: encoder.load == 4)
        status, body = await ask(encoder, "another")
        assert (status, body["error"]["code"]) == (429, "queue_full")
        (folder / "go").touch()
        return await asyncio.gather(*tasks)

    answers = asyncio.run(run())
    firsts = [[entry["embedding"][0] for entry in body["data"]] for _, body in answers]
    assert firsts == [[200] * 6, [5], [6], [7]] and encoder.load == 0
    assert batches(folder) == ["wait", "wait", "small", "small", "small", "wait"]


def test_large_requests_share_a_memory_that_small_ones_do_not_need(encoder, folder, monkeypatch):
    monkeypatch.setattr(encoders, "FOR_REQUESTS", 1000)

    async def run():
        first = ask(encoder, SLOW)  # alone, it may exceed it
        await until(lambda: batches(folder))
        small = ask(encoder, "small")
        assert (await ask(encoder, SLOW))[0] == 429
        (folder / "go").touch()
        return [(await first)[0], (await small)[0], (await ask(encoder, SLOW))[0]]

    assert asyncio.run(run()) == [200] * 3


def test_the_work_stops_when_the_client_leaves(encoder, folder):
    async def run():
        leaves = asyncio.Event()
        task = ask(encoder, SLOW, leaves)
        await until(lambda: batches(folder))
        leaves.set()
        assert await task is None and encoder.load == 0
        (folder / "go").touch()
        return await ask(encoder, "next")

    assert asyncio.run(run())[1]["data"][0]["embedding"][0] == 4
    assert batches(folder) == ["wait", "next"]


def test_an_error_spares_the_process_and_a_crash_is_a_503(encoder, folder, capfd):
    async def run():
        for word, cause in (("raise", "IndexError: out of range"), ("nan", "not finite")):
            status, body = await ask(encoder, word)
            assert status == 500 and cause in body["error"]["message"] and not encoder.failure
        return [*await asyncio.gather(ask(encoder, "crash"), ask(encoder, SLOW))]

    for status, body in asyncio.run(run()):
        assert status == 503 and "exit status 3" in body["error"]["message"]
    assert encoder.failure and encoder.load == 0
    assert capfd.readouterr() == ("", "")


def test_abort_ends_running_and_waiting_requests(encoder, folder):
    async def run():
        tasks = [ask(encoder, SLOW), ask(encoder, SLOW)]
        await until(lambda: batches(folder))
        encoder.abort(Refusal("shutting down", status=503))
        return await asyncio.gather(*tasks)

    assert asyncio.run(run()) == [describe(Refusal("shutting down", status=503))] * 2


@posix_only
def test_the_process_ignores_signals_for_the_server_and_its_loss_shows_at_once(encoder):
    async def run():
        return await ask(encoder, "text")

    pid = encoder._library.pid
    assert os.getpgid(pid) != os.getpgid(0)
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    assert asyncio.run(run())[0] == 200
    os.kill(pid, signal.SIGKILL)
    assert "signal 9" in str(eventually(lambda: encoder.failure))
    assert asyncio.run(run())[0] == 503


def test_a_print_as_python_starts_does_no_harm_and_closing_ends_it(folder, monkeypatch):
    (folder / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    with closing(load(folder)) as loaded:
        assert (loaded.longest, loaded.dimensions) == (200, 4096)
        assert is_running(loaded._library.pid)
    assert not is_running(loaded._library.pid)


def test_a_failed_load_names_its_cause_but_no_path(folder):
    (folder / "broken").touch()
    with pytest.raises(ModelError) as caught:
        load(folder)
    assert str(caught.value) == "OSError: cannot read mini/model.safetensors"


def test_a_busy_process_does_not_outlive_a_killed_server(folder):
    code = (
        "import sys; from hotcold.system.remote import RemoteObject\n"
        "remote = RemoteObject('tiny_encoders:StandIn', (sys.argv[1], 1), {})\n"
        "print(remote.pid, flush=True); remote.call('encode', ['wait'])"
    )
    with subprocess.Popen([sys.executable, "-c", code, folder], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        eventually(lambda: batches(folder))
        assert is_running(pid)
        parent.kill()
    eventually(lambda: not is_running(pid))
