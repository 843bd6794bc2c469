"""What every stored format must do. A new format needs an entry in `examples`."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from hotcold.errors import ModelError
from hotcold.rows.encode import byte_rows, exact_rows, quantized_rows
from hotcold.rows.published import from_gguf
from hotcold.rows.rotated import Rotated
from hotcold.rows.stored import FORMATS, TENSORS, load_rows
from hotcold.rows.widths import Widths

MATRIX = np.random.default_rng(0).standard_normal((128, 96), "f4")


def published(kind, matrix):
    blocks = quants.quantize(matrix, GGMLQuantizationType[kind])
    return from_gguf(kind, matrix.shape[1], [("first", blocks[:5]), ("second", blocks[5:])])


@pytest.fixture(scope="module")
def examples():
    made = [exact_rows(MATRIX), byte_rows(MATRIX), quantized_rows(MATRIX, Widths(32, 32, 32, 32))]
    made.append(published("Q4_0", MATRIX))
    made += [published(kind, MATRIX.T.copy()).transposed() for kind in ("Q4_0", "MXFP4")]
    return {rows.name: rows for rows in made}


@pytest.fixture(params=FORMATS)
def rows(request, examples):
    return examples[request.param]


def test_rows_come_back_from_their_tensors(rows):
    assert set(rows.tensors()) <= set(TENSORS)
    decoded = load_rows(rows.name, rows.length, rows.tensors()).decode()
    assert np.array_equal(decoded, rows.decode())
    assert np.linalg.norm(decoded - MATRIX) < 0.15 * np.linalg.norm(MATRIX)


def test_tensors_that_do_not_fit_are_refused(rows):
    tensors = rows.tensors()
    damaged = [tensors | {name: tensor[..., :-1]} for name, tensor in tensors.items()]
    damaged += [{}, tensors | {"other": tensors["rows"]}, tensors | {"rows": np.zeros((), "u1")}]
    for arrays in damaged:
        with pytest.raises(ValueError, match="cannot have the tensors"):
            load_rows(rows.name, rows.length, arrays)


@pytest.mark.parametrize(
    "changes",
    [
        {"trellis5": (31, 96), "trellis3": (33, 64)},  # a width ends within a group
        {"trellis5": (32, 64)},  # the bytes of another width
        {"trellis5": (32, 96, 1)},
        {"trellis5": (96,)},
        {"trellis2": (32, 32), "rows": None},  # the even rows are gone, but for their low bits
        {"trellis2": (64, 32)},  # more trellis rows than rows
        {"trellis3": (2**20, 64)},
        {"trellis3": None},
        {"thin6": (64, 32)},  # low bits for trellis rows
    ],
    ids=str,
)
def test_planes_that_contradict_each_other_are_refused(changes):
    shapes = Rotated.shapes(96, 96, six=32, coded=(32, 0, 32, 0))

    def load(shapes):
        return load_rows(
            "rotated", 96, {n: np.zeros(s, "B" if s[1:] else "f") for n, s in shapes.items() if s}
        )

    assert load(shapes).coded == (32, 0, 32, 0)
    with pytest.raises(ValueError, match="cannot have the tensors"):
        load(shapes | changes)


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="unknown row format 'plain'"):
        load_rows("plain", 96, {"rows": MATRIX})


def test_bytes_add_up(rows):
    bits = sum(tensor.nbytes for tensor in rows.tensors().values() if tensor.dtype == np.uint8)
    assert rows.row_bytes().sum() == rows.nbytes == bits
    assert len(rows.low_bytes()) == rows.refined


def test_a_blank_is_a_matrix_of_its_size(rows):
    blank = rows.blank(64, 70)
    assert load_rows(blank.name, 70, blank.tensors()).count == 64


def test_taken_rows_have_their_values_and_stated_size(rows):
    which = np.arange(3, 128, 7)
    taken = rows.take(which)
    np.testing.assert_allclose(taken.decode(), rows.decode()[which], rtol=1e-3)
    scales = 0 if taken.row_scales is None else taken.row_scales.nbytes
    assert taken.nbytes + scales == rows.taken_bytes()[which].sum()


@pytest.mark.parametrize(("kind", "size"), [("Q4_0", 18), ("MXFP4", 17)])
def test_blocks_that_are_not_finite_are_refused(kind, size):
    with pytest.raises(ModelError, match="the tensor holds NaN"):
        from_gguf(kind, 32, [("the tensor", np.full((1, size), 255, np.uint8))])
