import numpy as np
import pytest
from even_rows import even_rows
from scipy.linalg import block_diag
from scipy.linalg import hadamard as sylvester

from hotcold.rows.encode import quantized_rows
from hotcold.rows.float16 import Float16
from hotcold.rows.hadamard import hadamard
from hotcold.rows.q4_0 import Q4_0
from hotcold.rows.rotated import Rotated
from hotcold.rows.widths import Widths

EVERY_WIDTH = Widths(32, 32, 32, 32, 32, 22)


def error(rows, matrix):
    return np.linalg.norm(rows.decode() - matrix) / np.linalg.norm(matrix)


def test_the_transform_is_blocks_of_256_then_128_then_64():
    expected = block_diag(*(sylvester(n) / np.sqrt(n) for n in (256, 256, 128, 64)))
    np.testing.assert_allclose(hadamard(np.eye(704, dtype=np.float32)), expected, atol=1e-7)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.085), (8, 0.01)])
@pytest.mark.parametrize("kind", ["gaussian", "heavy tails", "one large column", "constant"])
def test_rotated_rows_lose_no_more_than_a_gaussian_would(kind, bits, most):
    random = np.random.default_rng(0)
    matrix = random.standard_t(3 if kind == "heavy tails" else 1000, (256, 512)).astype("f4")
    if kind == "one large column":
        matrix[:, 7] *= 300
    if kind == "constant":
        matrix[:] = 1
        most *= 1.15  # every row is the same sample
    assert error(quantized_rows(matrix, Widths.alike(256, bits)), matrix) < most


def test_only_the_leading_rows_get_8_bits():
    matrix = np.random.default_rng(0).standard_normal((96, 256), "f4")
    rows = quantized_rows(matrix, Widths(eight=32, three=64))
    errors = np.linalg.norm(rows.decode() - matrix, axis=1) / 16
    assert errors[:32].max() < 0.012 < 0.07 < errors[32:].min()
    assert rows.nbytes == 32 * 256 + 64 * 96


@pytest.mark.parametrize("length", [70, 576, 1024])
def test_each_bit_nearly_halves_the_error(length):
    matrix = np.random.default_rng(0).standard_normal((sum(EVERY_WIDTH), length), "f4")
    rows = quantized_rows(matrix, EVERY_WIDTH)
    squares = np.mean((rows.decode() - matrix) ** 2, axis=1)
    errors = {6: 0.00104, 5: 0.0017, 4: 0.006, 3: 0.0221, 2: 0.0806}
    for bits, gaussian in errors.items():
        if bits == 6 or length >= 512:  # a short stream loses more, as test_trellis.py has it
            assert 0.4 * gaussian < squares[rows.bits() == bits].mean() < 1.2 * gaussian
    assert rows.nbytes == rows.row_bytes().sum()


@pytest.mark.parametrize(("kind", "bits", "column"), [("six", 2, 229), ("five", 1, 485)])
def test_a_thin_plane_has_the_documented_layout(kind, bits, column):
    rows = even_rows(np.ones((1, 512), "f4"), **{kind: 1})
    plane = rows.thin6 if kind == "six" else rows.thin5
    rows.data[:], plane[:] = 0x88, 0
    plane[0, 32 + 5] = 1 << 8 - bits  # the lowest bit of the highest field, in the second run
    expected = np.full(512, 0.5)
    expected[column] += 1
    assert np.array_equal(rows.levels(np.arange(1))[0], expected)


def test_clipping_suits_the_high_bits_and_costs_the_whole_row_little():
    matrix = np.random.default_rng(0).standard_normal((64, 1024), "f4")
    whole, high = [], []
    for clipped_from in (None, 0):
        rows = quantized_rows(matrix, Widths(six=64), clipped_from=clipped_from)
        scales = rows.scales * 2.0 ** (rows.bits() - 4)
        whole.append(error(rows, matrix))
        high.append(error(Rotated(1024, rows.data, scales, rows.columns), matrix))
    assert high[1] < 0.99 * high[0]
    assert whole[1] < 1.15 * whole[0]


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("which", [range(3, 182, 7), range(70, 75), [0, 181]], ids=str)
def test_taken_rows_keep_their_values_and_come_from_their_pieces(released, which):
    matrix, which = np.random.default_rng(0).standard_normal((182, 200), "f4"), np.array(which)
    rows = even_rows(matrix, 32, 32, 64) if released else quantized_rows(matrix, EVERY_WIDTH)
    stored, asked = rows.tensors(), []

    def read(name, places):
        asked.append(stored[name][places])
        return asked[-1]

    for taken in (rows.take(which), rows.take(which, read)):
        assert np.array_equal(taken.decode(), rows.decode()[which])
        assert np.array_equal(taken.bits(), rows.bits()[which])
    pieces = [stored[name][places] for name, places in rows.pieces(which)]
    for parts in (asked, pieces):
        assert sum(part.nbytes for part in parts) == rows.row_bytes()[which].sum()
    assert np.array_equal(rows.decode(which[::-1]), rows.decode()[which[::-1]])


@pytest.mark.parametrize(
    "widths",
    [Widths(six=16, four=54), Widths(five=96), Widths(five=64), Widths(six=32, three=8, two=30)],
    ids=str,
)
def test_widths_change_only_between_groups(widths):
    with pytest.raises(ValueError, match="cannot change their width"):
        quantized_rows(np.ones((70, 64), "f4"), widths)


def test_zero_rows_and_columns_stay_zero():
    matrix = np.random.default_rng(0).standard_normal((sum(EVERY_WIDTH), 70), "f4")
    matrix[3::32], matrix[:, 5] = 0, 0
    decoded = quantized_rows(matrix, EVERY_WIDTH).decode()
    assert np.isfinite(decoded).all()
    assert not decoded[3::32].any() and not decoded[:, 5].any()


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
