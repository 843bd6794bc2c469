"""SmolLM2-135M-Instruct, which is downloaded on first use (270 MB)."""

import pytest
from comparisons import kl, transformers_logits

import hotcold
from benchmarks.common.checkpoints import cached, on_disk
from hotcold.offline.activation import fitting_activation
from hotcold.offline.text.corpus import built_in
from hotcold.sources.opening import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    on_disk(MODEL)  # so that it is downloaded only once
    return hotcold.load(hotcold.prepare(MODEL, tmp_path_factory.mktemp("real") / "q4.hotcold"))


@pytest.fixture(scope="module")
def tokens(quantized):
    first, second, third = built_in("eval", quantized.loaded.tokenizer)[:3]
    return first + second + third


@pytest.fixture(scope="module")
def truth(tokens):
    return transformers_logits(MODEL, tokens)


def test_f16_at_sparsity_0_matches_transformers(tokens, truth, tmp_path):
    text = tmp_path / "text"  # short, since f16 weights do not depend on it
    text.write_text(" ".join(map(str, range(200))))
    with hotcold.load(hotcold.prepare(MODEL, weights="f16", text=text), sparsity=0) as llm:
        assert kl(truth, llm.logits(tokens, 100)).mean() < 0.001


def test_the_defaults_stay_near_the_source_on_unseen_text(quantized, tokens, truth):
    dense = kl(truth, hotcold.load(quantized.path, sparsity=0).logits(tokens, 100))[100:].mean()
    sparse = kl(truth, quantized.logits(tokens, 100))[100:].mean()
    assert dense < 0.2
    assert dense < sparse < dense + 0.06


def test_a_wrong_activation_is_corrected_and_the_right_one_kept(quantized):
    assert quantized.loaded.config.activation == "silu"
    windows = built_in("fit", quantized.loaded.tokenizer)
    assert fitting_activation(open_model(cached(MODEL), "relu"), windows) == "silu"


def test_the_defaults_answer_a_question_while_skipping_weights(quantized):
    answer = quantized.chat([{"role": "user", "content": "What is the capital of France?"}], 200)
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
    assert answer.usage.skipped > 0.15
