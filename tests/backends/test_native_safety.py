"""No call from Python can crash the native module, and its threads behave."""

import gc
import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from platforms import posix_only

import hotcold
from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.rows.encode import quantized_rows
from hotcold.rows.widths import Widths

CPU = CpuBackend(2)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


NO_PLANE = ones(0, 0, dtype=np.uint8)
PLAIN = ones(0), ones(0), *[NO_PLANE] * 6  # what only rotated rows have


def new_rows():
    data, three = ones(64, 64, dtype=np.uint8), ones(8, 64, dtype=np.uint8)
    planes = *[NO_PLANE] * 4, three, NO_PLANE
    return _native.Rows("rotated", 70, data, ones(40), ones(128), *planes)


def rows_arguments(**changes):
    """32 even rows each of 8, 6 and 5 bits, 32 trellis rows each of 5, 4 and 3, and 8 of 2."""
    shapes = {"rows": (128, 96), "thin6": (32, 64), "thin5": (32, 32), "trellis5": (32, 128)}
    shapes |= {"trellis4": (32, 96), "trellis3": (32, 96), "trellis2": (8, 64)}
    data, *planes = (ones(*shape, dtype=np.uint8) for shape in (shapes | changes).values())
    return ["rotated", 130, data, ones(200), ones(192), *planes]


@pytest.mark.parametrize(
    "changes",
    [
        {"trellis5": (32, 96)},  # the bytes of another width
        {"trellis2": (8, 96)},
        {"trellis4": (31, 96), "trellis3": (33, 96)},  # a width ends within a group
        {"trellis3": (16, 96), "trellis2": (24, 64)},
        {"trellis5": (160, 128)},  # more trellis rows than rows
        {"trellis2": (232, 64)},
        {"trellis5": (0, 0), "trellis4": (0, 0)},  # more even rows than are stored
        {"rows": (0, 0)},
        {"thin6": (64, 64)},  # low bits for trellis rows
        {"trellis5": (64, 128)},
    ],
    ids=str,
)
def test_planes_that_contradict_each_other_are_refused(changes):
    with pytest.raises(ValueError, match="plane|whole groups|low bits"):
        _native.Rows(*rows_arguments(**changes))


def test_only_rotated_rows_have_trellis_planes():
    with pytest.raises(ValueError, match="only rotated rows"):
        data = ones(32, 128, dtype=np.uint8)
        _native.Rows("f16", 64, data, *PLAIN[:-1], ones(32, 32, dtype=np.uint8))


@pytest.mark.parametrize(("bits", "columns"), [(1, 64), (6, 64), (-1, 64), (2, 96), (2, 0)])
def test_the_encoder_refuses_other_widths_and_unpadded_rows(bits, columns):
    with pytest.raises(ValueError):
        CPU.native.encode(bits, ones(2, columns), ones(2, 32, dtype=np.uint8), ones(2))


def site_arguments():
    return [new_rows(), np.arange(40, dtype=np.int32), ones(40), ones(40), ones(70)]


def calls():
    """Each entry point with arguments that it accepts."""
    native, rows, site = CPU.native, new_rows(), _native.Site(*site_arguments())
    cache = ones(2, 1, 2, 32 * 8, dtype=np.uint16)
    narrow = ones(2, 1, 2, 32 * 12, dtype=np.int8)
    return {
        "Rows": (_native.Rows, rows_arguments()),
        "Site": (_native.Site, site_arguments()),
        "axpy": (native.axpy, [rows, ones(3, 40), ones(3, 70)]),
        "matmul": (native.matmul, [rows, ones(3, 40), ones(3, 70)]),
        "dot": (native.dot, [rows, ones(3, 70), ones(3, 40, dtype=bool), ones(3, 40), ones(40)]),
        "encode": (native.encode, [3, ones(3, 128), ones(3, 64, dtype=np.uint8), ones(3)]),
        "project": (
            native.project,
            [site, ones(3, 40), 0.5, 1.0, ones(3, dtype=bool), ones(3, 70), False],
        ),
        "attend": (native.attend, [ones(3, 32), ones(4), cache, 61, ones(3, 16)]),
        "attend, q8": (native.attend, [ones(3, 32), ones(4), narrow, 61, ones(3, 16)]),
        "look_up": (native.look_up, [rows, [39, 0], ones(2, 70)]),
        "norm": (native.norm, [ones(3, 9), ones(9), ones(9), 0.1, ones(3, 9)]),
        "activate": (native.activate, [ones(3, 9), ones(3, 9), "relu", 0.0, ones(3, 9)]),
    }


