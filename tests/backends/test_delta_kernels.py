"""The gated delta rule on every instruction set that this processor has, against NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.parts.delta import DeltaSpec

TOKENS = 50
SPECS = {
    "published": DeltaSpec(8, key_heads=2, value_heads=6, key_dim=128, value_dim=128, taps=4),
    "uneven strips": DeltaSpec(8, key_heads=3, value_heads=3, key_dim=24, value_dim=56, taps=7),
    "no history": DeltaSpec(8, key_heads=1, value_heads=2, key_dim=8, value_dim=8, taps=1),
}


def problem(spec):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    weights = {name: normal(*shape) for name, shape in spec.vectors.items()}
    weights["delta.decay_scale"] = -np.geomspace(1e-3, 30, spec.value_heads, dtype=np.float32)
    rates = 2 * normal(TOKENS, 2 * spec.value_heads)
    rates[7], rates[9] = 200, -200  # past the range of exp
    return weights, normal(TOKENS, spec.channels + spec.values), rates


def run(backend, spec, cuts=()):
    weights, x, rates = problem(spec)
    delta, snapshot = backend.load_recurrence(spec, weights), None
    out = np.empty((TOKENS, spec.values), np.float32)
    for first, end in pairwise([0, *cuts, TOKENS]):
        snapshot = backend.recur_from(
            delta, x[first:end], rates[first:end], snapshot, out[first:end]
        )
    return out, snapshot


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_it_matches_numpy_with_the_same_bits_for_any_chunks_and_threads(kernels, spec):
    out, snapshot = run(CpuBackend(1, kernels), spec)
    np.testing.assert_allclose(out, run(ReferenceBackend(), spec, [20])[0], atol=2e-4, rtol=1e-4)
    assert snapshot.nbytes == spec.snapshot_bytes
    for threads, cuts in ((1, range(1, TOKENS)), (3, [2, 19, 20])):
        again, last = run(CpuBackend(threads, kernels), spec, cuts)
        assert np.array_equal(out, again) and np.array_equal(snapshot, last)


@pytest.mark.parametrize("kernels", _native.instruction_sets())
def test_the_gate_of_attention(kernels):
    gates = np.linspace(-120, 120, 402, dtype=np.float32).reshape(2, -1)
    ours, truth = (
        backend.activate(gates, gates + 1, "sigmoid")
        for backend in (CpuBackend(1, kernels), ReferenceBackend())
    )
    np.testing.assert_allclose(ours, truth, rtol=1e-5, atol=1e-30)


def test_shapes_that_do_not_fit_are_refused():
    spec, cpu = SPECS["uneven strips"], CpuBackend(1)
    weights, x, rates = problem(spec)
    for name, wrong in (
        ("delta.convolution", weights["delta.convolution"][:, 1:]),
        ("delta.convolution", np.tile(weights["delta.convolution"], (3, 1))),
        ("delta.decay_scale", weights["delta.decay_scale"][1:]),
        ("delta.norm", weights["delta.norm"][1:]),
    ):
        with pytest.raises(ValueError):
            cpu.load_recurrence(spec, weights | {name: wrong})
    delta, out = cpu.load_recurrence(spec, weights), np.empty((TOKENS, spec.values), np.float32)
    snapshot = cpu.recur_from(delta, x, rates, None, out)
    for arguments in (
        (x[:, 1:], rates, None, out),
        (x, rates[1:], None, out),
        (x, rates, snapshot[1:], out),
        (x, rates, None, out[1:]),
        (x[:0], rates[:0], snapshot, out[:0]),
    ):
        with pytest.raises(ValueError):
            cpu.recur_from(delta, *arguments)
