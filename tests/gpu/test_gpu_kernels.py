"""Each Triton kernel against the reference, and through the compiler for four kinds of card."""

import numpy as np
import pytest
import torch
from gpu_parts import FORMATS, error, floats, new_backend, new_device, random_rows, random_site

from hotcold.backends import reference
from hotcold.backends.gpu.device import Tiles
from hotcold.formats.weights import Cutoff
from hotcold.layer_spec import ACTIVATIONS

REFERENCE = reference.ReferenceBackend()
SMALL = Tiles((32, 128), (32, 128), 64, 6)  # so that every loop and grid has several steps
COUNT, LENGTH = 128, 416  # padded, a row has blocks of 256, 128 and 64
EXACT, HALF = 1e-5, 2e-3  # float32 sums; dense products in float16


@pytest.fixture(autouse=True)
def float_multipliers(monkeypatch):
    monkeypatch.setattr(reference, "round_multipliers", lambda x, wide=0: x)


@pytest.fixture
def gpu():
    device = new_device()
    device.tiles = SMALL if device.kind == "emulated" else device.tiles
    with device.working():
        yield new_backend(device)


def flags(gpu, values):
    return gpu.load(values.astype(np.uint8)) != 0


WAYS = pytest.mark.parametrize("way", ["sparse", "dense", "streamed"])


@WAYS
@pytest.mark.parametrize("kind", FORMATS)
def test_dot_matches_the_reference(gpu, kind, way):
    random, tokens = np.random.default_rng(0), 9 if way == "dense" else 2
    rows, x = random_rows(random, kind, COUNT, LENGTH, 0.05), floats(random, tokens, LENGTH)
    selected, bias = random.random((tokens, COUNT)) < 0.4, floats(random, COUNT)
    loaded = (gpu.streaming() if way == "streamed" else gpu).load_rows(rows)
    found = gpu.device.download(gpu.dot(loaded, gpu.load(x), flags(gpu, selected), gpu.load(bias)))
    limit = EXACT if way == "sparse" else HALF
    assert error(found, REFERENCE.dot(rows, x, selected, bias)) < limit
    assert not found[~selected].any()
    read = (
        selected.sum() * rows.data.shape[1] + (selected[:, : rows.refined] * rows.low_bytes()).sum()
    )
    assert gpu.device.download(gpu.counters)[:2].tolist() == [(~selected).sum() * LENGTH, read]
    x *= 1e6  # far beyond float16
    assert error(gpu.device.download(gpu.dot(loaded, gpu.load(x))), REFERENCE.dot(rows, x)) < limit


@WAYS
@pytest.mark.parametrize("kind", FORMATS)
def test_axpy_matches_the_reference(gpu, kind, way):
    random, tokens = np.random.default_rng(1), 9 if way == "dense" else 3
    site, x = random_site(random, kind, COUNT, LENGTH), floats(random, tokens, COUNT)
    x[1] *= 0.2  # it would skip more than the limit, so it skips nothing
    cutoff, sparse = Cutoff(0.5, 0.8), np.arange(tokens) != 2
    before = floats(random, tokens, LENGTH) if kind in ("f16", "rotated") else None
    loaded = (gpu.streaming() if way == "streamed" else gpu).load_site(site)
    add_to = None if before is None else gpu.load(before)
    found = gpu.project(loaded, gpu.load(x), cutoff, flags(gpu, sparse), add_to)
    expected = REFERENCE.project(site, x, cutoff, sparse, before)
    assert error(gpu.device.download(found), expected) < (EXACT if way == "sparse" else HALF)
    small = np.abs(x[:, site.order] - site.centre) * site.norms < 0.5
    assert gpu.device.download(gpu.counters)[0] == np.delete(small, [1, 2], 0).sum() * LENGTH


def test_rows_that_are_not_selected_are_never_read(gpu):
    random = np.random.default_rng(2)
    site, x = random_site(random, "f16", COUNT, 64, False, False), floats(random, 1, COUNT)
    kept = np.abs(x) * site.norms >= 0.5
    site.rows.data[~kept[0]] = 255  # NaN
    loaded = gpu.load_site(site)
    sums = gpu.project(loaded, gpu.load(x), Cutoff(0.5), gpu.flags(1, True))
    products = gpu.device.download(gpu.dot(loaded.rows, sums, flags(gpu, kept)))
    assert np.array_equal(np.isfinite(products) & (products != 0), kept)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_the_reference(gpu, activation):
    gate, up = floats(np.random.default_rng(3), 2, 3, 50, scale=2)
    for threshold in (0, 0.3):
        found = gpu.activate(gpu.load(gate), gpu.load(up), activation, threshold)
        expected = REFERENCE.activate(gate, up, activation, threshold)
        assert error(gpu.device.download(found), expected) < EXACT


@pytest.fixture(scope="module")
def launches():
    """Every variant that the backend launches, with a real card's tiles."""
    device, random, found = new_device(), np.random.default_rng(0), {}

    def note(kernel, grid, *args, **options):
        found[kernel.__name__, *options.items()] = kernel, args, options

    device.tiles, device.launch = Tiles(), note
    with device.working():
        gpu = new_backend(device)
        for kind in FORMATS:
            site = gpu.load_site(random_site(random, kind, 32, 448))
            for tokens in (1, 9):
                sparse = gpu.flags(tokens, True)
                y = gpu.project(site, gpu.empty((tokens, 32)), Cutoff(1), sparse)
                gpu.dot(site.rows, y, gpu.empty((tokens, 32)) > 0, site.centre)
        gpu.dot(site.rows, y[:1])  # the head
    return list(found.values())


@pytest.mark.parametrize("capability", [75, 86, 89, 90])
def test_every_kernel_compiles_ahead_of_time(launches, capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from hotcold.backends.gpu import kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    public = {n for n, k in vars(kernels).items() if isinstance(k, JITFunction) and n[0] != "_"}
    assert {kernel.__name__ for kernel, _, _ in launches} == public
    for kernel, args, options in launches:
        constants = {name: value for name, value in options.items() if name.isupper()}
        types = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False))
        pointers = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        aligned = {(i,): [["tt.divisibility", 16]] for i in pointers}  # as a launch finds them
        source = ASTSource(
            kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned
        )
        settings = {"num_warps": options.get("num_warps", 4), "enable_fp_fusion": True}
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), settings)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= 48 << 10
        lines = compiled.asm["ptx"].splitlines()
        atomics = [line for line in lines if "atom." in line or " red." in line]
        assert all("u64" in line for line in atomics), "only counters may be atomic"
        assert "tt.dot" not in compiled.asm["ttir"], "tensor cores round; the interpreter does not"