@pytest.mark.parametrize("name", calls())
def test_an_array_that_is_short_on_any_axis_is_refused(name):
    function, arguments = calls()[name]
    function(*arguments)
    for index, argument in enumerate(arguments):
        for axis in range(getattr(argument, "ndim", 0)):
            changed = list(arguments)
            changed[index] = np.delete(argument, 0, axis)
            with pytest.raises(ValueError):
                function(*changed)


@pytest.mark.parametrize("index", [-1, 40, 2**31 - 1])
def test_an_input_index_out_of_range_is_refused(index):
    arguments = site_arguments()
    arguments[1][7] = index
    with pytest.raises(ValueError, match="out of range"):
        _native.Site(*arguments)


def test_a_site_outlives_its_arrays_and_ignores_later_changes_to_its_order():
    arguments, outs = site_arguments(), [ones(1, 70), ones(1, 70)]
    site, x = _native.Site(*arguments), np.arange(40, dtype=np.float32)[None]
    CPU.native.project(site, x, 0, 1, ones(1, dtype=bool), outs[0], False)
    arguments[1][:] = 10**9
    del arguments
    gc.collect()
    CPU.native.project(site, x, 0, 1, ones(1, dtype=bool), outs[1], False)
    assert np.array_equal(*outs)


@pytest.mark.parametrize("start", [62, 2**31, 2**64 - 1, -1])
def test_attention_stays_inside_its_cache(start):
    attend, arguments = calls()["attend"]
    with pytest.raises((ValueError, TypeError)):
        attend(*arguments[:3], start, arguments[4])


def test_an_output_that_cannot_be_written_in_place_is_refused():
    frozen = ones(3, 70)
    frozen.flags.writeable = False
    for out in (frozen, ones(3, 140)[:, ::2], ones(3, 70, dtype=np.float64)):
        with pytest.raises(TypeError):
            CPU.native.axpy(new_rows(), ones(3, 40), out)


def test_transposed_q4_0_needs_whole_groups_and_cannot_be_dotted():
    with pytest.raises(ValueError, match="whole groups"):
        _native.Rows("q4_0_t", 64, ones(35, 32, dtype=np.uint8), *PLAIN)
    rows = _native.Rows("q4_0_t", 64, ones(36, 32, dtype=np.uint8), *PLAIN)
    with pytest.raises(ValueError, match="only be summed"):
        CPU.native.dot(rows, ones(1, 64), None, ones(1, 32))


sizes = st.sampled_from([0, 1, 2, 3, 4, 8, 16, 32, 40, 64, 70, 72, 128, 256])
arrays = st.builds(
    np.full,
    st.lists(sizes, max_size=2),
    st.sampled_from([0, 1, 127]),
    st.sampled_from([np.float32, np.uint8, np.uint16, np.int32, bool]),
)


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(calls())), st.data())
def test_arbitrary_arguments_raise_or_run_and_leave_the_pool_working(name, data):
    function, arguments = calls()[name]
    for index in data.draw(st.sets(st.integers(0, len(arguments) - 1), min_size=1, max_size=2)):
        arguments[index] = data.draw(arrays | st.integers() | st.floats() | st.none())
    with suppress(ValueError, TypeError):
        function(*arguments)
    assert CPU.native.read(ones(4, 64)) == 256


def product(cpu):
    matrix = np.random.default_rng(0).random((512, 512), "f4")
    rows = cpu.load_rows(quantized_rows(matrix, Widths(eight=32, four=480)))
    return lambda: cpu.dot(rows, ones(64, 512))


