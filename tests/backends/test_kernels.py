"""Every kernel, on every instruction set that this processor has, against the NumPy reference."""

from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np
import pytest
from even_rows import even_rows
from gguf import GGMLQuantizationType, quants

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import ACTIVATIONS
from hotcold.parts.common.weights import Cutoff, Norm, Site
from hotcold.rows import trellis
from hotcold.rows.encode import quantized_rows
from hotcold.rows.float16 import Float16
from hotcold.rows.hadamard import hadamard
from hotcold.rows.packing import pad
from hotcold.rows.q4_0 import Q4_0
from hotcold.rows.rotated import Rotated
from hotcold.rows.widths import BITS, Widths


def q4_0(matrix):
    data = quants.quantize(pad(matrix, 32), GGMLQuantizationType.Q4_0)
    return Q4_0(matrix.shape[1], data)


def every_width(matrix):
    ends = np.minimum(32 * np.rint(np.linspace(0, -(-len(matrix) // 32), 7)), len(matrix))
    return quantized_rows(matrix, Widths(*np.diff(ends).astype(int).tolist()))


def released_widths(matrix):
    return even_rows(matrix, *np.diff(np.minimum([0, 32, 64, 128], len(matrix))).tolist())


def alike(bits):
    return lambda matrix: quantized_rows(matrix, Widths.alike(len(matrix), bits))


REFERENCE = ReferenceBackend()
FORMATS = {
    "f16": Float16.encode,
    "q4_0": q4_0,
    **{f"{bits} bits": alike(bits) for bits in BITS},
    "every width": every_width,
    "released widths": released_widths,
}
# Only released files have these. They are part of "released widths", and get a few tests alone.
RELEASED = {"4 even bits": even_rows, "5 even bits": lambda m: even_rows(m, five=len(m))}
SHAPES = [(1, 1), (3, 65), (33, 64), (97, 449), (700, 1217), (37, 16500)]
CASES = [*product(FORMATS, SHAPES), *product(RELEASED, [(3, 65), (97, 449), (37, 16500)])]

every_format = pytest.mark.parametrize("kind", FORMATS)
every_case = pytest.mark.parametrize(("kind", "shape"), CASES, ids=str)
every_method = pytest.mark.parametrize("method", ["sparse", "dense", "shared"])


@pytest.fixture(scope="module", params=_native.instruction_sets())
def cpu(request):
    return CpuBackend(3, request.param)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@lru_cache
def encoded(kind, count, length):
    """Tests share it, so none may change it."""
    return (FORMATS | RELEASED)[kind](normal(count, length))


def masks(tokens, count):
    """From an empty selection for the first token to a full one for the last."""
    return np.random.default_rng(1).random((tokens, count)) < np.linspace(0, 1, tokens)[:, None]


def weighted_sum(cpu, operator, rows, x):
    out = np.full((len(x), rows.length), np.nan, np.float32)
    getattr(cpu.native, operator)(cpu.load_rows(rows)[0], x, out)
    return out


def errors(actual, expected):
    """Each token's error, relative to its size."""
    sizes = np.linalg.norm(expected.astype(float), axis=1) + 1e-300
    return np.linalg.norm(actual.astype(float) - expected, axis=1) / sizes


@every_case
def test_axpy_and_matmul_match_the_reference_and_each_other(cpu, kind, shape):
    rows = encoded(kind, *shape)
    x = normal(11, shape[0], seed=2) * masks(11, shape[0])
    by_rows = weighted_sum(cpu, "axpy", rows, x)
    assert errors(by_rows, rows.axpy(x)).max() < 2e-5
    assert not by_rows[0].any()
    assert np.array_equal(by_rows, weighted_sum(cpu, "matmul", rows, x))


@pytest.mark.parametrize("shape", [(32, 1), (96, 65), (704, 1217), (64, 16500)], ids=str)
def test_transposed_q4_0_keeps_every_value_and_sums_like_the_reference(cpu, shape):
    sizes = np.exp(normal(shape[1], 1, seed=3))
    source = q4_0(normal(*shape[::-1]) * sizes)
    rows, x = source.transposed(), normal(11, shape[0], seed=2) * masks(11, shape[0])
    assert np.array_equal(rows.decode(), source.decode().T)
    by_rows = weighted_sum(cpu, "axpy", rows, x)
    assert errors(by_rows, rows.axpy(x)).max() < 2e-5
    assert np.array_equal(by_rows, weighted_sum(cpu, "matmul", rows, x))
    assert np.array_equal(
        by_rows[7:8], weighted_sum(CpuBackend(1, cpu.kernels), "axpy", rows, x[7:8])
    )
    assert np.array_equal(by_rows, cpu.dot(cpu.load_rows(source), x))


@pytest.mark.parametrize("byte", [0x00, 0xFF])
def test_the_largest_q4_0_sums_do_not_overflow(cpu, byte):
    blocks = np.full((3, 256, 18), byte, np.uint8)
    blocks[:, :, :2] = np.float16([-65504]).view(np.uint8)
    rows, x = Q4_0(8192, blocks.reshape(3, -1)), np.ones((2, 8192), "f4")
    x[1, 0] = 1e5
    expected = REFERENCE.dot(rows, x)
    assert errors(cpu.dot(cpu.load_rows(rows), x), expected).max() < 1e-4
    assert errors(weighted_sum(cpu, "axpy", rows.transposed(), x), expected).max() < 1e-4


@every_format
def test_the_reference_is_the_plain_product_of_the_decoded_rows(kind):
    rows, x, y = encoded(kind, 200, 300), normal(4, 200, seed=1), normal(4, 300, seed=2)
    # Multipliers are int8, and those of trellis rows coarser, so that a group's sum fits an int16.
    most = 0.02 if any(getattr(rows, "coded", ())) else 0.01
    assert errors(rows.axpy(x), x @ rows.decode()).max() < most
    assert errors(REFERENCE.dot(rows, y), y @ rows.decode().T).max() < most


@every_case
def test_dot_matches_the_reference(cpu, kind, shape):
    rows, x, selected = encoded(kind, *shape), normal(11, shape[1], seed=2), masks(11, shape[0])
    full = cpu.dot(cpu.load_rows(rows), x)
    off = np.abs(full - REFERENCE.dot(rows, x)).max(axis=1) / np.sqrt(shape[1])
    # The transform's rounding can tip an input that lies halfway between two int8 values.
    assert off.min() < 2e-5
    assert off.max() < 5e-3
    assert np.array_equal(cpu.dot(cpu.load_rows(rows), x, selected), np.where(selected, full, 0))


@every_format
@pytest.mark.parametrize(("shape", "tokens"), [((3, 65), 5), ((700, 1217), 11), ((300, 90), 270)])
def test_dot_gives_the_same_bits_sparse_and_dense(cpu, kind, shape, tokens):
    rows, bias = cpu.load_rows(encoded(kind, *shape)), normal(shape[0], seed=1)
    x, selected = normal(tokens, shape[1], seed=2), masks(tokens, shape[0])
    alone = np.concatenate([cpu.dot(rows, token[None]) for token in x])
    for method in ("sparse", "dense"):
        forced, out = CpuBackend(3, cpu.kernels), np.full(selected.shape, np.nan, np.float32)
        forced.native.use(method)
        forced.native.dot(rows[0], x, selected, out, bias)
        assert np.array_equal(out, np.where(selected, alone + bias, 0))


@every_format
@pytest.mark.parametrize("threads", [1, 2, 16])
def test_no_batch_or_thread_count_changes_a_bit(cpu, kind, threads):
    rows, other = encoded(kind, 300, 500), CpuBackend(threads, cpu.kernels)
    for tokens in (1, 5, 6, 7, 140):
        x, y = normal(tokens, 300, seed=1), normal(tokens, 500, seed=2)
        alone = weighted_sum(cpu, "axpy", rows, x[-1:]), cpu.dot(cpu.load_rows(rows), y[-1:])
        assert np.array_equal(weighted_sum(other, "matmul", rows, x)[-1:], alone[0])
        assert np.array_equal(weighted_sum(other, "axpy", rows, x)[-1:], alone[0])
        assert np.array_equal(other.dot(other.load_rows(rows), y)[-1:], alone[1])


@pytest.mark.parametrize("nibbles", [0x00, 0xFF])
@pytest.mark.parametrize("wide", [0, 8192])
@pytest.mark.parametrize("operator", ["axpy", "matmul"])
def test_the_largest_sums_do_not_overflow(cpu, nibbles, wide, operator):
    data = np.full((8192 + wide, 32), nibbles, np.uint8)
    rows = Rotated(64, data, np.ones(8192, "f4"), np.ones(64, "f4"))
    x = np.ones((5, 8192), "f4") * np.float32([[1], [-1], [1e20], [1e-20], [1]])
    x[4, 0] = 1e5
    assert errors(weighted_sum(cpu, operator, rows, x), rows.axpy(x)).max() < 1e-4


@pytest.mark.parametrize("byte", [0x00, 0xFF])
@pytest.mark.parametrize(("plane", "size"), [("thin6", 64), ("thin5", 32)])
@pytest.mark.parametrize("method", ["sparse", "dense"])
@pytest.mark.parametrize("fine", [0, 2])
def test_the_largest_sums_of_5_and_6_bit_rows_do_not_overflow(cpu, byte, plane, size, method, fine):
    data, thin = (np.full((8192, columns), byte, np.uint8) for columns in (128, size))
    rows = Rotated(256, data, np.ones(8192, "f4"), np.ones(256, "f4"), **{plane: thin})
    x = np.ones((45, 8192), "f4")
    x[:5] *= np.float32([[1], [-1], [1e20], [1e-20], [1]])
    x[4, 0] = 1e5
    x[5:, ::32] = np.linspace(1, 5, 40)[:, None]  # so that the others round up, and down
    forced, site = CpuBackend(2, cpu.kernels), Site.of(rows)
    forced.native.use(method)
    arguments = x, Cutoff(0, fine=fine), np.ones(len(x), bool)
    found = forced.project(forced.load_site(site), *arguments)
    assert errors(found, REFERENCE.project(site, *arguments)).max() < 1e-4


def extreme_rows(bits, sign, count, length):
    """In each block, a step has the least or the greatest code in every stream and row."""
    size = trellis.plane_bytes(length, bits)
    runs = np.arange(max(size, 32 * bits)) // 32
    choices = np.repeat(np.arange(256, dtype=np.uint8)[:, None], len(runs), axis=1)
    if bits == 5:  # a step's windows lie in different runs
        choices = 17 * np.where(runs % 5, choices // 16, choices % 16)
    first_blocks = trellis.levels(choices[:, : 32 * bits], bits, 256)
    data = np.tile(choices[(sign * first_blocks).max(axis=1).argmax(), :size], (count, 1))
    ones = {"scales": np.ones(count, "f4"), "columns": np.ones(length, "f4")}
    return Rotated.of_tensors(length, {f"trellis{bits}": data, **ones})


@pytest.mark.parametrize("bits", trellis.BITS)
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_sums_of_trellis_rows_do_not_overflow(cpu, bits, sign):
    x = np.ones((21, 8192), "f4")
    x[:5] *= np.float32([[1], [-1], [1e20], [1e-20], [1]])
    x[4, 0] = 1e5
    x[5:, ::32] = np.geomspace(1, 40, 16)[:, None]  # so that the others round up, and down
    tall, long = extreme_rows(bits, sign, 8192, 64), extreme_rows(bits, sign, 5, 8192)
    levels = long.levels(np.arange(1))
    assert (sign * levels).max() > 0.85 * trellis.CENTRES[bits]
    y = hadamard(x * np.sign(levels))  # once it is transformed, no two products cancel
    sums, dots, forced = tall.axpy(x), long.dot(y), CpuBackend(2, cpu.kernels)
    site = forced.load_site(Site.of(tall))
    for method in ("sparse", "dense", "shared"):
        forced.native.use(method)
        assert errors(forced.project(site, x, Cutoff(0), np.ones(21, bool)), sums).max() < 1e-4
        # The transform's rounding can tip the scale of every group, by 1 in 255.
        assert errors(forced.dot(forced.load_rows(long), y), dots).max() < 5e-3


@every_format
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_input_is_not_rounded_away(cpu, kind, bad):
    rows, x = encoded(kind, 64, 64), normal(2, 64)
    x[0, 9] = bad
    for out in (weighted_sum(cpu, "axpy", rows, x), cpu.dot(cpu.load_rows(rows), x)):
        assert not np.isfinite(out[0]).any()
        assert np.isfinite(out[1]).all()


def random_site(kind, count=203, length=130):
    order = np.random.default_rng(0).permutation(count).astype(np.int32)
    centre, norms = normal(count, seed=1) / 4, np.abs(normal(count, seed=2)) + 0.5
    return Site(encoded(kind, count, length), order, centre, norms, normal(length), None)


@every_format
@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize(
    "cutoff", [Cutoff(0), Cutoff(0.7), Cutoff(np.inf), Cutoff(0.7, 0.8), Cutoff(0.3, 0.8, 1.2)]
)
def test_project_matches_the_reference(cpu, kind, tokens, cutoff):
    site, x, sparse = random_site(kind), normal(tokens, 203, seed=3), np.arange(tokens) % 3 != 1
    x[0] /= 100  # nearly all below the threshold
    expected = REFERENCE.project(site, x, cutoff, sparse)
    assert errors(cpu.project(cpu.load_site(site), x, cutoff, sparse), expected).max() < 2e-5
    residual = np.ones_like(expected)
    cpu.project(cpu.load_site(site), x, cutoff, sparse, add_to=residual)
    assert errors(residual, expected + 1).max() < 2e-5


def test_skipped_rows_are_counted_and_never_read(cpu):
    site, x, sparse = random_site("f16"), normal(1, 203, seed=3), np.ones(1, bool)
    small = np.abs(x[0, site.order] - site.centre) * site.norms < 0.7
    data = site.rows.data.copy()
    data[small] = 0xFF  # NaN
    site = replace(site, rows=replace(site.rows, data=data))
    skipped, read = cpu.native.weights_skipped, cpu.native.bytes_read
    assert np.isfinite(cpu.project(cpu.load_site(site), x, Cutoff(0.7), sparse)).all()
    assert cpu.native.weights_skipped - skipped == small.sum() * 130 > 0
    assert cpu.native.bytes_read - read == data[~small].nbytes


@pytest.mark.parametrize("kind", [*(f"{bits} bits" for bits in trellis.BITS), "every width"])
@every_method
def test_skipped_trellis_rows_are_not_counted_and_change_nothing(cpu, kind, method):
    site, x, sparse = random_site(kind), normal(3, 203, seed=3), np.ones(3, bool)
    rows, forced = site.rows, CpuBackend(2, cpu.kernels)
    forced.native.use(method)
    read = np.abs(x[:, site.order] - site.centre) * site.norms >= 1.2
    garbled = {name: plane.copy() for name, plane in rows.tensors().items()}
    for name, places in rows.pieces(np.flatnonzero(~read.any(axis=0))):
        garbled[name][places] ^= 0xFF
    other = Rotated.of_tensors(rows.length, garbled)
    found = forced.project(forced.load_site(replace(site, rows=other)), x, Cutoff(1.2), sparse)
    assert np.array_equal(found, cpu.project(cpu.load_site(site), x, Cutoff(1.2), sparse))
    assert forced.bytes_read == np.sum(read @ rows.row_bytes())
    assert forced.weights_skipped == np.sum(~read) * rows.length

    y = normal(3, rows.length)
    found = forced.dot(forced.load_rows(other), y, read)
    assert np.array_equal(found, cpu.dot(cpu.load_rows(rows), y, read))
    assert forced.bytes_read == 2 * np.sum(read @ rows.row_bytes())


@pytest.mark.parametrize("bits", trellis.BITS)
@pytest.mark.parametrize("length", [64, 128, 192, 256, 320, 5600])
def test_tokens_that_share_the_decoding_get_the_bits_that_they_get_alone(cpu, bits, length):
    site, x = cpu.load_site(random_site(f"{bits} bits", 70, length)), normal(9, 70, seed=3)
    sparse, forced = np.arange(9) % 4 != 1, CpuBackend(2, cpu.kernels)
    alone = [cpu.project(site, x[t : t + 1], Cutoff(0.9), sparse[t : t + 1])[0] for t in range(9)]
    forced.native.use("shared")
    rows, y = cpu.load_rows(encoded(f"{bits} bits", 70, length)), normal(9, length, seed=4)
    dotted = [cpu.dot(rows, token[None])[0] for token in y]
    for tokens in range(2, 10):
        found = forced.project(site, x[:tokens], Cutoff(0.9), sparse[:tokens])
        assert np.array_equal(found, alone[:tokens])
        assert np.array_equal(forced.dot(rows, y[:tokens]), dotted[:tokens])


@pytest.mark.parametrize("kind", ["8 bits", "6 bits", "5 even bits", "released widths"])
@every_method
def test_only_large_inputs_meet_the_low_bits(cpu, kind, method):
    site, x, sparse = random_site(kind), normal(1, 203, seed=3), np.ones(1, bool)
    rows, cutoff, forced = site.rows, Cutoff(0.3, fine=1.2), CpuBackend(2, cpu.kernels)
    forced.native.use(method)
    scores = np.abs(x[0, site.order] - site.centre) * site.norms
    coarse = np.split(scores[: rows.refined] < 1.2, [rows.wide, rows.wide + rows.six])
    unread = {"data": np.append(scores < 0.3, coarse[0]), "thin6": coarse[1], "thin5": coarse[2]}
    planes = {name: getattr(rows, name) for name in unread}
    found = forced.project(forced.load_site(site), x, cutoff, sparse)
    assert forced.bytes_read == sum(plane[~unread[name]].nbytes for name, plane in planes.items())

    garbled = {name: np.where(unread[name][:, None], ~old, old) for name, old in planes.items()}
    other = cpu.load_site(replace(site, rows=replace(rows, **garbled)))
    assert np.array_equal(cpu.project(other, x, cutoff, sparse), found)
    whole = cpu.project(cpu.load_site(site), x, Cutoff(0.3), sparse)
    assert 0.005 < errors(found, whole)[0] < 0.1


@pytest.mark.parametrize(
    ("kind", "length"), [*product(["every width"], [130, 449, 16500]), ("released widths", 449)]
)
@pytest.mark.parametrize("fine", [0, 0.45, 1.2], ids=["all", "most", "few"])
def test_tokens_that_read_different_low_bits_share_a_batch_bit_for_bit(cpu, kind, length, fine):
    site, x = cpu.load_site(random_site(kind, length=length)), normal(9, 203, seed=3)
    cutoff, sparse = Cutoff(0.3, fine=fine), np.arange(9) % 4 != 1
    alone = [cpu.project(site, x[t : t + 1], cutoff, sparse[t : t + 1])[0] for t in range(9)]
    for method in ("sparse", "dense", "shared", "automatic"):
        forced = CpuBackend(2, cpu.kernels)
        forced.native.use(method)
        for tokens in (2, 3, 4, 5, 8, 9):
            found = forced.project(site, x[:tokens], cutoff, sparse[:tokens])
            assert np.array_equal(found, alone[:tokens])


@pytest.mark.parametrize("length", [130, 1217, 4550])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_product_has_the_same_bits_however_it_is_cut_into_panels(cpu, length, threads):
    """Threads take rows of wide panels for a few tokens, and narrower panels for more."""
    site, x = cpu.load_site(random_site("every width", 523, length)), normal(140, 523, seed=3)
    cutoff, sparse = Cutoff(0.3, fine=1.2), np.arange(140) % 11 > 2
    alone = [cpu.project(site, x[t : t + 1], cutoff, sparse[t : t + 1])[0] for t in range(140)]
    forced = CpuBackend(threads, cpu.kernels)
    forced.native.use("dense")
    for tokens in (1, 7, 19, 32, 33, 61, 140):
        found = forced.project(site, x[:tokens], cutoff, sparse[:tokens])
        assert np.array_equal(found, alone[:tokens])


def test_a_token_that_would_skip_nearly_everything_skips_nothing(cpu):
    site, sparse = cpu.load_site(random_site("every width")), np.ones(1, bool)
    x = normal(1, 203, seed=3) / 100
    dense = cpu.project(site, x, Cutoff(0), sparse)
    assert np.array_equal(cpu.project(site, x, Cutoff(0.7, limit=0.8), sparse), dense)
    assert not np.array_equal(cpu.project(site, x, Cutoff(0.7), sparse), dense)


@pytest.mark.parametrize("size", [1, 7, 8, 100, 4099])
def test_norms_match_the_reference(cpu, size):
    x, weight = normal(3, size) + 3, normal(size, seed=1)
    for norm in (Norm(weight), Norm(weight, normal(size, seed=2))):
        assert errors(cpu.norm(x, norm, 0.1), REFERENCE.norm(x, norm, 0.1)).max() < 1e-6


@pytest.mark.parametrize("size", [1, 7, 100, 4099])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_the_reference(cpu, size, activation):
    gate, up = np.split(normal(3, 2 * size) * np.float32([[1], [3], [30]]), 2, axis=1)
    gate[0, 0] = np.nan
    tail = 1e-6 * np.abs(up).max() if activation.startswith("gelu") else 1e-30
    for arguments in ((gate, up, activation), (gate, None, activation, 0.5)):
        expected = REFERENCE.activate(*arguments)
        np.testing.assert_allclose(cpu.activate(*arguments), expected, rtol=2e-6, atol=tail)


def attend(backend, qkv, heads, kv_heads, size, cuts, **limits):
    frequencies = tuple(1e4 ** -np.linspace(0, 1, size // 2))
    spec = AttentionSpec(heads * size, heads, kv_heads, size, frequencies, **limits)
    cache = backend.new_cache(spec.kv, len(qkv))
    out = np.full((len(qkv), heads * size), np.nan, np.float32)
    for start, end in zip([0, *cuts], [*cuts, len(qkv)], strict=True):
        backend.attend(spec, qkv[start:end], cache, start, out[start:end])
    return out


@pytest.mark.parametrize("heads", [(1, 1, 8), (6, 2, 24), (4, 4, 64), (7, 1, 80), (4, 2, 128)])
def test_attention_matches_the_reference_however_it_is_chunked(cpu, heads):
    qkv = normal(101, (heads[0] + 2 * heads[1]) * heads[2])
    whole = attend(cpu, qkv, *heads, cuts=[])
    assert errors(whole, attend(REFERENCE, qkv, *heads, cuts=[40])).max() < 2e-4
    assert np.array_equal(whole, attend(cpu, qkv, *heads, cuts=[1, 31, 32, 33, 66]))
    assert np.array_equal(whole, attend(cpu, qkv, *heads, cuts=range(1, 101)))


@pytest.mark.parametrize("limits", [{"window": 1}, {"window": 37}, {"window": 64, "cap": 1.5}])
def test_windows_and_caps_match_the_reference_however_it_is_chunked(cpu, limits):
    qkv, heads = normal(150, 6 * 24), (4, 1, 24)
    whole = attend(cpu, qkv, *heads, [], **limits)
    assert errors(whole, attend(REFERENCE, qkv, *heads, [40], **limits)).max() < 2e-4
    assert errors(whole, attend(cpu, qkv, *heads, []))[-1] > 0.1
    assert np.array_equal(whole, attend(cpu, qkv, *heads, range(1, 150), **limits))


@pytest.fixture(scope="module")
def q8(cpu):
    return CpuBackend(3, cpu.kernels, "q8")


@pytest.mark.parametrize("limits", [{}, {"window": 37, "cap": 1.5}], ids=str)
@pytest.mark.parametrize("heads", [(1, 1, 8), (6, 2, 24), (2, 2, 64), (7, 1, 80), (2, 1, 256)])
def test_the_8_bit_cache_matches_the_reference_however_it_is_chunked(cpu, q8, heads, limits):
    qkv = normal(101, (heads[0] + 2 * heads[1]) * heads[2])
    whole = attend(q8, qkv, *heads, [], **limits)
    # A value that lies between two levels may round either way.
    differences = errors(whole, attend(ReferenceBackend("q8"), qkv, *heads, [40], **limits))
    assert np.median(differences) < 2e-4 and differences.max() < 3e-3
    assert 2e-3 < np.median(errors(whole, attend(cpu, qkv, *heads, [], **limits))) < 2e-2
    assert np.array_equal(whole, attend(q8, qkv, *heads, [1, 31, 32, 33, 66], **limits))
    alone = CpuBackend(1, cpu.kernels, "q8")
    assert np.array_equal(whole, attend(alone, qkv, *heads, range(1, 101), **limits))


@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
@pytest.mark.parametrize("limits", [{}, {"window": 270, "cap": 1.5}], ids=str)
@pytest.mark.parametrize("heads", [(1, 1, 24), (3, 1, 128), (14, 2, 64)], ids=str)
def test_threads_that_split_a_long_context_give_the_bits_of_one(cpu, kv_cache, limits, heads):
    """From position 256 on, so few heads are split over positions and channels."""
    qkv, cuts = normal(420, (heads[0] + 2 * heads[1]) * heads[2]), [383, 384, 385, 387, 416, 419]
    alone = attend(CpuBackend(1, cpu.kernels, kv_cache), qkv, *heads, [], **limits)
    for threads in (3, 5):
        split = attend(CpuBackend(threads, cpu.kernels, kv_cache), qkv, *heads, cuts, **limits)
        assert np.array_equal(split, alone)


def test_a_key_outlier_costs_the_8_bit_cache_little(cpu, q8):
    qkv = normal(60, 3 * 64)
    qkv[:, [31, 63]], qkv[:, 64 + 31] = (
        0,
        100,
    )  # unmixed, other channels would round in steps of 0.8
    assert errors(attend(q8, qkv, 1, 1, 64, []), attend(cpu, qkv, 1, 1, 64, [])).mean() < 0.05


@pytest.mark.parametrize("size", [0, 1e-38, 1e30])
def test_the_8_bit_cache_holds_values_of_any_size(q8, size):
    qkv = normal(1, 3 * 64)
    qkv[:, 128:] *= size
    np.testing.assert_allclose(attend(q8, qkv, 1, 1, 64, []), qkv[:, 128:], atol=size / 20 + 1e-30)


@pytest.mark.parametrize("column", [0, 24, 48], ids=["query", "key", "value"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_8_bit_cache_passes_nan_on_and_forgets_it_when_overwritten(q8, column, value):
    qkv, spec = normal(40, 3 * 24), AttentionSpec(24, 1, 1, 24, (1,) * 12)
    spoilt, out = qkv.copy(), np.empty((3, 40, 24), np.float32)
    spoilt[39, column] = value
    caches = [q8.new_cache(spec.kv, 40) for _ in range(2)]
    q8.attend(spec, spoilt, caches[0], 0, out[0])
    assert np.isnan(out[0, 39]).all()
    for cache, result in zip(caches, out[1:], strict=True):
        q8.attend(spec, qkv[:35], cache, 0, result[:35])
    assert np.array_equal(out[1, :35], out[2, :35])


@pytest.mark.parametrize("size", [40, 1e5])
def test_large_queries_and_keys_do_not_overflow(cpu, size):
    qkv = normal(5, 3 * 64)
    qkv[:, :128] = size
    assert errors(attend(cpu, qkv, 1, 1, 64, []), attend(REFERENCE, qkv, 1, 1, 64, [])).max() < 1e-3


def test_the_cache_rounds_every_value_as_numpy_does(cpu):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.concatenate([halves, -(halves + np.roll(halves, 1)) / 2])  # the second: ties
    qkv = np.concatenate([np.zeros(2 * len(values), np.float32), values])[None]
    heads = len(values) // 64
    assert np.array_equal(attend(cpu, qkv, heads, heads, 64, [])[0], values.astype(np.float16))


def test_the_bandwidth_probe_reads_everything(cpu):
    x = np.arange(5 * 128, dtype=np.float32).reshape(5, 128)
    assert cpu.native.read(x) == x.sum()
