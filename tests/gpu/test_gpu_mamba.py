"""The Mamba-2 kernels against NumPy, and through Triton's compiler."""

import os
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gpu_parts import new_device
from test_gpu_compiler import compiled_for, kept_between_runs  # noqa: F401 (a fixture)
from test_mamba_kernels import problem

from hotcold.backends import reference_mamba
from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.device import tiles_for
from hotcold.backends.gpu.mamba import GpuMamba
from hotcold.parts.mamba import MambaSpec

NANO = MambaSpec(2688, heads=64, head_dim=64, groups=8, state_size=128, taps=4, norm_eps=1e-5)
SPECS = {
    "uneven tiles": replace(NANO, heads=4, head_dim=24, groups=2, state_size=24),
    "limited steps": replace(
        NANO, heads=2, head_dim=8, groups=1, state_size=8, taps=2, least_step=0.05, most_step=0.5
    ),
}


def table_of(tokens, runs, after):
    """`runs` maps each run's first token to the slot that it starts from, and `after` a token to
    the slot that is filled after it."""
    table = columns.blank(tokens)
    for first, before in runs.items():
        table[first:, columns.FIRST], table[first:, columns.BEFORE] = first, before
    table[list(after), columns.AFTER] = list(after.values())
    return table


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_sequences_snapshots_and_a_replay_match_numpy(spec):
    device, (vectors, x, rates) = new_device(), problem(spec, tokens=14)
    # Tokens 0 to 4 are a step. In the next, 5 to 9 go on from them, 10 to 12 start another
    # sequence, and 13 is padding. Then 5 and 6 alone are run again.
    first = table_of(5, runs={0: -1}, after={4: 0})
    second = table_of(9, runs={0: 0, 5: -1}, after={0: 1, 4: 2, 7: 3})
    second[:5, columns.KEPT], second[8] = range(3, 8), columns.blank(9)[8]
    again = table_of(2, runs={0: 0}, after={1: 4})
    with device.working():
        mamba = GpuMamba(device.arena(1 << 20), spec, vectors, slots=5)
        both, out = device.upload(np.hstack([x, rates])), device.empty((14, spec.values))
        for part, table in ((slice(5), first), (slice(5, 14), second)):
            inputs, steps = both[part, : -spec.rates], both[part, -spec.rates :]
            mamba.run(inputs, steps, device.upload(table), out[part])
        mamba.replay(3, device.upload(again))
        out, states = device.download(out), device.download(mamba.states)

    tokens_by_slot = slice(5), slice(6), slice(10), slice(10, 13), slice(7)
    for state, part in zip(states, tokens_by_slot, strict=True):
        truth = np.empty_like(out[part])
        snapshot = reference_mamba.recur(spec, vectors, x[part], rates[part], None, truth)
        np.testing.assert_allclose(out[part], truth, atol=2e-5, rtol=1e-4)
        np.testing.assert_allclose(state, np.concatenate(snapshot, axis=None), atol=2e-5, rtol=1e-4)
    assert np.isfinite(out).all()


def test_a_wide_group_with_small_steps_matches_numpy():
    spec = replace(NANO, heads=9, head_dim=128, groups=1, state_size=8)
    device, (vectors, x, rates) = new_device(), problem(spec)
    x, rates = x[:1], np.linspace(-12, -1, 9, dtype=np.float32)[None]
    vectors["mamba.step_bias"][:] = 0
    with device.working():
        mamba = GpuMamba(device.arena(1 << 20), spec, vectors, slots=1)
        out, table = device.empty((1, spec.values)), table_of(1, runs={0: -1}, after={0: 0})
        mamba.run(device.upload(x), device.upload(rates), device.upload(table), out)
        out, state = device.download(out), device.download(mamba.states[0])
    truth = np.empty_like(out)
    snapshot = reference_mamba.recur(spec, vectors, x, rates, None, truth)
    np.testing.assert_allclose(out, truth, atol=2e-5, rtol=1e-4)
    np.testing.assert_allclose(state, np.concatenate(snapshot, axis=None), rtol=2e-5)


def launches_of(spec, capability):
    device, launches = new_device(), []
    device.tiles = tiles_for(divmod(capability, 10), 128)
    device.launch = lambda kernel, grid, *args, **options: launches.append((kernel, args, options))
    vectors, x, rates = problem(spec, tokens=10)
    with device.working():
        mamba, table = GpuMamba(device.arena(1 << 24), spec, vectors, 1), columns.blank(10)
        inputs = [device.upload(array) for array in (x, rates, table)]
        mamba.run(*inputs, device.empty((10, spec.values)))
        mamba.replay(0, inputs[-1])
    return launches


@pytest.mark.parametrize("capability", [75, 86, 89, 90, 120])
def test_its_kernels_compile_ahead_of_time_with_no_spills(capability, tmp_path):
    from triton import knobs

    launches = launches_of(NANO, capability)
    names = [kernel.__name__ for kernel, _, _ in launches]
    assert names == ["convolve", "scan", "gated_norm", "convolve", "scan"]
    if capability == 89 or os.environ.get("HOTCOLD_TEST_ALL_KERNELS"):
        launches += launches_of(replace(NANO, head_dim=80, groups=1, state_size=256), capability)
    else:
        launches = launches[:3]
    for kernel, args, options in launches:
        compiled, cubin = compiled_for(capability, kernel, args, options), tmp_path / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        spilled = int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
        assert not spilled and compiled.metadata.shared <= 64 << 10, (kernel.__name__, options)
        assert "tf32" not in compiled.asm["ptx"], "tensor cores round; the interpreter does not"
