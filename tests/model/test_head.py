"""The head, and the main directions along which it is exact."""

from dataclasses import replace

import numpy as np
import pytest
from comparisons import TOKENS, in_chunks, transformer

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.formats.packed import PackedFile
from hotcold.model.head import Head
from hotcold.model.transformer import Chunk
from hotcold.offline.quantizing.directions import DIRECTIONS, fit_directions
from hotcold.offline.recipe import DEFAULT_BITS
from hotcold.parts.common.weights import OuterWeights
from hotcold.placement.demand import packed_demand
from hotcold.rows.encode import quantized_rows
from hotcold.rows.plain import Plain
from hotcold.rows.widths import Widths, table_bits
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

VOCABULARY, WIDTH = 4200, 96  # more tokens than are decoded at a time


@pytest.fixture(scope="module")
def packed(tiny_packed):
    return PackedFile(tiny_packed)


@pytest.fixture(scope="module")
def weights():
    random = np.random.default_rng(0)
    matrix = random.standard_normal((VOCABULARY, WIDTH)) * random.uniform(0.05, 0.3, WIDTH)
    matrix[:, 5] = 0
    return matrix.astype(np.float32)


@pytest.fixture(scope="module")
def outer(weights):
    rows = quantized_rows(weights, Widths.alike(VOCABULARY, 5))
    return OuterWeights(rows, None, rows)


def error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def test_a_few_strong_directions_cause_no_error(packed, weights, outer):
    random, cpu = np.random.default_rng(1), CpuBackend(2)
    strong = np.linalg.svd(random.standard_normal((8, WIDTH)), full_matrices=False).Vh
    hidden = random.normal(0, 2, (400, 8)) @ strong + random.normal(0, 0.02, (400, WIDTH))
    seen, unseen = hidden.astype(np.float32).reshape(2, 200, WIDTH)

    def error_after(examples):
        directions = fit_directions(cpu, outer, Plain(weights), 1e-5, examples)
        head = Head(cpu, packed.config, replace(outer, directions=directions))
        return error(head.logits(unseen), unseen @ weights.T)

    without = error(Head(cpu, packed.config, outer).logits(unseen), unseen @ weights.T)
    assert error_after(seen) < 0.06 * without
    assert 0.7 * without < error_after(random.standard_normal(seen.shape, np.float32)) < without


def test_no_directions_are_found_in_a_narrow_head_or_in_nan(weights, outer):
    cpu, hidden = CpuBackend(1), np.full((40, WIDTH), np.nan, np.float32)
    assert fit_directions(cpu, outer, Plain(weights), 1e-5, hidden) is None
    narrow = weights[:64, :DIRECTIONS]
    rows = quantized_rows(narrow, Widths.alike(64, 5))
    assert fit_directions(cpu, OuterWeights(rows, None, rows), Plain(narrow), 0, narrow) is None


@pytest.mark.parametrize("backend", [CpuBackend(2), ReferenceBackend()], ids=["cpu", "reference"])
def test_a_files_head_gives_the_sources_logits_along_its_directions(packed, tiny_folder, backend):
    outer = replace(packed.outer(), final_norm=None)
    assert set(outer.head.bits()) == set(outer.embedding.bits()) == {table_bits(DEFAULT_BITS)}
    x = outer.directions.vectors.decode()
    expected = x @ Checkpoint(locate(tiny_folder)).outer().head.decode().T
    ours, without = (
        error(Head(backend, packed.config, each).logits(x), expected)
        for each in (outer, replace(outer, directions=None))
    )
    assert len(x) == DIRECTIONS and ours < 1e-3 and without > 0.02  # the first is float16's


def test_it_reads_the_bytes_that_the_plan_counts(packed):
    head = Head(CpuBackend(2), packed.config, packed.outer())
    head.logits(np.ones((1, WIDTH), np.float32))
    for sparsity in (0, 0.3):
        planned = sum(read.bytes for read in packed_demand(packed, sparsity).head)
        assert head.backend.bytes_read == pytest.approx(planned, rel=0.01)


def test_logits_are_the_same_alone_and_in_any_batch(packed):
    alone = in_chunks(transformer(packed, CpuBackend(1)), TOKENS[:150], range(1, 150), 20)
    model = transformer(packed, CpuBackend(3))
    assert np.array_equal(model.step([Chunk(model.new_state(150), TOKENS[:150], 20, 150)]), alone)
