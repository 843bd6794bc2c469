import mmap
import os
import struct
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from platforms import linux_only, windows_only

from hotcold.system import memory
from hotcold.system.cores import _windows_cores, default_threads
from hotcold.system.memory import free_memory_bytes, memory_bytes, own_memory_bytes

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNT = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


def having(size):
    """What psutil says of an idle machine."""
    return SimpleNamespace(total=size, available=size)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def threads(tmp_path, monkeypatch):
    """The default on a Linux machine with the given files and two threads a core."""

    def run(files, cores=16, allowed=32):
        monkeypatch.setattr(sys, "platform", "linux")
        cpus = set(range(allowed) if isinstance(allowed, int) else allowed)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus, raising=False)
        for cpu in range(2 * cores):
            name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            files[name] = f"{cpu % cores},{cpu % cores + cores}"
        write(tmp_path, files)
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


def cpu_files(name, texts):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": text for cpu, text in enumerate(texts)}


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [(range(20), 6), ([0, 1, 2, 3, 12, 13], 2), (range(12, 20), 8), ([19], 1)],
    ids=["all", "some of each", "only efficiency cores", "one"],
)
@pytest.mark.parametrize("listed", ["12-19", "12-15,16,17-19"])
def test_intels_efficiency_cores_are_left_out(threads, listed, allowed, expected):
    siblings = [f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(12)] + [*range(12, 20)]
    files = cpu_files("topology/thread_siblings_list", siblings)
    assert threads(files | {"sys/devices/cpu_atom/cpus": listed}, 0, allowed) == expected


@pytest.mark.parametrize(
    ("capacities", "expected"),
    [
        ([414] * 4 + [1024] * 4, 4),
        ([280] * 3 + [811] * 4 + [1024], 5),
        ([1024] * 6 + [1002] * 2, 8),
        (["nonsense"] * 8, 8),
    ],
    ids=["two kinds", "three kinds", "one kind", "unreadable"],
)
def test_arms_little_cores_are_left_out(threads, capacities, expected):
    files = cpu_files("topology/thread_siblings_list", range(8))
    assert threads(files | cpu_files("cpu_capacity", capacities), 0, 8) == expected


@pytest.mark.parametrize(
    ("version", "limits", "expected"),
    [
        (1, {".": 9223372036854771712, "a": 3 << 20, "a/b": 5 << 20, "cpu": 1 << 20}, 3 << 20),
        (1, {".": 9223372036854771712}, 8 << 30),
        (2, {"a": "max", "a/b": 5 << 20}, 5 << 20),
        (2, {"a/b": "max"}, 8 << 30),
    ],
)
def test_memory_is_the_least_limit_above_the_process(
    tmp_path, monkeypatch, version, limits, expected
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: having(8 << 30))
    if version == 1:
        groups, name = "7:memory:/a/b\n4:cpu,cpuacct:/cpu\n0::/", "memory/{}/memory.limit_in_bytes"
        mounts = (
            V1_MOUNT.format("/")
            + "\n38 36 0:34 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
        )
    else:
        groups, name, mounts = "0::/a/b", "{}/memory.max", V2_MOUNT
    write(tmp_path, {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts})
    write(tmp_path / "sys/fs/cgroup", {name.format(group): n for group, n in limits.items()})
    assert memory_bytes(tmp_path) == expected


@pytest.mark.parametrize(
    ("levels", "physical", "expected"),
    [
        ({"Performance": 8, "Efficiency": 4}, 12, 8),
        ({"Super": 2, "Performance": 4, "Efficiency": 6}, 12, 6),
        ({"Super": 4, "Performance": 6}, 10, 10),
        ({}, 4, 4),
        ({}, None, 12),
    ],
)
def test_macos(tmp_path, monkeypatch, levels, physical, expected):
    lines = [f"hw.physicalcpu: {physical}"] if physical else []
    lines += [f"hw.nperflevels: {len(levels)}"] if levels else []
    for number, (name, cores) in enumerate(levels.items()):
        lines += [
            f"hw.perflevel{number}.name: {name}",
            f"hw.perflevel{number}.physicalcpu: {cores}",
        ]
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="\n".join(lines))
    )
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    assert default_threads(tmp_path) == expected


