"""The head that a sparse token reads mostly at 4 bits."""

from dataclasses import replace

import numpy as np
import pytest
from comparisons import TOKENS, in_chunks, kl, transformer
from tiny import save_llama

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.formats.rows import encode_rotated
from hotcold.formats.weights import OuterWeights
from hotcold.model.head import HostHead
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline.quantizing.sketch import fit_sketch
from hotcold.placement.demand import demand_of

VOCABULARY = 8200


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    source = save_llama(folder / "model", vocab_size=VOCABULARY, num_hidden_layers=1)
    text = folder / "text"
    text.write_text(" ".join(map(str, range(300))))
    return PackedFile(hotcold.prepare(source, folder / "model.hotcold", text=text, quiet=True))


def head_of(packed):
    return HostHead(CpuBackend(2), packed.config, packed.outer())


def test_the_likeliest_tokens_get_their_exact_logits(packed):
    head, hidden = head_of(packed), np.random.default_rng(0).standard_normal((9, 96), np.float32)
    exact, rough = head.logits(hidden), head.logits(hidden, np.ones(9, bool))
    errors = np.take_along_axis(np.abs(rough - exact), np.argsort(-exact), axis=1)
    assert errors[:, :100].max() < 1e-4
    assert 0.05 < errors[:, 1000:].mean() < 0.5


def test_it_reads_the_bytes_that_the_plan_counts(packed):
    head, read = head_of(packed), {}
    for sparsity in (0, 0.3):
        before = head.backend.bytes_read
        head.logits(np.ones((1, 96), np.float32), np.array([sparsity > 0]))
        read[sparsity] = head.backend.bytes_read - before
        demand = demand_of(packed.manifest, packed.outer(), list(packed.layers()), sparsity)
        assert read[sparsity] == pytest.approx(sum(r.bytes for r in demand.head()), rel=0.01)
    assert read[0.3] < 0.8 * read[0]


@pytest.mark.parametrize(("setting", "rough_from"), [(0, 40), (0.3, 30)])
def test_prompts_and_sparsity_0_get_all_8_bits(packed, setting, rough_from):
    cpu, outer = CpuBackend(2), replace(packed.outer(), sketch=None)
    whole = Transformer(cpu, packed.config, outer, packed.layers(), setting)
    models = whole, transformer(packed, cpu, setting)
    expected, found = (in_chunks(model, TOKENS[:40], [], 30) for model in models)
    assert (expected != found).any(axis=1).tolist() == [i >= rough_from for i in range(40)]


def test_logits_are_the_same_alone_and_in_any_batch(packed):
    alone = in_chunks(transformer(packed, CpuBackend(1)), TOKENS[:150], range(1, 150), 20)
    model = transformer(packed, CpuBackend(3))
    assert np.array_equal(model.step([Chunk(model.new_state(150), TOKENS[:150], 20, 150)]), alone)


def test_the_sketch_removes_the_error_of_a_few_strong_directions(packed):
    random, cpu = np.random.default_rng(0), CpuBackend(2)
    weights = random.standard_normal((VOCABULARY, 96)) * random.uniform(0.05, 0.3, 96)
    weights[:, 5] = 0
    rows = encode_rotated(weights.astype(np.float32), VOCABULARY)
    strong = np.linalg.svd(random.standard_normal((8, 96)), full_matrices=False).Vh
    hidden = random.normal(0, 2, (400, 8)) @ strong + random.normal(0, 0.02, (400, 96))
    seen, unseen = hidden.astype(np.float32).reshape(2, 200, 96)
    outer, costs = OuterWeights(rows, None, rows), []
    for examples in (seen, random.standard_normal((200, 96), np.float32)):
        sketch = fit_sketch(cpu, outer, 1e-5, examples)
        head = HostHead(cpu, packed.config, replace(outer, sketch=sketch))
        costs.append(kl(head.logits(unseen), head.logits(unseen, np.ones(200, bool))).mean())
    assert costs[0] < 0.05 * costs[1]


def test_a_small_vocabulary_has_no_sketch(tiny_packed):
    assert PackedFile(tiny_packed).outer().sketch is None
