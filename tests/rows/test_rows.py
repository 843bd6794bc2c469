import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.linalg import hadamard as sylvester

from hotcold.offline.quantizing.widths import eight_bit_rows
from hotcold.rows.float16 import Float16
from hotcold.rows.hadamard import hadamard
from hotcold.rows.q4_0 import Q4_0
from hotcold.rows.rotated import Rotated


def error(rows, matrix):
    return np.linalg.norm(rows.decode() - matrix) / np.linalg.norm(matrix)


def test_the_transform_is_blocks_of_256_then_128_then_64():
    expected = block_diag(*(sylvester(n) / np.sqrt(n) for n in (256, 256, 128, 64)))
    np.testing.assert_allclose(hadamard(np.eye(704, dtype=np.float32)), expected, atol=1e-7)


@pytest.mark.parametrize(("wide", "most"), [(0, 0.11), (256, 0.01)])
@pytest.mark.parametrize("kind", ["gaussian", "heavy tails", "one large column", "constant"])
def test_rotated_rows_lose_no_more_than_a_gaussian_would(kind, wide, most):
    random = np.random.default_rng(0)
    matrix = random.standard_t(3 if kind == "heavy tails" else 1000, (256, 512)).astype("f4")
    if kind == "one large column":
        matrix[:, 7] *= 300
    if kind == "constant":
        matrix[:] = 1
        most *= 1.15  # every row is the same sample
    assert error(Rotated.encode(matrix, wide), matrix) < most


def test_only_the_leading_rows_get_8_bits():
    matrix = np.random.default_rng(0).standard_normal((96, 256), "f4")
    rows = Rotated.encode(matrix, 32)
    errors = np.linalg.norm(rows.decode() - matrix, axis=1) / 16
    assert errors[:32].max() < 0.012 < 0.07 < errors[32:].min()
    assert rows.data.nbytes == 32 * 256 + 64 * 128


@pytest.mark.parametrize("length", [70, 576, 1024])
def test_each_bit_nearly_halves_the_error(length):
    matrix = np.random.default_rng(0).standard_normal((150, length), "f4")
    rows = Rotated.encode(matrix, 32, six=32, five=64)
    squares = np.mean((rows.decode() - matrix) ** 2, axis=1)
    for bits, gaussian in {6: 0.00104, 5: 0.0035, 4: 0.0115}.items():  # Max's optimal even levels
        assert 0.4 * gaussian < squares[rows.bits() == bits].mean() < 1.2 * gaussian
    assert rows.nbytes == 150 * rows.data.shape[1] + rows.low_bytes().sum()


@pytest.mark.parametrize(("kind", "bits", "column"), [("six", 2, 229), ("five", 1, 485)])
def test_a_thin_plane_has_the_documented_layout(kind, bits, column):
    rows = Rotated.encode(np.ones((1, 512), "f4"), 0, **{kind: 1})
    plane = rows.thin6 if kind == "six" else rows.thin5
    rows.data[:], plane[:] = 0x88, 0
    plane[0, 32 + 5] = 1 << 8 - bits  # the lowest bit of the highest field, in the second run
    expected = np.full(512, 0.5)
    expected[column] += 1
    assert np.array_equal(rows.levels(np.arange(1))[0], expected)


@pytest.mark.parametrize("kind", ["six", "five"])
def test_clipping_suits_the_high_bits_and_costs_the_whole_row_little(kind):
    matrix = np.random.default_rng(0).standard_normal((64, 1024), "f4")
    whole, high = [], []
    for clipped_from in (None, 0):
        rows = Rotated.encode(matrix, 0, clipped_from=clipped_from, **{kind: 64})
        scales = rows.scales * 2.0 ** (rows.bits() - 4)
        whole.append(error(rows, matrix))
        high.append(error(Rotated(1024, rows.data, scales, rows.columns), matrix))
    assert high[1] < 0.99 * high[0]
    assert whole[1] < 1.15 * whole[0]


def test_taken_rows_keep_their_values():
    matrix = np.random.default_rng(0).standard_normal((150, 200), "f4")
    rows, which = Rotated.encode(matrix, 32, six=32, five=64), np.arange(3, 150, 7)
    assert np.array_equal(rows.take(which).decode(), rows.decode()[which])
    assert np.array_equal(rows.decode(which[::-1]), rows.decode()[which[::-1]])


@pytest.mark.parametrize("widths", [{"six": 16}, {"five": 96}, {"six": 32, "five": 8}], ids=str)
def test_widths_change_only_between_groups(widths):
    with pytest.raises(ValueError, match="cannot change their width"):
        Rotated.encode(np.ones((70, 64), "f4"), 0, **widths)


def test_zero_rows_and_columns_stay_zero():
    matrix = np.random.default_rng(0).standard_normal((40, 70), "f4")
    matrix[3], matrix[35], matrix[:, 5] = 0, 0, 0
    decoded = Rotated.encode(matrix, 32).decode()
    assert np.isfinite(decoded).all()
    assert not decoded[[3, 35]].any() and not decoded[:, 5].any()


def test_f16_rounds_and_nothing_more():
    matrix = np.random.default_rng(0).standard_normal((5, 33), "f4")
    assert np.array_equal(
        Float16.encode(matrix).decode(np.array([4, 1])), matrix[[4, 1]].astype("f2")
    )


def test_q4_0_is_read_as_gguf_reads_it():
    from gguf import GGMLQuantizationType, quants

    matrix = np.random.default_rng(0).standard_normal((7, 96), "f4")
    data = quants.quantize(matrix, GGMLQuantizationType.Q4_0)
    expected = quants.dequantize(data, GGMLQuantizationType.Q4_0)
    assert np.array_equal(Q4_0(96, data).decode(), expected)


@pytest.mark.parametrize(
    ("count", "bits", "wide"),
    [(2048, 4.25, 128), (2048, 4, 0), (2048, 5, 512), (200, 8, 200), (96, 4.25, 32), (20, 5, 20)],
)
def test_bits_set_the_share_of_8_bit_rows(count, bits, wide):
    assert eight_bit_rows(count, bits) == wide
