"""Mamba-2: NumPy against transformers, and every instruction set here against NumPy."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest

from hotcold.backends import _native, reference_mamba
from hotcold.parts.mamba import MambaSpec

TOKENS = 50
PUBLISHED = MambaSpec(8, heads=6, head_dim=64, groups=2, state_size=128, taps=4, norm_eps=1e-5)
SPECS = {
    "published": PUBLISHED,
    "one group": replace(PUBLISHED, heads=3, head_dim=80, groups=1, state_size=24, taps=7),
    "limited steps": replace(PUBLISHED, head_dim=24, state_size=8, least_step=0.05, most_step=0.5),
    "many heads": replace(PUBLISHED, heads=35, head_dim=8, groups=7, state_size=8),
    "no history": replace(PUBLISHED, heads=2, head_dim=8, state_size=8, taps=1),
}


def problem(spec, tokens=TOKENS):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    vectors = {
        "mamba.convolution": normal(spec.taps, spec.channels) / 2,
        "mamba.convolution_bias": normal(spec.channels),
        "mamba.step_bias": normal(spec.heads) - 2,
        "mamba.decay_scale": -np.geomspace(1e-2, 30, spec.heads, dtype=np.float32),
        "mamba.skip": normal(spec.heads),
        "mamba.norm": normal(spec.values),
    }
    rates = 2 * normal(tokens, spec.rates)
    rates[7], rates[9] = 100, -200  # past the range of exp
    return vectors, normal(tokens, spec.channels + spec.values), rates


def load(spec, vectors):
    arrays = {name.removeprefix("mamba."): array for name, array in vectors.items()}
    limits = {"least_step": spec.least_step, "most_step": spec.most_step}
    return _native.Mamba(groups=spec.groups, eps=spec.norm_eps, **arrays, **limits)


def native(spec, vectors, kernels, threads=1):
    cpu, mamba = _native.Cpu(threads, kernels), load(spec, vectors)

    def recur(x, rates, before, out):
        after = np.full(mamba.snapshot_floats, np.nan, np.float32)
        kept = None if before is None else before.copy()
        cpu.recur(mamba, x, rates, before, after, out)
        assert np.array_equal(before, kept)
        return after

    return recur


def run(recur, spec, x, rates, cuts=()):
    out, snapshot = np.empty((len(x), spec.values), np.float32), None
    for first, end in pairwise([0, *cuts, len(x)]):
        snapshot = recur(x[first:end], rates[first:end], snapshot, out[first:end])
    return out, snapshot


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_numpy_matches_transformers(spec):
    import torch
    from transformers.models.nemotron_h import modeling_nemotron_h as nemotron

    vectors, x, rates = problem(spec)
    config = nemotron.NemotronHConfig(
        hidden_size=spec.width,
        mamba_num_heads=spec.heads,
        mamba_head_dim=spec.head_dim,
        n_groups=spec.groups,
        ssm_state_size=spec.state_size,
        conv_kernel=spec.taps,
        layer_norm_epsilon=spec.norm_eps,
        time_step_limit=(spec.least_step, spec.most_step or np.inf),
        chunk_size=8,
    )
    mixer = nemotron.NemotronHMamba2Mixer(config, layer_idx=0).eval()
    mixer.in_proj = mixer.out_proj = torch.nn.Identity()
    weights = {
        "conv1d.weight": vectors["mamba.convolution"].T[:, None],
        "conv1d.bias": vectors["mamba.convolution_bias"],
        "dt_bias": vectors["mamba.step_bias"],
        "A_log": np.log(-vectors["mamba.decay_scale"]),
        "D": vectors["mamba.skip"],
        "norm.weight": vectors["mamba.norm"],
    }
    mixer.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    projected = np.hstack([x[:, spec.channels :], x[:, : spec.channels], rates])
    with torch.no_grad():
        truth = mixer(torch.tensor(projected[None]))[0].numpy()
    ours, _ = run(partial(reference_mamba.recur, spec, vectors), spec, x, rates, [1, 20])
    np.testing.assert_allclose(ours, truth, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_it_matches_numpy_with_the_same_bits_for_any_chunks_and_threads(kernels, spec):
    vectors, x, rates = problem(spec)
    out, snapshot = run(native(spec, vectors, kernels), spec, x, rates)
    truth, _ = run(partial(reference_mamba.recur, spec, vectors), spec, x, rates)
    np.testing.assert_allclose(out, truth, atol=1e-4, rtol=1e-4)
    assert snapshot.nbytes == spec.snapshot_bytes
    for threads, cuts in ((1, range(1, TOKENS)), (3, [2, 19, 20])):
        again, last = run(native(spec, vectors, kernels, threads), spec, x, rates, cuts)
        assert np.array_equal(out, again) and np.array_equal(snapshot, last)


@pytest.mark.parametrize("silent", [slice(0, 16), slice(16, 32)], ids=["values", "keys"])
def test_a_state_that_nothing_is_added_to_does_not_become_subnormal(silent):
    spec = SPECS["no history"]
    vectors, x, rates = problem(spec, tokens=400)
    vectors["mamba.convolution_bias"][:], vectors["mamba.decay_scale"][:] = 0, -0.5
    vectors["mamba.step_bias"][:], rates[:], x[10:, silent] = 0, 0.5, 0
    _, snapshot = run(native(spec, vectors, _native.instruction_sets()[0]), spec, x, rates)
    assert np.finfo(np.float32).tiny < abs(snapshot).min() <= abs(snapshot).max() < 1e-12


def test_shapes_that_do_not_fit_are_refused():
    spec, cpu = SPECS["limited steps"], _native.Cpu(1, "portable")
    vectors, x, rates = problem(spec)
    for name, array in vectors.items():
        with pytest.raises(ValueError):
            load(spec, vectors | {name: array[..., 1:].copy()})
    for change in (
        {"taps": 17},
        {"groups": 4},
        {"head_dim": 12},
        {"state_size": 12},
        {"least_step": 0.6},
        {"least_step": -1},
    ):
        with patch.object(MambaSpec, "__post_init__"):  # the binding must check for itself
            unfit = replace(spec, **change)
        with pytest.raises(ValueError):
            load(unfit, problem(unfit)[0])
    mamba, out = load(spec, vectors), np.empty((TOKENS, spec.values), np.float32)
    before, after = np.zeros((2, mamba.snapshot_floats), np.float32)
    fitting = {"x": x, "rates": rates, "before": before, "after": after, "out": out}
    cpu.recur(mamba, **fitting)
    for change in (
        {"x": x[:, 1:]},
        {"rates": rates[1:]},
        {"rates": rates[:, 1:]},
        {"before": before[1:]},
        {"after": after[1:]},
        {"after": before},
        {"out": out[1:]},
        {"x": x[:0], "rates": rates[:0], "out": out[:0]},
    ):
        with pytest.raises(ValueError):
            cpu.recur(mamba, **fitting | change)
