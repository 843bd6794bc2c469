"""What preparing computes of a source's float matrices."""

import numpy as np
import pytest

from hotcold.backends import _native, source
from hotcold.backends.source import SourceBackend
from hotcold.parts.common.weights import Site
from hotcold.rows import plain
from hotcold.rows.hadamard import hadamard
from hotcold.rows.packing import pad
from hotcold.rows.trellis import Encoder
from hotcold.system.workers import working_on


@pytest.fixture(params=_native.instruction_sets())
def kernels(request, monkeypatch):
    monkeypatch.setenv("HOTCOLD_KERNELS", request.param)
    monkeypatch.setattr(source, "_LEAST_INPUTS", 0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def outputs(matrix, x, bias=None, threads=1):
    with working_on(threads):
        return SourceBackend().outputs(Site.unquantized(matrix, bias), x)


@pytest.mark.parametrize(
    ("tokens", "inputs", "count"), [(1, 1, 1), (17, 515, 97), (50, 1100, 2000), (2100, 40, 7)]
)
def test_a_product_is_nearly_exact_and_the_same_on_any_threads(kernels, tokens, inputs, count):
    matrix, x, bias = normal(count, inputs), normal(tokens, inputs), normal(count)
    got = outputs(matrix, x, bias)
    assert np.abs(got - (x.astype(float) @ matrix.T + bias)).max() < 1.5e-3 * inputs**0.5
    np.testing.assert_array_equal(outputs(matrix, x, bias, threads=3), got)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_no_sum_overflows_where_both_factors_point_one_way(kernels, size):
    ways = np.stack([np.ones(1024), np.eye(1024)[3], np.arange(1024) < 2, normal(1024)])
    x, matrix = (ways * size).astype("f4"), (ways / -size).astype("f4")
    np.testing.assert_allclose(np.diag(outputs(matrix, x)), -(ways**2).sum(axis=1), rtol=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_token(kernels, value):
    x = normal(3, 600)
    x[1, 599], x[2] = value, 0
    with np.errstate(invalid="ignore"):
        got = outputs(normal(8, 600), x)
    assert np.isfinite(got[0]).all() and not np.isfinite(got[1]).any() and not got[2].any()


@pytest.mark.parametrize("length", [5, 64, 450, 1024])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_rows_are_rotated_as_numpy_does_it(length, layout):
    matrix = np.asarray(normal(150, length), order=layout)
    which, factors = np.random.default_rng(0).permutation(150)[:131], normal(length + -length % 64)
    expected = hadamard(pad(matrix[which], 64) * factors)
    np.testing.assert_allclose(Encoder(2).rotate(matrix, which, factors), expected, atol=1e-5)


def test_the_bindings_refuse_what_would_leave_an_array():
    matrix, cpu = normal(4, 64), _native.Cpu(1, _native.instruction_sets()[0])
    for which, factors in [([4], 64), ([-1], 64), ([0], 63)]:
        with pytest.raises(ValueError, match=r"no such row|needs a factor"):
            cpu.rotate(matrix, np.array(which, "i4"), normal(factors), normal(1, 64))
    for bias, x, out in [(3, (2, 64), (2, 4)), (4, (2, 63), (2, 4)), (4, (2, 64), (1, 4))]:
        with pytest.raises(ValueError, match=r"wrong|bias|BLAS"):
            cpu.multiply_source(matrix, normal(bias), normal(*x), normal(*out))


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_column_squares_add_up_over_blocks_at_any_size(monkeypatch, size, layout):
    monkeypatch.setattr(plain, "_BLOCK", 100)
    matrix = np.asarray(normal(70, 30) * np.float32(size), order=layout)
    expected = np.square(matrix, dtype=float).sum(axis=0)
    np.testing.assert_allclose(plain.column_squares(matrix), expected, rtol=1e-5)
