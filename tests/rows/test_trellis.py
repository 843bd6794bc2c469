"""The trellis code: its layout, and its encoder."""

import numpy as np
import pytest

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.rows import trellis
from hotcold.rows.encode import quantized_rows
from hotcold.rows.hadamard import hadamard
from hotcold.rows.rotated import Rotated
from hotcold.rows.widths import Widths

GAUSSIAN_ERRORS = {2: 0.0806, 3: 0.0221, 4: 0.0060, 5: 0.0017}  # squared, in the design
LENGTHS = 64, 128, 192, 256, 320, 576

every_width = pytest.mark.parametrize("bits", trellis.BITS)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def encoded(matrix, bits):
    return quantized_rows(matrix, Widths.alike(len(matrix), bits))


def squared_error(rows, matrix):
    exact = matrix.astype(float)
    return np.sum((rows.decode() - exact) ** 2) / np.sum(exact**2)


def documented_level(row, bits, column):
    """A bit at a time. Bytes count from their lowest bit, and a stream's end joins its start."""
    step, stream = divmod(column, 32)
    own = row[stream::32].tolist()

    def window(run_bytes, start):
        places = ((start + index) % (8 * len(run_bytes)) for index in range(4))
        return sum((run_bytes[at // 8] >> at % 8 & 1) << index for index, at in enumerate(places))

    tables = trellis.TABLES[bits]
    if bits == 5:
        others = [byte for run, byte in enumerate(own) if run % 5]
        first, second = window(own[::5], step), window(others, 4 * step)
    elif bits == 2:
        first, second = (window(own, step // 2 * 4 + further) for further in (0, 4))
        tables = tables[2:] if step % 2 else tables
    else:
        first, second = window(own, bits * step), window(own, bits * (step + 1))
    return tables[0][first] + tables[1][second] - trellis.CENTRES[bits] + 0.5


@pytest.mark.parametrize(
    ("bits", "runs"),
    [
        (2, [1, 1, 2, 2, 3, 5]),
        (3, [1, 2, 3, 3, 4, 7]),
        (4, [1, 2, 3, 4, 5, 9]),
        (5, [2, 3, 4, 5, 7, 12]),
    ],
)
def test_a_row_is_whole_runs_in_the_documented_layout(bits, runs):
    for length, count in zip(LENGTHS, runs, strict=True):
        assert (
            trellis.plane_bytes(length, bits)
            == trellis.plane_bytes(length - 63, bits)
            == 32 * count
        )
        data = np.random.default_rng(length).integers(0, 256, (2, 32 * count), np.uint8)
        expected = [[documented_level(row, bits, c) for c in range(length)] for row in data]
        assert trellis.levels(data, bits, length).tolist() == expected


@pytest.mark.parametrize(
    ("bits", "zero", "changed"),
    [
        (2, [-2.5, 16.5] * 4, {0: 5.5, 1: 17.5, 6: 9.5, 7: 0.5}),
        (3, [-7.5] * 8, {0: -4.5, 6: -3.5, 7: -1.5}),
        (4, [-14.5] * 8, {0: -2.5, 7: 3.5}),
        (5, [-40.5] * 8, {0: -18.5, 5: -46.5, 6: -35.5, 7: -39.5}),
    ],
)
def test_a_streams_first_bit_also_reaches_its_last_columns(bits, zero, changed):
    """The levels of a block's steps are written out, since the tables are part of the format."""
    data = np.zeros((1, 32 * bits), np.uint8)
    data[0, 5] = 1
    expected = np.repeat(np.array(zero)[:, None], 32, axis=1)
    expected[list(changed), 5] = list(changed.values())
    assert np.array_equal(trellis.levels(data, bits, 256).reshape(8, 32), expected)


@every_width
@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("method", ["sparse", "dense"])
def test_the_kernels_have_the_same_tables_and_layout(bits, kernels, method):
    cpu, random = CpuBackend(1, kernels), np.random.default_rng(0)
    cpu.native.use(method)
    for length in LENGTHS:
        data = random.integers(0, 256, (4, trellis.plane_bytes(length, bits)), np.uint8)
        ones = {"scales": np.ones(4, "f4"), "columns": np.ones(length, "f4")}
        rows = cpu.load_rows(Rotated.of_tensors(length, {f"trellis{bits}": data, **ones})).native
        expected, x = trellis.levels(data, bits, length), hadamard(np.eye(length, dtype="f4"))
        summed, dotted = np.empty((4, length), "f4"), np.empty((length, 4), "f4")
        operator = cpu.native.axpy if method == "sparse" else cpu.native.matmul
        operator(rows, np.eye(4, dtype="f4"), summed)
        cpu.native.dot(rows, x, None, dotted)
        assert np.abs(hadamard(summed) - expected).max() < 0.3
        assert np.abs(dotted.T - expected).max() < 0.3


@every_width
@pytest.mark.parametrize("length", [512, 4096])
def test_the_error_on_gaussian_rows_is_within_a_tenth_of_the_designs(bits, length):
    values = normal(2**17 // length, length)
    data, scales = trellis.Encoder().encode(values, bits)
    error = np.mean((trellis.levels(data, bits, length) * scales[:, None] - values) ** 2)
    assert 4.0**-bits < error <= 1.1 * GAUSSIAN_ERRORS[bits]


@every_width
def test_every_table_and_thread_count_finds_the_same_bytes(bits):
    cpus = [_native.Cpu(n, kernels) for kernels in _native.instruction_sets() for n in (1, 3)]
    for count, length in [(3, length) for length in LENGTHS] + [(7, 4160)]:
        values = normal(count, length)
        values[0], values[1, 9] = 1, 100  # ties, and an outlier
        expected = trellis.Encoder().encode(values, bits)
        for cpu in cpus:
            data, scales = (np.full_like(array, 7) for array in expected)
            cpu.encode(bits, values, data, scales)
            assert np.array_equal(data, expected[0]) and np.array_equal(scales, expected[1])


@every_width
@pytest.mark.parametrize(("length", "most"), [(1, 2.5), (70, 2.5), (449, 1.5), (1000, 1.1)])
def test_a_length_that_does_not_divide_costs_little(bits, length, most):
    """In a stream of a few codes, the search has little to choose from."""
    matrix = normal(64, length)
    rows = encoded(matrix, bits)
    assert rows.decode().shape == matrix.shape
    assert squared_error(rows, matrix) < most * GAUSSIAN_ERRORS[bits]


@every_width
def test_one_huge_weight_spoils_neither_itself_nor_the_other_rows(bits):
    matrix = normal(256, 1024)
    matrix[3, 700] = 1e6
    errors = encoded(matrix, bits).decode() - matrix
    assert abs(errors[3, 700]) < 1e6 * GAUSSIAN_ERRORS[bits] ** 0.5
    others = np.delete(np.delete(errors, 3, axis=0), 700, axis=1)
    assert np.mean(others**2) < 1.2 * GAUSSIAN_ERRORS[bits]


@every_width
def test_a_row_of_zeros_or_of_no_numbers_leaves_the_others_alone(bits):
    values = normal(5, 128)
    expected = trellis.Encoder().encode(values, bits)
    values[0], values[1, 100], values[2, 7] = 0, np.nan, -np.inf
    data, scales = trellis.Encoder().encode(values, bits)
    assert scales[0] == 0 and np.isnan(scales[1:3]).all()
    assert np.array_equal(data[3:], expected[0][3:]) and np.array_equal(scales[3:], expected[1][3:])


@every_width
def test_a_matrix_with_nan_does_not_decode_to_numbers(bits):
    matrix = normal(4, 64)
    matrix[1, 2] = np.nan
    assert np.isnan(encoded(matrix, bits).decode()[1, 2])


@every_width
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_values_of_any_size_are_as_exact(bits, size):
    matrix = normal(32, 512) * np.float32(size)
    data, scales = trellis.Encoder().encode(matrix, bits)
    errors = (trellis.levels(data, bits, 512) * scales[:, None] - matrix).astype(float) / size
    assert np.mean(errors**2) < 1.15 * GAUSSIAN_ERRORS[bits]
    assert squared_error(encoded(matrix, bits), matrix) < 1.15 * GAUSSIAN_ERRORS[bits]
