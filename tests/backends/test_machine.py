import os
import subprocess
import sys

import pytest

from hotcold.machine import default_threads

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNT = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


@pytest.fixture
def threads(tmp_path, monkeypatch):
    """The default on a Linux machine with the given files and two threads a core."""

    def run(files, cores=16, allowed=32):
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
        for cpu in range(2 * cores):
            name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            files[name] = f"{cpu % cores},{cpu % cores + cores}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return default_threads(tmp_path)

    return run


def v2(group, limits):
    files = {f"sys/fs/cgroup/{folder}/cpu.max": text for folder, text in limits.items()}
    return files | {"proc/self/cgroup": f"0::{group}", "proc/self/mountinfo": V2_MOUNT}


def v1(group, top, quotas):
    files = {
        "proc/self/cgroup": f"5:cpuset:/other\n4:cpu,cpuacct:{group}\n0::/",
        "proc/self/mountinfo": V1_MOUNT.format(top),
    }
    for folder, quota in quotas.items():
        files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us"] = str(quota)
        files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us"] = "100000"
    return files


@pytest.mark.parametrize(
    ("cores", "allowed", "expected"), [(16, 32, 16), (16, 3, 3), (0, 6, 6)], ids=str
)
def test_cores_and_affinity(threads, cores, allowed, expected):
    assert threads({}, cores, allowed) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (v2("/", {".": "250000 100000"}), 2),
        (v2("/", {".": "50000 100000"}), 1),
        (v2("/", {".": "max 100000"}), 16),
        (v2("/", {".": "6400000 100000"}), 16),
        (v2("/a/b", {"a": "150000 50000", "a/b": "max 100000", "c": "100000 100000"}), 3),
        (v2("/a/b", {"a": "800000 100000", "a/b": "400000 100000"}), 4),
        (v2("/", {".": "100000 0"}), 16),
        (v2("/", {".": "nonsense"}), 16),
        (v1("/", "/", {".": -1}), 16),
        (v1("/a/b", "/", {".": -1, "a": 250000, "a/b": -1, "other": 100000}), 2),
        (v1("/docker/1f", "/docker/1f", {".": 300000}), 3),
        (v1("/docker/1f/job", "/docker/1f", {".": 800000, "job": 500000}), 5),
        (v1("/", "/docker/1f", {".": 300000}), 3),
        ({"proc/self/cgroup": "nonsense", "proc/self/mountinfo": "nonsense"}, 16),
    ],
)
def test_quota(threads, files, expected):
    assert threads(files) == expected


@pytest.mark.parametrize(
    ("system", "sysctl", "expected"),
    [
        ("darwin", {"hw.perflevel0.physicalcpu": b"8\n", "hw.physicalcpu": b"12\n"}, 8),
        ("darwin", {"hw.physicalcpu": b"4\n"}, 4),
        ("darwin", {}, 12),
        ("win32", {}, 6),
    ],
)
def test_other_systems(tmp_path, monkeypatch, system, sysctl, expected):
    def check_output(command, **_):
        if command[-1] not in sysctl:
            raise subprocess.CalledProcessError(1, command)
        return sysctl[command[-1]]

    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(subprocess, "check_output", check_output)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert default_threads(tmp_path) == expected


def test_this_machine():
    assert 1 <= default_threads() <= os.cpu_count()
