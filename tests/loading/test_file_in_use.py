"""What may happen to a packed file while a model runs on it."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from budgets import budget_for, count_only_the_model
from commands import PATIENCE
from platforms import WINDOWS, posix_only
from servers import stepped
from small_mixtures import small_mixture

import hotcold
from hotcold.system.files import OpenFile

OVERWRITTEN = "mine.hotcold was overwritten while in use"


@pytest.fixture
def path(tiny_packed, tmp_path):
    path = shutil.copyfile(tiny_packed, tmp_path / "mine.hotcold")
    os.utime(path, (0, 0))  # so that a write shows, however coarse the file system's clock is
    return path


def reply(llm):
    return llm.generate([5, 6], 4, ignore_eos=True).token_ids


def with_a_smaller_file(path):
    path.write_bytes(b"another model")


def with_a_larger_file(path):
    path.write_bytes(b"\xff" * 2 * path.stat().st_size)


def in_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\x55" * 4096)


def keeping_size_and_time(path):
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, (0, 0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the step that reads nonsense
@pytest.mark.parametrize("during_a_step", [False, True])
@pytest.mark.parametrize(
    "overwrite",
    [
        in_the_middle,
        *(  # Windows lets nobody empty a mapped file
            pytest.param(emptying, marks=posix_only)
            for emptying in (with_a_smaller_file, with_a_larger_file, keeping_size_and_time)
        ),
    ],
)
def test_an_overwritten_file_is_named_and_gives_no_more_tokens(path, overwrite, during_a_step):
    llm = hotcold.load(path, threads=2, device="cpu")
    stream = llm.stream([5, 6], 50, ignore_eos=True)
    next(stream)
    known, transformer = stream.result.token_ids[:], llm.loaded.transformer
    step = transformer.step
    if during_a_step:
        transformer.step = lambda chunks: overwrite(path) or step(chunks)
    else:
        overwrite(path)
    for use in (stream.finish, lambda: reply(llm), lambda: llm.logits([5], 1)):
        with pytest.raises(hotcold.Error, match=OVERWRITTEN):
            use()
    assert stream.result.token_ids == known


@posix_only
def test_touching_moving_replacing_and_deleting_it_change_nothing(path):
    llm, moved = hotcold.load(path, threads=1, device="cpu"), path.with_name("moved")
    expected = reply(llm)
    for act in (path.touch, lambda: path.chmod(0o400), lambda: path.rename(moved), moved.unlink):
        act()
        assert reply(llm) == expected
    with_a_smaller_file(path)  # another file, under the old name
    assert reply(llm) == expected


def test_health_and_every_request_tell_of_it(path):
    with stepped(path) as server:
        running = server.begin("/v1/completions", {"prompt": [5], "ignore_eos": True})
        server.stepper.reach(2)
        assert server.json("/health") == {"status": "ok"}
        (in_the_middle if WINDOWS else with_a_smaller_file)(path)
        status, message = server.refusal("/health")
        assert status == 503 and message.startswith(OVERWRITTEN)
        server.stepper.let_go()
        response = running.getresponse()
        assert (response.status, json.load(response)["error"]["message"]) == (503, message)
        running.close()
        assert server.refusal("/v1/completions", {"prompt": "Hi", "stream": True}) == (503, message)


@posix_only
def test_a_bus_error_in_other_memory_still_ends_the_process(path, tmp_path):
    program = """
import mmap, resource, sys, hotcold
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
llm = hotcold.load(sys.argv[1], threads=1, device="cpu")
with open(sys.argv[2], "w+b") as file:
    file.truncate(4096)
    mapping = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapping[0]
"""
    command = [sys.executable, "-c", program, path, tmp_path / "other"]
    assert subprocess.run(command, timeout=PATIENCE).returncode == -signal.SIGBUS


def test_health_tells_of_a_failed_read_under_a_ram_budget(path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    count_only_the_model(monkeypatch)
    small_mixture().save(path)
    llm = hotcold.load(path, 1, 64, device="cpu", ram_budget=budget_for(path, 0, 64))
    with stepped(llm) as server:
        server.stepper.let_go()
        request = "/v1/completions", {"prompt": [5, 6], "max_tokens": 4, "ignore_eos": True}
        timings = server.json(*request)["timings"]
        assert 0 < timings["disk_bytes"] <= server.metric("disk_bytes_total")
        assert server.metric("weight_lookups_total", "miss") and server.metric(
            "weight_bytes", "disk"
        )
        monkeypatch.setattr(OpenFile, "read", fail)
        status, message = server.refusal(*request)
        assert status == 503 and f"{path.name} cannot be read" in message
        assert server.refusal("/health") == (503, message)
