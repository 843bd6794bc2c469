"""Each Triton kernel against the reference."""

import numpy as np
import pytest
import torch
from gpu_parts import error, new_backend, new_device
from random_weights import FORMATS, floats, random_rows, random_site

from hotcold.backends import reference
from hotcold.backends.gpu.device import Tiles
from hotcold.backends.gpu.subsets import Chosen
from hotcold.parts.common.specs import ACTIVATIONS, CLAMPED_GLU, Routing
from hotcold.parts.common.weights import Cutoff, Norm, Router
from hotcold.rows import rounding
from hotcold.rows.encode import quantized_rows
from hotcold.rows.widths import Widths

REFERENCE = reference.ReferenceBackend()
# So that every loop and grid has several steps.
SMALL = Tiles((64, 128), (64, 128, 16), (64, 128), (64, 128), 64, programs=6)
KINDS = (*FORMATS[:-1], "every width", "even")
COUNT, LENGTH = 192, 416  # padded, a row has blocks of 256, 128 and 64
EXACT, HALF = 1e-5, 2e-3  # float32 sums; dense products in float16


@pytest.fixture(autouse=True)
def float_multipliers(monkeypatch):
    monkeypatch.setattr(rounding, "round_multipliers", lambda x, *_, **__: x)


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
@pytest.mark.parametrize("kind", KINDS)
def test_dot_matches_the_reference(gpu, kind, way):
    random, tokens = np.random.default_rng(0), 1 if way == "sparse" else 18
    rows, x = random_rows(random, kind, COUNT, LENGTH, 0.05), floats(random, tokens, LENGTH)
    selected, bias = random.random((tokens, COUNT)) < 0.4, floats(random, COUNT)
    loaded = (gpu.streaming() if way == "streamed" else gpu).load_rows(rows)
    found = gpu.device.download(gpu.dot(loaded, gpu.load(x), flags(gpu, selected), gpu.load(bias)))
    limit = EXACT if way == "sparse" else HALF
    assert error(found, REFERENCE.dot(rows, x, selected, bias)) < limit
    assert not found[~selected].any()
    sizes = rows.row_bytes() if rows.separable else rows.data.shape[1]
    read = (selected * sizes).sum()
    assert gpu.device.download(gpu.counters)[:2].tolist() == [(~selected).sum() * LENGTH, read]
    x *= 1e6  # far beyond float16
    assert error(gpu.device.download(gpu.dot(loaded, gpu.load(x))), REFERENCE.dot(rows, x)) < limit


@WAYS
@pytest.mark.parametrize("kind", [*KINDS, "mxfp4_t"])
def test_axpy_matches_the_reference(gpu, kind, way):
    random, tokens = np.random.default_rng(1), 9 if way == "dense" else 3
    site, x = random_site(random, kind, COUNT, LENGTH), floats(random, tokens, COUNT)
    x[1] *= 0.2  # it would skip more than the limit, so it skips nothing
    cutoff, sparse = Cutoff(0.5, 0.8), np.arange(tokens) != 2
    before = floats(random, tokens, LENGTH) if kind in ("f16", "every width") else None
    loaded = (gpu.streaming() if way == "streamed" else gpu).load_site(site)
    add_to = None if before is None else gpu.load(before)
    if way == "sparse":  # a token at a time, after a norm that changes nothing and finds the limit
        norm, found = Norm(gpu.load(np.full(COUNT, 1e3, np.float32))), []
        for token in range(tokens):
            inputs, flag = gpu.load(x[token : token + 1]), flags(gpu, sparse[token : token + 1])
            if kind != "even":  # without a norm, the product finds the limit itself
                inputs = gpu.norm_for(loaded, cutoff, flag, inputs, norm, 1e6)
            target = None if before is None else add_to[token : token + 1]
            found.append(gpu.project(loaded, inputs, cutoff, flag, target))
        found = torch.cat(found)
    else:
        found = gpu.project(loaded, gpu.load(x), cutoff, flags(gpu, sparse), add_to)
    expected = REFERENCE.project(site, x, cutoff, sparse, before)
    assert error(gpu.device.download(found), expected) < (EXACT if way == "sparse" else HALF)
    small = np.abs(x[:, site.order] - site.centre) * site.norms < 0.5
    assert gpu.device.download(gpu.counters)[0] == np.delete(small, [1, 2], 0).sum() * LENGTH


@pytest.mark.parametrize("length", [64, 128, 192, 512])
def test_any_subset_of_all_eight_kinds_of_row_decodes_however_its_last_block_ends(gpu, length):
    random = np.random.default_rng(5)
    even = random_rows(random, "even", 128, length, 0.05)
    coded = quantized_rows(floats(random, 128, length), Widths(0, 0, 32, 32, 32, 32))
    scales = {"scales": np.concatenate([even.scales, coded.scales])}
    rows = even.of_tensors(length, coded.tensors() | even.tensors() | scales)
    which, x = np.flatnonzero(random.random(rows.count) < 0.3), floats(random, 1, length)
    loaded = gpu.load_rows(Chosen.of(rows, which))
    assert error(gpu.device.download(gpu.dot(loaded, gpu.load(x))), rows.dot(x)[:, which]) < EXACT
    assert gpu.device.download(gpu.counters)[1] == rows.row_bytes()[which].sum()


def test_rows_that_are_not_selected_are_never_read(gpu):
    random = np.random.default_rng(2)
    site, x = random_site(random, "f16", COUNT, 64, False, False), floats(random, 1, COUNT)
    kept = np.abs(x) * site.norms >= 0.5
    site.rows.data[~kept[0]] = 255  # NaN
    loaded = gpu.load_site(site)
    sums = gpu.project(loaded, gpu.load(x), Cutoff(0.5), gpu.flags(1, True))
    products = gpu.device.download(gpu.dot(loaded, sums, flags(gpu, kept)))
    assert np.array_equal(np.isfinite(products) & (products != 0), kept)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "sigmoid", CLAMPED_GLU])
def test_activations_match_the_reference(gpu, activation):
    gate, up = floats(np.random.default_rng(3), 2, 3, 50, scale=4)
    for threshold in (0, 0.3):
        found = gpu.activate(gpu.load(gate), gpu.load(up), activation, threshold)
        expected = REFERENCE.activate(gate, up, activation, threshold)
        assert error(gpu.device.download(found), expected) < EXACT


@pytest.mark.parametrize(
    "routing",
    [
        Routing(20, 3),
        Routing(20, 4, "sigmoid", False, 1.5),
        Routing(20, 5, "sigmoid", groups=5, kept_groups=2),
        Routing(20, 3, groups=4, kept_groups=1),
    ],
)
def test_a_router_picks_as_the_reference_does(gpu, routing):
    random = np.random.default_rng(4)
    preference = floats(random, 20, scale=0.1) if routing.scoring == "sigmoid" else None
    router = Router(random_rows(random, "f16", 20, 64, 0.2), preference, floats(random, 20))
    x = floats(random, 4, 64)
    x[2], x[3], router.bias[:] = 0, np.nan, np.round(router.bias)  # ties, and no scores at all
    experts, weights = map(
        gpu.device.download, gpu.route(gpu.load_router(router, routing), gpu.load(x))
    )
    expected = REFERENCE.route((router, routing), x[:3])
    assert np.array_equal(experts[:3], expected.experts)
    assert error(weights[:3], expected.weights) < EXACT
    assert len(set(experts[3]) & set(range(20))) == routing.picks
