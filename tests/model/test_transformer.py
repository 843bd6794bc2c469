"""The whole model: against transformers, and against itself however the work is divided."""

import numpy as np
import pytest
from comparisons import TOKENS, in_chunks, kl, transformer, transformers_logits
from families import LLAMA3
from tiny_transformers import save_pretrained_llama
from transformers import AutoModelForCausalLM

import hotcold
from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk

VARIANTS = {
    "grouped queries, untied": {},
    "tied, sharded, bfloat16": {"tie_word_embeddings": True, "shard": True, "dtype": "bfloat16"},
    "biases, one query a key": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "relu, wide heads, scaled": {"hidden_act": "relu", "head_dim": 40, "rope_parameters": LLAMA3},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_f16_logits_match_transformers_past_position_1000(tmp_path, variant):
    folder = save_pretrained_llama(tmp_path / "model", **VARIANTS[variant])
    llm = hotcold.load(hotcold.prepare(folder, weights="f16", quiet=True), sparsity=0)
    np.testing.assert_allclose(
        llm.logits(TOKENS, 10), transformers_logits(folder, TOKENS), atol=0.03
    )


@pytest.fixture(scope="module", params=["q4", "q8", "f16"])
def packed(request, tiny_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "model.hotcold"
    return PackedFile(hotcold.prepare(tiny_folder, path, request.param, quiet=True))


@pytest.fixture(params=_native.instruction_sets())
def kernels(request, monkeypatch):
    monkeypatch.setenv("HOTCOLD_KERNELS", request.param)


def test_the_native_backend_follows_the_reference(packed, kernels):
    ours = in_chunks(transformer(packed, CpuBackend(2)), TOKENS[:60], [20], 20)
    reference = in_chunks(transformer(packed, ReferenceBackend()), TOKENS[:60], [], 20)
    dense = in_chunks(transformer(packed, ReferenceBackend(), 0), TOKENS[:60], [], 20)
    assert np.median(kl(reference, ours)[20:]) < 0.05 * np.median(kl(reference, dense)[20:])


@pytest.mark.parametrize("sparse_prefill", [False, True])
def test_logits_equal_decoding_token_by_token(packed, kernels, sparse_prefill):
    llm = hotcold.load(packed.path, threads=2, sparsity=0.4, sparse_prefill=sparse_prefill)
    model, tokens = transformer(packed, CpuBackend(2)), TOKENS[:300]
    expected = in_chunks(model, tokens, range(1, 300), 1 if sparse_prefill else 270)
    assert np.array_equal(llm.logits(tokens, 270), expected)

    made = llm.generate(tokens[:9], 30, ignore_eos=True).token_ids
    logits = llm.logits(tokens[:9] + made, 9)
    logits[:, list(packed.config.end_tokens)] = -np.inf
    assert logits[8:-1].argmax(axis=1).tolist() == made


def test_thresholds_apply_after_the_prompt_and_not_at_sparsity_0(packed):
    dense, sparse = (hotcold.load(packed.path, sparsity=level) for level in (0, 0.4))
    everything = dense.logits(TOKENS[:40], 40)
    assert np.array_equal(dense.logits(TOKENS[:40], 5), everything)
    same = (sparse.logits(TOKENS[:40], 25) == everything).all(axis=1)
    assert same.tolist() == [True] * 25 + [False] * 15


def test_no_run_thread_count_or_chunking_changes_a_bit(packed, kernels):
    expected = in_chunks(transformer(packed, CpuBackend(4)), TOKENS[:150], [], 100)
    for threads, cuts in [(4, []), (4, [1, 2, 5, 64]), (1, [33, 99, 101]), (16, [7, 140])]:
        model = transformer(packed, CpuBackend(threads))
        assert np.array_equal(in_chunks(model, TOKENS[:150], cuts, 100), expected)


@pytest.mark.parametrize("sequences", [2, 4, 9])
def test_a_sequence_is_the_same_alone_and_in_a_batch(packed, kernels, sequences):
    model = transformer(packed, CpuBackend(3))
    texts = [TOKENS[50 * i : 50 * i + 8 + 5 * i] for i in range(sequences)]
    caches = [model.new_state(64) for _ in texts]
    results = [[] for _ in texts]
    for step in range(4):  # prompts of different lengths, then three tokens each
        parts = [text[:-3] if step == 0 else [text[step - 4]] for text in texts]
        batch = [Chunk(c, p, len(t) - 3) for c, p, t in zip(caches, parts, texts, strict=True)]
        for result, logits in zip(results, model.step(batch), strict=True):
            result.append(logits)
    for text, result in zip(texts, results, strict=True):
        assert np.array_equal(result, in_chunks(model, text, [], len(text) - 3)[-4:])


def test_a_truncated_cache_leaves_no_trace(packed):
    model = transformer(packed, CpuBackend(2))
    cache = model.new_state(80)
    model.step([Chunk(cache, TOKENS[:10] + TOKENS[500:570], 80)])
    cache.rewind(10)
    again = model.step([Chunk(cache, TOKENS[10:20], 80, 10)])
    assert np.array_equal(again, in_chunks(model, TOKENS[:20], [], 80)[10:])
    with pytest.raises(hotcold.Error, match="81 tokens do not fit a context of 80"):
        model.step([Chunk(cache, TOKENS[:61])])


def test_weights_that_overflow_are_an_error(tmp_path):
    folder = save_pretrained_llama(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[0].mlp.up_proj.weight.data[3, 4] = 1e6  # infinite as float16
    model.save_pretrained(folder)
    with pytest.raises(hotcold.Error, match="non-finite"):
        hotcold.prepare(folder, weights="f16", quiet=True)
