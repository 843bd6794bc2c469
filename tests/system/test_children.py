"""The process with limits, and the one that holds a remote object."""

import os
import subprocess
import venv
from pathlib import Path

import pytest
from platforms import windows_only

import hotcold
from hotcold.system.child import Limits, call_in_child
from hotcold.system.remote import ProcessLost, RemoteObject

LIMITS = Limits(memory=100 << 20, stack=1536 << 10, call_seconds=60, total_seconds=60)
DEEDS = """
import ctypes, hashlib, os, sys, time

def do(deed):
    if deed == "spin":
        hashlib.pbkdf2_hmac("sha256", b"", b"", 10**8)  # native code, for tens of seconds
    elif deed == "fill":
        held = [time.sleep(0.002) or b"x" * (1 << 20) for _ in range(200)]
    elif deed == "sleep":
        time.sleep(0.4)
    elif deed == "abort":
        os.abort()
    elif deed == "raise":
        raise MemoryError
    elif deed == "stack":
        ends = ctypes.c_size_t(), ctypes.c_size_t()
        ctypes.windll.kernel32.GetCurrentThreadStackLimits(*map(ctypes.byref, ends))
        return str(ends[1].value - ends[0].value)
    return deed
"""


@pytest.fixture
def do(tmp_path, monkeypatch):
    (tmp_path / "deeds.py").write_text(DEEDS)
    (tmp_path / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda *deeds, **limits: call_in_child("deeds:do", deeds, LIMITS._replace(**limits))


@pytest.mark.parametrize(
    ("deed", "limits"),
    [("spin", {"call_seconds": 0.2}), ("fill", {}), ("abort", {}), ("raise", {})],
)
def test_a_call_that_ends_the_process_keeps_the_results_before_it(do, deed, limits):
    assert do("é\r\n中", deed, "never", **limits) == ["é\r\n中", None]


def test_llguidance_lets_the_watching_thread_run():
    slow = "start: /" + r"\p{L}" * 50_000 + "/"
    limits = LIMITS._replace(memory=4 << 30, stack=256 << 20, call_seconds=0.02)
    assert call_in_child("llguidance:LLMatcher.validate_grammar", [slow], limits) == [None]


def test_calls_within_their_limits_are_left_alone(do):
    assert do("fill", memory=400 << 20) == ["fill"]
    assert do("sleep", call_seconds=0.3) == ["sleep"]  # which takes no CPU time


def test_no_call_begins_after_the_total_time(do):
    assert do("one", "two", total_seconds=-1) == ["one"]


def test_a_process_that_cannot_start_blames_no_text():
    with pytest.raises(RuntimeError, match="No module named 'nowhere'"):
        call_in_child("nowhere:do", ["text"], LIMITS)


@windows_only
def test_the_stack_is_smaller_than_any_that_python_gives(do):
    assert LIMITS.stack - (64 << 10) <= int(do("stack")[0]) <= LIMITS.stack


def test_killing_a_remote_object_ends_its_calls():
    remote = RemoteObject("importlib:import_module", ("os",), {"WORD": "é"})
    assert (remote.call("getpid"), remote.call("getenv", "WORD")) == (remote.pid, "é")
    assert remote.call("fsencode", "\r\n\x1a") == b"\r\n\x1a"  # the pipes are binary
    remote.kill()
    with pytest.raises(ProcessLost, match="signal 9|exit status 1$"):
        remote.call("getpid")
    remote.close()


@windows_only
def test_a_virtual_environment_s_launcher_is_passed_by_and_its_packages_kept(tmp_path):
    venv.create(tmp_path)
    (tmp_path / "Lib/site-packages/only_here.py").write_text("from os import getpid")
    code = (
        "import sys; sys.path.append(sys.argv[1]); from hotcold.system.remote import RemoteObject\n"
        "remote = RemoteObject('importlib:import_module', ('only_here',), {})\n"
        "print(remote.pid, remote.call('getpid'))"
    )
    command = [tmp_path / "Scripts/python.exe", "-c", code, Path(hotcold.__file__).parents[1]]
    known, real = subprocess.check_output(command).split()
    assert known == real
