import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.linalg import hadamard as sylvester

from hotcold.formats.rows import Rows, encode_f16, encode_rotated, hadamard
from hotcold.offline.quantizing.quantize import wide_rows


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
    assert error(encode_rotated(matrix, wide), matrix) < most


def test_only_the_leading_rows_get_8_bits():
    matrix = np.random.default_rng(0).standard_normal((96, 256), "f4")
    rows = encode_rotated(matrix, 32)
    errors = np.linalg.norm(rows.decode() - matrix, axis=1) / 16
    assert errors[:32].max() < 0.012 < 0.07 < errors[32:].min()
    assert rows.data.nbytes == 32 * 256 + 64 * 128


def test_zero_rows_and_columns_stay_zero():
    matrix = np.random.default_rng(0).standard_normal((40, 70), "f4")
    matrix[3], matrix[35], matrix[:, 5] = 0, 0, 0
    decoded = encode_rotated(matrix, 32).decode()
    assert np.isfinite(decoded).all()
    assert not decoded[[3, 35]].any() and not decoded[:, 5].any()


def test_f16_rounds_and_nothing_more():
    matrix = np.random.default_rng(0).standard_normal((5, 33), "f4")
    assert np.array_equal(encode_f16(matrix).decode(np.array([4, 1])), matrix[[4, 1]].astype("f2"))


def test_q4_0_is_read_as_gguf_reads_it():
    from gguf import GGMLQuantizationType, quants

    matrix = np.random.default_rng(0).standard_normal((7, 96), "f4")
    data = quants.quantize(matrix, GGMLQuantizationType.Q4_0)
    expected = quants.dequantize(data, GGMLQuantizationType.Q4_0)
    assert np.array_equal(Rows("q4_0", 96, data).decode(), expected)


@pytest.mark.parametrize(
    ("count", "bits", "wide"),
    [(2048, 4.25, 128), (2048, 4, 0), (2048, 5, 512), (200, 8, 200), (96, 4.25, 32), (20, 5, 20)],
)
def test_bits_set_the_share_of_8_bit_rows(count, bits, wide):
    assert wide_rows(count, bits) == wide