def test_calls_from_several_threads_take_turns():
    run = product(CpuBackend(8))
    expected = run()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: np.array_equal(run(), expected), range(200)))


def test_other_python_threads_run_during_a_kernel():
    x, out, seen = ones(4096, 2048), ones(4096, 2048), threading.Event()
    go = threading.Event()
    watcher = threading.Thread(target=lambda: go.wait() and seen.set())
    interval = sys.getswitchinterval()
    watcher.start()
    sys.setswitchinterval(1000)  # so that only a released GIL lets the watcher run
    try:
        go.set()
        for _ in range(200):
            CPU.native.activate(x, x, "silu", 0, out)
            if seen.is_set():
                break
        assert seen.is_set()
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


def run_python(script, *launcher):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    environment.pop("OPENBLAS_CORETYPE", None)
    command = [*launcher, sys.executable, "-c", script]
    return subprocess.check_output(command, env=environment, text=True, timeout=300)


FENCED = """
import ctypes, mmap, numpy as np
from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.parts.common.weights import Cutoff, Site
from hotcold.rows import trellis
from hotcold.rows.rotated import Rotated

# Only the middle page can be read. The rows touch its start, or its end.
PAGE = 1 << 16
memory = np.frombuffer(mmap.mmap(-1, 3 * PAGE), np.uint8)
memory[:] = np.random.default_rng(0).integers(0, 256, len(memory))
for start in (0, 2 * PAGE):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), PAGE, 0)

for cpu in (CpuBackend(1, kernels) for kernels in _native.instruction_sets()):
    for bits, length in ((b, n) for b in trellis.BITS for n in range(64, 640, 64)):
        size, x = trellis.plane_bytes(length, bits), np.ones((5, length), "f4")
        for first in (PAGE, 2 * PAGE - 5 * size):
            data, scales = memory[first : first + 5 * size].reshape(5, size), np.ones(5, "f4")
            tensors = {f"trellis{bits}": data, "scales": scales, "columns": x[0]}
            rows = Rotated.of_tensors(length, tensors)
            for method in ("sparse", "dense", "shared"):
                cpu.native.use(method)
                cpu.dot(cpu.load_rows(rows), x)
                site = cpu.load_site(Site.of(rows))
                cpu.project(site, np.ones((2, 5), "f4"), Cutoff(0), np.ones(2, bool))
            cpu.native.encode(bits, x, data, scales)
print("done")
"""


@posix_only
def test_no_kernel_reads_before_or_after_trellis_rows():
    assert run_python(FENCED) == "done\n"


POOL = """
import os, time, numpy as np
from hotcold.backends.cpu import CpuBackend
cpu, x = CpuBackend(8), np.ones((64, 64), "f4")
cpu.native.read(x)
time.sleep(0.5)
"""


def test_an_idle_pool_sleeps_and_wakes():
    script = (
        "t = time.process_time(); time.sleep(1); print(time.process_time() - t, cpu.native.read(x))"
    )
    used, total = map(float, run_python(POOL + script).split())
    assert used < 0.05  # one spinning thread would use about a second
    assert total == 4096


@posix_only
def test_a_forked_child_can_use_and_free_the_pool():
    script = """
if os.fork() == 0:
    total = cpu.native.read(x)
    del cpu
    os._exit(total != 4096)
print(os.wait()[1])
"""
    assert run_python(POOL + script) == "0\n"


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-user to emulate an x86 processor without AVX",
)
def test_a_processor_without_avx_gets_the_portable_kernels(tiny_packed, monkeypatch):
    script = f"""
import hotcold
from hotcold.backends import _native
print(_native.instruction_sets(), hotcold.load({str(tiny_packed)!r}).generate("A few", 6).token_ids)
"""
    monkeypatch.setenv("HOTCOLD_KERNELS", "portable")
    expected = hotcold.load(tiny_packed).generate("A few", 6).token_ids
    monkeypatch.delenv("HOTCOLD_KERNELS")
    assert run_python(script, "qemu-x86_64", "-cpu", "Nehalem") == f"['portable'] {expected}\n"
