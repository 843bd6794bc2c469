"""The head, and the shortlist that spares a sparse token most of its low bits."""

from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
from commands import user
from comparisons import TOKENS, in_chunks, transformer
from tiny import save_llama

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.request import Request
from hotcold.engine.sampler import Sampling, Steering
from hotcold.formats.packed import PackedFile
from hotcold.model.head import SHORTLIST, HostHead
from hotcold.model.transformer import Chunk
from hotcold.offline.quantizing.sketch import fit_sketch
from hotcold.parts.common.weights import OuterWeights
from hotcold.placement.demand import packed_demand
from hotcold.rows.rotated import Rotated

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


@pytest.fixture(scope="module")
def llm(packed):
    return hotcold.load(packed.path, sparsity=0.3)


@pytest.fixture(scope="module")
def whole(packed):
    """The same model, as if its file had no sketch."""
    model = hotcold.load(packed.path, sparsity=0.3)
    model.loaded.transformer.head._sketch = None
    return model


def test_a_shortlist_has_the_greatest_logits_bit_for_bit_and_no_estimate(packed):
    head, hidden = head_of(packed), np.random.default_rng(0).standard_normal((99, 96), np.float32)
    exact, listed = head.logits(hidden), head.shortlist(hidden)
    kept = listed > -np.inf
    assert np.array_equal(listed[kept], exact[kept])
    assert np.take_along_axis(kept, np.argsort(-exact)[:, :SHORTLIST], axis=1).all()
    assert kept.mean() < 0.07


def test_it_reads_the_bytes_that_the_plan_counts(packed):
    head, read = head_of(packed), {}
    for sparsity, logits in ((0, head.logits), (0.3, head.shortlist)):
        before = head.backend.bytes_read
        logits(np.ones((1, 96), np.float32))
        read[sparsity] = head.backend.bytes_read - before
        demand = packed_demand(packed, sparsity)
        assert read[sparsity] == pytest.approx(sum(r.bytes for r in demand.head), rel=0.01)
    sketch = sum(rows.nbytes for rows in packed.outer().sketch)
    assert read[0.3] - sketch == pytest.approx((1 / 2 + 1 / 16) * read[0], rel=0.01)


@pytest.mark.parametrize(
    ("setting", "prompt_length", "asked", "shortened"),
    [
        (0.3, 3, [True, True], True),
        (0.3, 3, [True, False], False),
        (0.3, 4, [True], False),
        (0, 3, [True], False),
    ],
)
def test_only_a_step_of_sparse_tokens_that_all_ask_gets_shortlists(
    packed, setting, prompt_length, asked, shortened
):
    model = transformer(packed, CpuBackend(2), setting)
    chunks = [Chunk(model.new_state(4), TOKENS[:4], prompt_length, shortlist=it) for it in asked]
    assert np.isinf(model.step(chunks)).any() == shortened


def test_logits_are_the_same_alone_and_in_any_batch(packed):
    alone = in_chunks(transformer(packed, CpuBackend(1)), TOKENS[:150], range(1, 150), 20)
    model = transformer(packed, CpuBackend(3))
    assert np.array_equal(model.step([Chunk(model.new_state(150), TOKENS[:150], 20, 150)]), alone)


def test_reported_logits_and_logprobs_are_the_whole_heads(llm, whole):
    assert np.array_equal(llm.logits(TOKENS[:40], 5), whole.logits(TOKENS[:40], 5))
    ours, theirs = (model.generate(TOKENS[:9], 20, logprobs=20) for model in (llm, whole))
    assert ours.logprobs == theirs.logprobs


def test_the_choice_among_an_enums_words_is_the_whole_heads(llm, whole):
    words = [first + second for first in ascii_lowercase for second in ascii_lowercase]
    schema = {"type": "array", "items": {"enum": words}, "minItems": 30}
    settings = {"max_tokens": 90, "response_format": {"type": "json_object", "schema": schema}}
    ours, theirs = (model.chat([user("Go")], **settings) for model in (llm, whole))
    assert ours.token_ids == theirs.token_ids


@pytest.mark.parametrize(
    ("sampling", "steering", "shortlist"),
    [
        (Sampling(), None, True),
        (Sampling(temperature=5, top_k=40, top_p=0.95, min_p=0.05), Steering(), True),
        (Sampling(temperature=5, top_k=64, repeat_penalty=100), None, True),
        (Sampling(temperature=5, top_k=1000), None, False),
        (Sampling(temperature=5), None, False),
        (Sampling(temperature=5, min_p=1e-4), None, False),
        (Sampling(repeat_penalty=0.01), None, False),
        (Sampling(), Steering(logit_bias=dict.fromkeys(range(50, 56), 100)), False),
        (Sampling(), Steering(presence_penalty=-2), False),
    ],
)
def test_a_shortlist_serves_only_the_settings_that_it_cannot_change(
    llm, whole, sampling, steering, shortlist
):
    request = Request(TOKENS[:9], max_tokens=40, sampling=replace(sampling, seed=1))
    replies = []
    for model in (llm, whole):
        engine = Engine(model.loaded, Batching(may_draft=False))
        engine.add(choice := Choice(replace(request, steering=steering), model.loaded))
        while not choice.tokens or not engine.idle:
            engine.step()
        replies.append(choice)
    ours, theirs = replies
    assert ours.tokens == theirs.tokens
    assert (ours.usage.bytes_per_step < theirs.usage.bytes_per_step) == shortlist


def test_the_sketch_removes_the_error_of_a_few_strong_directions(packed):
    random, cpu = np.random.default_rng(0), CpuBackend(2)
    weights = random.standard_normal((VOCABULARY, 96)) * random.uniform(0.05, 0.3, 96)
    weights[:, 5] = 0
    rows = Rotated.encode(weights.astype(np.float32), VOCABULARY)
    strong = np.linalg.svd(random.standard_normal((8, 96)), full_matrices=False).Vh
    hidden = random.normal(0, 2, (400, 8)) @ strong + random.normal(0, 0.02, (400, 96))
    seen, unseen = hidden.astype(np.float32).reshape(2, 200, 96)
    outer, costs = OuterWeights(rows, None, rows), []
    for examples in (seen, random.standard_normal((200, 96), np.float32)):
        sketch = fit_sketch(cpu, outer, 1e-5, examples)
        head = HostHead(cpu, packed.config, replace(outer, sketch=sketch))
        ranks = np.argsort(-head.logits(unseen))[:, : sketch.rescored]
        costs.append(np.isinf(np.take_along_axis(head.shortlist(unseen), ranks, axis=1)).mean())
    assert costs[0] < 0.05**0.5 * costs[1]  # misses follow an error's size, not its square


def test_a_small_vocabulary_has_no_sketch(tiny_packed):
    assert PackedFile(tiny_packed).outer().sketch is None
