"""A `prepare` that goes wrong harms nothing, and a packed file that went wrong is never run."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from commands import PATIENCE, call, save_small, spawn
from consoles import INTERRUPTIBLE, interrupt
from platforms import posix_only

import hotcold
from hotcold.formats.container import locked, resume_folder

# Waits for a line on stdin at the last moment before the new file takes its name.
PAUSING = """
import os, runpy, sys
def replace(old, new, replace=os.replace):
    if str(new).endswith(".hotcold"):
        print("paused", file=sys.stderr), sys.stdin.readline()
    replace(old, new)
os.replace = replace
runpy.run_module("hotcold", run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def good(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "q8.hotcold"
    return hotcold.prepare(folder, path, "q8", quiet=True).read_bytes()


@pytest.fixture
def target(good, tmp_path):
    """A good file of other settings, alone in its folder."""
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.hotcold").write_bytes(good)
    return tmp_path / "out" / "model.hotcold"


@pytest.fixture
def start(folder):
    """Starts a `prepare`, and returns it once it has said `until`."""
    with ExitStack() as stack:

        def start(*arguments, until="paused"):
            command = [sys.executable, "-c", PAUSING, "prepare", folder, "-t", "1", *arguments]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = stack.enter_context(
                subprocess.Popen(command, text=True, **pipes, **INTERRUPTIBLE)
            )
            stack.callback(process.kill)
            assert any(line.startswith(until) for line in process.stderr)
            return process

        yield start


def contents(folder):
    """A folder of unfinished work counts as True."""
    return {path.name: path.is_dir() or path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=posix_only)],
    ids=["Ctrl-C", "kill"],
)
def test_an_interruption_leaves_the_old_file_and_the_work(start, folder, target, good, number):
    process = start("-o", target)
    interrupt(process) if number == signal.SIGINT else process.terminate()
    assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 128 + number
    assert contents(target.parent) == {target.name: good, resume_folder(target).name: True}
    hotcold.prepare(folder, target, quiet=True)
    assert list(target.parent.iterdir()) == [target] and target.read_bytes() != good


@pytest.mark.parametrize("afterwards", ["run", "rm"])
def test_what_a_killed_prepare_left_is_listed_until_it_is_finished_or_removed(
    start, folder, home, afterwards, capsys
):
    process = start()
    process.kill()
    process.wait()
    assert "unfinished" in call(capsys, "list").out
    if afterwards == "run":
        status, _, err = call(capsys, "run", folder, "-p", "Hi", "-n", 2)
        assert status == 0 and "Preparing" in err
    else:
        assert call(capsys, "rm", folder).status == 0
    listed = {Path(model["path"]) for model in call(capsys, "list", "--json").json()}
    assert set((home / "models").iterdir()) == listed and len(listed) == (afterwards == "run")


@posix_only
def test_a_full_disk_leaves_the_old_file_and_the_work(folder, target, good):
    import resource

    def limit():  # writes then fail part of the way through, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2,) * 2)

    done = spawn("prepare", folder, "-o", target, preexec_fn=limit)
    assert done.error().startswith(f"hotcold: cannot write {target}: File too large")
    assert contents(target.parent) == {target.name: good, resume_folder(target).name: True}


def test_the_second_of_two_waits_and_takes_the_firsts_file(start, folder, home):
    first, second = start(), start(until="Waiting")
    other = hotcold.prepare(folder, weights="f16", quiet=True)  # must spare the first's work
    (path, _), (same_path, err) = (p.communicate("\n", PATIENCE) for p in (first, second))
    assert (first.returncode, second.returncode) == (0, 0)
    assert path == same_path and "Preparing" not in err
    assert set((home / "models").iterdir()) == {Path(path.strip()), other}
    assert hotcold.load(path.strip()).generate("a", 2, ignore_eos=True).finish_reason == "length"


def test_a_waiter_takes_over_from_a_writer_that_is_killed(start, target, good):
    first, second = start("-o", target), start("-o", target, until="Waiting")
    first.kill()
    second.communicate("\n", PATIENCE)
    assert second.returncode == 0 and target.read_bytes() != good
    assert list(target.parent.iterdir()) == [hotcold.load(target).path]


def test_deleting_the_lock_file_never_lets_two_in(tmp_path):
    inside = threading.Lock()

    def enter(_):
        with locked(tmp_path / "file"):
            assert inside.acquire(blocking=False)
            time.sleep(0)
            inside.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enter, range(300)))
    assert not list(tmp_path.iterdir())


@posix_only
def test_a_running_model_survives_its_file_being_replaced(folder, target, good):
    llm = hotcold.load(target)
    before = llm.logits(range(20), 10)
    hotcold.prepare(folder, target, quiet=True)
    assert target.read_bytes() != good and (llm.logits(range(20), 10) == before).all()


def test_output_never_replaces_what_is_not_a_packed_model(folder, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("my notes")
    before = contents(folder)
    for output, cause in [
        (tmp_path / "notes.txt", "not a packed model"),
        (folder / "model.safetensors", "not a packed model"),
        (folder, "is a folder"),
        (tmp_path / "notes.txt" / "model.hotcold", "cannot write"),
        (tmp_path / ("n" * 300), "cannot write"),
    ]:
        line = call(capsys, "prepare", folder, "-o", output).error()
        assert cause in line and str(output) in line
    assert contents(folder) == before and contents(tmp_path) == {"notes.txt": b"my notes"}


def test_output_makes_its_folders_and_replaces_a_packed_model_of_any_name(folder, good, tmp_path):
    output = tmp_path / "new" / "folders" / "model.bin"
    first = hotcold.prepare(folder, output, quiet=True).read_bytes()
    hotcold.prepare(folder, output, "q8", quiet=True)
    assert first != good and contents(output.parent) == {"model.bin": good}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"more", "damaged"),
        (lambda data: flipped(data, len(data) - 1000), "damaged"),
        (lambda data: flipped(data, data.index(b"revision")), "damaged"),
        (lambda data: data[:-9000] + bytes(9000), "damaged"),
        (lambda data: b"<!DOCTYPE html><html></html>", "HTML"),
    ],
    ids=["empty", "cut header", "cut end", "longer", "weight", "header", "zeros", "page"],
)
def test_a_damaged_file_is_named(target, good, damage, cause, capsys):
    target.write_bytes(damage(good))
    line = call(capsys, "run", target, "-p", "Hi").error()
    assert str(target) in line and cause in line.replace(str(target), "")


def test_preparing_again_repairs_a_damaged_file(folder, target, good):
    target.write_bytes(flipped(good, len(good) - 1000))
    assert hotcold.prepare(folder, target, "q8", quiet=True).read_bytes() == good


def test_a_newer_format_asks_for_an_upgrade(target, good, capsys):
    end = 8 + int.from_bytes(good[:8], "little")
    header = json.loads(good[8:end])
    header["__metadata__"]["version"] = "99"
    target.write_bytes(good[:8] + json.dumps(header).encode().ljust(end - 8) + good[end:])
    line = call(capsys, "run", target, "-p", "Hi").error()
    assert "version 99" in line and "upgrade" in line