def core_records(*kinds, padding=0):
    """Windows' SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core. A kind has a number of cores,
    their EfficiencyClass, and the CPUs of each."""
    records, first = b"", 0
    for cores, efficiency_class, cpus in kinds:
        for _ in range(cores):
            group, bit = divmod(first, 64)
            affinity = struct.pack("<QH6x", (2**cpus - 1) << bit, group)
            core = struct.pack("<BB20xH", cpus > 1, efficiency_class, 1) + affinity + bytes(padding)
            records += struct.pack("<II", 0, 8 + len(core)) + core
            first += cpus
    return records


ALL = 2**64 - 1
HYBRID = core_records((6, 1, 2), (8, 0, 1))


@pytest.mark.parametrize(
    ("records", "group", "allowed", "expected"),
    [
        pytest.param(core_records((8, 0, 2)), 0, ALL, 8, id="two threads a core"),
        pytest.param(core_records((6, 0, 1), padding=16), 0, ALL, 6, id="longer records"),
        pytest.param(HYBRID, 0, ALL, 6, id="hybrid"),
        pytest.param(HYBRID, 0, 0b11_0000_0000_0111, 2, id="some of each"),
        pytest.param(HYBRID, 0, 0xFF << 12, 8, id="only efficiency cores"),
        pytest.param(core_records((8, 1, 1), (6, 2, 1), (2, 0, 1)), 0, ALL, 6, id="three kinds"),
        pytest.param(core_records((4, 1, 2), (8, 0, 2)), 0, ALL, 12, id="compact cores"),
        pytest.param(core_records((48, 0, 2)), 0, ALL, 32, id="first group"),
        pytest.param(core_records((48, 0, 2)), 1, ALL, 16, id="second group"),
    ],
)
def test_windows(records, group, allowed, expected):
    assert _windows_cores(records, group, allowed) == expected


@windows_only
def test_windows_own_records_give_its_cores_and_the_affinity():
    from hotcold.system.machine_windows import affinity, core_records

    assert len(core_records()) == 48 * psutil.cpu_count(logical=False)
    assert affinity()[1] == sum(1 << cpu for cpu in psutil.Process().cpu_affinity())


def test_this_machine():
    assert 1 <= default_threads() <= os.cpu_count()


def test_free_memory_is_the_least_of_the_machine_s_and_the_cgroup_s(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: having(4000 * 1024))
    assert free_memory_bytes(tmp_path) == 4000 * 1024
    group = {"max": 3000, "current": 2500, "stat": "active_file 300\ninactive_file 200"}
    files = {f"sys/fs/cgroup/memory.{name}": text for name, text in group.items()}
    write(tmp_path, files | v2("/", {}))
    assert free_memory_bytes(tmp_path) == 1000  # the page cache counts as free


@pytest.mark.parametrize(
    ("page_files", "expected"),
    [
        ([r"?:\pagefile.sys"], 9000),
        ([r"C:\pagefile.sys 16 16", r"D:\pagefile.sys 0 0"], 9000),
        ([r"C:\pagefile.sys 1024 1024"], 4000),
        ([""], 4000),
        ([], 4000),
    ],
    ids=["default", "one of two grows", "fixed", "turned off", "none"],
)
def test_the_commit_limit_counts_unless_windows_raises_it(
    tmp_path, monkeypatch, page_files, expected
):
    windows = SimpleNamespace(page_files=lambda: page_files, committable_bytes=lambda: 4000)
    monkeypatch.setattr(memory, "machine_windows", windows, raising=False)
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: having(9000))
    assert free_memory_bytes(tmp_path) == expected


def test_this_machine_s_memory_and_the_mapped_pages_in_ours(tmp_path):
    size = 32 << 20
    (tmp_path / "file").write_bytes(bytes(size))
    with (tmp_path / "file").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        before = own_memory_bytes()
        assert not any(mapping[:: mmap.PAGESIZE])
        assert own_memory_bytes() - before > size // 2
    assert 0 < free_memory_bytes() <= memory_bytes()


@linux_only
def test_a_service_that_cannot_see_meminfo_still_knows_its_memory(tmp_path, monkeypatch):
    total = psutil.virtual_memory().total
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert memory_bytes(tmp_path) == pytest.approx(total, rel=0.05)
    assert free_memory_bytes(tmp_path) == memory_bytes(tmp_path) * 3 // 4


@linux_only
def test_its_own_memory_is_found_where_its_id_is_anothers_in_proc(monkeypatch):
    own = memory.own_memory_bytes()
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert memory.own_memory_bytes() == pytest.approx(own, rel=0.1)
