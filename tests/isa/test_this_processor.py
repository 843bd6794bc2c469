"""The tables that this processor gets, and their work at 4,096 outputs on 16 threads."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from test_kernels import FORMATS, masks, normal

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.weights import Cutoff, Norm, Site
from hotcold.rows.base import Rows

OUTPUTS, INPUTS = 4096, 1088  # 34 groups: at least two for each thread
NEEDS = {
    "avx512": {"avx512f", "avx512bw", "avx512vl", "avx512_vnni"},
    "avx2": {"avx2", "fma", "f16c"},
    "neon": {"asimddp"},
    "portable": set(),
}
CPU_INFO = Path("/proc/cpuinfo")
Pair = tuple[CpuBackend, CpuBackend]


@pytest.mark.skipif(not CPU_INFO.exists(), reason="needs Linux's list of the processor's features")
def test_the_build_has_every_table_that_this_processor_can_run() -> None:
    features = set(CPU_INFO.read_text().split())
    assert _native.instruction_sets() == [name for name in NEEDS if NEEDS[name] <= features]


@pytest.fixture(scope="module", params=_native.instruction_sets())
def pair(request: pytest.FixtureRequest) -> Pair:
    return CpuBackend(1, request.param), CpuBackend(16, request.param)


def assert_same_bits(pair: Pair, run: Callable[[CpuBackend], np.ndarray]) -> None:
    results = []
    for cpu in pair:
        for method in ("sparse", "dense"):
            cpu.native.use(method)
            results.append(run(cpu))
    assert np.isfinite(results[0]).all()
    assert results[0][-1].any()
    assert all(np.array_equal(result, results[0]) for result in results)


@cache
def encoded(kind: str, count: int, length: int) -> Rows:
    if kind == "q4_0_t":
        return encoded("q4_0", length, count).transposed()
    return FORMATS[kind](normal(count, length))


@pytest.mark.parametrize("kind", ["f16", "q4_0", "q4_0_t", "every width"])
@pytest.mark.parametrize("tokens", [1, 7])
def test_a_weighted_sum_divides_among_16_threads(pair: Pair, kind: str, tokens: int) -> None:
    order, ones = np.arange(INPUTS, dtype=np.int32), np.ones(INPUTS, np.float32)
    site = Site(encoded(kind, INPUTS, OUTPUTS), order, ones / 8, ones, normal(OUTPUTS), None)
    x, sparse = normal(tokens, INPUTS, seed=1), np.ones(tokens, bool)
    assert_same_bits(pair, lambda cpu: cpu.project(cpu.load_site(site), x, Cutoff(0.7), sparse))


@pytest.mark.parametrize("kind", ["f16", "q4_0", "every width"])
@pytest.mark.parametrize("tokens", [1, 7])
def test_dot_divides_among_16_threads(pair: Pair, kind: str, tokens: int) -> None:
    rows, x = encoded(kind, OUTPUTS, INPUTS), normal(tokens, INPUTS, seed=1)
    selected = masks(tokens + 2, OUTPUTS)[1:-1]
    assert_same_bits(pair, lambda cpu: cpu.dot(cpu.load_rows(rows), x, selected))


@pytest.mark.parametrize("kv_heads", [1, 8, 32])
@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
def test_attention_divides_among_16_threads(pair: Pair, kv_heads: int, kv_cache: str) -> None:
    owner = CpuBackend(1, kv_cache=kv_cache)
    qkv = normal(35, OUTPUTS + 2 * kv_heads * 128)
    spec = AttentionSpec(OUTPUTS, OUTPUTS // 128, kv_heads, 128, tuple(normal(64)))

    def run(cpu: CpuBackend) -> np.ndarray:
        keys = owner.new_cache(spec.kv, len(qkv))
        out = np.full((len(qkv), OUTPUTS), np.nan, np.float32)
        cpu.attend(spec, qkv[:-1], keys, 0, out[:-1])
        cpu.attend(spec, qkv[-1:], keys, len(qkv) - 1, out[-1:])
        return out

    assert_same_bits(pair, run)


@pytest.mark.parametrize("tokens", [1, 37])
def test_norms_and_activations_divide_among_16_threads(pair: Pair, tokens: int) -> None:
    x, up = normal(tokens, OUTPUTS), normal(tokens, OUTPUTS, seed=1)
    assert_same_bits(pair, lambda cpu: cpu.norm(x, Norm(up[0]), 0.1))
    assert_same_bits(pair, lambda cpu: cpu.activate(x, up, "silu"))
